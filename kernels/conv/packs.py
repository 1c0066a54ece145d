"""Loads and stores for kernels whose threads lie along time.

A block is channels by packs. A pack is PACK frames of one channel, which one thread holds, and a
block's packs lie end to end from frame `start` on. In a tensor with adjacent frames, ALIGNMENT of
them can be accessed at once. Where that is a whole pack, nothing moves between threads.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc.kernels.conv.arithmetic import Rows, address, strides_of
from fastctc.kernels.conv.frames import split_steps
from fastctc.kernels.conv.memory import within


def as_state(state: Tensor | None) -> Rows | None:
    """`as_rows` in its marked form, but a channel stride of 1 is passed as 0, which `strides_of`
    also reads as 1. If Triton saw adjacent channels, it would lay its threads along them."""
    if state is None:
        return None
    stride_b, stride_t, stride_c = (2 * stride - 1 for stride in state.stride())
    return state, stride_b, stride_t, 0 if stride_c == 1 else stride_c, 1


@triton.jit
def aligned(count: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Unchanged, as it is a multiple of ALIGNMENT. The compiler then knows that too."""
    return count // ALIGNMENT * ALIGNMENT


@triton.jit
def _exists(t: tl.tensor, place: tl.tuple, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Triton 3.9 forgets that the frames' count is aligned, and would split every access."""
    return within(t, aligned(place[4], ALIGNMENT))


@triton.jit
def _along_time(
    rows: tl.tuple, place: tl.tuple, t: tl.tensor, ALIGNMENT: tl.constexpr
) -> tl.tensor:
    """`address`, for a tensor with adjacent frames."""
    stride_b, _, stride_c = strides_of(rows)
    row = place[0] * aligned(stride_b, ALIGNMENT) + place[1] * aligned(stride_c, ALIGNMENT)
    return rows[0] + row + t


@triton.jit
def read_packs(
    rows: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    COUNT: tl.constexpr,
    PACK: tl.constexpr,
    PACKS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tuple:
    """The first COUNT frames of each pack, which are zero if they do not exist.

    Adjacent frames come in pieces that are as long as one load. Triton would spread a longer piece
    over several threads, and gather it through shared memory, as it does for any other layout.
    """
    ADJACENT: tl.constexpr = len(rows) == 6  # see `as_steps`
    PIECE: tl.constexpr = ALIGNMENT if ADJACENT and ALIGNMENT < COUNT else COUNT
    index = tl.arange(0, PACKS * PIECE)[None, :]
    first = start + index // PIECE * PACK + index % PIECE
    frames: tl.tuple = ()
    for offset in tl.static_range(0, COUNT, PIECE):
        if ADJACENT:
            at = _along_time(rows, place, first, ALIGNMENT) + offset
        else:
            at = address(rows, place[0], first + offset, place[1])
        block = tl.load(at, mask=_exists(first + offset, place, ALIGNMENT), other=0.0)
        frames += split_steps(tl.reshape(block, (block.shape[0], PACKS, PIECE)))
    return frames


@triton.jit
def _interleave(frames: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """A block with every STRIDE-th frame of each pack, from the FIRST on."""
    if len(frames) == STRIDE:
        block = frames[FIRST]
    else:
        even = _interleave(frames, FIRST, 2 * STRIDE)
        odd = _interleave(frames, FIRST + STRIDE, 2 * STRIDE)
        block = tl.interleave(even, odd)
    return block


@triton.jit
def write_packs(
    rows: tl.tuple, place: tl.tuple, start: tl.tensor, frames: tl.tuple, ALIGNMENT: tl.constexpr
) -> None:
    """To a tensor with adjacent frames. It is one block, so that narrow stores coalesce too."""
    if rows is not None:
        block = _interleave(frames, 0, 1)
        t = start + tl.arange(0, block.shape[1])[None, :]
        tl.store(_along_time(rows, place, t, ALIGNMENT), block, mask=_exists(t, place, ALIGNMENT))
