"""Where a cell is, and its fields. _primitives/cells.py says what those are.

A kernel takes the `Transcripts` as one plain tuple, which is what Triton wants.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastctc._primitives import cells
from fastctc.kernels.common.launch import block_size

BLANK = tl.constexpr(cells.BLANK)
LABEL = tl.constexpr(cells.LABEL)
TOP = tl.constexpr(cells.TOP)
REST = tl.constexpr(cells.REST)
TOKEN_FIELDS = tl.constexpr(cells.TOKEN_FIELDS)
INF = tl.constexpr(float("inf"))


class Extent(NamedTuple):
    """A sample's entries in the `Transcripts`."""

    frames: tl.tensor
    size: tl.tensor


class Places(NamedTuple):
    """Of a tile's cells."""

    cell: tl.tensor  # int64, as are the next three
    sample: tl.tensor
    frame: tl.tensor
    state: tl.tensor
    counts: tl.tensor
    label: tl.tensor  # -1 if there is none


@triton.jit
def divide(dividend: tl.tensor, divisor: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The quotient and the remainder of int64 numbers from 0 to 2^50, by a scalar.

    Triton repeats this for each layout that a row's numbers take. An integer division would each
    time bring a branch and a subroutine, and keep dozens of registers.
    """
    inverse = 1.0 / divisor.to(tl.float64)
    quotient = ((dividend.to(tl.float64) + 0.5) * inverse).to(tl.int64)
    return quotient, dividend - quotient * divisor


@triton.jit
def extent_of(transcripts: tl.tuple, sample: tl.tensor) -> Extent:
    return Extent(tl.load(transcripts[0] + sample), tl.load(transcripts[1] + sample))


@triton.jit
def places_at(
    transcripts: tl.tuple,
    sample: tl.tensor,
    frame: tl.tensor,
    state: tl.tensor,
    exists: tl.tensor,
    time: tl.tensor,
    states: tl.tensor,
) -> Places:
    """`sample` must be in the batch, even where no cell `exists`."""
    frames, size = extent_of(transcripts, sample)
    counts = exists & (frame < frames) & (state <= size)
    has_label = counts & (state < size)
    label = tl.load(transcripts[2] + sample * states + state, mask=has_label, other=-1)
    cell = (sample * time + frame) * states + state
    return Places(cell, sample, frame, state, counts, label)


@triton.jit
def locate_rows(
    cells: tl.tensor,
    count: tl.tensor,
    transcripts: tl.tuple,
    time: tl.tensor,
    states: tl.tensor,
    ROWS: tl.constexpr,
) -> tuple[tl.tensor, Places]:
    """This program's rows out of `count`, as a column, and their places. Without `cells`, every
    cell has a row."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    cell = tl.minimum(row, count - 1)
    if cells is not None:
        cell = tl.load(cells + cell)
    frame_in_batch, state = divide(cell, states)
    sample, frame = divide(frame_in_batch, time)
    return row, places_at(transcripts, sample, frame, state, row < count, time, states)


@triton.jit
def fields_of(scores: tl.tensor, places: Places, durations: tl.tensor) -> tl.tensor:
    """The address of each cell's scores, or of its terms."""
    return scores + places.cell * (TOKEN_FIELDS + durations)


def duration_block(durations: int) -> int:
    """The size of a tile's dimension for that many durations, which is 1 if there are none."""
    return block_size(durations, 1, cells.MAX_DURATIONS)
