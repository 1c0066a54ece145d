"""The one scan of a row, which reads each element once and leaves a summary."""

import torch
import triton
import triton.language as tl

from fastctc.kernels.row_tools import aligned, cut, read, transform, weights_at

_INF = tl.constexpr(float("inf"))
_LOWEST = tl.constexpr(torch.finfo(torch.float32).min)


@triton.jit
def _by_pack(block: tl.tensor) -> tl.tensor:
    """(rows, packs, 8). A pack is in one or two threads, so reducing it needs no barrier."""
    return tl.reshape(block, (block.shape[0], block.shape[1] // 8, 8))


@triton.jit
def _total(values: tl.tensor) -> tl.tensor:
    return tl.sum(values, 1, keep_dims=True)


@triton.jit
def _raised(spreads: tl.tensor, ws: tl.tensor, rise: tl.tensor) -> tl.tensor:
    """The first rise of a maximum, from the lowest float, may be infinite."""
    return tl.where(ws != 0, spreads + ws * rise, spreads)


@triton.jit
def scan(
    x: tl.tensor,
    start: tl.tensor,
    stride_v: tl.tensor,
    width: tl.tensor,
    live: tl.tensor,
    LAYOUT: tl.constexpr,
    BLOCK: tl.constexpr,
    scale: tl.tensor = 1.0,
    softcap: tl.tensor = 0.0,
    SCALED: tl.constexpr = False,
    CAPPED: tl.constexpr = False,
    SMOOTH: tl.constexpr = False,
    class_weight: tl.tensor = None,
    other: tl.tensor = None,
) -> tuple[tl.tensor, ...]:
    """Of the transformed logits z in the `live` rows at `x + start`, as columns:

    - top, their maximum, and in float64 the sum of exp(z - top);
    - with SMOOTH, the sums of w (top - z) and of the class weights w;
    - with `other`, which is laid out as x, the sum of exp(z - top) times that.

    LAYOUT is "strided", "contiguous", or "padded" for aligned rows that may be read to a pack's
    end. Each place of a pack keeps its sum as `ones` plus `rests`: in float32 the maximum's term of
    1 would swallow the small ones, which are all that the loss of a confident model is made of. The
    lowest finite number keeps z - top from being -inf + inf, and `rests` catches NaN.
    """
    if LAYOUT == "padded":  # a mask that ends inside a pack would split every load
        head, body, offset = 0, tl.cdiv(width, 8) * 8, start
    else:
        head, body, edge, on_edge = cut(start if LAYOUT == "contiguous" else start * 0, width)
        on_edge &= live
        z_edge = read(x + start + edge * stride_v, on_edge)
        if SCALED or CAPPED:
            z_edge = tl.where(on_edge, transform(z_edge, scale, softcap, SCALED, CAPPED)[0], -_INF)
        offset = aligned(start + head.to(tl.int64) * stride_v, LAYOUT == "contiguous")
    ones = tl.zeros((live.shape[0], BLOCK // 8), tl.float32)
    tops, rests, spreads, ws, weighed = ones + _LOWEST, ones, ones, ones, ones
    x_body = x + offset
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        wanted = live & (v < body)
        z = read(x_body + v.to(tl.int64) * stride_v, wanted)
        if LAYOUT == "padded":
            z = tl.where(v < width, z, -_INF)
        if SCALED or CAPPED:
            z = tl.where(wanted, transform(z, scale, softcap, SCALED, CAPPED)[0], -_INF)
        packs = _by_pack(z)
        higher = tl.maximum(tl.max(packs, 2), tops)
        gap, same, shrink = packs - higher[:, :, None], higher == tops, tl.exp(tops - higher)
        terms = tl.exp(gap)
        rests = tl.where(same, rests, (rests + ones) * shrink)
        rests += tl.sum(tl.where(gap == 0, 0.0, terms), 2)
        ones = tl.where(same, ones, 0.0) + tl.sum(tl.where(gap == 0, 1.0, 0.0), 2)
        if SMOOTH:
            w = _by_pack(tl.where(wanted, weights_at(class_weight, head + v, wanted), 0.0))
            more = tl.sum(tl.where(_by_pack(wanted), w * gap, 0.0), 2)
            spreads = _raised(spreads, ws, higher - tops) - more
            ws += tl.sum(w, 2)
        if other is not None:
            d = tl.where(v < width, read(other + offset + v, wanted), 0.0)
            weighed = weighed * shrink + tl.sum(terms * _by_pack(d), 2)
        tops = higher

    top = tl.max(tops, 1, keep_dims=True)
    if LAYOUT != "padded":
        top = tl.maximum(tl.max(z_edge, 1, keep_dims=True), top)
    shrinks = tl.exp(tops - top)
    one = _total(tl.where(tops == top, ones, 0.0))
    rest = _total(tl.where(tops == top, rests, (rests + ones) * shrinks))
    spread, weights = _total(_raised(spreads, ws, top - tops)), _total(ws)
    if LAYOUT != "padded":
        edge_gap = z_edge - top
        one += _total(tl.where(edge_gap == 0, 1.0, 0.0))
        rest += _total(tl.where(edge_gap == 0, 0.0, tl.exp(edge_gap)))
        if SMOOTH:
            edge_w = tl.where(on_edge, weights_at(class_weight, edge, on_edge), 0.0)
            spread -= _total(tl.where(on_edge, edge_w * edge_gap, 0.0))
            weights += _total(edge_w)
    total = one.to(tl.float64) + rest.to(tl.float64)
    return top, total, spread, weights, _total(weighed * shrinks)


def layout_of(x: torch.Tensor) -> str:
    return "contiguous" if x.stride(2) == 1 else "strided"
