"""Loads and stores of a strip of a sample's channels, with the masks that they need."""

import triton
import triton.language as tl

from fastctc.kernels.conv.arithmetic import address, widen


@triton.jit
def place_of(
    b: tl.tensor,
    c: tl.tensor,
    frames: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    origin: tl.tensor = 0,
) -> tl.tuple:
    """A strip of a sample, whose frames are numbered from `origin` in its row. Channels past the
    last have no frames, so a mask is one comparison."""
    return b, c, frames, time, tl.where(c < width, frames, 0), tl.where(c < width, time, 0), origin


@triton.jit
def _at(rows: tl.tuple, place: tl.tuple, t: tl.tensor) -> tl.tensor:
    return address(rows, place[0], t + place[6], place[1])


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
    return tl.load(_at(rows, place, t), mask=within(t, place[4]), other=0.0)


@triton.jit
def write(rows: tl.tuple, place: tl.tuple, t: tl.tensor, values: tl.tensor) -> None:
    """Only in the frames that count."""
    if rows is not None:
        tl.store(_at(rows, place, t), values, mask=within(t, place[4]))


@triton.jit
def clear(
    rows: tl.tuple, place: tl.tuple, end: tl.tensor, first: tl.tensor, COUNT: tl.constexpr
) -> None:
    """Writes zeros in the frames from `first` to `end` that do not count."""
    if rows is not None:
        for start in range(tl.maximum(first, place[2]), end, COUNT):
            t = start + tl.arange(0, COUNT)[:, None]
            tl.store(_at(rows, place, t), 0.0, mask=t < tl.minimum(place[5], end))


@triton.jit
def _in_state(place: tl.tuple, t: tl.tensor, left: tl.tensor) -> tl.tensor:
    return (t < 0) & (t >= -left) & (place[4] > 0)


@triton.jit
def read_state(state: tl.tuple, place: tl.tuple, t: tl.tensor, left: tl.tensor) -> tl.tensor:
    """Frames -left to -1 of a sample that has any of its own. All others are zero."""
    return widen(tl.load(_at(state, place, t + left), mask=_in_state(place, t, left), other=0.0))


@triton.jit
def write_state(
    state: tl.tuple, place: tl.tuple, t: tl.tensor, left: tl.tensor, values: tl.tensor
) -> None:
    if state is not None:
        tl.store(_at(state, place, t + left), values, mask=_in_state(place, t, left))


@triton.jit
def copy_length(
    copy: tl.tensor, lengths: tl.tensor, ragged: tl.tensor, b: tl.tensor, first: tl.tensor
) -> None:
    """The program that has a sample's first frame and channel does this."""
    copies = (ragged != 0) & (first == 0) & (tl.program_id(0) == 0)
    tl.store(copy + b, tl.load(lengths + b, mask=copies), mask=copies)
