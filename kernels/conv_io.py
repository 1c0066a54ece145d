"""Loads and stores of a strip of a sample's channels, with the masks that they need."""

import triton
import triton.language as tl

from fastctc.kernels.conv_math import address, widen


@triton.jit
def place_of(
    b: tl.tensor, c: tl.tensor, frames: tl.tensor, time: tl.tensor, width: tl.tensor
) -> tl.tuple:
    """A strip of a sample. Channels past the last have no frames, so a mask is one comparison."""
    return b, c, frames, time, tl.where(c < width, frames, 0), tl.where(c < width, time, 0)


@triton.jit
def within(t: tl.tensor, count: tl.tensor) -> tl.tensor:
    return t.to(tl.uint32) < count.to(tl.uint32)


@triton.jit
def parameter(values: tl.tensor, place: tl.tuple) -> tl.tensor:
    """Zero if it is absent. It is read for each tile: registers are too few to hold it."""
    return (
        0.0 if values is None else widen(tl.load(values + place[1], mask=place[5] > 0, other=0.0))
    )


@triton.jit
def read(rows: tl.tuple, place: tl.tuple, t: tl.tensor) -> tl.tensor:
    """Zero in the frames that do not count."""
    b, c, _, _, live, _ = place
    return tl.load(address(rows, b, t, c), mask=within(t, live), other=0.0)


@triton.jit
def write(rows: tl.tuple, place: tl.tuple, t: tl.tensor, values: tl.tensor) -> None:
    """Only in the frames that count."""
    b, c, _, _, live, _ = place
    tl.store(address(rows, b, t, c), values, mask=t < live)


@triton.jit
def clear(
    rows: tl.tuple, place: tl.tuple, end: tl.tensor, first: tl.tensor, COUNT: tl.constexpr
) -> None:
    """Writes zeros in the frames from `first` to `end` that do not count."""
    b, c, frames, _, _, existing = place
    for start in range(tl.maximum(first, frames), end, COUNT):
        t = start + tl.arange(0, COUNT)[:, None]
        tl.store(address(rows, b, t, c), 0.0, mask=t < tl.minimum(existing, end))
