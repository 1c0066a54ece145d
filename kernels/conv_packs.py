"""Loads and stores for tensors whose frames are adjacent in memory.

A pack is the frames of one channel that take 16 bytes. `t` has the first frame of a pack for each
row of the block, and those packs lie end to end from `start` on. Memory is accessed in blocks of
frames by channels, so that Triton coalesces any layout. Where the frames are adjacent and aligned,
each thread gets exactly its own pack, and taking the block apart costs nothing.
"""

import triton
import triton.language as tl

from fastctc.kernels.conv_frames import split_steps
from fastctc.kernels.conv_io import within
from fastctc.kernels.conv_math import address, strides_of


@triton.jit
def aligned(count: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    """Unchanged, as it is a multiple of ALIGNMENT. The compiler then knows that too."""
    return count // ALIGNMENT * ALIGNMENT


@triton.jit
def _at(rows: tl.tuple, place: tl.tuple, t: tl.tensor, ALIGNMENT: tl.constexpr) -> tl.tensor:
    b, c = place[0], place[1]
    if len(rows) == 6:  # see `as_steps`
        stride_b, _, stride_c = strides_of(rows)
        at = rows[0] + b * aligned(stride_b, ALIGNMENT) + c * aligned(stride_c, ALIGNMENT) + t
    else:
        at = address(rows, b, t, c)
    return at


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
    """The first COUNT frames of each of the PACKS packs. Zero in the frames that do not exist."""
    index = tl.arange(0, PACKS * COUNT)[:, None]
    t = start + index // COUNT * PACK + index % COUNT
    block = tl.load(_at(rows, place, t, ALIGNMENT), mask=within(t, place[4]), other=0.0)
    packs = tl.reshape(block, (PACKS, COUNT, block.shape[1]))
    return split_steps(tl.permute(packs, (0, 2, 1)))


@triton.jit
def _interleave(frames: tl.tuple, FIRST: tl.constexpr, STRIDE: tl.constexpr) -> tl.tensor:
    """Every STRIDE-th frame from the FIRST on, along a new last dimension."""
    if len(frames) == STRIDE:
        block = frames[FIRST][:, :, None]
    else:
        even = _interleave(frames, FIRST, 2 * STRIDE)
        odd = _interleave(frames, FIRST + STRIDE, 2 * STRIDE)
        block = tl.reshape(tl.join(even, odd), (even.shape[0], even.shape[1], 2 * even.shape[2]))
    return block


@triton.jit
def write_packs(
    rows: tl.tuple, place: tl.tuple, start: tl.tensor, frames: tl.tuple, ALIGNMENT: tl.constexpr
) -> None:
    """Only in the frames that exist."""
    if rows is not None:
        packs = tl.permute(_interleave(frames, 0, 1), (0, 2, 1))
        block = tl.reshape(packs, (packs.shape[0] * packs.shape[1], packs.shape[2]))
        t = start + tl.arange(0, block.shape[0])[:, None]
        tl.store(_at(rows, place, t, ALIGNMENT), block, mask=within(t, place[4]))
