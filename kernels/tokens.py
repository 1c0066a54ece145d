"""Cross-entropy on the rows primitive; csrc/token.h has the derivation.

Both kernels are bound by memory: the first reads a row once, the second reads and writes it once.
A token that does not count is never read.
"""

import triton
import triton.language as tl

from fastctc.backends.heads import TokenGradient, TokenProblem, TokenResults
from fastctc.kernels.launch import launch
from fastctc.kernels.row_tools import (
    VARYING,
    add_edges,
    add_to_sums,
    aligned,
    by_pack,
    cut,
    in_step,
    locate,
    merge_sums,
    read,
    start_sums,
    tiling,
)

_INF = tl.constexpr(float("inf"))
# A chunk's part of these starts anywhere, depending on how many rows count. A graph capture would
# meet variants of the kernels that its warm-up had not loaded.
_BY_TOKEN = ["target", "mask", "token_weight", "loss_out", "weight_out", "labels", "terms"]


@triton.jit
def _tanh(x: tl.tensor) -> tl.tensor:
    """Near zero 1 - e would cancel, so a minimax fit takes over there."""
    size, s = tl.abs(x), x * x
    e = tl.exp(-2 * size)
    far = (1 - e) / (1 + e)
    near = x + x * s * (((0.017241486 * s - 0.053045492) * s + 0.133258789) * s - 0.333331439)
    return tl.where(size < 0.5, near, tl.where(x < 0, -far, far))


@triton.jit
def _transform(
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
def _weights(class_weight: tl.tensor, v: tl.tensor, mask: tl.tensor) -> tl.tensor:
    if class_weight is None:
        w = tl.full(mask.shape, 1, tl.float32)
    else:
        w = tl.load(class_weight + v, mask=mask, other=1.0)
    return w


@triton.jit
def _spread(
    z: tl.tensor, origin: tl.tensor, class_weight: tl.tensor, v: tl.tensor, mask: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The terms of sum w (z - origin) and of sum w."""
    w = _weights(class_weight, v, mask)
    return tl.where(mask, w * (z - origin), 0.0), tl.where(mask, w, 0.0)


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
    ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    label, weight = tl.load(target + row, mask=exists, other=0), _weights(token_weight, row, exists)
    counts = exists & (label != ignore_index) & (weight != 0)
    if mask is not None:
        counts &= tl.load(mask + row, mask=exists, other=0) != 0
    live = counts & (label >= 0) & (label < width)
    start = b * stride_b + t * stride_t
    at_label = read(x + start + label * stride_v, live)
    z_label, slope = _transform(at_label, scale, softcap, SCALED, CAPPED)
    # Smoothing sums logits relative to the label's, so that a common offset costs no digits.
    origin = tl.where(tl.abs(z_label) < _INF, z_label, 0.0)

    head, body, edge, on_edge = cut(start if ALIGNED else start * 0, width)
    on_edge &= live
    z_edge, _ = _transform(
        read(x + start + edge * stride_v, on_edge), scale, softcap, SCALED, CAPPED
    )
    tops, ones, rests = start_sums(ROWS, BLOCK)
    spreads, ws = tl.zeros_like(tops), tl.zeros_like(tops)
    x_body = x + aligned(start + head.to(tl.int64) * stride_v, ALIGNED)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (v < body)
        z = read(x_body + v.to(tl.int64) * stride_v, wanted)
        if SCALED or CAPPED:
            z = tl.where(wanted, _transform(z, scale, softcap, SCALED, CAPPED)[0], -_INF)
        tops, ones, rests = add_to_sums(tops, ones, rests, z)
        if SMOOTH:
            more, more_w = _spread(z, origin, class_weight, head + v, wanted)
            spreads += tl.sum(by_pack(more), 2)
            ws += tl.sum(by_pack(more_w), 2)
    top, total = merge_sums(tops, ones, rests)
    top, total = add_edges(top, total, tl.where(on_edge, z_edge, -_INF))

    # float64 keeps the digits of softmax - 1 for a confident model.
    w = _weights(class_weight, label, live)
    log_sum, each = tl.log(total), smoothing / width
    nll, lse = (top - z_label) + log_sum, top + log_sum
    hard, pull = (1 - smoothing) * w, z_loss * lse
    loss, soft = hard * nll + pull * lse, 2 * pull
    if SMOOTH:
        edge_spreads, edge_ws = _spread(z_edge, origin, class_weight, edge, on_edge)
        spread = tl.sum(spreads, 1, keep_dims=True) + tl.sum(edge_spreads, 1, keep_dims=True)
        if class_weight is None:
            weights = width
        else:
            weights = tl.sum(ws, 1, keep_dims=True) + tl.sum(edge_ws, 1, keep_dims=True)
        loss += each * (weights * ((top - origin) + log_sum) - spread)
        soft += each * weights
    softmax = tl.exp(-nll)
    label_term = (hard * (softmax - 1) + soft * softmax - each * w) * slope

    factor = tl.where(live, weight, float("nan"))  # NaN for a label that is out of range
    tl.store(loss_out + row, tl.where(counts, factor * loss, 0.0), mask=exists)
    tl.store(weight_out + row, tl.where(counts, weight * w, 0.0), mask=exists)
    tl.store(labels + row, tl.where(live, label, tl.where(counts, 0, -1)), mask=exists)
    tl.store(terms + 4 * row, top, mask=exists)
    tl.store(terms + 4 * row + 1, factor * (hard + soft) / total, mask=exists)
    tl.store(terms + 4 * row + 2, factor * each, mask=exists)
    tl.store(terms + 4 * row + 3, factor * label_term, mask=exists)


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
    ALIGNED: tl.constexpr,
    GRAD_ALIGNED: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t = locate(time, ROWS)
    exists = b < batch
    label = tl.load(labels + row, mask=exists, other=-1).to(tl.int64)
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
    z_edge, edge_slope = _transform(x_edge, scale, softcap, SCALED, CAPPED)
    ends = tl.exp(z_edge - top) * dense - smooth * _weights(class_weight, edge, live & on_edge)
    x_body = x + aligned(source + head.to(tl.int64) * stride_v, ALIGNED)
    grad_body = grad + aligned(sink + head.to(tl.int64) * grad_v, GRAD_ALIGNED)
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (v < body)
        block = read(x_body + v.to(tl.int64) * stride_v, wanted)
        z, slope = _transform(block, scale, softcap, SCALED, CAPPED)
        block = tl.exp(z - top) * dense - smooth * _weights(class_weight, head + v, wanted)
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
    grid, tile = tiling(p.x)
    launch(
        _token_loss_kernel,
        grid,
        *(p.x, p.target, p.mask, p.token_weight, p.class_weight, *out),
        *(*p.x.shape, *p.x.stride(), p.ignore_index, *p.options),
        SCALED=p.options.scale != 1,
        CAPPED=p.options.softcap != 0,
        SMOOTH=p.options.smoothing != 0,
        ALIGNED=p.x.stride(2) == 1,
        maxnreg=None if p.x.stride(2) == 1 else 255,  # for an address to each element
        **tile,
    )


def token_gradient(p: TokenGradient) -> None:
    grid, tile = tiling(p.x)
    launch(
        _token_gradient_kernel,
        grid,
        *(p.x, p.grad, p.labels, p.terms, p.class_weight, p.upstream, p.divisor),
        *(*p.x.shape, *p.x.stride(), *p.grad.stride()),
        p.upstream.stride(0) if p.upstream.dim() else 0,
        *(p.options.scale, p.options.softcap),
        SCALED=p.options.scale != 1,
        CAPPED=p.options.softcap != 0,
        ALIGNED=in_step(p.x, p.grad),
        GRAD_ALIGNED=p.grad.stride(2) == 1,
        **tile,
    )
