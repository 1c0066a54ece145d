"""What the kernels over vocabulary-wide rows are made of.

A row can start at any offset (V = 50,002, say), where Triton would load one element at a time. So a
row is cut into a body that starts and ends on a multiple of 8 elements, and two short edges. A
program takes a tile of several narrow rows, or one wide row; what a row has one of is a column.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc.kernels.launch import block_size, ceil_div

_TILE = 4096  # elements that a program holds at a time
_WARPS = 8
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
VARYING = ["batch", "time", "stride_b", "stride_t"]


@triton.jit
def locate(time: tl.tensor, ROWS: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's rows: their number, b and t."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    return row, row // time, row % time


@triton.jit
def cut(start: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """The lengths of a row's head and body, and its edges' classes with their mask."""
    head = tl.minimum(-start & 7, width).to(tl.int32)
    body = (width - head) // 8 * 8
    j = tl.arange(0, 16)[None, :]
    edge = tl.where(j < 8, j, head + body + j - 8)
    return head, body, edge.to(tl.int64), edge < tl.where(j < 8, head, width)


@triton.jit
def aligned(offset: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The same offset, in a form that proves to the compiler that it is a multiple of 8."""
    if ALIGNED:
        offset = offset // 8 * 8
    return offset


@triton.jit
def read(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=float("-inf")).to(tl.float32)


@triton.jit
def by_pack(block: tl.tensor) -> tl.tensor:
    """(rows, packs, 8). A pack is in one or two threads, so reducing it needs no barrier."""
    return tl.reshape(block, (block.shape[0], block.shape[1] // 8, 8))


@triton.jit
def start_sums(ROWS: tl.constexpr, BLOCK: tl.constexpr) -> tuple[tl.tensor, ...]:
    """For each place of a pack in the tile, the maximum `tops`, and sum exp(x - top) as `ones` plus
    `rests`. The maximum's term is counted apart: in float32 that 1 would swallow the small terms,
    which are all that the loss of a confident model is made of.

    The lowest finite number keeps x - top from being -inf + inf. `rests` catches NaN.
    """
    zeros = tl.zeros((ROWS, BLOCK // 8), tl.float32)
    return zeros + _LOWEST, zeros, zeros


@triton.jit
def add_to_sums(
    tops: tl.tensor, ones: tl.tensor, rests: tl.tensor, block: tl.tensor
) -> tuple[tl.tensor, ...]:
    packs = by_pack(block)
    higher = tl.maximum(tl.max(packs, 2), tops)
    gap, same = packs - higher[:, :, None], higher == tops
    rests = tl.where(same, rests, (rests + ones) * tl.exp(tops - higher))
    rests += tl.sum(tl.where(gap == 0, 0.0, tl.exp(gap)), 2)
    return higher, tl.where(same, ones, 0.0) + tl.sum(tl.where(gap == 0, 1.0, 0.0), 2), rests


@triton.jit
def merge_sums(tops: tl.tensor, ones: tl.tensor, rests: tl.tensor) -> tuple[tl.tensor, ...]:
    """Each row's maximum, and its sum in float64."""
    top = tl.max(tops, 1, keep_dims=True)
    rests = tl.where(tops == top, rests, (rests + ones) * tl.exp(tops - top))
    one = tl.sum(tl.where(tops == top, ones, 0.0), 1, keep_dims=True)
    return top, one.to(tl.float64) + tl.sum(rests, 1, keep_dims=True).to(tl.float64)


@triton.jit
def add_edges(top: tl.tensor, total: tl.tensor, edges: tl.tensor) -> tuple[tl.tensor, ...]:
    higher = tl.maximum(tl.max(edges, 1, keep_dims=True), top)
    gap = edges - higher
    terms = tl.where(gap == 0, 1.0, tl.exp(gap)).to(tl.float64)
    return higher, total * tl.exp(top - higher) + tl.sum(terms, 1, keep_dims=True)


def tiling(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    batch, time, width = x.shape
    block = block_size(width, 32, _TILE)
    # At least 8 elements to a thread: in a smaller tile, threads may share elements, and one could
    # overwrite an element in place before another has read it.
    rows = min(_TILE // block, 64)
    return (ceil_div(batch * time, rows),), {"ROWS": rows, "BLOCK": block, "num_warps": _WARPS}


def in_step(x: Tensor, grad: Tensor) -> bool:
    """Whether the rows of both are contiguous and start at the same offsets mod 8, so that a cut
    which follows grad's rows suits those of x too."""
    offsets = all(x.shape[d] == 1 or (x.stride(d) - grad.stride(d)) % 8 == 0 for d in (0, 1))
    return offsets and x.stride(2) == grad.stride(2) == 1
