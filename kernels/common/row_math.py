"""The row kernels' arithmetic, all in float32. An H100's memory leaves time for about 20
instructions on each bfloat16 element."""

import math

import torch
import triton
import triton.language as tl
from triton.language.target_info import is_cuda

from fastctc.kernels.common.launch import INTERPRETED

LOWEST = tl.constexpr(torch.finfo(torch.float32).min)
DEEPEST = tl.constexpr(1e4)  # kDeepest in csrc/shared/tokens/arithmetic.h
_INF = tl.constexpr(math.inf)
_LOG2E = tl.constexpr(math.log2(math.e))
_COMPILED = tl.constexpr(not INTERPRETED)
_WIDEN_PAIR = tl.constexpr(
    "{ .reg .b32 pair; mov.b32 pair, $2; shl.b32 $0, pair, 16; and.b32 $1, pair, 0xffff0000; }"
)


@triton.jit
def widen(block: tl.tensor) -> tl.tensor:
    """As float32. A pair of bfloat16 takes two instructions, where a conversion takes three."""
    if _COMPILED and is_cuda() and block.dtype == tl.bfloat16:
        wide = tl.inline_asm_elementwise(_WIDEN_PAIR, "=r,=r,r", [block], tl.float32, True, 2)
    else:
        wide = block.to(tl.float32)
    return wide


@triton.jit
def exp(x: tl.tensor) -> tl.tensor:
    """Denormal results may be zero. `tl.exp` spends three more instructions on them."""
    return tl.exp2(x * _LOG2E)


@triton.jit
def log1p(x: tl.tensor) -> tl.tensor:
    """The second term puts back what rounding 1 + x lost."""
    u = 1 + x
    return tl.log(u) + (x - (u - 1)) / tl.maximum(u, 1.0)


@triton.jit
def reciprocal(x: tl.tensor) -> tl.tensor:
    """Of x >= 1, which needs none of a division's care for small numbers."""
    if _COMPILED and is_cuda():
        y = tl.inline_asm_elementwise("rcp.approx.ftz.f32 $0, $1;", "=f,f", [x], x.dtype, True, 1)
    else:
        y = 1 / x
    return y


@triton.jit
def transform(
    x: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    present: tl.tensor = None,
) -> tuple[tl.tensor, ...]:
    """z and dz/dx. Where a logit is not `present`, x must be -inf, and z is that too."""
    if CAPPED:
        # tanh(u) = 1 - 2 r for r = 1 / (1 + exp(2 u)). That cancels below |u| = 1/2, where a
        # minimax fit takes over. With y = 2 u log2(e), its variable is y^2, and its bound log2(e).
        ratio, ceiling = 2 * _LOG2E * scale / softcap, softcap
        if present is not None:  # these cost less than a choice for each element
            ratio, ceiling = tl.where(present, ratio, 1.0), tl.where(present, softcap, -_INF)
        y = x * ratio
        r, s = reciprocal(1 + tl.exp2(y)), y * y
        fit = (scale * 3.58871043e-06) * s - scale * 9.19223829e-05
        fit = ((fit * s + scale * 1.92255036e-03) * s - scale * 4.00375236e-02) * s + scale
        z = tl.where(tl.abs(y) < _LOG2E, x * fit, ceiling - (2 * softcap) * r)
        slope = (4 * scale) * r * (1 - r)
    elif SCALED:
        # Adding zero rounds the product at once. Fused into z - top, it would miss top itself.
        z, slope = x * scale + 0.0, tl.zeros_like(x) + scale
        z = z if present is None else tl.where(present, z, -_INF)
    else:
        z, slope = x, tl.full(x.shape, 1, tl.float32)
    return z, slope
