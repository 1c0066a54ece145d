"""What the kernels over vocabulary-wide rows are made of.

A row can start at any offset (V = 50,002, say), where Triton would load one element at a time. So a
row is cut into a body that starts and ends on a multiple of 8 elements, and two short edges. A
program takes a tile of several narrow rows, or one wide row; what a row has one of is a column.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from fastctc.kernels.common.launch import block_size

_TILE = 4096  # elements that a program holds at a time
_WARPS = 8
MOST_HELD = 128 << 10  # bytes of a row that may stay in registers, which are half of an SM's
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
def disguised(x: tl.tensor, zero: tl.tensor) -> tl.tensor:
    """x, in a form that the compiler cannot recognise. Otherwise it would keep the float32 values
    that it made of x before, which need more registers."""
    BITS: tl.constexpr = tl.int32 if x.dtype == tl.float32 else tl.int16
    return (x.to(BITS, bitcast=True) ^ zero.to(BITS)).to(x.dtype, bitcast=True)


@triton.jit
def by_pack(block: tl.tensor) -> tl.tensor:
    """(rows, packs, 8). A pack is in one or two threads, so reducing it needs no barrier."""
    return tl.reshape(block, (block.shape[0], block.shape[1] // 8, 8))


@triton.jit
def row_sum(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def weights_at(class_weight: tl.tensor, v: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if class_weight is None:
        w = tl.full(mask.shape, 1, tl.float32)
    else:
        w = tl.load(class_weight + v, mask=mask, other=1.0)
    return w


@functools.lru_cache(256)
def _tile(width: int, elements: int) -> dict[str, int]:
    block = block_size(width, 32, elements)
    # At least 8 elements to a thread: in a smaller tile, threads may share elements, and one could
    # overwrite an element in place before another has read it.
    return {"ROWS": min(elements // block, 64), "BLOCK": block, "num_warps": _WARPS}


def tiling(
    batch: int, time: int, width: int, elements: int = _TILE
) -> tuple[tuple[int], dict[str, int]]:
    """The grid and the settings for a kernel whose programs each take some whole rows."""
    tile = _tile(width, elements)
    return (-(-batch * time // tile["ROWS"]),), tile


def step_of(upstream: Tensor | None) -> int:
    """Its stride, or 0 if one number serves for all."""
    return upstream.stride(0) if upstream is not None and upstream.dim() else 0


def in_step(x: Tensor, grad: Tensor) -> bool:
    """Whether the rows of both are contiguous and start at the same offsets mod 8, so that a cut
    which follows grad's rows suits those of x too."""
    x_b, x_t, x_v = x.stride()
    grad_b, grad_t, grad_v = grad.stride()
    apart = ((x_b - grad_b) % 8 and x.shape[0] > 1) or ((x_t - grad_t) % 8 and x.shape[1] > 1)
    return x_v == grad_v == 1 and not apart
