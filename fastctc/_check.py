"""`fastctc check`: what is installed, whether its results are right, and how fast it is."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

import fastctc
from fastctc import backends
from fastctc._core.examples import Maker
from fastctc._core.op import TABLE, Op
from fastctc._linear.head import Head
from fastctc._primitives import result_dtype

_SECONDS_PER_TRIAL = 0.6
# Relative L2 errors. Half precision is allowed its rounding, or where torch's own error is larger,
# as it is behind a product, twice that.
_LOSS_TOLERANCE = 1e-5
_GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2.0**-7}
# B, T, V and L. The first has several of a GPU's tiles and segments.
_ALIGNMENTS = {torch.float32: (1, 2100, 32, 1100), torch.bfloat16: (4, 300, 32, 80)}


class Trial(NamedTuple):
    name: str
    inputs: list[Tensor]
    ours: Callable[..., Tensor]  # each gives one number
    torchs: Callable[..., Tensor]
    rounds_inside: bool


def _size(x: Tensor) -> Tensor:
    """The root mean square, whose relative error is at most that of the elements."""
    return x.to(result_dtype(x)).square().mean().sqrt()


def differentiable(results: Any) -> tuple[Tensor, ...]:
    """Those of an op's results that have gradients."""
    if isinstance(results, fastctc.TokenStats):
        results = results.log_probs, results.logsumexp, results.entropy
    return results if isinstance(results, tuple) else (results,)


def _trial(op: Op, make: Maker, sizes: dict[str, int]) -> Trial:
    arguments = op.example(make, *sizes.values())
    names = [name for name in op.differentiable if name in arguments]

    def number_from(function: Callable[..., Any]) -> Callable[..., Tensor]:
        def run(*inputs: Tensor) -> Any:
            results = function(**arguments | dict(zip(names, inputs, strict=True)))
            results = differentiable(results)
            return sum(_size(x) if x.dim() else x for x in results)

        return run

    label = " ".join([op.name, *(f"{name}={size}" for name, size in sizes.items())])
    ours, torchs = number_from(getattr(fastctc, op.name)), number_from(op.plain)
    return Trial(label, [arguments[name] for name in names], ours, torchs, op.rounds_inside)


def trials(device: torch.device, small: bool) -> Iterator[Trial]:
    """`small` is for Triton's interpreter."""
    for dtype in (torch.float32, torch.bfloat16):
        for op in TABLE.values():
            tiny, *usual = op.sizes
            # On many CPUs torch's own half-precision products would take minutes.
            if isinstance(op, Head) and dtype != torch.float32 and device.type == "cpu":
                usual = []
            for sizes in [tiny] if small else usual:
                yield _trial(op, Maker(device, dtype), sizes)


def _step(loss_of: Callable[..., Tensor], inputs: Sequence[Tensor]) -> list[Tensor]:
    """The loss, and then the gradients."""
    leaves = [x.detach().requires_grad_() for x in inputs]
    loss = loss_of(*leaves)
    return [loss.detach(), *torch.autograd.grad(loss, leaves)]


def _error(value: Tensor, exact: Tensor) -> float:
    return float((value.double() - exact).norm() / exact.norm())


def _milliseconds(trial: Trial) -> list[float]:
    """Median times of ours and torch's, run in turn."""
    wait = torch.cuda.synchronize if trial.inputs[0].is_cuda else lambda: None
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + _SECONDS_PER_TRIAL
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for loss_of, record in zip((trial.ours, trial.torchs), times, strict=True):
            wait()
            start = time.perf_counter()
            _step(loss_of, trial.inputs)
            wait()
            record.append(time.perf_counter() - start)
    return [1e3 * statistics.median(record) for record in times]


def _run(trial: Trial) -> bool:
    dtype = trial.inputs[0].dtype
    exact = _step(trial.torchs, [x.double() for x in trial.inputs])
    loss_error, *grad_errors = map(_error, _step(trial.ours, trial.inputs), exact)
    _, *torch_errors = map(_error, _step(trial.torchs, trial.inputs), exact)
    allowed = _GRADIENT_TOLERANCE[dtype]
    loss_allowed = allowed if trial.rounds_inside else _LOSS_TOLERANCE
    right = loss_error <= loss_allowed and all(
        error <= max(allowed, 2 * theirs * (trial.rounds_inside and dtype != torch.float32))
        for error, theirs in zip(grad_errors, torch_errors, strict=True)
    )
    grad_error, torch_error = max(grad_errors), max(torch_errors)
    ours, torchs = _milliseconds(trial)
    _print_row(
        trial.name,
        str(dtype).removeprefix("torch."),
        *(f"{error:.1e}" for error in (loss_error, grad_error, torch_error)),
        *(f"{ours:.2f}", f"{torchs:.2f}", f"{torchs / ours:.1f}x"),
        "ok" if right else "MISMATCH",
    )
    return right


def _run_alignment(make: Maker, backend: str, *sizes: int) -> bool:
    """torch has no aligner, so the reference gives the path. The error is that of its scores."""
    batch, frames, classes, size = sizes
    name = f"forced_align B={batch} T={frames} V={classes} L={size}"
    if backend == "cuda" and (reason := backends.why_unavailable("triton", torch.device("cuda"))):
        print(f"{name} needs Triton, and is left out: {reason}")
        return True
    x, targets = make.normal(batch, frames, classes), make.labels(classes, batch, size)
    labels = (targets, make.lengths(batch, frames), make.lengths(batch, size))
    with fastctc.use_backend("reference"):
        exact = fastctc.forced_align(x.cpu().double(), *labels, from_logits=True)
    times = []
    for _ in range(3):  # each call waits for a GPU
        start = time.perf_counter()
        path, scores = fastctc.forced_align(x, *labels, from_logits=True)
        times.append(1e3 * (time.perf_counter() - start))
    error = _error(scores.cpu(), exact[1])
    right = torch.equal(path.cpu(), exact[0]) and error <= _LOSS_TOLERANCE
    cells = (str(x.dtype).removeprefix("torch."), f"{error:.1e}", "", "")
    _print_row(
        name, *cells, f"{statistics.median(times):.2f}", "", "", "ok" if right else "MISMATCH"
    )
    return right


def _print_row(name: str, *cells: str) -> None:
    print(f"{name:<50}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


def _version(*distributions: str) -> str:
    for name in distributions:
        try:
            return importlib.metadata.version(name)
        except importlib.metadata.PackageNotFoundError:
            continue
    return "not installed"


def _describe(device: torch.device) -> None:
    triton = _version("triton", "triton-rocm", "pytorch-triton", "pytorch-triton-rocm")
    print(
        f"fastctc {fastctc.__version__}, Python {platform.python_version()}, "
        f"torch {torch.__version__}, Triton {triton}"
    )
    gpu = f"{torch.cuda.get_device_name(device)}; " if device.type == "cuda" else ""
    print(f"device: {device} ({gpu}{platform.machine()}, {torch.get_num_threads()} threads)\n")
    for name in backends.NAMES:
        reason = backends.why_unavailable(name, torch.device("cpu") if name == "cpu" else device)
        if reason is None and name == "cpu":
            from fastctc.backends import cpu

            print(f"{name:<10} available ({cpu.kernels().name})")
        else:
            print(f"{name:<10} {'available' if reason is None else f'missing: {reason}'}")


def check() -> bool:
    """Prints the report, and returns whether every op ran and matched float64."""
    device = torch.device("cuda" if torch.cuda.is_available() else "cpu")
    try:
        _describe(device)
        backend = backends.choose(backends.requested_backend(), device, torch.float32)
        print(f"\nForward and backward on the {backend} backend. Errors are against float64.\n")
        _print_row("", "", "loss", "gradient", "torch's", "fastctc", "torch")
        _print_row("", "", "error", "error", "gradient", "ms", "ms", "speed-up")
        interpreted = backend == "triton" and device.type == "cpu"
        with fastctc.use_backend(backend):  # so that no other takes over unnoticed
            results = [_run(trial) for trial in trials(device, small=interpreted)]
            for dtype, sizes in _ALIGNMENTS.items():
                shape = (2, 9, 6, 3) if interpreted else sizes
                results.append(_run_alignment(Maker(device, dtype), backend, *shape))
    except (RuntimeError, ValueError) as error:
        print(f"\nFAILED: {error}")
        return False
    print("\nAll results match." if all(results) else "\nFAILED: results differ from float64.")
    return all(results)
