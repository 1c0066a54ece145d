"""The one scan of a row, which reads each element once and leaves a summary.

Each slot of a tile keeps the maximum `top` of its own elements, and the sum of exp(z - top) as
1 + `rest`. In float32 the maximum's term of 1 would swallow the small ones, which are all that the
loss of a confident model is made of. One exponential serves an element whether or not it raises the
maximum. An empty slot has a rest of -1 and the lowest finite top, so that z - top is never
-inf + inf. NaN passes the maximum by, and the rest catches it.

For a token's statistics, a slot also keeps the sum of exp(z - top) (top - z), which csrc/token.h
explains, the sum of z, and where it met its top.
"""

import triton
import triton.language as tl

from fastctc.kernels.row_math import DEEPEST, LOWEST, exp, transform
from fastctc.kernels.row_tools import aligned, by_pack, cut, read, row_sum, weights_at


@triton.jit
def _add(tops: tl.tensor, rests: tl.tensor, z: tl.tensor) -> tuple[tl.tensor, ...]:
    gap = z - tops
    term = exp(-tl.abs(gap))
    return tl.maximum(z, tops), tl.where(gap > 0, rests * term + term, rests + term)


@triton.jit
def _merge(tops: tl.tensor, rests: tl.tensor, top: tl.tensor) -> tuple[tl.tensor, ...]:
    """The slots' sum of exp(z - top), as a whole number and a rest."""
    gap = tops - top
    ones = row_sum(tl.where(gap == 0, 1.0, 0.0))
    return ones, row_sum(tl.where(gap == 0, rests, (rests + 1) * exp(gap)))


@triton.jit
def _raised(spreads: tl.tensor, ws: tl.tensor, rise: tl.tensor) -> tl.tensor:
    """The first rise of a maximum, from the lowest float, may be infinite."""
    return tl.where(ws != 0, spreads + ws * rise, spreads)


@triton.jit
def _deepened(depths: tl.tensor, rests: tl.tensor, rise: tl.tensor) -> tl.tensor:
    """The slots' depths below a top that is higher by `rise`."""
    return (depths + (rests + 1) * tl.minimum(rise, DEEPEST)) * exp(-rise)


@triton.jit
def _lowest(classes: tl.tensor, wanted: tl.tensor, width: tl.tensor) -> tl.tensor:
    return tl.min(tl.where(wanted, classes.to(tl.int32), width), 1, keep_dims=True)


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
) -> tuple[tl.tensor, ...]:
    """Of the transformed logits z in the `live` rows at `x + start`, as columns: their top and
    rest, with SMOOTH the sums of w (top - z) and of the class weights w, and with EXTRAS their
    depth, mean and argmax."""
    head, body, edge, on_edge = cut(start if CONTIGUOUS else start * 0, width)
    on_edge &= live
    z_edge = read(x + start + edge * stride_v, on_edge)
    z_edge = transform(z_edge, scale, softcap, SCALED, CAPPED, on_edge)[0]
    x_body = x + aligned(start + head.to(tl.int64) * stride_v, CONTIGUOUS)
    body = tl.where(live, body // 8, 0) * 8

    tops = tl.full((live.shape[0], BLOCK), LOWEST, tl.float32)
    rests = tl.full(tops.shape, -1, tl.float32)
    spreads = tl.zeros((live.shape[0], BLOCK // 8), tl.float32)  # for each pack, below its peak
    ws, peaks = spreads, spreads + LOWEST
    depths, firsts, means = tl.zeros_like(tops), tl.zeros(tops.shape, tl.int32), spreads
    for first in range(0, tl.max(body) if live.shape[0] == 1 else width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        wanted = v < body
        z = read(x_body + v.to(tl.int64) * stride_v, wanted)
        z = transform(z, scale, softcap, SCALED, CAPPED, wanted)[0]
        if EXTRAS:
            rises, distance = z > tops, tl.abs(z - tops)
            below = depths + exp(-distance) * tl.minimum(distance, DEEPEST)
            depths = tl.where(rises, _deepened(depths, rests, distance), below)
            firsts = tl.where(rises, first, firsts)
            means += tl.sum(by_pack(tl.where(wanted, z, 0.0)) * (1.0 / width), 2)
        tops, rests = _add(tops, rests, z)
        if SMOOTH:
            w = by_pack(tl.where(wanted, weights_at(class_weight, head + v, wanted), 0.0))
            higher = tl.maximum(tl.max(by_pack(z), 2), peaks)
            more = tl.where(by_pack(wanted), w * (higher[:, :, None] - by_pack(z)), 0.0)
            spreads = _raised(spreads, ws, higher - peaks) + tl.sum(more, 2)
            ws, peaks = ws + tl.sum(w, 2), higher

    top = tl.maximum(tl.max(tops, 1, keep_dims=True), tl.max(z_edge, 1, keep_dims=True))
    ones, rest = _merge(tops, rests, top)
    edge_ones, edge_rest = _merge(z_edge, tl.zeros_like(z_edge), top)
    rest = (ones + edge_ones - 1) + (rest + edge_rest)
    spread, weights = row_sum(_raised(spreads, ws, top - peaks)), row_sum(ws)
    if SMOOTH:
        edge_w = tl.where(on_edge, weights_at(class_weight, edge, on_edge), 0.0)
        spread += row_sum(tl.where(on_edge, edge_w * (top - z_edge), 0.0))
        weights += row_sum(edge_w)
    depth, mean, argmax = top, top, head
    if EXTRAS:
        depth = row_sum(_deepened(depths, rests, top - tops))
        depth = (depth + row_sum(_deepened(0.0, 0.0, top - z_edge))) / (1 + rest)
        mean = row_sum(means) + row_sum(tl.where(on_edge, z_edge, 0.0) * (1.0 / width))
        slots = tl.arange(0, BLOCK)[None, :]
        argmax = _lowest(head + firsts + slots, (tops == top) & (rests >= 0), width)
        argmax = tl.minimum(argmax, _lowest(edge, z_edge == top, width))
        argmax = tl.where(argmax < width, argmax, 0)
    return top, rest, spread, weights, depth, mean, argmax
