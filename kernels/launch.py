"""The one place where a Triton kernel is started."""

from collections.abc import Callable
from typing import Any

import torch
import triton

from fastctc.backends.interface import KernelLoadError

# Triton reads this when a kernel is defined, so it is fixed once these modules are imported.
INTERPRETED = bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
    """Runs `kernel` on the device of its first argument, and on that device's current stream.
    With an empty grid, the kernel is only compiled and loaded."""
    settings = options_for(settings, rocm=bool(torch.version.hip))
    if not INTERPRETED:
        with torch.cuda.device(args[0].get_device()):
            try:
                kernel[grid](*args, **settings)
            except Exception as error:
                if _is_unloadable(error, lambda: kernel.warmup(*args, grid=grid, **settings)[grid]):
                    cause = f"{type(error).__name__}: {str(error).strip()[-500:]}"
                    failure = f"Triton cannot compile or load {kernel.__name__} ({cause})"
                    raise KernelLoadError(failure) from error
                raise
    elif 0 not in grid:
        import numpy

        with numpy.errstate(all="ignore"):  # masked lanes compute on anything
            kernel[grid](*args, **settings)


def options_for(settings: dict[str, Any], rocm: bool) -> dict[str, Any]:
    """Changes `settings` into the keywords of a launch."""
    settings["enable_fp_fusion"] = True  # which Triton 3.10 no longer assumes
    if rocm:
        settings.pop("maxnreg", None)  # there is no such option
    return settings


def _is_unloadable(error: Exception, load: Callable[[], object]) -> bool:
    """Triton raises all kinds of errors at every step, so the steps before the launch are tried
    again by themselves."""
    exhausted = isinstance(error, MemoryError) or "out of memory" in str(error)
    if exhausted or torch.cuda.is_current_stream_capturing():
        return False
    torch.cuda.synchronize()  # raises an earlier kernel's fault, after which nothing loads
    try:
        load()
    except Exception:
        return True
    return isinstance(error, triton.OutOfResources)


def block_size(count: int, low: int, high: int) -> int:
    """The power of two that covers `count`, kept between `low` and `high`."""
    return min(max(1 << (count - 1).bit_length(), low), high)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
