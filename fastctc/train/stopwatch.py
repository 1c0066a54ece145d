"""Times the phases of a step without making the host wait for a GPU between them."""

import time

import torch

PHASES = ("data", "forward", "backward", "optimizer")


class _Moment:
    """A point in the host's time, or in the work that is queued on a GPU."""

    def __init__(self, device: torch.device) -> None:
        self.host_time = time.perf_counter()
        self.event: torch.cuda.Event | None = None
        if device.type == "cuda":
            self.event = torch.cuda.Event(enable_timing=True)
            self.event.record()

    def wait(self) -> None:
        if self.event is not None:
            self.event.synchronize()

    def seconds_until(self, later: "_Moment") -> float:
        if self.event is None or later.event is None:
            return later.host_time - self.host_time
        return float(self.event.elapsed_time(later.event)) / 1e3


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.device = device
        self.latest = _Moment(device)
        self.laps: list[tuple[str, _Moment, _Moment]] = []

    def lap(self, phase: str) -> None:
        """Counts the time since the last lap as `phase`."""
        now = _Moment(self.device)
        self.laps.append((phase, self.latest, now))
        self.latest = now

    def seconds(self) -> dict[str, float]:
        self.latest.wait()
        totals = dict.fromkeys(PHASES, 0.0)
        for phase, start, end in self.laps:
            totals[phase] += start.seconds_until(end)
        return {f"{phase}_time": round(total, 6) for phase, total in totals.items()}
