"""Floating-point arithmetic and conversions."""

import functools
from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import numpy as np
from numpy import float32, float64, uint32

from devtools.machine_code.integers import ORDERS, combined, set_predicates
from devtools.machine_code.registers import (
    WIDER,
    ZERO,
    Array,
    Kind,
    Registers,
    half_bits,
    join,
    parse,
    rounded,
    widen_half,
)
from devtools.machine_code.table import Modifiers, opcode

_Formula: TypeAlias = Callable[..., Array]
_ROUNDING = "FTZ RZ RM RP"
_SCALES = {"D8": 1 / 8, "D4": 1 / 4, "D2": 1 / 2, "M2": 2, "M4": 4, "M8": 8}
_TESTS = f"{' '.join(f'{name} {name}U' for name in ORDERS)} NAN NUM MIN MAX AND OR XOR FTZ"
_INTEGERS = {f"{s}{8 * n}": f"{k}{n}" for s, k in ("Si", "Uu") for n in (1, 2, 4, 8)}
_TO_WHOLE = {"TRUNC": np.trunc, "FLOOR": np.floor, "CEIL": np.ceil}
_SPECIAL: dict[str, _Formula] = {
    "RCP": np.reciprocal,
    "RSQ": lambda x: 1 / np.sqrt(x),
    "SQRT": np.sqrt,
    "EX2": np.exp2,
    "LG2": np.log2,
    "TANH": np.tanh,
}
_FORMULAS: dict[str, _Formula] = {
    "ADD": np.add,
    "MUL": np.multiply,
    "FMA": lambda a, b, c: a * b + c,
}


def _arithmetic(
    formula: _Formula, kind: Kind, r: Registers, m: Modifiers, to: str, *texts: str
) -> None:
    first, *others = (r.read(text, kind) for text in texts)
    if len(others) > 1 or m:
        first = first.astype(WIDER[kind])
    for name in _SCALES.keys() & m:
        first = first * _SCALES[name]
    value = rounded(formula(first, *others), m, kind)
    r.write(to, np.fmin(np.fmax(value, 0), 1) if "SAT" in m else value)


def _halves(r: Registers, m: Modifiers, texts: Sequence[str]) -> list[list[Array]]:
    """The low halves of the operands, and the high ones. A pair of numbers is one operand."""
    pairs, rest = [], iter(texts)
    for text in rest:
        operand = parse(text)
        if operand.file:
            bits, part = r.bits(operand), operand.part or "H1_H0"
            assert part in ("H1_H0", "H0_H0", "H1_H1"), f"unknown operand {text}"
            pair = [widen_half(bits >> 16 * int(part[i]), "BF16_V2" in m) for i in (4, 1)]
            pair = [np.abs(x) if operand.absolute else x for x in pair]
            pairs.append([-x if operand.sign else x for x in pair])
        else:
            pairs.append([r.read(number, float32) for number in (next(rest), text)])
    return [[pair[i] for pair in pairs] for i in range(2)]


def _write_halves(r: Registers, m: Modifiers, to: str, values: Sequence[Array]) -> None:
    low, high = (half_bits(x, "BF16_V2" in m or "BF16" in m) for x in values)
    r.write(to, high << 16 | low)


def _half_arithmetic(formula: _Formula, r: Registers, m: Modifiers, to: str, *texts: str) -> None:
    values = [formula(*half) for half in _halves(r, m, texts)]
    r.write(to, values[0]) if "F32" in m else _write_halves(r, m, to, values)


for _name, _formula in _FORMULAS.items():
    _of_floats = f"{_ROUNDING} SAT {' '.join(_SCALES)}"
    opcode(f"F{_name}", _of_floats)(functools.partial(_arithmetic, _formula, float32))
    opcode(f"D{_name}", _ROUNDING)(functools.partial(_arithmetic, _formula, float64))
    opcode(f"H{_name}2", "MMA BF16_V2 F32 FTZ")(functools.partial(_half_arithmetic, _formula))


def _bound(r: Registers, m: Modifiers, least: str, x: Array, y: Array) -> Array:
    low, high = (np.minimum, np.maximum) if "NAN" in m else (np.fmin, np.fmax)
    if least in ("PT", "!PT"):
        bound: Array = (low if least == "PT" else high)(x, y)
        return bound
    return np.where(r.test(least), low(x, y), high(x, y))


@opcode("FMNMX", "NAN FTZ")
def _float_bound(r: Registers, m: Modifiers, to: str, a: str, b: str, least: str) -> None:
    r.write(to, _bound(r, m, least, r.read(a, float32), r.read(b, float32)))


@opcode("HMNMX2", "NAN BF16_V2")
def _half_bound(r: Registers, m: Modifiers, to: str, *texts: str) -> None:
    _write_halves(r, m, to, [_bound(r, m, texts[-1], *x) for x in _halves(r, m, texts[:-1])])


def _holds(m: Modifiers, x: Array, y: Array) -> Array:
    test = next(name for name in m if name not in ("BF", "BF16_V2"))
    unordered: Array = np.isnan(x) | np.isnan(y)
    if test in ("NAN", "NUM"):
        return unordered if test == "NAN" else ~unordered
    if test in ("MIN", "MAX"):  # whether that is x
        return (x < y if test == "MIN" else x > y) | np.isnan(y)
    holds: Array = ORDERS[test[:2]](x, y)
    return holds | unordered if test.endswith("U") else holds & ~unordered


def _compare(kind: Kind, r: Registers, m: Modifiers, *operands: str) -> None:
    *to, a, b, other = operands
    x, y = r.read(a, kind), r.read(b, kind)
    holds = _holds(m, x, y)
    second = np.isnan(x) & np.isnan(y) if m[0] in ("MIN", "MAX") else ~holds
    set_predicates(r, m, to, (holds, second), other)


opcode("FSETP", _TESTS)(functools.partial(_compare, float32))
opcode("DSETP", _TESTS)(functools.partial(_compare, float64))


@opcode("HSETP2", f"{_TESTS} BF16_V2")
def _compare_halves(r: Registers, m: Modifiers, p: str, q: str, *texts: str) -> None:
    set_predicates(r, m, (p, q), [_holds(m, *x) for x in _halves(r, m, texts[:-1])], texts[-1])


@opcode("HSET2", f"{_TESTS} BF BF16_V2")
def _flag_halves(r: Registers, m: Modifiers, to: str, *texts: str) -> None:
    low, high = (combined(r, m, _holds(m, *x), texts[-1]) for x in _halves(r, m, texts[:-1]))
    one = half_bits(np.ones((1, 1), float32), "BF16_V2" in m) if "BF" in m else uint32(0xFFFF)
    r.write(to, high * one << 16 | low * one)


@opcode("FSET", f"{_TESTS} BF")
def _flag(r: Registers, m: Modifiers, to: str, a: str, b: str, other: str) -> None:
    holds = _holds(m, r.read(a, float32), r.read(b, float32))
    r.write(to, combined(r, m, holds, other).astype(float32))


@opcode("FCHK")
def _needs_slow_division(r: Registers, m: Modifiers, to: str, a: str, b: str) -> None:
    """The hardware's limits are not published. These keep the fast path's steps normal."""
    x, y = (np.log2(np.abs(r.read(text, float32))) for text in (a, b))
    r.write(to, ~((np.abs(x) < 102) & (np.abs(y) < 125) & (np.abs(x - y) < 125)))


@opcode("MUFU", f"{' '.join(_SPECIAL)} RCP64H RSQ64H")
def _special_function(r: Registers, m: Modifiers, to: str, a: str) -> None:
    if not m[0].endswith("64H"):
        return r.write(to, _SPECIAL[m[0]](r.read(a, float32)))
    x = (
        join(ZERO, r.read(a, float32).view(uint32)).view(float64)
        if parse(a).file
        else r.read(a, float64)
    )
    r.write(to, (_SPECIAL[m[0][:3]](x).view(np.uint64) >> 32).astype(uint32))


@opcode("F2FP", "BF16 F16 F32 PACK_AB")
def _pack(r: Registers, m: Modifiers, to: str, high: str, low: str) -> None:
    _write_halves(r, m, to, [r.read(text, float32) for text in (low, high)])


@opcode("F2F", f"{_ROUNDING} F64 F32 F16 BF16")
def _convert(r: Registers, m: Modifiers, to: str, a: str) -> None:
    sink, source = (name for name in m if name[-1].isdigit())
    if source.endswith("16"):
        x = widen_half(r.bits(parse(a)) >> 16 * (parse(a).part == "H1"), source == "BF16")
        assert not any([parse(a).sign, parse(a).absolute]), f"unknown operand {a}"
    else:
        x = r.read(a, float64 if source == "F64" else float32)
    if sink.endswith("16"):
        return r.write(to, half_bits(x, sink == "BF16"))
    r.write(to, rounded(x, m, float64 if sink == "F64" else float32))


def _integer_kind(m: Modifiers) -> np.dtype[Any]:
    return np.dtype(next((_INTEGERS[name] for name in m if name in _INTEGERS), "i4"))


@opcode("I2F I2FP", f"{_ROUNDING} F64 F32 {' '.join(_INTEGERS)}")
def _from_integer(r: Registers, m: Modifiers, to: str, a: str) -> None:
    kind = _integer_kind(m)
    x = r.read(a, kind.type) if kind.itemsize >= 4 else r.read(a).astype(kind)
    exact = x.astype(np.longdouble if kind.itemsize == 8 else float64)
    r.write(to, rounded(exact, m, float64 if "F64" in m else float32))


@opcode("FRND", f"FTZ F64 {' '.join(_TO_WHOLE)}")
def _round(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.write(to, _whole(r, m, a))


def _whole(r: Registers, m: Modifiers, a: str) -> Array:
    how = next((_TO_WHOLE[name] for name in m if name in _TO_WHOLE), np.rint)
    return how(r.read(a, float64 if "F64" in m else float32))


@opcode("F2I", f"FTZ NTZ F64 U32 S64 U64 {' '.join(_TO_WHOLE)}")
def _to_integer(r: Registers, m: Modifiers, to: str, a: str) -> None:
    kind, x = _integer_kind(m), _whole(r, m, a)
    x = np.where(np.isnan(x), 0, x).astype(np.longdouble if kind.itemsize == 8 else float64)
    r.write(to, np.clip(x, np.iinfo(kind).min, np.iinfo(kind).max).astype(kind))
