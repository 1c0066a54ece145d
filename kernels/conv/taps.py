"""The arithmetic of the short kernels, for one frame t. `held` is the window of frames.py.

A tap counts only if its frame is in t's document. That is a condition and not a factor of zero, so
NaN stays in its document.
"""

import triton
import triton.language as tl

from fastctc.kernels.conv.arithmetic import widen
from fastctc.kernels.conv.frames import push


@triton.jit
def own_channels(STRIP: tl.constexpr) -> tl.tensor:
    return (tl.program_id(0) * STRIP + tl.arange(0, STRIP)).to(tl.int64)


@triton.jit
def read_taps(
    weight: tl.tensor,
    c: tl.tensor,
    width: tl.tensor,
    ONE_MORE: tl.constexpr,
    LEFT: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    taps: tl.tuple = ()
    for k in tl.static_range(TAPS):
        tap = widen(tl.load(weight + c * TAPS + k, mask=c < width, other=0.0))
        taps += (tap + 1 if ONE_MORE and k == LEFT else tap,)
    return taps


@triton.jit
def _add_if(condition: tl.tensor, a: tl.tensor, b: tl.tensor, total: tl.tensor) -> tl.tensor:
    return tl.where(condition, a * b + total, total)


@triton.jit
def convolve(
    held: tl.tuple, taps: tl.tuple, bias: tl.tensor, ADD_X: tl.constexpr, LEFT: tl.constexpr
) -> tl.tensor:
    """y[t]."""
    y = taps[LEFT] * held[LEFT][0] + (bias + held[LEFT][1] if ADD_X else bias)
    for k in tl.static_range(len(taps)):
        if k != LEFT:
            y = _add_if(held[k][5] == held[LEFT][5], taps[k], held[k][0], y)
    return y


@triton.jit
def spread(
    dy: tl.tensor,
    held: tl.tuple,
    taps: tl.tuple,
    dn: tl.tuple,
    bias_sums: tl.tensor,
    tap_sums: tl.tuple,
    own: tl.tensor,
    counts: tl.tensor,
    LEFT: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor, tl.tuple]:
    """Adds dy[t], if it `counts`, to the K frames of dn that it reaches. They move on by a frame,
    so that the first is dn[t - left], which is then complete. The parameters' sums get dy[t] only
    if t is also the thread's `own`."""
    bias_sums = tl.where(own & counts, bias_sums + dy, bias_sums)
    dn = push(dn, tl.zeros(bias_sums.shape, tl.float32))
    for k in tl.static_range(len(taps)):  # the sums go round, so that tap k's come first
        linked = counts & (held[k][5] == held[LEFT][5])
        tap_sums = push(tap_sums, _add_if(own & linked, dy, held[k][0], tap_sums[0]))
        dn = push(dn, _add_if(linked, taps[k], dy, dn[0]))
    return dn, bias_sums, tap_sums


@triton.jit
def write_partials(
    partials: tl.tensor,
    bias_sums: tl.tensor,
    tap_sums: tl.tuple,
    c: tl.tensor,
    width: tl.tensor,
    TIME_AXIS: tl.constexpr,
) -> None:
    """This program's lines, as reduce.py takes them."""
    if partials is not None:
        at = partials + (tl.program_id(1).to(tl.int64) * (3 + len(tap_sums)) + 2) * width + c
        tl.store(at, tl.sum(bias_sums, TIME_AXIS, keep_dims=True), mask=c < width)
        for k in tl.static_range(len(tap_sums)):
            at += width
            tl.store(at, tl.sum(tap_sums[k], TIME_AXIS, keep_dims=True), mask=c < width)
