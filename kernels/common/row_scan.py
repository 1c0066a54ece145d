"""The one scan of a row, which reads each element once and leaves a summary.

Each pack of a tile keeps the maximum `top` of the elements that it has met, and two sums of
exp(z - top): that of all of them, and that of those below the top. In float32 the top's term of 1
swallows the small ones, which are all that the loss of a confident model is made of, so the second
sum is used wherever the first is near 1. An empty pack has the lowest finite top, so that z - top
is never -inf + inf. NaN passes the maximum by, and the sums catch it.
"""

from typing import NamedTuple

import triton
import triton.language as tl

from fastctc.kernels.common.row_math import DEEPEST, LOWEST, exp, transform, widen
from fastctc.kernels.common.row_tools import aligned, cut, read, row_sum, weights_at

_NO_CLASS = tl.constexpr(2**31 - 1)


class Sums(NamedTuple):
    """Over some transformed logits z. Each field has the shape (rows, packs)."""

    top: tl.tensor
    total: tl.tensor  # of exp(z - top)
    below: tl.tensor  # the same, of the z below the top
    # With SMOOTH:
    weights: tl.tensor  # of the class weights w
    spread: tl.tensor  # of w (top - z)
    # With EXTRAS:
    depth: tl.tensor  # of exp(z - top) (top - z), which csrc/shared/tokens/arithmetic.h explains
    mean: tl.tensor  # of z / V
    argmax: tl.tensor  # the lowest class at the top


@triton.constexpr_function
def pack_size(dtype: tl.dtype) -> int:
    """What a thread loads of a contiguous row at once, so that no sum over it leaves the thread."""
    return int(128 // dtype.primitive_bitwidth)


@triton.jit
def no_sums(ROWS: tl.constexpr, BLOCK: tl.constexpr, PACK: tl.constexpr) -> Sums:
    zeros = tl.zeros((ROWS, BLOCK // PACK), tl.float32)
    nowhere = tl.full(zeros.shape, _NO_CLASS, tl.int32)
    return Sums(zeros + LOWEST, zeros, zeros, zeros, zeros, zeros, zeros, nowhere)


@triton.jit
def _raised(sums: Sums, top: tl.tensor, SMOOTH: tl.constexpr, EXTRAS: tl.constexpr) -> Sums:
    """The same sums, relative to a `top` that is at least their own."""
    gap = sums.top - top  # which may be infinite the first time
    shrink = exp(gap)
    total = sums.total * shrink
    below = tl.where(gap < 0, total, sums.below)
    spread, depth, argmax = sums.spread, sums.depth, sums.argmax
    if SMOOTH:
        spread = tl.where(sums.weights != 0, spread - sums.weights * gap, spread)
    if EXTRAS:
        depth = depth * shrink - total * tl.maximum(gap, -DEEPEST)
        argmax = tl.where(gap < 0, _NO_CLASS, argmax)
    return Sums(top, total, below, sums.weights, spread, depth, sums.mean, argmax)


@triton.jit
def _packed(block: tl.tensor, sums: Sums) -> tl.tensor:
    PACKS: tl.constexpr = sums.top.shape[1]
    return tl.reshape(block, (block.shape[0], PACKS, block.shape[1] // PACKS))


@triton.jit
def add(
    sums: Sums,
    z: tl.tensor,
    classes: tl.tensor,
    present: tl.tensor,
    class_weight: tl.tensor,
    width: tl.tensor,
    SMOOTH: tl.constexpr,
    EXTRAS: tl.constexpr,
) -> Sums:
    """With a block of logits `z`, which are -inf where they are not `present`."""
    packs = _packed(z, sums)
    top = tl.maximum(tl.max(packs, 2), sums.top)
    _, total, below, weights, spread, depth, mean, argmax = _raised(sums, top, SMOOTH, EXTRAS)
    gaps = packs - top[:, :, None]
    terms = exp(gaps)
    total += tl.sum(terms, 2)
    below += tl.sum(terms * tl.where(gaps != 0, 1.0, 0.0), 2)  # a choice of terms costs more
    if SMOOTH:
        w = _packed(tl.where(present, weights_at(class_weight, classes, present), 0.0), sums)
        weights += tl.sum(w, 2)
        spread -= tl.sum(tl.where(_packed(present, sums), w * gaps, 0.0), 2)
    if EXTRAS:
        depth -= tl.sum(terms * tl.maximum(gaps, -DEEPEST), 2)
        mean += tl.sum(_packed(tl.where(present, z, 0.0), sums) * (1.0 / width), 2)
        places = _packed(tl.broadcast_to(classes.to(tl.int32), z.shape), sums)
        at_top = tl.where(packs == top[:, :, None], places, _NO_CLASS)
        argmax = tl.minimum(argmax, tl.min(at_top, 2))
    return Sums(top, total, below, weights, spread, depth, mean, argmax)


@triton.jit
def merged(sums: Sums, top: tl.tensor, SMOOTH: tl.constexpr, EXTRAS: tl.constexpr) -> Sums:
    """All packs of a row as one, below the row's `top`."""
    raised = _raised(sums, top, SMOOTH, EXTRAS)
    zero = tl.zeros_like(top)
    weights, spread, depth, mean, argmax = zero, zero, zero, zero, zero.to(tl.int32)
    if SMOOTH:
        weights = row_sum(raised.weights)
        spread = row_sum(raised.spread)
    if EXTRAS:
        depth = row_sum(raised.depth)
        mean = row_sum(raised.mean)
        argmax = tl.min(raised.argmax, 1, keep_dims=True)
    total = row_sum(raised.total)
    below = row_sum(raised.below)
    return Sums(top, total, below, weights, spread, depth, mean, argmax)


@triton.jit
def _joined(a: Sums, b: Sums) -> Sums:
    """Two with the same top."""
    return Sums(
        a.top,
        a.total + b.total,
        a.below + b.below,
        a.weights + b.weights,
        a.spread + b.spread,
        a.depth + b.depth,
        a.mean + b.mean,
        tl.minimum(a.argmax, b.argmax),
    )


@triton.jit
def rest_of(sums: Sums) -> tl.tensor:
    """The total, less the top's own term of 1. A total near 1 has only one such term."""
    return tl.where(tl.abs(sums.total - 1) < 0.5, sums.below, sums.total - 1)


@triton.jit
def _without(z: tl.tensor, places: tl.tensor, one: tl.tensor, other: tl.tensor) -> tl.tensor:
    return tl.where((places == one) | (places == other), float("-inf"), z)


@triton.jit
def scan(
    x: tl.tensor,
    start: tl.tensor,
    stride_v: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    CONTIGUOUS: tl.constexpr,
    BLOCK: tl.constexpr,
    scale: tl.tensor = 1.0,
    softcap: tl.tensor = 0.0,
    SCALED: tl.constexpr = False,
    CAPPED: tl.constexpr = False,
    SMOOTH: tl.constexpr = False,
    class_weight: tl.tensor = None,
    EXTRAS: tl.constexpr = False,
    left_out: tl.tuple = None,
) -> Sums:
    """The merged sums of the `live` rows at `x + start`. `left_out` may have two classes for each
    row, whose logits then count as -inf."""
    ROWS: tl.constexpr = live.shape[0]
    head, body, edge, on_edge = cut(start if CONTIGUOUS else start * 0, width)
    on_edge &= live
    x_edge = read(x + start + edge * stride_v, on_edge)
    x_body = x + aligned(start + head.to(tl.int64) * stride_v, CONTIGUOUS)
    body = tl.where(live, body // 8, 0) * 8

    sums = no_sums(ROWS, BLOCK, pack_size(x.dtype.element_ty) if CONTIGUOUS else 1)
    for first in range(0, tl.max(body) if ROWS == 1 else width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        present = v < body
        block = tl.load(x_body + v.to(tl.int64) * stride_v, mask=present, other=float("-inf"))
        z = transform(widen(block), scale, softcap, SCALED, CAPPED, present)[0]
        if left_out is not None:
            z = _without(z, v, left_out[0] - head, left_out[1] - head)
        sums = add(sums, z, head + v, present, class_weight, width, SMOOTH, EXTRAS)

    z_edge = transform(x_edge, scale, softcap, SCALED, CAPPED, on_edge)[0]
    if left_out is not None:
        z_edge = _without(z_edge, edge, left_out[0], left_out[1])
    ends = no_sums(ROWS, edge.shape[1], 1)
    ends = add(ends, z_edge, edge, on_edge, class_weight, width, SMOOTH, EXTRAS)

    top = tl.maximum(tl.max(sums.top, 1, keep_dims=True), tl.max(ends.top, 1, keep_dims=True))
    sums = merged(sums, top, SMOOTH, EXTRAS)
    ends = merged(ends, top, SMOOTH, EXTRAS)
    return _joined(sums, ends)  # type: ignore[no-any-return]
