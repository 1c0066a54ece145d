"""`fastctc check`: what is installed, whether its results are right, and how fast it is."""

import importlib.metadata
import platform
import statistics
import time
from collections.abc import Callable
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from fastctc import backends

_SECONDS_PER_TRIAL = 1.5
_LOSS_TOLERANCE = 1e-5
# Relative L2 error. Half precision is allowed its rounding.
_GRADIENT_TOLERANCE = {torch.float32: 1e-5, torch.bfloat16: 2.0**-7}


class Trial(NamedTuple):
    name: str
    x: Tensor
    ours: Callable[[Tensor], Tensor]
    torchs: Callable[[Tensor], Tensor]


def _ctc_trial(
    batch: int, frames: int, width: int, size: int, dtype: torch.dtype, device: torch.device
) -> Trial:
    generator = torch.Generator().manual_seed(0)
    x = torch.randn(frames, batch, width, generator=generator).to(device, dtype)
    targets = torch.randint(1, width, (batch, size), generator=generator).to(device)
    rest = (targets, frames - torch.arange(batch), size - torch.arange(batch))
    return Trial(
        f"ctc_loss B={batch} T={frames} V={width} L={size}",
        x,
        lambda x: fastctc.ctc_loss(x, *rest, from_logits=True),
        lambda x: F.ctc_loss(x.log_softmax(-1, torch.promote_types(x.dtype, torch.float32)), *rest),
    )


def _trials(device: torch.device, small: bool) -> list[Trial]:
    shapes = [(2, 30, 32, 8)] if small else [(16, 750, 32, 200), (8, 200, 5002, 50)]
    return [_ctc_trial(*shape, dtype, device) for shape in shapes for dtype in _GRADIENT_TOLERANCE]


def _step(loss_of: Callable[[Tensor], Tensor], x: Tensor) -> tuple[Tensor, Tensor]:
    x = x.detach().requires_grad_()
    loss = loss_of(x)
    return loss.detach(), torch.autograd.grad(loss, x)[0]


def _error(value: Tensor, exact: Tensor) -> float:
    return float((value.double() - exact).norm() / exact.norm())


def _milliseconds(trial: Trial) -> list[float]:
    """Median times of ours and torch's, run in turn."""
    wait = torch.cuda.synchronize if trial.x.is_cuda else lambda: None
    times: tuple[list[float], list[float]] = ([], [])
    deadline = time.perf_counter() + _SECONDS_PER_TRIAL
    while len(times[0]) < 3 or time.perf_counter() < deadline:
        for loss_of, record in zip((trial.ours, trial.torchs), times, strict=True):
            wait()
            start = time.perf_counter()
            _step(loss_of, trial.x)
            wait()
            record.append(time.perf_counter() - start)
    return [1e3 * statistics.median(record) for record in times]


def _run(trial: Trial) -> bool:
    exact_loss, exact_grad = _step(trial.torchs, trial.x.double())
    loss, grad = _step(trial.ours, trial.x)
    loss_error, grad_error = _error(loss, exact_loss), _error(grad, exact_grad)
    torch_error = _error(_step(trial.torchs, trial.x)[1], exact_grad)
    right = loss_error <= _LOSS_TOLERANCE and grad_error <= _GRADIENT_TOLERANCE[trial.x.dtype]
    ours, torchs = _milliseconds(trial)
    _print_row(
        trial.name,
        str(trial.x.dtype).removeprefix("torch."),
        *(f"{error:.1e}" for error in (loss_error, grad_error, torch_error)),
        *(f"{ours:.2f}", f"{torchs:.2f}", f"{torchs / ours:.1f}x"),
        "ok" if right else "MISMATCH",
    )
    return right


def _print_row(name: str, *cells: str) -> None:
    print(f"{name:<32}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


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
        results = [_run(trial) for trial in _trials(device, small=interpreted)]
    except (RuntimeError, ValueError) as error:
        print(f"\nFAILED: {error}")
        return False
    print("\nAll results match." if all(results) else "\nFAILED: results differ from float64.")
    return all(results)
