"""The registers of many warps, and the operands that name them.

A value is an array that broadcasts to (warps, 32), and is never changed in place.
"""

import functools
import re
from collections import defaultdict
from typing import Any, NamedTuple, TypeAlias

import numpy as np
from numpy import float32, float64, uint32, uint64
from numpy.typing import DTypeLike

Array: TypeAlias = np.ndarray[Any, Any]
Kind: TypeAlias = type  # one of NumPy's scalar types
WARP = 32
LANES = np.arange(WARP, dtype=uint32)[None]
ZERO = np.zeros((1, 1), uint32)
TRUE = np.ones((1, 1), bool)
_OPERAND = re.compile(
    r"([-~!]?)(\|?)(?:(U?[RP])(\d+|Z|T)|c\[(\w+)\]\[([^\]]+)\])(?:\.(\w+))?\|?(?:\.(\w+))?"
)
PREDICATE = re.compile(r"!?U?P[\dT]")


class Operand(NamedTuple):
    file: str  # R, UR, P, UP, c for a constant, or "" for a number
    index: Any  # None for RZ and PT; a constant's bank and address; a number's text
    sign: str = ""
    absolute: bool = False
    part: str | None = None


@functools.cache
def parse(text: str) -> Operand:
    if not (found := _OPERAND.fullmatch(text)):
        return Operand("", text)
    sign, bars, file, index, bank, address, inner, outer = found.groups()
    if bank:
        return Operand("c", (int(bank, 16), address), sign, bool(bars), inner or outer)
    number = int(index) if index.isdigit() else None
    return Operand(file, number, sign, bool(bars), inner or outer)


@functools.cache
def _number(text: str, kind: type) -> Array:
    if "0x" in text:
        bits = np.dtype(kind).itemsize * 8
        return np.full((1, 1), int(text, 16) % 2**bits, f"u{bits // 8}").view(kind)
    assert np.dtype(kind).kind == "f", f"unknown operand {text}"
    return np.full((1, 1), float(re.sub("[QS]NAN", "nan", text)), kind)


def join(low: Array, high: Array) -> Array:
    whole: Array = high.astype(uint64) << uint64(32) | low
    return whole


class Registers:
    def __init__(self, constants: dict[int, bytes], special: dict[str, Array]) -> None:
        self.special = special
        self._constants = {bank: np.frombuffer(data, np.uint8) for bank, data in constants.items()}
        self._files: dict[str, dict[int | None, Array]] = {
            name: defaultdict(lambda: TRUE) if "P" in name else defaultdict(lambda: ZERO)
            for name in ("R", "UR", "P", "UP")
        }
        self.group = TRUE  # the threads at this instruction
        self.guard: Array | None = None  # those that its predicate lets through, unless all
        self.alone = True  # whether all other threads have ended

    def active(self) -> Array:
        return self.group if self.guard is None else self.group & self.guard

    def address(self, text: str) -> Array:
        """The sum in brackets, such as `R2.64+UR4+0x10`."""
        total = np.zeros((1, 1), uint64)
        wide = ".64" in text or ".U32" in text
        for term in text.split("+"):
            name, _, suffix = term.partition(".")
            assert suffix in ("", "64", "U32"), f"unknown address {text}"
            total = total + self.read(name, uint64 if wide and suffix != "U32" else uint32)
        return total if wide else total & uint64(0xFFFFFFFF)

    def constant(self, bank: int, address: str, kind: DTypeLike) -> Array:
        at = self.address(address).astype(np.int64)
        if at.size > 1:  # idle threads may have any address
            at = np.where(self.active(), at, at.min())
        places = at[..., None] + np.arange(np.dtype(kind).itemsize)
        values: Array = self._constants[bank][places].view(kind)[..., 0]
        return values

    def bits(self, operand: Operand, kind: Kind = uint32) -> Array:
        """Without its sign. A kind of 8 bytes takes a pair of registers."""
        file, index = operand[:2]
        if file == "":
            return _number(index, kind)
        if file == "c":
            bank, address = index
            return self.constant(bank, address, kind)
        value: Array = self._files[file][index]
        if np.dtype(kind).itemsize == 8:
            value = join(value, ZERO if index is None else self._files[file][index + 1])
        return value.view(kind)

    def read(self, text: str, kind: Kind = uint32) -> Array:
        operand = parse(text)
        assert operand.part is None, f"unknown operand {text}"
        value = self.bits(operand, kind)
        value = np.abs(value) if operand.absolute else value
        if operand.sign == "-":
            return -value
        return ~value if operand.sign == "~" else value

    def words(self, text: str, count: int) -> list[Array]:
        file, index = parse(text)[:2]
        return [self._files[file][None if index is None else index + i] for i in range(count)]

    def test(self, text: str) -> Array:
        operand = parse(text)
        if operand.part == "SIGN":
            return self.bits(operand, np.int32) < 0
        assert "P" in operand.file, f"{text} is no predicate"
        value = self._files[operand.file][operand.index]
        return ~value if operand.sign else value

    def write(self, text: str, *values: Array) -> None:
        """To successive registers, of which a value of 8 bytes takes two."""
        file, index = parse(text)[:2]
        if index is None:
            return
        on = self.guard if self.alone else self.active()
        registers = self._files[file]
        if on is not None and file[0] == "U":  # a warp has one of these
            on = np.any(self.active(), 1, keepdims=True)
        for value in values:
            if "P" in file:
                parts = [value]
            elif value.itemsize == 8:
                whole = value.view(uint64)
                parts = [whole.astype(uint32), (whole >> uint64(32)).astype(uint32)]
            else:
                parts = [value.view(uint32)]
            for part in parts:
                registers[index] = part if on is None else np.where(on, part, registers[index])
                index += 1


def rounded(exact: Array, modifiers: tuple[str, ...], kind: Kind = float32) -> Array:
    near: Array = exact.astype(kind)
    if "RZ" in modifiers:
        return np.where(np.abs(near) > np.abs(exact), np.nextafter(near, kind(0)), near)
    if "RM" in modifiers:
        return np.where(near > exact, np.nextafter(near, kind(-np.inf)), near)
    if "RP" in modifiers:
        return np.where(near < exact, np.nextafter(near, kind(np.inf)), near)
    return near


def widen_half(bits: Array, brain: bool) -> Array:
    """The low 16 bits, as bfloat16 or float16."""
    if brain:
        return (bits << uint32(16)).view(float32)
    return bits.astype(np.uint16).view(np.float16).astype(float32)


def half_bits(x: Array, brain: bool) -> Array:
    if not brain:
        return x.astype(np.float16).view(np.uint16).astype(uint32)
    bits = x.astype(float32).view(uint32)
    return np.where(np.isnan(x), uint32(0x7FFF), (bits + 0x7FFF + (bits >> 16 & 1)) >> 16)


WIDER: dict[Kind, Kind] = {float32: float64, float64: np.longdouble}
