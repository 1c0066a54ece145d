"""Cross-entropy on the rows primitive; csrc/shared/tokens/arithmetic.h has the derivation.

Both kernels are bound by memory: the first reads a row once, the second reads and writes it once.
A token that does not count is never read.
"""

import triton
import triton.language as tl

from fastctc._primitives.tokens import TokenGradient, TokenProblem, TokenResults
from fastctc.kernels.common.launch import launch
from fastctc.kernels.common.row_math import transform
from fastctc.kernels.common.row_scan import scan
from fastctc.kernels.common.row_tools import (
    VARYING,
    aligned,
    cut,
    in_step,
    locate,
    read,
    step_of,
    tiling,
    weights_at,
)
from fastctc.kernels.tokens.arithmetic import (
    BY_TOKEN,
    NO_STATS,
    by_logit,
    loss_and_terms,
    read_token,
    store_stats,
    upstream_factor,
)


@triton.jit(do_not_specialize=[*VARYING, "ignore_index"], do_not_specialize_on_alignment=BY_TOKEN)
def _token_loss_kernel(
    x: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    token_weight: tl.tensor,
    class_weight: tl.tensor,
    loss_out: tl.tensor,
    weight_out: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    stats_upstream: tl.tensor,
    log_probs: tl.tensor,
    entropy: tl.tensor,
    argmax: tl.tensor,
    logsumexp: tl.tensor,
    mean_logit: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    ignore_index: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    SMOOTH: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    token = read_token(target, mask, token_weight, row, exists, ignore_index, width)
    start = b * stride_b + t * stride_t
    x_label = read(x + start + token.label * stride_v, token.live)
    label_weight = weights_at(class_weight, token.label, token.live)
    sums = scan(
        x, start, stride_v, width, token.live, CONTIGUOUS, BLOCK, scale, softcap, SCALED, CAPPED,
        SMOOTH, class_weight, stats_upstream is not None or argmax is not None,
    )  # fmt: skip

    z_label, label_slope = transform(x_label, scale, softcap, SCALED, CAPPED)
    loss, found = loss_and_terms(
        token,
        sums,
        z_label,
        label_slope,
        label_weight,
        stats_upstream,
        width,
        smoothing,
        z_loss,
        SMOOTH,
    )
    weight = tl.where(token.counts, tl.abs(token.weight) * label_weight, 0.0)
    label = tl.where(token.live, token.label, tl.where(token.counts, 0, -1))
    tl.store(loss_out + row, loss, mask=exists)
    tl.store(weight_out + row, weight, mask=exists)
    tl.store(labels + row, label, mask=exists)
    for k in tl.static_range(4):
        tl.store(terms + 4 * row + k, found[k], mask=exists)
    if argmax is not None:
        store_stats(log_probs, entropy, argmax, logsumexp, mean_logit, token, sums, z_label, width)


@triton.jit(
    do_not_specialize=[*VARYING, "grad_b", "grad_t", "upstream_stride"],
    do_not_specialize_on_alignment=BY_TOKEN,
)
def _token_gradient_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    labels: tl.tensor,
    terms: tl.tensor,
    class_weight: tl.tensor,
    upstream: tl.tensor,
    divisor: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    grad_b: tl.tensor,
    grad_t: tl.tensor,
    grad_v: tl.tensor,
    upstream_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    OF_STATS: tl.constexpr,
    ALIGNED: tl.constexpr,
    GRAD_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    label = tl.load(labels + row, mask=exists, other=-1).to(tl.int64)
    g = upstream_factor(upstream, upstream_stride, divisor, row, label >= 0)
    live = g != 0
    top = tl.load(terms + 4 * row, mask=live, other=0.0)
    dense = g * tl.load(terms + 4 * row + 1, mask=live, other=0.0)
    smooth = g * tl.load(terms + 4 * row + 2, mask=live, other=0.0)

    source, sink = b * stride_b + t * stride_t, b * grad_b + t * grad_t
    head, body, edge, on_edge = cut(sink, width)
    x_edge = read(x + source + edge * stride_v, live & on_edge)
    z_edge, edge_slope = transform(x_edge, scale, softcap, SCALED, CAPPED)
    edge_w = weights_at(class_weight, edge, live & on_edge)
    ends = by_logit(z_edge, top, dense, smooth, edge_w, OF_STATS)
    x_body = x + aligned(source + head.to(tl.int64) * stride_v, ALIGNED)
    grad_body = grad + aligned(sink + head.to(tl.int64) * grad_v, GRAD_ALIGNED)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (v < body)
        block = read(x_body + v.to(tl.int64) * stride_v, wanted)
        z, slope = transform(block, scale, softcap, SCALED, CAPPED)
        w = weights_at(class_weight, head + v, wanted)
        block = by_logit(z, top, dense, smooth, w, OF_STATS)
        block = tl.where(live, block * slope, 0.0)
        tl.store(grad_body + v.to(tl.int64) * grad_v, block, mask=exists & (v < body))

    # grad may be x, and the edges' tile is so small that several threads read each element. So all
    # have read before any writes; and the label's column is written last.
    tl.debug_barrier()
    ends = tl.where(live, ends * edge_slope, 0.0)
    tl.store(grad + sink + edge * grad_v, ends, mask=exists & on_edge)
    tl.debug_barrier()
    at_label = g * tl.load(terms + 4 * row + 3, mask=live, other=0.0)
    tl.store(grad + sink + label * grad_v, at_label, mask=live)


def _loss_registers(problem: TokenProblem) -> int | None:
    """Left alone, ptxas spills to fit more programs on an SM."""
    if problem.x.stride(2) != 1:  # each element then needs an address
        return 255
    has_stats = problem.stats is not None or problem.stats_upstream is not None
    options = problem.options
    if has_stats or (options.smoothing and (options.softcap or options.scale != 1)):
        return 128
    return None


def token_loss(problem: TokenProblem, out: TokenResults) -> None:
    tokens = problem.tokens
    options = problem.options
    batch, time, width = problem.x.shape
    stride_b, stride_t, stride_v = problem.x.stride()
    grid, tile = tiling(batch, time, width)
    launch(
        _token_loss_kernel,
        grid,
        problem.x,
        tokens.target,
        tokens.mask,
        tokens.token_weight,
        tokens.weight,
        out.loss,
        out.weight,
        out.labels,
        out.terms,
        problem.stats_upstream,
        *(problem.stats or NO_STATS),
        batch,
        time,
        width,
        stride_b,
        stride_t,
        stride_v,
        problem.ignore_index,
        options.scale,
        options.softcap,
        options.smoothing,
        options.z_loss,
        SCALED=options.scale != 1,
        CAPPED=options.softcap != 0,
        SMOOTH=options.smoothing != 0,
        CONTIGUOUS=stride_v == 1,
        maxnreg=_loss_registers(problem),
        **tile,
    )


def token_gradient(problem: TokenGradient) -> None:
    options = problem.options
    batch, time, width = problem.x.shape
    grid, tile = tiling(batch, time, width)
    launch(
        _token_gradient_kernel,
        grid,
        problem.x,
        problem.grad,
        problem.labels,
        problem.terms,
        problem.class_weight,
        problem.upstream,
        problem.divisor,
        batch,
        time,
        width,
        *problem.x.stride(),
        *problem.grad.stride(),
        step_of(problem.upstream),
        options.scale,
        options.softcap,
        SCALED=options.scale != 1,
        CAPPED=options.softcap != 0,
        OF_STATS=problem.of_stats,
        ALIGNED=in_step(problem.x, problem.grad),
        GRAD_ALIGNED=problem.grad.stride(2) == 1,
        **tile,
    )
