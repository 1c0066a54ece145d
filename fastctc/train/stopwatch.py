"""Times the phases of a step without making the host wait for a GPU between them."""

import itertools
import time
from typing import Any

import torch


class Stopwatch:
    def __init__(self, device: torch.device) -> None:
        self.on_gpu = device.type == "cuda"
        self.marks: list[tuple[str, Any]] = []
        self.lap("")

    def lap(self, phase: str) -> None:
        """Counts the time since the last lap as `phase`."""
        if self.on_gpu:
            event = torch.cuda.Event(enable_timing=True)
            event.record()
        self.marks.append((phase, event if self.on_gpu else time.perf_counter()))

    def seconds(self) -> dict[str, float]:
        if self.on_gpu:
            self.marks[-1][1].synchronize()
        totals = dict.fromkeys(("data", "forward", "backward", "optimizer"), 0.0)
        for (_, start), (phase, end) in itertools.pairwise(self.marks):
            totals[phase] += start.elapsed_time(end) / 1e3 if self.on_gpu else end - start
        return {f"{phase}_time": round(total, 6) for phase, total in totals.items()}
