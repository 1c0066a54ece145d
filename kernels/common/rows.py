"""The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient.

    stats = (m, s) with m = max x and s = log sum exp(x - m)
    grad  = g * (exp(x - m - s) - posterior), the posterior being zero outside a few columns

Both are bound by memory: the first reads each element once, the second reads and writes it once.
Finding out whether a row is normalised takes one more read, just before the other.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.rows import DENSE_FRAMES, NORMALISED_WITHIN, RowGradient
from fastctc.kernels.common.launch import launch
from fastctc.kernels.common.row_math import exp, log1p
from fastctc.kernels.common.row_scan import rest_of, scan
from fastctc.kernels.common.row_tools import (
    VARYING,
    aligned,
    cut,
    in_step,
    locate,
    read,
    step_of,
    tiling,
)

_ALL = tl.constexpr(DENSE_FRAMES.index("all"))
_NORMALISED = tl.constexpr(DENSE_FRAMES.index("normalised"))
_NORMALISED_WITHIN = tl.constexpr(NORMALISED_WITHIN)


@triton.jit(do_not_specialize=[*VARYING, "width"])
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
    CONTIGUOUS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    live = t < tl.load(frames + b, mask=b < batch, other=0)
    start = b * stride_b + t * stride_t
    sums = scan(x, start, stride_v, width, live, CONTIGUOUS, BLOCK)
    tl.store(stats + 2 * row, sums.top, mask=live)
    tl.store(stats + 2 * row + 1, log1p(rest_of(sums)), mask=live)


@triton.jit
def _exp(at: tl.tensor, mask: tl.tensor, top: tl.tensor) -> tl.tensor:
    """exp(x - top), or zero where masked."""
    return exp(read(at, mask) - top)


# `dense_frames` follows from the caller's autograd graph, in which a CUDA graph capture may differ
# from its warm-up. So it makes no variants.
@triton.jit(
    do_not_specialize=[
        *VARYING,
        *("grad_b", "grad_t", "upstream_stride", "max_columns", "dense_frames"),
    ]
)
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
    dense_frames: tl.tensor,
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    live = t < tl.load(frames + b, mask=b < batch, other=0)
    exists = b < batch
    outer = tl.load(upstream + b * upstream_stride, mask=live, other=0.0)
    inner = tl.load(scale + b, mask=live, other=0.0)
    live = live & (outer != 0) & (inner != 0)
    g = tl.where(live, outer * inner, 0.0)
    if stats is None:
        top, share = 0.0, 1.0
        dense = live & (dense_frames == _ALL)
        if dense_frames == _NORMALISED:
            sums = scan(x, b * stride_b + t * stride_t, stride_v, width, live, ALIGNED, BLOCK)
            dense = tl.abs(exp(sums.top) * sums.total - 1) <= _NORMALISED_WITHIN
    else:
        top = tl.load(stats + 2 * row, mask=live, other=0.0)
        share = tl.exp(-tl.load(stats + 2 * row + 1, mask=live, other=0.0))
        dense = live

    source, target = b * stride_b + t * stride_t, b * grad_b + t * grad_t
    head, body, edge, on_edge = cut(target, width)
    values = _exp(x + source + edge * stride_v, dense & on_edge, top)
    tl.store(grad + target + edge, values * (g * share), mask=exists & on_edge)
    x_body = x + aligned(source + head.to(tl.int64) * stride_v, ALIGNED)
    grad_body = grad + aligned(target + head, True)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        block = _exp(x_body + v.to(tl.int64) * stride_v, dense & (v < body), top)
        tl.store(grad_body + v, block * (g * share), mask=exists & (v < body))

    # The label columns are written again, by other threads, so that their difference is rounded
    # only once. A row whose factor is NaN is complete already, and has no posterior.
    tl.debug_barrier()
    for first in range(0, max_columns, COLUMNS):
        u = first + tl.arange(0, COLUMNS)[None, :]
        wanted = live & (g == g) & (u < max_columns)
        label = tl.load(columns + b * max_columns + u, mask=wanted, other=-1).to(tl.int64)
        is_read = dense & (label >= 0) if stats is None else label >= 0
        softmax = _exp(x + source + label * stride_v, is_read, top) * share
        occupancy = tl.load(posterior + row * max_columns + u, mask=label >= 0, other=0.0)
        tl.store(grad + target + label, (softmax - occupancy) * g, mask=label >= 0)


def row_stats(x: Tensor, frames: Tensor, stats: Tensor) -> None:
    batch, time, width = x.shape
    stride_b, stride_t, stride_v = x.stride()
    # A fused head's label columns are as many as its longest target, so a range shares one variant.
    grid, tile = tiling(batch, time, 128 if width <= 512 else width)
    registers = 255 if width <= 512 else None  # or ptxas spills, to fit one more program on an SM
    launch(
        _stats_kernel,
        grid,
        x,
        frames,
        stats,
        batch,
        time,
        width,
        stride_b,
        stride_t,
        stride_v,
        CONTIGUOUS=stride_v == 1,
        maxnreg=registers,
        **tile,
    )


def row_gradient(problem: RowGradient) -> None:
    x = problem.x
    grad = problem.grad
    if problem.time_major:
        time, batch, width = x.shape
        stride_t, stride_b, stride_v = x.stride()
        grad_t, grad_b, _ = grad.stride()
    else:
        batch, time, width = x.shape
        stride_b, stride_t, stride_v = x.stride()
        grad_b, grad_t, _ = grad.stride()
    grid, tile = tiling(batch, time, width)
    registers = None
    if problem.stats is None:  # as in `row_stats`
        registers = 255 if width <= 2048 or stride_v != 1 else 128
    launch(
        _gradient_kernel,
        grid,
        x,
        grad,
        problem.stats,
        problem.frames,
        problem.scale,
        problem.upstream,
        problem.columns,
        problem.posterior,
        batch,
        time,
        width,
        stride_b,
        stride_t,
        stride_v,
        grad_b,
        grad_t,
        step_of(problem.upstream),
        problem.columns.shape[1],
        DENSE_FRAMES.index(problem.dense),
        ALIGNED=in_step(x, grad),
        COLUMNS=256 // tile["ROWS"] if tile["ROWS"] < 8 else 32,
        maxnreg=registers,
        **tile,
    )
