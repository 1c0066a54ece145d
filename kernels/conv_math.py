"""What the convolution's kernels share: addressing, the activations and dropout."""

import math

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.dropout import DRAW_BITS

_LOG2_E = tl.constexpr(math.log2(math.e))
_UNUSED_BITS = tl.constexpr(32 - DRAW_BITS)


def as_rows(x: Tensor | None) -> tuple[Tensor | int, ...] | None:
    """A `(B, T, C)` tensor and its strides, as one argument of a kernel."""
    return None if x is None else (x, *x.stride())


@triton.jit
def address(rows: tl.tuple, b: tl.tensor, t: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`b` and `c` are int64."""
    return rows[0] + b * rows[1] + t.to(tl.int64) * rows[2] + c * rows[3]


@triton.jit
def sample(lengths: tl.tensor, b: tl.tensor, time: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The frames that count and a factor of 1, or for a bad length all frames and NaN."""
    if lengths is None:
        frames, factor = time, 1.0
    else:
        length = tl.load(lengths + b)
        valid = (length >= 0) & (length <= time)
        frames = tl.where(valid, length.to(tl.int32), time)
        factor = tl.where(valid, 1.0, float("nan"))
    return frames, factor


@triton.jit
def _reciprocal(x: tl.tensor) -> tl.tensor:
    """For x >= 1. Like exp2, this is spared the range checks of a division or of exp."""
    return tl.rsqrt(x * x)


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope, in float32.

    Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
    keeps the digits of small results. And since the value ends in a sum, the compiler cannot fuse
    it with what follows: every kernel gets the same bits, which the norm of a constant frame needs.
    """
    x = x.to(tl.float32)
    if KIND is None:
        value, slope = x, 1.0
    else:
        size = tl.abs(x)
        if KIND == "gelu":  # the fit in csrc/conv_params.h
            t, bell = _reciprocal(1 + 0.259375 * size), tl.exp2(x * (-0.5 * _LOG2_E) * x)
            high = ((-0.075787674 * t + 0.241630876) * t - 0.124373662) * t + 0.17941385
            tail = (((high * t + 0.0679683125) * t + 0.107963162) * t + 0.103185037) * t * bell
            density = 0.39894228 * bell
        else:
            e = tl.exp2(size * -_LOG2_E)
            tail = e * _reciprocal(1 + e)
            density = tail * (1 - tail)
        value = tl.fma(-size, tail, tl.maximum(x, 0.0))
        slope = tl.where(x > 0, 1 - tail, tail) + x * density
    return value, slope


@triton.jit
def _mix(x: tl.tensor) -> tl.tensor:
    x = x.to(tl.uint32)
    x = (x ^ x >> 16) * 0x85EBCA6B
    return (x ^ x >> 13) * 0xC2B2AE35


@triton.jit
def dropout_factor(
    seed: tl.tensor, threshold: tl.tensor, kept: tl.tensor, b: tl.tensor, t: tl.tensor, c: tl.tensor
) -> tl.tensor:
    """`kept`, or zero times it. fastctc/_primitives/dropout.py defines the draws."""
    if seed is not None:
        word = tl.load(seed)
        key = _mix(_mix(c ^ word) + _mix(b ^ word >> 32))
        draw = (_mix(key ^ t.to(tl.uint32) * 0x9E3779B9) >> _UNUSED_BITS).to(tl.int32)
        kept = tl.where(draw < threshold, kept * 0, kept)
    return kept
