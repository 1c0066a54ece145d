"""Time and peak memory of contenders, each a function that runs one forward and backward pass."""

import math
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any, Generic, TypeAlias, TypedDict, TypeVar

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import graphs
from benchmarks.contenders import CEILINGS, REFERENCE, Missing, Step
from benchmarks.record import Entry, Record, Target

if TYPE_CHECKING:
    from pytest_benchmark.fixture import BenchmarkFixture

T = TypeVar("T")

MIB = 1 << 20
ONCE = 0  # in `few_rounds`: timed only in the step that gives its peak memory
_SECONDS = {"cpu": 3, "cuda": 0.5}  # quick steps get as many rounds as fit in this
_SLOW_ROUND = 2  # seconds; a shorter round is run at least `_MIN_ROUNDS` times
_MIN_ROUNDS = 7
_MAX_ROUNDS = 3000
_QUICK = ("fastctc", "eager", "patched", "stock")
_QUICK_SECONDS = 0.5
_BURST_SECONDS = 0.02
_MAX_BURST = 100


class Figures(dict[str, float]):
    """By contender, with NaN for one that is missing."""

    def __missing__(self, name: str) -> float:
        return math.nan

    def least(self, *names: str) -> float:
        return min((self[name] for name in names if name in self), default=math.nan)


Verdict: TypeAlias = Callable[[Figures], list[Target]]
Check: TypeAlias = Callable[[str, Any], Entry | None]  # each benchmark has its own kind of result


def _seconds(step: Step, device: torch.device, calls: int = 1) -> float:
    if device.type == "cuda":
        begin, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        begin.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return float(begin.elapsed_time(end)) / 1e3 / calls
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def race(
    steps: Mapping[str, Step],
    device: torch.device,
    *,
    benchmark: "BenchmarkFixture | None" = None,
    rounds: int = 3,
    limits: Mapping[str, int] | None = None,
    budget: float | None = None,
) -> dict[str, list[float]]:
    """Each step's seconds in each round, all taking turns. pytest-benchmark records the first.

    There are at least `rounds` rounds, and `limits` has the most for some of the steps. On a GPU
    a turn is a burst of calls, so that the host runs ahead of the device as it does in training.
    """
    limits = limits or {}
    if budget is None:
        budget = _SECONDS[device.type]
    times = {name: [_seconds(step, device)] for name, step in steps.items()}
    calls = dict.fromkeys(steps, 1)
    if device.type == "cuda":
        calls = {
            name: min(math.ceil(_BURST_SECONDS / seconds), _MAX_BURST)
            for name, (seconds,) in times.items()
        }
        times = {name: [_seconds(step, device, calls[name])] for name, step in steps.items()}
    one_round = sum(calls[name] * times[name][0] for name in steps if name not in limits)
    if one_round < _SLOW_ROUND and budget:
        rounds = min(max(rounds, _MIN_ROUNDS, int(budget / one_round)), _MAX_ROUNDS)
    first, *others = steps

    def run(*names: str) -> None:
        for name in names:
            if len(times[name]) < limits.get(name, rounds):
                times[name].append(_seconds(steps[name], device, calls[name]))

    if benchmark is None or benchmark.disabled:
        for _ in range(rounds - 1):
            run(*others, first)
    else:
        benchmark.extra_info["calls_per_round"] = calls[first]
        benchmark.pedantic(lambda: run(first), setup=lambda: run(*others), rounds=rounds - 1)
    return times


@dataclass
class Watched(Generic[T]):
    """One run of a step. The bytes are those that torch's allocator holds for it."""

    result: T
    seconds: float
    peak_bytes: int
    kept_bytes: int  # at its end


def watch(step: Callable[[], T], device: torch.device) -> Watched[T]:
    return _watch_on_gpu(step) if device.type == "cuda" else _watch_on_cpu(step)


def _watch_on_gpu(step: Callable[[], T]) -> Watched[T]:
    torch.cuda.synchronize()
    torch.cuda.reset_peak_memory_stats()
    before = torch.cuda.memory_allocated()
    start = time.perf_counter()
    result = step()
    torch.cuda.synchronize()
    return Watched(
        result,
        seconds=time.perf_counter() - start,
        peak_bytes=torch.cuda.max_memory_allocated() - before,
        kept_bytes=torch.cuda.memory_allocated() - before,
    )


def _watch_on_cpu(step: Callable[[], T]) -> Watched[T]:
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        start = time.perf_counter()
        result = step()
        seconds = time.perf_counter() - start
    assert profiler.profiler
    events = profiler.profiler.kineto_results.events()
    changes = [event for event in events if event.name() == "[memory]"]
    held = 0
    peak = 0
    for change in sorted(changes, key=lambda event: event.start_ns()):
        held += change.nbytes()
        peak = max(peak, held)
    return Watched(result, seconds, peak_bytes=peak, kept_bytes=held)


def peak_bytes(step: Step, device: torch.device) -> int:
    """With the step's results."""
    if device.type == "cuda":
        step()  # libraries keep the workspaces of their first call
    return watch(step, device).peak_bytes


def _summary(times: list[float], steps: int = 1) -> Entry:
    times = [seconds / steps for seconds in times]
    return dict(
        seconds=statistics.median(times), fastest=min(times), slowest=max(times), rounds=len(times)
    )


def _kind(name: str, first: str) -> str:
    if name == first or name.startswith("fastctc"):
        return "ours"
    return "ceiling" if name in CEILINGS else "peer"


def _warm_up(
    report: Record, contenders: Mapping[str, Step], device: torch.device, check: Check
) -> dict[str, float]:
    """Notes each contender's peak memory and checks its result, or notes why it is missing.
    Returns the seconds that each took, or NaN for a ceiling."""
    first = next(iter(contenders))
    seconds = {}
    for name, step in contenders.items():
        entry = Entry(kind=_kind(name, first))
        report.contenders[name] = entry
        if entry["kind"] == "ceiling":
            entry["work"] = vars(step)["work"]
            seconds[name] = math.nan
            if device.type == "cuda":
                step()
            continue
        try:
            if device.type == "cuda" or name == "compile":
                step()  # compiles
            watched = watch(step, device)
        except Exception as error:
            if name == first:
                raise
            lines = str(error).strip().splitlines() or [""]
            known = isinstance(error, Missing)
            entry["missing"] = (lines[0] if known else f"{type(error).__name__}: {lines[0]}")[:200]
            if entry["kind"] == "ours" and not (known or isinstance(error, torch.OutOfMemoryError)):
                report.fail(f"{name} raised {entry['missing']}")
            continue
        try:
            entry["peak_bytes"] = watched.peak_bytes
            entry |= check(name, watched.result) or {}
            seconds[name] = watched.seconds
        except AssertionError as error:
            if name == first:
                raise
            del entry["peak_bytes"]
            entry["missing"] = "its result is wrong"
            report.fail(f"the result of {name} is wrong: {error}")
        del watched  # the next contender needs the memory
    return seconds


def _race_graphs(
    report: Record, steps: Mapping[str, Step], device: torch.device
) -> dict[str, float]:
    """A peer that makes the host wait cannot be captured. Our own ops stop waiting in a capture."""
    entries = report.contenders
    steps = {
        name: step
        for name, step in steps.items()
        if name != REFERENCE and not (entries[name]["kind"] == "peer" and graphs.synchronises(step))
    }
    captured = graphs.capture(steps)
    times = race({name: replay for name, (replay, _) in captured.items()}, device)
    for name, (_, count) in captured.items():
        entries[name]["graph"] = _summary(times[name], count)
    return {name: entries[name]["graph"]["seconds"] for name in captured}


class Options(TypedDict, total=False):
    """The keyword arguments of `compare`."""

    check: Check
    rounds: int
    few_rounds: dict[str, int]
    graph: bool


def compare(
    benchmark: "BenchmarkFixture",
    report: Record,
    title: str,
    contenders: Mapping[str, Step],
    device: torch.device,
    verdict: Verdict = lambda seconds: [],
    *,
    check: Check = lambda name, result: None,
    rounds: int = 3,
    few_rounds: dict[str, int] | None = None,
    graph: bool = False,
) -> tuple[Figures, Figures]:
    """Races the contenders, of which the first is ours. Returns their seconds and peak bytes.

    Args:
        verdict: from the seconds, gives a list of `Target`s.
        check: gets each contender's name and first result. It may return figures to record.
        rounds: the least number of rounds, which is all that slow steps get.
        few_rounds: on a CPU, the most rounds for slow contenders that no target depends on.
        graph: on a GPU, whether to time and judge the steps as replayed graphs too.
    """
    report.title = title
    if report.quick:
        contenders = {name: step for name, step in contenders.items() if name in _QUICK}
    warm_up = _warm_up(report, contenders, device, check)
    limits = {REFERENCE: 3}
    if few_rounds and device.type == "cpu":
        limits |= few_rounds
    steps = {name: contenders[name] for name in warm_up if limits.get(name) != ONCE}
    budget: float | None = None
    if report.tiny:
        budget = 0
    elif report.quick:
        budget = _QUICK_SECONDS
    elif report.scaled and device.type == "cpu":
        budget = 1
    times = race(steps, device, benchmark=benchmark, rounds=rounds, limits=limits, budget=budget)
    entries = report.contenders
    for name in warm_up:
        entries[name] |= _summary(times.get(name, [warm_up[name]]))
    seconds = Figures({name: entries[name]["seconds"] for name in warm_up})
    peaks = Figures(
        {name: entry["peak_bytes"] for name, entry in entries.items() if "peak_bytes" in entry}
    )
    benchmark.extra_info["contenders"] = entries

    report.judge(*verdict(seconds))
    if graph and device.type == "cuda" and not report.quick:
        replayed = Figures(seconds | _race_graphs(report, steps, device))
        for target in verdict(replayed):
            if target.in_graphs:
                report.judge(target._replace(label=f"{target.label}, as graphs"))
    return seconds, peaks
