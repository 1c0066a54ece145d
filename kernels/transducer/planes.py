"""The lattice's scratch memory, and its arcs.

A *plane* has a float64 for each of a sample's cells. Cell (t, u) is in column u of row
(t + u) mod T, so a diagonal is contiguous and the plane has no gaps. A sample's planes are beta,
alpha, and then the scores of each arc. Arc 2 i + 1 is the label with the i-th duration, and arc 2 i
the blank. Without durations, there are only arcs 0 and 1. An arc that is not allowed scores -inf.

A kernel takes the `durations` as a tuple, or None if there are none.
"""

import triton
import triton.language as tl

from fastctc.kernels.transducer.places import INF, Places, divide, places_at

BETA = tl.constexpr(0)
ALPHA = tl.constexpr(1)
FIRST_ARC = tl.constexpr(2)


def plane_count(durations: int) -> int:
    return int(FIRST_ARC.value) + 2 * max(durations, 1)


@triton.jit
def count_of(durations: tl.tuple) -> int:
    return 0 if durations is None else len(durations)


@triton.jit
def arc_count(durations: tl.tuple) -> tl.tensor:
    return 2 * tl.maximum(count_of(durations), 1)


@triton.jit
def frames_taken(durations: tl.tuple, arc: tl.tensor) -> tl.tensor:
    """By each arc. The labels that it takes are `arc % 2`."""
    frames = 1 - arc % 2
    if durations is not None:
        for index in tl.static_range(len(durations)):
            frames = tl.where(arc // 2 == index, durations[index], frames)
    return frames


@triton.jit
def plane_at(
    scratch: tl.tensor,
    sample: tl.tensor,
    plane: tl.tensor,
    durations: tl.tuple,
    time: tl.tensor,
    states: tl.tensor,
) -> tl.tensor:
    """`sample` is int64."""
    return scratch + (sample * (FIRST_ARC + arc_count(durations)) + plane) * time * states


@triton.jit
def row_of(diagonal: tl.tensor, time: tl.tensor, states: tl.tensor) -> tl.tensor:
    """The offset in a plane of the cells with this t + u."""
    return (diagonal.to(tl.int32) % time).to(tl.int64) * states


@triton.jit
def locate_in_plane(
    transcripts: tl.tuple, time: tl.tensor, states: tl.tensor, CELLS: tl.constexpr
) -> tuple[tl.tensor, Places]:
    """This program's cells, which are adjacent in a plane: their offsets there, as a row, and their
    places."""
    size = time.to(tl.int64) * states
    tiles = tl.cdiv(size, CELLS)
    sample = tl.program_id(0) // tiles
    offset = tl.program_id(0) % tiles * CELLS + tl.arange(0, CELLS)[None, :]
    row, state = divide(offset, states)
    frame = row - divide(state, time)[1]
    frame = tl.where(frame < 0, frame + time, frame)
    return offset, places_at(transcripts, sample, frame, state, offset < size, time, states)


@triton.jit
def log_sum_exp(x: tl.tensor) -> tl.tensor:
    """Of each column. NaN passes the maximum by, and the sum catches it."""
    top = tl.max(x, 0, keep_dims=True)
    top = tl.where(top > -INF, top, 0.0)
    return top + tl.log(tl.sum(tl.exp(x - top), 0, keep_dims=True))
