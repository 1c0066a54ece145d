"""What `fastctc check` prints."""

import importlib.metadata
import platform

import torch

import fastctc
from fastctc import backends
from fastctc._check.cases import Case, cases
from fastctc._check.runs import milliseconds, run_of
from fastctc._core.examples import Maker

_SECONDS_PER_CASE = 0.6


def _report(case: Case, device: torch.device) -> bool:
    """Prints the case's row. An error is the row's outcome, and the other rows still run."""
    dtype = str(case.dtype).removeprefix("torch.")
    try:
        run = run_of(case, Maker(device, case.dtype))
        *errors, verdict = run.errors(repeats=1)
        steps = [run.ours] if run.torchs is None else [run.ours, run.torchs]
        ours, *torchs = milliseconds(steps, device, _SECONDS_PER_CASE)
    except Exception as error:
        _print_row(case.label(), dtype, f"  FAILED: {type(error).__name__}: {error}")
        return False
    cells = ["" if error is None else f"{error:.1e}" for error in errors]
    beside = [f"{torchs[0]:.2f}", f"{torchs[0] / ours:.1f}x"] if torchs else ["", ""]
    _print_row(case.label(), dtype, *cells, f"{ours:.2f}", *beside, verdict)
    return verdict == "ok"


def _print_row(name: str, *cells: str) -> None:
    print(f"{name:<54}" + "".join(f"{cell:>9}" for cell in cells), flush=True)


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
    except (RuntimeError, ValueError) as error:
        print(f"\nFAILED: {error}")
        return False
    chosen = list(cases(device, tiny=backend == "triton" and device.type == "cpu"))
    if backend == "cuda" and (reason := backends.why_unavailable("triton", device)):
        print(f"\nforced_align needs Triton, and is left out: {reason}")
        chosen = [case for case in chosen if case.op != "forced_align"]
    print(f"\nForward and backward on the {backend} backend. Errors are against float64.\n")
    _print_row("", "", "result", "gradient", "torch's", "fastctc", "torch")
    _print_row("", "", "error", "error", "gradient", "ms", "ms", "speed-up")
    with fastctc.use_backend(backend):  # so that no other takes over unnoticed
        failures = sum(not _report(case, device) for case in chosen)
    print(f"\nFAILED: {failures} of {len(chosen)} rows." if failures else "\nAll results match.")
    return not failures
