"""The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient.

    stats = (m, s) with m = max x and s = log sum exp(x - m)
    grad  = g * (exp(x - m - s) - posterior), the posterior being zero outside a few columns

Both are bound by memory: the first reads each element once, the second reads and writes it once.

A row can start at any offset (V = 50,002, say), where Triton would load one element at a time. So a
row is cut into a body that starts and ends on a multiple of 8 elements, and two short edges.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc.kernels.launch import block_size, ceil_div, launch

_TILE = 4096  # elements that a program holds at a time, from one row or several
_WARPS = 8
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
_VARYING = ["batch", "time", "stride_b", "stride_t"]


@triton.jit
def _locate(
    frames: tl.tensor, batch: tl.tensor, time: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows, as columns of a tile: their number, b, t, and whether they count."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    b, t = row // time, row % time
    return row, b, t, t < tl.load(frames + b, mask=b < batch, other=0)


@triton.jit
def _cut(start: tl.tensor, width: tl.tensor) -> tuple[tl.tensor, ...]:
    """The lengths of a row's head and body, and its edges' classes with their mask."""
    head = tl.minimum(-start & 7, width).to(tl.int32)
    body = (width - head) // 8 * 8
    j = tl.arange(0, 16)[None, :]
    edge = tl.where(j < 8, j, head + body + j - 8)
    return head, body, edge.to(tl.int64), edge < tl.where(j < 8, head, width)


@triton.jit
def _aligned(offset: tl.tensor, ALIGNED: tl.constexpr) -> tl.tensor:
    """The same offset, in a form that proves to the compiler that it is a multiple of 8."""
    if ALIGNED:
        offset = offset // 8 * 8
    return offset


@triton.jit
def _read(at: tl.tensor, mask: tl.tensor) -> tl.tensor:
    return tl.load(at, mask=mask, other=float("-inf")).to(tl.float32)


@triton.jit
def _sum_exp(gap: tl.tensor) -> tl.tensor:
    """Each row's sum, in float64. The maximum's term is counted apart: in float32 that 1 would
    swallow the small terms, which are all that the loss of a confident model is made of."""
    small = tl.sum(tl.where(gap == 0, 0.0, tl.exp(gap)), 1, keep_dims=True)
    return small.to(tl.float64) + tl.sum((gap == 0).to(tl.int32), 1, keep_dims=True)


@triton.jit(do_not_specialize=_VARYING)
def _stats_kernel(
    x: tl.tensor,
    frames: tl.tensor,
    stats: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t, live = _locate(frames, batch, time, ROWS)
    start = b * stride_b + t * stride_t
    head, body, edge, on_edge = _cut(start if ALIGNED else start * 0, width)
    values = _read(x + start + edge * stride_v, live & on_edge)
    # The lowest finite number keeps x - top from being -inf + inf. The sum catches NaN.
    top = tl.maximum(tl.max(values, 1, keep_dims=True), _LOWEST)
    total = _sum_exp(values - top)
    x_body = x + _aligned(start + head.to(tl.int64) * stride_v, ALIGNED)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        block = _read(x_body + v.to(tl.int64) * stride_v, live & (v < body))
        higher = tl.maximum(tl.max(block, 1, keep_dims=True), top)
        total = total * tl.exp(top - higher) + _sum_exp(block - higher)
        top = higher
    tl.store(stats + 2 * row, top, mask=live)
    tl.store(stats + 2 * row + 1, tl.log(total), mask=live)


@triton.jit
def _exp(at: tl.tensor, mask: tl.tensor, top: tl.tensor, DENSE: tl.constexpr) -> tl.tensor:
    """exp(x - top), or zero where masked."""
    return tl.exp(_read(at, mask) - top) if DENSE else tl.zeros(at.shape, tl.float32)


@triton.jit(do_not_specialize=[*_VARYING, "grad_b", "grad_t", "upstream_stride", "max_columns"])
def _gradient_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    stats: tl.tensor,
    frames: tl.tensor,
    scale: tl.tensor,
    upstream: tl.tensor,
    columns: tl.tensor,
    posterior: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    grad_b: tl.tensor,
    grad_t: tl.tensor,
    upstream_stride: tl.tensor,
    max_columns: tl.tensor,
    DENSE: tl.constexpr,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, b, t, live = _locate(frames, batch, time, ROWS)
    exists = b < batch
    outer = tl.load(upstream + b * upstream_stride, mask=live, other=0.0)
    inner = tl.load(scale + b, mask=live, other=0.0)
    live = live & (outer != 0) & (inner != 0)
    g = tl.where(live, outer * inner, 0.0)
    if stats is None:
        top, share = 0.0, 1.0
    else:
        top = tl.load(stats + 2 * row, mask=live, other=0.0)
        share = tl.exp(-tl.load(stats + 2 * row + 1, mask=live, other=0.0))

    source, target = b * stride_b + t * stride_t, b * grad_b + t * grad_t
    head, body, edge, on_edge = _cut(target, width)
    values = _exp(x + source + edge * stride_v, live & on_edge, top, DENSE)
    tl.store(grad + target + edge, values * (g * share), mask=exists & on_edge)
    x_body = x + _aligned(source + head.to(tl.int64) * stride_v, ALIGNED)
    grad_body = grad + _aligned(target + head, True)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        block = _exp(x_body + v.to(tl.int64) * stride_v, live & (v < body), top, DENSE)
        tl.store(grad_body + v, block * (g * share), mask=exists & (v < body))

    # The label columns are written again, by other threads, so that their difference is rounded
    # only once. A row whose factor is NaN is complete already, and has no posterior.
    tl.debug_barrier()
    for first in range(0, max_columns, COLUMNS):
        u = first + tl.arange(0, COLUMNS)[None, :]
        wanted = live & (g == g) & (u < max_columns)
        label = tl.load(columns + b * max_columns + u, mask=wanted, other=-1).to(tl.int64)
        softmax = _exp(x + source + label * stride_v, label >= 0, top, DENSE) * share
        occupancy = tl.load(posterior + row * max_columns + u, mask=label >= 0, other=0.0)
        tl.store(grad + target + label, (softmax - occupancy) * g, mask=label >= 0)


def _tiling(x: Tensor) -> tuple[tuple[int], dict[str, int]]:
    batch, time, width = x.shape
    block = block_size(width, 32, _TILE)
    rows = min(_TILE // block, 32)
    return (ceil_div(batch * time, rows),), {"ROWS": rows, "BLOCK": block, "num_warps": _WARPS}


def row_stats(x: Tensor, frames: Tensor, stats: Tensor) -> None:
    grid, tiling = _tiling(x)
    arguments = (x, frames, stats, *x.shape, *x.stride())
    launch(_stats_kernel, grid, *arguments, ALIGNED=x.stride(2) == 1, **tiling)


def row_gradient(
    x: Tensor,
    grad: Tensor,
    stats: Tensor | None,
    frames: Tensor,
    scale: Tensor,
    upstream: Tensor,
    columns: Tensor,
    posterior: Tensor,
    dense: bool,
) -> None:
    grid, tiling = _tiling(x)
    # The cut follows grad's rows. It suits those of x too if they start at the same offsets mod 8.
    in_step = all(x.shape[d] == 1 or (x.stride(d) - grad.stride(d)) % 8 == 0 for d in (0, 1))
    launch(
        _gradient_kernel,
        grid,
        *(x, grad, stats, frames, scale, upstream, columns, posterior),
        *(*x.shape, *x.stride(), *grad.stride()[:2]),
        upstream.stride(0) if upstream.dim() else 0,
        columns.shape[1],
        DENSE=dense,
        ALIGNED=x.stride(2) == 1 and in_step,
        COLUMNS=max(32, 256 // tiling["ROWS"]),
        **tiling,
    )
