"""Cross-entropy on the rows primitive; csrc/token.h has the derivation.

Both kernels are bound by memory: the first reads a row once, the second reads and writes it once.
A token that does not count is never read.
"""

import triton
import triton.language as tl

from fastctc._primitives.tokens import TokenGradient, TokenProblem, TokenResults, TokenStats
from fastctc.kernels.launch import launch
from fastctc.kernels.row_math import DEEPEST, exp, log1p, transform
from fastctc.kernels.row_scan import scan
from fastctc.kernels.row_tools import (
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

# A chunk's part of these starts anywhere, depending on how many rows count. A graph capture would
# meet variants of the kernels that its warm-up had not loaded.
_BY_TOKEN = ["target", "mask", "token_weight", "loss_out", "weight_out", "labels", "terms"]
_BY_TOKEN += ["pulls", *TokenStats._fields]
_NO_STATS = (None,) * len(TokenStats._fields)


@triton.jit(do_not_specialize=[*VARYING, "ignore_index"], do_not_specialize_on_alignment=_BY_TOKEN)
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
    pulls: tl.tensor,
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
    label, weight = (
        tl.load(target + row, mask=exists, other=0),
        weights_at(token_weight, row, exists),
    )
    counts = exists & (label != ignore_index) & (weight != 0)
    if mask is not None:
        counts &= tl.load(mask + row, mask=exists, other=0) != 0
    live = counts & (label >= 0) & (label < width)
    start = b * stride_b + t * stride_t
    at_label = read(x + start + label * stride_v, live)
    z_label, slope = transform(at_label, scale, softcap, SCALED, CAPPED)
    top, rest, spread, weights, depth, mean, best = scan(
        x, start, stride_v, width, live, CONTIGUOUS, BLOCK, scale, softcap, SCALED, CAPPED, SMOOTH,
        class_weight, pulls is not None or argmax is not None,
    )  # fmt: skip

    w = weights_at(class_weight, label, live)
    log_sum, share, each = log1p(rest), 1 / (1 + rest), smoothing / width
    nll, lse = (top - z_label) + log_sum, top + log_sum
    hard, pull = (1 - smoothing) * w, z_loss * lse
    loss, soft = hard * nll + pull * lse, 2 * pull
    if SMOOTH:
        if class_weight is None:
            weights = width
        loss += each * (weights * log_sum + spread)
        soft += each * weights
    # This is exactly 1 for a confident model, so that softmax - 1 keeps its digits.
    term = exp(z_label - top)
    smooth, at_label = each, -each * w
    if pulls is not None:
        hard = -tl.load(pulls + 3 * row, mask=live, other=0.0)
        tilt = -tl.load(pulls + 3 * row + 2, mask=live, other=0.0)
        soft = tl.load(pulls + 3 * row + 1, mask=live, other=0.0) + tilt * depth
        smooth = tilt * share
        at_label = smooth * term * tl.maximum(z_label - top, -DEEPEST)
    label_term = ((hard * ((term - 1) - rest) + soft * term) * share + at_label) * slope

    factor = tl.where(live, weight, float("nan"))  # NaN for a label that is out of range
    tl.store(loss_out + row, tl.where(counts, factor * loss, 0.0), mask=exists)
    tl.store(weight_out + row, tl.where(counts, weight * w, 0.0), mask=exists)
    tl.store(labels + row, tl.where(live, label, tl.where(counts, 0, -1)), mask=exists)
    tl.store(terms + 4 * row, top, mask=exists)
    tl.store(terms + 4 * row + 1, factor * (hard + soft) * share, mask=exists)
    tl.store(terms + 4 * row + 2, factor * smooth, mask=exists)
    tl.store(terms + 4 * row + 3, factor * label_term, mask=exists)
    if argmax is not None:
        unused = tl.where(counts, float("nan"), 0.0)
        tl.store(log_probs + row, tl.where(live, -nll, unused), mask=exists)
        tl.store(entropy + row, tl.where(live, log_sum + depth, unused), mask=exists)
        tl.store(argmax + row, tl.where(live, best, -1), mask=exists)
        tl.store(logsumexp + row, tl.where(live, lse, unused), mask=exists)
        tl.store(mean_logit + row, tl.where(live, mean, unused), mask=exists)


@triton.jit
def _by_logit(
    gap: tl.tensor, dense: tl.tensor, smooth: tl.tensor, w: tl.tensor, TILTED: tl.constexpr
) -> tl.tensor:
    if TILTED:
        grad = exp(gap) * (dense + smooth * tl.maximum(gap, -DEEPEST))
    else:
        grad = exp(gap) * dense - smooth * w
    return grad


@triton.jit(
    do_not_specialize=[*VARYING, "grad_b", "grad_t", "upstream_stride"],
    do_not_specialize_on_alignment=[*_BY_TOKEN, "upstream"],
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
    TILTED: tl.constexpr,
    ALIGNED: tl.constexpr,
    GRAD_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    label = tl.load(labels + row, mask=exists, other=-1).to(tl.int64)
    if upstream is None:
        g = tl.where(label >= 0, 1.0, 0.0)
    else:
        g = tl.load(upstream + row * upstream_stride, mask=label >= 0, other=0.0)
    if divisor is not None:
        total = tl.load(divisor)
        g = tl.where(g != 0, tl.where(total != 0, g / total, 0.0), 0.0)
    live = g != 0
    top = tl.load(terms + 4 * row, mask=live, other=0.0)
    dense = g * tl.load(terms + 4 * row + 1, mask=live, other=0.0)
    smooth = g * tl.load(terms + 4 * row + 2, mask=live, other=0.0)

    source, sink = b * stride_b + t * stride_t, b * grad_b + t * grad_t
    head, body, edge, on_edge = cut(sink, width)
    x_edge = read(x + source + edge * stride_v, live & on_edge)
    z_edge, edge_slope = transform(x_edge, scale, softcap, SCALED, CAPPED)
    edge_w = weights_at(class_weight, edge, live & on_edge)
    ends = _by_logit(z_edge - top, dense, smooth, edge_w, TILTED)
    x_body = x + aligned(source + head.to(tl.int64) * stride_v, ALIGNED)
    grad_body = grad + aligned(sink + head.to(tl.int64) * grad_v, GRAD_ALIGNED)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (v < body)
        block = read(x_body + v.to(tl.int64) * stride_v, wanted)
        z, slope = transform(block, scale, softcap, SCALED, CAPPED)
        block = _by_logit(
            z - top, dense, smooth, weights_at(class_weight, head + v, wanted), TILTED
        )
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


def token_loss(p: TokenProblem, out: TokenResults) -> None:
    # Left alone, ptxas spills with an address for each element, or with all the options at once.
    everything = p.options.softcap and p.options.smoothing
    extras = p.stats is not None or p.pulls is not None
    registers = 255 if extras or p.x.stride(2) != 1 else 168 if everything else None
    grid, tile = tiling(*p.x.shape)
    launch(
        _token_loss_kernel,
        grid,
        *(p.x, *p.tokens, *out, p.pulls, *(p.stats or _NO_STATS)),
        *(*p.x.shape, *p.x.stride(), p.ignore_index, *p.options),
        SCALED=p.options.scale != 1,
        CAPPED=p.options.softcap != 0,
        SMOOTH=p.options.smoothing != 0,
        CONTIGUOUS=p.x.stride(2) == 1,
        maxnreg=registers,
        **tile,
    )


def token_gradient(p: TokenGradient) -> None:
    grid, tile = tiling(*p.x.shape)
    launch(
        _token_gradient_kernel,
        grid,
        *(p.x, p.grad, p.labels, p.terms, p.class_weight, p.upstream, p.divisor),
        *(*p.x.shape, *p.x.stride(), *p.grad.stride()),
        step_of(p.upstream),
        *(p.options.scale, p.options.softcap),
        SCALED=p.options.scale != 1,
        CAPPED=p.options.softcap != 0,
        TILTED=p.tilted,
        ALIGNED=in_step(p.x, p.grad),
        GRAD_ALIGNED=p.grad.stride(2) == 1,
        **tile,
    )
