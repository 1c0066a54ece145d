"""What the convolution's kernels share: addressing and the activations."""

import functools
import math
from typing import TypeAlias

import torch
import triton
import triton.language as tl
from torch import Tensor
from triton.language.target_info import is_cuda

from fastctc.kernels.common.launch import INTERPRETED

_COMPILED = tl.constexpr(not INTERPRETED)
LOG2_E = tl.constexpr(math.log2(math.e))


# A tensor, its three strides, and up to two marks. It is a plain tuple, as Triton wants.
Rows: TypeAlias = (
    tuple[Tensor, int, int, int]
    | tuple[Tensor, int, int, int, int]
    | tuple[Tensor, int, int, int, int, int]
)


def as_rows(x: Tensor | None) -> Rows | None:
    """A `(B, T, C)` tensor and its strides, as one argument of a kernel.

    Triton compiles anew for a stride that is a multiple of 16. Where that cannot widen an access
    it would only make the kernel depend on T, so there strides are made odd, and marked by a
    further 1. Triton 3.6 cannot take the length of a tuple that holds None.
    """
    if x is None:
        return None
    stride_b, stride_t, stride_c = x.stride()
    if stride_c == 1 and (stride_b | stride_t) % 16 == 0:
        return x, stride_b, stride_t, 1
    return x, 2 * stride_b - 1, 2 * stride_t - 1, 2 * stride_c - 1, 1


def is_wide(rows: Rows) -> bool:
    """Whether what Triton specialises on proves that 16-byte accesses are aligned."""
    return len(rows) == 4 and (rows[0].data_ptr() | rows[0].shape[2]) % 16 == 0


@triton.jit
def _long(x: tl.tensor) -> tl.tensor:
    """As int64, for x >= 0. A product of two that had 32 bits is then one instruction."""
    x += tl.zeros((), tl.int32)
    return (x.to(tl.uint32) if x.dtype == tl.int32 else x).to(tl.int64)


@triton.jit
def strides_of(rows: tl.tuple) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """As they were before `as_rows`."""
    stride_b, stride_t, stride_c = rows[1], rows[2], rows[3]
    if len(rows) > 4:
        stride_b, stride_t, stride_c = (rows[1] >> 1) + 1, (rows[2] >> 1) + 1, (rows[3] >> 1) + 1
    return stride_b, stride_t, stride_c


@triton.jit
def address(rows: tl.tuple, b: tl.tensor, t: tl.tensor, c: tl.tensor) -> tl.tensor:
    """`b` and `c` are int64."""
    stride_b, stride_t, stride_c = strides_of(rows)
    return rows[0] + b * stride_b + c * stride_c + _long(t) * _long(stride_t)


@functools.cache
def _no_lengths(device: torch.device) -> Tensor:
    return torch.empty(0, dtype=torch.int64, device=device)


def as_lengths(lengths: Tensor | None, x: Tensor) -> tuple[Tensor, int]:
    """The lengths, and whether there are any. None would make Triton compile another kernel."""
    if lengths is None:
        return _no_lengths(x.device), 0
    return lengths, 1


@triton.jit
def sample(
    lengths: tl.tensor, ragged: tl.tensor, b: tl.tensor, time: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """The frames that count and a factor of 1, or for a bad length all frames and NaN."""
    length = tl.load(lengths + b, mask=ragged != 0, other=time)
    valid = (length >= 0) & (length <= time)
    return tl.where(valid, length.to(tl.int32), time), tl.where(valid, 1.0, float("nan"))


@triton.jit
def widen(x: tl.tensor) -> tl.tensor:
    """As float32. Triton's own cast takes two instructions for every other bfloat16."""
    if x.dtype == tl.bfloat16:
        x = (x.to(tl.uint16, bitcast=True).to(tl.uint32) << 16).to(tl.float32, bitcast=True)
    return x.to(tl.float32)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """For x >= 1. Like exp2, this is spared the range checks of a division or of exp."""
    if _COMPILED and is_cuda():
        y = tl.inline_asm_elementwise(
            "rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], tl.float32, True, 1
        )
    else:
        y = tl.rsqrt(x * x)
    return y


@triton.jit
def activate(x: tl.tensor, KIND: tl.constexpr) -> tuple[tl.tensor, tl.tensor]:
    """The value and the slope, in float32.

    Both activations are x F(x) for a symmetric distribution F. Working from its tail 1 - F(|x|)
    keeps the digits of small results. And since the value ends in a sum, the compiler cannot fuse
    it with what follows: every kernel gets the same bits, which the norm of a constant frame needs.
    """
    x = widen(x)
    if KIND is None:
        value, slope = x, 1.0
    else:
        size = tl.abs(x)
        if KIND == "gelu":  # the fit in csrc/shared/conv/params.h
            t, bell = reciprocal(1 + 0.259375 * size), tl.exp2(x * (-0.5 * LOG2_E) * x)
            high = ((-0.075787674 * t + 0.241630876) * t - 0.124373662) * t + 0.17941385
            tail = (((high * t + 0.0679683125) * t + 0.107963162) * t + 0.103185037) * t * bell
            density = 0.39894228 * bell
        else:
            e = tl.exp2(size * -LOG2_E)
            tail = e * reciprocal(1 + e)
            density = tail * (1 - tail)
        value = tl.fma(-size, tail, tl.maximum(x, 0.0))
        slope = tl.fma(-size, density, tail)  # at -|x|
        slope = tl.where(x > 0, 1 - slope, slope)
    return value, slope
