"""The one place where a Triton kernel is started."""

from typing import Any

import torch
import triton

# Triton reads this when a kernel is defined, so it is fixed once these modules are imported.
INTERPRETED = bool(triton.knobs.runtime.interpret)


def launch(kernel: Any, grid: tuple[int, ...], *args: Any, **settings: Any) -> None:
    """Runs `kernel` on the device of its first argument, and on that device's current stream."""
    if 0 in grid:
        return
    if torch.version.hip:
        settings.pop("maxnreg", None)  # ROCm has no such option
    if INTERPRETED:
        import numpy

        with numpy.errstate(all="ignore"):  # masked lanes compute on anything
            kernel[grid](*args, **settings)
    else:
        with torch.cuda.device(args[0].get_device()):
            kernel[grid](*args, **settings)


def block_size(count: int, low: int, high: int) -> int:
    """The power of two that covers `count`, kept between `low` and `high`."""
    return min(max(1 << (count - 1).bit_length(), low), high)


def ceil_div(a: int, b: int) -> int:
    return -(-a // b)
