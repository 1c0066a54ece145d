"""Probabilities as mantissa * 2^exponent, with a float32 mantissa and an int32 exponent.

This is the arithmetic of csrc/cpu/ctc/cell.h, which gives its bounds. In memory a cell is an int64
with the exponent in its high half. A "normal" cell has its mantissa in [1, 2).
"""

import math

import triton
import triton.language as tl

_ONE_BITS = 0x3F800000
ZERO_EXPONENT = tl.constexpr(-(1 << 29))
IMPOSSIBLE_EXPONENT = tl.constexpr(-(1 << 28))
ZERO = tl.constexpr((ZERO_EXPONENT.value << 32) + _ONE_BITS)
ONE = tl.constexpr(_ONE_BITS)
LN2 = tl.constexpr(math.log(2))


@triton.jit
def pack(mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    return (exponent.to(tl.int64) << 32) | mantissa.to(tl.uint32, bitcast=True).to(tl.int64)


@triton.jit
def unpack(cell: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    return cell.to(tl.int32).to(tl.float32, bitcast=True), (cell >> 32).to(tl.int32)


@triton.jit
def add(
    cell: tl.tensor, mantissa: tl.tensor, exponent: tl.tensor, BITS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """A normal cell plus one with a mantissa in [1, 2^BITS). The sum's is below 2^(BITS + 31)."""
    own = (cell >> 32).to(tl.int32)
    exponent = tl.maximum(exponent, own - (BITS + 29))
    shifted = cell.to(tl.int32) + (tl.maximum(own - exponent, -30) << 23)
    return shifted.to(tl.float32, bitcast=True) + mantissa, exponent


@triton.jit
def normalise(mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    bits = mantissa.to(tl.int32, bitcast=True)
    exponent = tl.maximum(exponent + (bits >> 23) - 127, ZERO_EXPONENT)
    return (exponent.to(tl.int64) << 32) | ((bits & 0x7FFFFF) | ONE).to(tl.int64)


@triton.jit
def multiply(cell: tl.tensor, mantissa: tl.tensor, exponent: tl.tensor) -> tl.tensor:
    """The product, as a normal cell."""
    own_mantissa, own_exponent = unpack(cell)
    return normalise(own_mantissa * mantissa, own_exponent + exponent)


@triton.jit
def to_float(cell: tl.tensor, unit: tl.tensor) -> tl.tensor:
    """A normal cell over 2^unit, as float32; zero where that is below 2^-120."""
    shift = (cell >> 32).to(tl.int32) - unit
    bits = cell.to(tl.int32) + (shift << 23)
    return tl.where(shift > -121, bits.to(tl.float32, bitcast=True), 0.0)


@triton.jit
def exp_cell(x: tl.tensor, top: tl.tensor) -> tl.tensor:
    """e^(x - top) for x <= top, with a mantissa in [0.7, 1.5). NaN becomes zero."""
    # Splitting off the exponent in float64 keeps the mantissa accurate when x is far below top.
    power = (x.to(tl.float64) - top.to(tl.float64)) * tl.full((), 1 / LN2, tl.float64)
    in_range = power > ZERO_EXPONENT
    power = tl.where(in_range, power, 0.0)
    whole = tl.floor(power + 0.5)
    cell = pack(tl.exp2((power - whole).to(tl.float32)), whole.to(tl.int32))
    return tl.where(in_range, cell, ZERO)
