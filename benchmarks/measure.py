"""Time and peak memory of contenders, each a function that runs one forward and backward pass."""

import math
import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

from benchmarks import graphs
from benchmarks.contenders import CEILINGS, REFERENCE, Missing

MIB = 1 << 20
ONCE = 0  # in `few_rounds`: timed only in the step that gives its peak memory
_SECONDS = {"cpu": 3, "cuda": 0.5}  # quick steps get as many rounds as fit in this
_SLOW_ROUND = 2  # seconds; a shorter round is run at least `_MIN_ROUNDS` times
_MIN_ROUNDS, _MAX_ROUNDS = 7, 3000
_BURST_SECONDS, _MAX_BURST = 0.02, 100


class Figures(dict):
    """By contender, with NaN for one that is missing."""

    def __missing__(self, name):
        return math.nan

    def least(self, *names):
        return min((self[name] for name in names if name in self), default=math.nan)


def _seconds(step, device, calls=1):
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        for _ in range(calls):
            step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3 / calls
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def race(steps, device, *, benchmark=None, rounds=3, limits=None, budget=None):
    """Each step's seconds in each round, all taking turns. pytest-benchmark records the first.

    There are at least `rounds` rounds, and `limits` has the most for some of the steps. On a GPU
    a turn is a burst of calls, so that the host runs ahead of the device as it does in training.
    """
    limits, budget = limits or {}, _SECONDS[device.type] if budget is None else budget
    times = {name: [_seconds(step, device)] for name, step in steps.items()}
    calls = dict.fromkeys(steps, 1)
    if device.type == "cuda":
        calls = {n: min(math.ceil(_BURST_SECONDS / t), _MAX_BURST) for n, (t,) in times.items()}
        times = {name: [_seconds(step, device, calls[name])] for name, step in steps.items()}
    one_round = sum(calls[name] * times[name][0] for name in steps if name not in limits)
    if one_round < _SLOW_ROUND and budget:
        rounds = min(max(rounds, _MIN_ROUNDS, int(budget / one_round)), _MAX_ROUNDS)
    first, *others = steps

    def run(*names):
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


def watch(step, device):
    """The result of `step`, its seconds, the most bytes that torch's allocator holds at once for
    it, and those that it still holds at the end."""
    if device.type == "cuda":
        torch.cuda.synchronize()
        torch.cuda.reset_peak_memory_stats()
        before, start = torch.cuda.memory_allocated(), time.perf_counter()
        result = step()
        torch.cuda.synchronize()
        seconds, peak = time.perf_counter() - start, torch.cuda.max_memory_allocated()
        return result, seconds, peak - before, torch.cuda.memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        start = time.perf_counter()
        result = step()
        seconds = time.perf_counter() - start
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return result, seconds, peak, held


def peak_bytes(step, device):
    """With the step's results."""
    if device.type == "cuda":
        step()  # libraries keep the workspaces of their first call
    return watch(step, device)[2]


def _summary(times, steps=1):
    times = [seconds / steps for seconds in times]
    return dict(
        seconds=statistics.median(times), fastest=min(times), slowest=max(times), rounds=len(times)
    )


def _kind(name, first):
    ours = name == first or name.startswith("fastctc")
    return "ours" if ours else "ceiling" if name in CEILINGS else "peer"


def _warm_up(report, contenders, device, check):
    """Notes each contender's peak memory and checks its result, or notes why it is missing.
    Returns the seconds that each took."""
    first, seconds = next(iter(contenders)), {}
    for name, step in contenders.items():
        entry = report.contenders[name] = {"kind": _kind(name, first)}
        if entry["kind"] == "ceiling":
            entry["work"], seconds[name] = step.work, None
            if device.type == "cuda":
                step()
            continue
        try:
            if device.type == "cuda" or name == "compile":
                step()  # compiles
            result, seconds[name], entry["peak_bytes"], _ = watch(step, device)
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
            entry |= check(name, result) or {}
        except AssertionError as error:
            if name == first:
                raise
            del seconds[name], entry["peak_bytes"]
            entry["missing"] = "its result is wrong"
            report.fail(f"the result of {name} is wrong: {error}")
        del result
    return seconds


def _race_graphs(report, steps, device):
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


def compare(
    benchmark,
    report,
    title,
    contenders,
    device,
    verdict=lambda seconds: [],
    *,
    check=lambda name, result: None,
    rounds=3,
    few_rounds=None,
    graph=False,
):
    """Races the contenders, of which the first is ours. Returns their seconds and peak bytes.

    Args:
        verdict: from the seconds, gives a list of `Target`s.
        check: gets each contender's name and first result. It may return figures to record.
        rounds: the least number of rounds, which is all that slow steps get.
        few_rounds: on a CPU, the most rounds for slow contenders that no target depends on.
        graph: on a GPU, whether to time and judge the steps as replayed graphs too.
    """
    report.title = title
    warm_up = _warm_up(report, contenders, device, check)
    limits = {REFERENCE: 3} | ((few_rounds or {}) if device.type == "cpu" else {})
    steps = {name: contenders[name] for name in warm_up if limits.get(name) != ONCE}
    budget = 0 if report.tiny else 1 if report.scaled and device.type == "cpu" else None
    times = race(steps, device, benchmark=benchmark, rounds=rounds, limits=limits, budget=budget)
    entries = report.contenders
    for name in warm_up:
        entries[name] |= _summary(times.get(name, [warm_up[name]]))
    seconds = Figures({name: entries[name]["seconds"] for name in warm_up})
    peaks = Figures({name: e["peak_bytes"] for name, e in entries.items() if "peak_bytes" in e})
    benchmark.extra_info["contenders"] = entries

    report.judge(*verdict(seconds))
    if graph and device.type == "cuda":
        replayed = Figures(seconds | _race_graphs(report, steps, device))
        targets = [target for target in verdict(replayed) if target.in_graphs]
        report.judge(*(t._replace(label=f"{t.label}, as graphs") for t in targets))
    return seconds, peaks
