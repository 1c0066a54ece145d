"""Time and peak memory of contenders, each a function that runs one forward and backward pass."""

import statistics
import time

import torch
from torch.profiler import ProfilerActivity, profile

import fastctc

MIB = 1 << 20
_SECONDS = 6
_MIN_ROUNDS, _MAX_ROUNDS = 7, 3000
_SLOW_ROUNDS = 5  # where one round takes longer than _SECONDS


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
    times = {name: [_seconds(step, device)] for name, step in contenders.items()}
    one_round = sum(record[0] for record in times.values())
    rounds = min(max(int(_SECONDS / one_round), _MIN_ROUNDS), _MAX_ROUNDS)
    rounds = (_SLOW_ROUNDS if one_round > _SECONDS else rounds) - 1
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


def compare(benchmark, report, title, contenders, device, verdict):
    """Races the contenders and reports them under `verdict(seconds)`. Returns times and peaks."""
    seconds = race(benchmark, contenders, device)
    peaks = {name: peak_bytes(step, device) for name, step in contenders.items()}
    benchmark.extra_info.update(seconds=seconds, peak_bytes=peaks)
    report(f"{title}: {verdict(seconds)}")
    for name in contenders:
        report(f"  {name:<18}{1e3 * seconds[name]:10.2f} ms{peaks[name] / MIB:9.1f} MiB")
    return seconds, peaks


def gradient_step(loss_of, inputs):
    """Forward and backward of `loss_of(*inputs)`, which gives the loss and then the gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]

    def step():
        loss = loss_of(*leaves)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    return step


def on_backend(name, step):
    def run():
        with fastctc.use_backend(name):
            return step()

    return run


def with_other_backends(step, device):
    """`step` as "fastctc", and on the device's other kernels under their names."""
    first, *others = fastctc.available_backends(device)
    assert first != "reference"
    return {"fastctc": step} | {
        f"fastctc-{name}": on_backend(name, step) for name in others[:-1] if device.type == "cuda"
    }
