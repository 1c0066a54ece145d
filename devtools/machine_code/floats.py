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
_INTEGERS = dict(S8="i1", S16="i2", S32="i4", S64="i8", U8="u1", U16="u2", U32="u4", U64="u8")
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
    formula: _Formula, kind: Kind, threads: Registers, modifiers: Modifiers, to: str, *texts: str
) -> None:
    first, *others = (threads.read(text, kind) for text in texts)
    if len(others) > 1 or modifiers:
        first = first.astype(WIDER[kind])
    for name in _SCALES.keys() & modifiers:
        first = first * _SCALES[name]
    value = rounded(formula(first, *others), modifiers, kind)
    threads.write(to, np.fmin(np.fmax(value, 0), 1) if "SAT" in modifiers else value)


def _halves(threads: Registers, modifiers: Modifiers, texts: Sequence[str]) -> list[list[Array]]:
    """The low halves of the operands, and the high ones. A pair of numbers is one operand."""
    pairs = []
    rest = iter(texts)
    for text in rest:
        operand = parse(text)
        if operand.file:
            bits = threads.bits(operand)
            part = operand.part or "H1_H0"
            assert part in ("H1_H0", "H0_H0", "H1_H1"), f"unknown operand {text}"
            pair = [widen_half(bits >> 16 * int(part[i]), "BF16_V2" in modifiers) for i in (4, 1)]
            pair = [np.abs(x) if operand.absolute else x for x in pair]
            pairs.append([-x if operand.sign else x for x in pair])
        else:
            pairs.append([threads.read(number, float32) for number in (next(rest), text)])
    return [[pair[i] for pair in pairs] for i in range(2)]


def _write_halves(
    threads: Registers, modifiers: Modifiers, to: str, values: Sequence[Array]
) -> None:
    low, high = (half_bits(x, "BF16_V2" in modifiers or "BF16" in modifiers) for x in values)
    threads.write(to, high << 16 | low)


def _half_arithmetic(
    formula: _Formula, threads: Registers, modifiers: Modifiers, to: str, *texts: str
) -> None:
    values = [formula(*half) for half in _halves(threads, modifiers, texts)]
    if "F32" in modifiers:
        threads.write(to, values[0])
    else:
        _write_halves(threads, modifiers, to, values)


for _name, _formula in _FORMULAS.items():
    _of_floats = f"{_ROUNDING} SAT {' '.join(_SCALES)}"
    opcode(f"F{_name}", _of_floats)(functools.partial(_arithmetic, _formula, float32))
    opcode(f"D{_name}", _ROUNDING)(functools.partial(_arithmetic, _formula, float64))
    opcode(f"H{_name}2", "MMA BF16_V2 F32 FTZ")(functools.partial(_half_arithmetic, _formula))


def _bound(threads: Registers, modifiers: Modifiers, least: str, x: Array, y: Array) -> Array:
    low, high = (np.minimum, np.maximum) if "NAN" in modifiers else (np.fmin, np.fmax)
    if least in ("PT", "!PT"):
        bound: Array = (low if least == "PT" else high)(x, y)
        return bound
    return np.where(threads.test(least), low(x, y), high(x, y))


@opcode("FMNMX", "NAN FTZ")
def _float_bound(
    threads: Registers, modifiers: Modifiers, to: str, a: str, b: str, least: str
) -> None:
    threads.write(
        to, _bound(threads, modifiers, least, threads.read(a, float32), threads.read(b, float32))
    )


@opcode("HMNMX2", "NAN BF16_V2")
def _half_bound(threads: Registers, modifiers: Modifiers, to: str, *texts: str) -> None:
    _write_halves(
        threads,
        modifiers,
        to,
        [
            _bound(threads, modifiers, texts[-1], *x)
            for x in _halves(threads, modifiers, texts[:-1])
        ],
    )


def _holds(modifiers: Modifiers, x: Array, y: Array) -> Array:
    test = next(name for name in modifiers if name not in ("BF", "BF16_V2"))
    unordered: Array = np.isnan(x) | np.isnan(y)
    if test in ("NAN", "NUM"):
        return unordered if test == "NAN" else ~unordered
    if test in ("MIN", "MAX"):  # whether that is x
        return (x < y if test == "MIN" else x > y) | np.isnan(y)
    holds: Array = ORDERS[test[:2]](x, y)
    return holds | unordered if test.endswith("U") else holds & ~unordered


def _compare(kind: Kind, threads: Registers, modifiers: Modifiers, *operands: str) -> None:
    *to, a, b, other = operands
    x = threads.read(a, kind)
    y = threads.read(b, kind)
    holds = _holds(modifiers, x, y)
    second = np.isnan(x) & np.isnan(y) if modifiers[0] in ("MIN", "MAX") else ~holds
    set_predicates(threads, modifiers, to, (holds, second), other)


opcode("FSETP", _TESTS)(functools.partial(_compare, float32))
opcode("DSETP", _TESTS)(functools.partial(_compare, float64))


@opcode("HSETP2", f"{_TESTS} BF16_V2")
def _compare_halves(threads: Registers, modifiers: Modifiers, p: str, q: str, *texts: str) -> None:
    set_predicates(
        threads,
        modifiers,
        (p, q),
        [_holds(modifiers, *x) for x in _halves(threads, modifiers, texts[:-1])],
        texts[-1],
    )


@opcode("HSET2", f"{_TESTS} BF BF16_V2")
def _flag_halves(threads: Registers, modifiers: Modifiers, to: str, *texts: str) -> None:
    low, high = (
        combined(threads, modifiers, _holds(modifiers, *x), texts[-1])
        for x in _halves(threads, modifiers, texts[:-1])
    )
    one = (
        half_bits(np.ones((1, 1), float32), "BF16_V2" in modifiers)
        if "BF" in modifiers
        else uint32(0xFFFF)
    )
    threads.write(to, high * one << 16 | low * one)


@opcode("FSET", f"{_TESTS} BF")
def _flag(threads: Registers, modifiers: Modifiers, to: str, a: str, b: str, other: str) -> None:
    holds = _holds(modifiers, threads.read(a, float32), threads.read(b, float32))
    threads.write(to, combined(threads, modifiers, holds, other).astype(float32))


@opcode("FCHK")
def _needs_slow_division(threads: Registers, modifiers: Modifiers, to: str, a: str, b: str) -> None:
    """The hardware's limits are not published. These keep the fast path's steps normal."""
    x, y = (np.log2(np.abs(threads.read(text, float32))) for text in (a, b))
    threads.write(to, ~((np.abs(x) < 102) & (np.abs(y) < 125) & (np.abs(x - y) < 125)))


@opcode("MUFU", f"{' '.join(_SPECIAL)} RCP64H RSQ64H")
def _special_function(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    if not modifiers[0].endswith("64H"):
        return threads.write(to, _SPECIAL[modifiers[0]](threads.read(a, float32)))
    x = (
        join(ZERO, threads.read(a, float32).view(uint32)).view(float64)
        if parse(a).file
        else threads.read(a, float64)
    )
    threads.write(to, (_SPECIAL[modifiers[0][:3]](x).view(np.uint64) >> 32).astype(uint32))


@opcode("F2FP", "RELU BF16 F16 F32 PACK_AB")
def _pack(threads: Registers, modifiers: Modifiers, to: str, high: str, low: str) -> None:
    values = [threads.read(text, float32) for text in (low, high)]
    if "RELU" in modifiers:
        values = [np.maximum(value, 0) for value in values]
    _write_halves(threads, modifiers, to, values)


@opcode("F2F", f"{_ROUNDING} F64 F32 F16 BF16")
def _convert(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    sink, source = (name for name in modifiers if name[-1].isdigit())
    if source.endswith("16"):
        x = widen_half(threads.bits(parse(a)) >> 16 * (parse(a).part == "H1"), source == "BF16")
        assert not any([parse(a).sign, parse(a).absolute]), f"unknown operand {a}"
    else:
        x = threads.read(a, float64 if source == "F64" else float32)
    if sink.endswith("16"):
        return threads.write(to, half_bits(x, sink == "BF16"))
    threads.write(to, rounded(x, modifiers, float64 if sink == "F64" else float32))


def _integer_kind(modifiers: Modifiers) -> np.dtype[Any]:
    return np.dtype(next((_INTEGERS[name] for name in modifiers if name in _INTEGERS), "i4"))


@opcode("I2F I2FP", f"{_ROUNDING} F64 F32 {' '.join(_INTEGERS)}")
def _from_integer(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    kind = _integer_kind(modifiers)
    x = threads.read(a, kind.type) if kind.itemsize >= 4 else threads.read(a).astype(kind)
    exact = x.astype(np.longdouble if kind.itemsize == 8 else float64)
    threads.write(to, rounded(exact, modifiers, float64 if "F64" in modifiers else float32))


@opcode("FRND", f"FTZ F64 {' '.join(_TO_WHOLE)}")
def _round(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    threads.write(to, _whole(threads, modifiers, a))


def _whole(threads: Registers, modifiers: Modifiers, a: str) -> Array:
    how = next((_TO_WHOLE[name] for name in modifiers if name in _TO_WHOLE), np.rint)
    return how(threads.read(a, float64 if "F64" in modifiers else float32))


@opcode("F2I", f"FTZ NTZ F64 U32 S64 U64 {' '.join(_TO_WHOLE)}")
def _to_integer(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    kind = _integer_kind(modifiers)
    x = _whole(threads, modifiers, a)
    x = np.where(np.isnan(x), 0, x).astype(np.longdouble if kind.itemsize == 8 else float64)
    threads.write(to, np.clip(x, np.iinfo(kind).min, np.iinfo(kind).max).astype(kind))
