"""What the kernels over vocabulary-wide rows are made of.

A row can start at any offset (V = 50,002, say), where Triton would load one element at a time. So a
row is cut into a body that starts and ends on a multiple of 8 elements, and two short edges. A
program takes a tile of several narrow rows, or one wide row; what a row has one of is a column.
"""

import functools

import triton
import triton.language as tl
from torch import Tensor

from fastctc.kernels.launch import block_size

_TILE = 4096  # elements that a program holds at a time
_WARPS = 8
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
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero 1 - e would cancel, so a minimax fit takes over there."""
    size, s = tl.abs(x), x * x
    e = tl.exp(-2 * size)
    far = (1 - e) / (1 + e)
    near = x + x * s * (((0.017241486 * s - 0.053045492) * s + 0.133258789) * s - 0.333331439)
    return tl.where(size < 0.5, near, tl.where(x < 0, -far, far))


@triton.jit
def transform(
    x: tl.tensor, scale: tl.tensor, softcap: tl.tensor, SCALED: tl.constexpr, CAPPED: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """z and dz/dx. Adding zero rounds a product at once: fused into the later z - top, it would
    miss top itself."""
    if CAPPED:
        t = _tanh(x * (scale / softcap))
        z, slope = t * softcap + 0.0, (1 - t * t) * scale
    elif SCALED:
        z, slope = x * scale + 0.0, tl.zeros_like(x) + scale
    else:
        z, slope = x, tl.full(x.shape, 1, tl.float32)
    return z, slope


@triton.jit
def weights_at(class_weight: tl.tensor, v: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if class_weight is None:
        w = tl.full(mask.shape, 1, tl.float32)
    else:
        w = tl.load(class_weight + v, mask=mask, other=1.0)
    return w


@functools.lru_cache(256)
def _tile(width: int) -> dict[str, int]:
    block = block_size(width, 32, _TILE)
    # At least 8 elements to a thread: in a smaller tile, threads may share elements, and one could
    # overwrite an element in place before another has read it.
    return {"ROWS": min(_TILE // block, 64), "BLOCK": block, "num_warps": _WARPS}


def tiling(batch: int, time: int, width: int) -> tuple[tuple[int], dict[str, int]]:
    tile = _tile(width)
    return (-(-batch * time // tile["ROWS"]),), tile


def step_of(upstream: Tensor | None) -> int:
    return upstream.stride(0) if upstream is not None and upstream.dim() else 0


def in_step(x: Tensor, grad: Tensor) -> bool:
    """Whether the rows of both are contiguous and start at the same offsets mod 8, so that a cut
    which follows grad's rows suits those of x too."""
    (x_b, x_t, x_v), (grad_b, grad_t, grad_v) = x.stride(), grad.stride()
    apart = ((x_b - grad_b) % 8 and x.shape[0] > 1) or ((x_t - grad_t) % 8 and x.shape[1] > 1)
    return x_v == grad_v == 1 and not apart
