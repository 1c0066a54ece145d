"""Time and peak memory of contenders, each a function that runs one forward and backward pass."""

import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

_SECONDS = 6
_MIN_ROUNDS, _MAX_ROUNDS = 7, 3000


def _seconds(step, device):
    if device.type == "cuda":
        start, end = (torch.cuda.Event(enable_timing=True) for _ in range(2))
        start.record()
        step()
        end.record()
        end.synchronize()
        return start.elapsed_time(end) / 1e3
    start = time.perf_counter()
    step()
    return time.perf_counter() - start


def race(benchmark, contenders, device):
    """Each contender's median seconds, all taking turns. pytest-benchmark records the first."""
    for step in contenders.values():
        step()
    one_round = sum(_seconds(step, device) for step in contenders.values())
    rounds = min(max(int(_SECONDS / one_round), _MIN_ROUNDS), _MAX_ROUNDS)
    times = {name: [] for name in contenders}
    first, *peers = contenders

    def run(*names):
        for name in names:
            times[name].append(_seconds(contenders[name], device))

    benchmark.pedantic(lambda: run(first), setup=lambda: run(*peers), rounds=rounds)
    return {name: statistics.median(record) for name, record in times.items()}


def peak_bytes(step, device):
    """The most memory that torch's allocator holds at once for `step`, its results included."""
    if device.type == "cuda":
        torch.cuda.reset_peak_memory_stats()
        before = torch.cuda.memory_allocated()
        step()
        return torch.cuda.max_memory_allocated() - before
    with profile(activities=[ProfilerActivity.CPU], profile_memory=True) as profiler:
        step()
    events = [e for e in profiler.profiler.kineto_results.events() if e.name() == "[memory]"]
    held = peak = 0
    for event in sorted(events, key=lambda event: event.start_ns()):
        held += event.nbytes()
        peak = max(peak, held)
    return peak
