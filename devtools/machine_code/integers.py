"""Moves, integer arithmetic, predicates, and exchanges within a warp."""

import functools
import operator
from collections.abc import Sequence

import numpy as np
from numpy import int32, int64, uint32, uint64

from devtools.machine_code.registers import (
    LANES,
    PREDICATE,
    TRUE,
    WARP,
    ZERO,
    Array,
    Kind,
    Registers,
    join,
    parse,
)
from devtools.machine_code.table import Modifiers, opcode

ORDERS = {name: getattr(operator, name.lower()) for name in ("EQ", "NE", "LT", "LE", "GT", "GE")}
_LOGIC = {"AND": operator.and_, "OR": operator.or_, "XOR": operator.xor}
CONSTANT_KINDS = {"U8": "u1", "S8": "i1", "U16": "u2", "S16": "i2", "64": "u8"}


def _kind(modifiers: Modifiers) -> Kind:
    return uint32 if "U32" in modifiers else int32


def _carries(
    threads: Registers, operands: tuple[str, ...]
) -> tuple[list[str], list[str], list[Array]]:
    """The predicates before the values, which take carries; the values; the carries after them."""
    places = [i for i, text in enumerate(operands) if not PREDICATE.fullmatch(text)]
    first = places[0]
    end = places[-1] + 1
    return (
        list(operands[:first]),
        list(operands[first:end]),
        list(map(threads.test, operands[end:])),
    )


def _add(threads: Registers, to: str, out: list[str], terms: list[Array]) -> None:
    total = functools.reduce(operator.add, [t.astype(uint64) for t in terms] if out else terms)
    threads.write(to, total.astype(uint32, copy=False))
    for i, predicate in enumerate(out):
        threads.write(predicate, total >> uint64(32) > i)


def _signed(value: Array, sign: str) -> list[Array]:
    """A negation is a complement plus one, which carries."""
    if sign == "-":
        return [~value, TRUE]
    return [~value] if sign else [value]


def _term(threads: Registers, text: str) -> list[Array]:
    return _signed(threads.bits(parse(text)), parse(text).sign)


@opcode("MOV UMOV")
def _move(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    threads.write(to, threads.read(a))


@opcode("S2R S2UR CS2R", "32")
def _special(threads: Registers, modifiers: Modifiers, to: str, name: str) -> None:
    if name != "SRZ":
        threads.write(to, threads.special[name])
    elif "32" in modifiers:
        threads.write(to, ZERO)
    else:
        threads.write(to, ZERO, ZERO)


@opcode("LDC ULDC", " ".join(CONSTANT_KINDS))
def _constant(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    bank, address = parse(a).index
    value = threads.constant(bank, address, CONSTANT_KINDS[modifiers[0]] if modifiers else uint32)
    threads.write(to, value if value.itemsize == 8 else value.astype(uint32))


@opcode("SEL USEL FSEL", "FTZ")
def _select(threads: Registers, modifiers: Modifiers, to: str, a: str, b: str, first: str) -> None:
    chosen = np.where(threads.test(first), threads.read(a, np.float32), threads.read(b, np.float32))
    threads.write(to, chosen)


@opcode("IADD3 UIADD3 VIADD", "X 64")
def _sum(threads: Registers, modifiers: Modifiers, to: str, *operands: str) -> None:
    if "64" in modifiers:
        first, second, third = (threads.read(text, uint64) for text in operands)
        return threads.write(to, first + second + third)
    out, values, carries = _carries(threads, operands)
    _add(threads, to, out, [term for text in values for term in _term(threads, text)] + carries)


@opcode("IMAD UIMAD", "U32 MOV IADD SHL X WIDE HI")
def _multiply_add(threads: Registers, modifiers: Modifiers, to: str, *operands: str) -> None:
    out, (a, b, c), carries = _carries(threads, operands)
    if "WIDE" not in modifiers and "HI" not in modifiers:
        return _add(
            threads, to, out, [threads.read(a) * threads.read(b), *_term(threads, c), *carries]
        )
    product = (
        threads.read(a, _kind(modifiers)).astype(int64) * threads.read(b, _kind(modifiers))
    ).view(uint64)
    addend = threads.read(c, uint64)
    total = sum(carries, product + addend)
    threads.write(to, (total >> uint64(32)).astype(uint32) if "HI" in modifiers else total)
    for predicate in out:
        threads.write(predicate, total < product)


@opcode("LEA ULEA", "HI X SX32")
def _shift_add(threads: Registers, modifiers: Modifiers, to: str, *operands: str) -> None:
    out, (a, b, *high, count), carries = _carries(threads, operands)
    value = threads.bits(parse(a))
    shift = int(count, 16)
    if "HI" in modifiers:
        whole = (
            value.view(int32).astype(int64)
            if "SX32" in modifiers
            else join(value, threads.read(high[0]))
        )
        value = (whole >> 32 - shift).astype(uint32)
    else:
        value = value << shift
    _add(threads, to, out, [*_signed(value, parse(a).sign), *_term(threads, b), *carries])


@opcode("SHF USHF", "L R W U32 S32 U64 S64 HI")
def _funnel(
    threads: Registers, modifiers: Modifiers, to: str, low: str, count: str, high: str
) -> None:
    size = 64 if "U64" in modifiers or "S64" in modifiers else 32
    shift = (
        threads.read(count) & size - 1
        if "W" in modifiers
        else np.minimum(threads.read(count), size)
    )
    whole = join(threads.read(low), threads.read(high)).view(
        int64 if "S32" in modifiers or "S64" in modifiers else uint64
    )
    whole = whole << shift if "L" in modifiers else whole >> shift
    threads.write(to, (whole >> 32 if "HI" in modifiers else whole).astype(uint32))


def _truth(table: int, first: Array, *others: Array) -> Array:
    """The bitwise function with that table, in which `first` chooses the upper half."""
    ones = (1 << (1 << len(others))) - 1
    high, low = divmod(table, ones + 1)
    if table in (0, ones * (ones + 2)):
        nothing: Array = np.zeros((1, 1), first.dtype)
        return ~nothing if table else nothing
    if high == low:
        return _truth(low, *others)
    if (high, low) == (ones, 0):
        return first
    if (high, low) == (0, ones):
        return ~first
    if high ^ low == ones:
        return first ^ _truth(low, *others)
    if low == 0:
        return first & _truth(high, *others)
    return first & _truth(high, *others) | ~first & _truth(low, *others)


@opcode("LOP3 ULOP3", "LUT")
def _bitwise(threads: Registers, modifiers: Modifiers, *operands: str) -> None:
    out, (to, a, b, c, table), (also,) = _carries(threads, operands)
    value = _truth(int(table, 16), threads.read(a), threads.read(b), threads.read(c))
    threads.write(to, value)
    for predicate in out:
        threads.write(predicate, (value != 0) | also)


@opcode("PLOP3 UPLOP3", "LUT")
def _logic(
    threads: Registers, modifiers: Modifiers, first: str, second: str, *operands: str
) -> None:
    inputs = list(map(threads.test, operands[:3]))
    for to, table in zip((first, second), operands[3:], strict=True):
        threads.write(to, _truth(int(table, 16), *inputs))


def combined(threads: Registers, modifiers: Modifiers, holds: Array, other: str) -> Array:
    both: Array = next(_LOGIC[name] for name in modifiers if name in _LOGIC)(
        holds, threads.test(other)
    )
    return both


def set_predicates(
    threads: Registers,
    modifiers: Modifiers,
    to: Sequence[str],
    results: Sequence[Array],
    other: str,
) -> None:
    values = [combined(threads, modifiers, holds, other) for holds in results]
    for predicate, value in zip(to, values, strict=True):
        threads.write(predicate, value)


@opcode("ISETP UISETP", f"{' '.join(ORDERS | _LOGIC)} U32 EX")
def _compare(
    threads: Registers, modifiers: Modifiers, p: str, q: str, a: str, b: str, *others: str
) -> None:
    x = threads.read(a, _kind(modifiers))
    y = threads.read(b, _kind(modifiers))
    holds = ORDERS[modifiers[0]](x, y)
    if "EX" in modifiers:  # the low words decide where the high ones are equal
        holds = np.where(x == y, threads.test(others[1]), holds)
    set_predicates(threads, modifiers, (p, q), (holds, ~holds), others[0])


@opcode("VIMNMX VIADDMNMX", "U32")
def _bound(threads: Registers, modifiers: Modifiers, to: str, *operands: str) -> None:
    *terms, y = (threads.read(text, _kind(modifiers)) for text in operands[:-1])
    x = functools.reduce(operator.add, terms)
    threads.write(to, np.where(threads.test(operands[-1]), np.minimum(x, y), np.maximum(x, y)))


@opcode("VIMNMX3", "U32")
def _bound_of_three(threads: Registers, modifiers: Modifiers, to: str, *operands: str) -> None:
    values = np.stack(
        np.broadcast_arrays(*(threads.read(text, _kind(modifiers)) for text in operands[:-1]))
    )
    threads.write(to, np.where(threads.test(operands[-1]), values.min(0), values.max(0)))


@opcode("IABS")
def _absolute(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    threads.write(to, np.abs(threads.read(a, int32)))


@opcode("PRMT UPRMT")
def _permute(
    threads: Registers, modifiers: Modifiers, to: str, a: str, selector: str, b: str
) -> None:
    words = (threads.read(a), threads.read(b))
    choices = threads.read(selector)
    value: Array = ZERO
    for place in range(4):
        choice = choices >> 4 * place
        word = (
            words[choice.item() >> 2 & 1]
            if choice.size == 1
            else np.where(choice & 4, *words[::-1])
        )
        byte = word >> 8 * (choice & 3) & 0xFF
        if (choice & 8).any():
            byte = np.where(choice & 8, (byte >> 7) * 0xFF, byte)
        value = value | byte << 8 * place
    threads.write(to, value)


def _bits_of(x: Array) -> Array:
    bits: Array = x[..., None] >> LANES[0] & 1
    return bits


@opcode("POPC UPOPC")
def _population(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    threads.write(to, _bits_of(threads.read(a)).sum(-1, uint32))


@opcode("BREV UBREV")
def _reverse(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    threads.write(to, (_bits_of(threads.read(a))[..., ::-1] << LANES[0]).sum(-1, uint32))


@opcode("FLO UFLO", "U32 SH")
def _leading_one(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    assert "U32" in modifiers
    place = np.frexp(threads.read(a).astype(np.float64))[1].astype(int32) - 1
    threads.write(to, np.where(place < 0, place, 31 - place) if "SH" in modifiers else place)


@opcode("SGXT USGXT", "U32")
def _extend(threads: Registers, modifiers: Modifiers, to: str, a: str, count: str) -> None:
    unused: Array = (32 - np.minimum(threads.read(count), 32)).view(_kind(modifiers))
    threads.write(to, threads.read(a, _kind(modifiers)) << unused >> unused)


@opcode("BMSK UBMSK")
def _bit_mask(threads: Registers, modifiers: Modifiers, to: str, start: str, count: str) -> None:
    threads.write(to, ((1 << threads.read(count)) - 1) << threads.read(start))


def _predicates_in(mask: int) -> list[int]:
    return [index for index in range(7) if mask >> index & 1]


@opcode("P2R", "B1 B2 B3")
def _save_predicates(
    threads: Registers, modifiers: Modifiers, to: str, _: str, a: str, mask: str
) -> None:
    shift = 8 * int(modifiers[0][1]) if modifiers else 0
    chosen = int(mask, 16)
    value: Array = threads.read(a) & ~uint32(chosen << shift)
    for i in _predicates_in(chosen):
        value = value | threads.test(f"P{i}").astype(uint32) << shift + i
    threads.write(to, value)


@opcode("R2P")
def _restore_predicates(
    threads: Registers, modifiers: Modifiers, _: str, a: str, mask: str
) -> None:
    value = threads.bits(parse(a)) >> 8 * int((parse(a).part or "B0")[1])
    for i in _predicates_in(int(mask, 16)):
        threads.write(f"P{i}", value >> i & 1 != 0)


def _from_lanes(threads: Registers, value: Array, lanes: Array) -> Array:
    value = np.broadcast_to(value, threads.group.shape)
    return value[:, lanes[0]] if len(lanes) == 1 else np.take_along_axis(value, lanes, 1)


@opcode("R2UR")
def _to_uniform(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    threads.write(to, _from_lanes(threads, threads.read(a), threads.active().argmax(1)[:, None]))


@opcode("SHFL", "IDX UP DOWN BFLY")
def _shuffle(
    threads: Registers, modifiers: Modifiers, p: str, to: str, a: str, b: str, c: str
) -> None:
    lane = LANES.view(int32)
    step = threads.read(b, int32) & 31
    limits = threads.read(c, int32)
    segment = limits >> 8 & 31
    limit = lane & segment | limits & 31 & ~segment
    source = dict(IDX=lane & segment | step & ~segment, UP=lane - step, DOWN=lane + step)
    chosen = source.get(modifiers[0], lane ^ step)
    valid = chosen >= limit if modifiers[0] == "UP" else chosen <= limit
    threads.write(
        to,
        np.ascontiguousarray(_from_lanes(threads, threads.read(a), np.where(valid, chosen, lane))),
    )
    threads.write(p, valid)


def _ballot(votes: Array) -> Array:
    mask: Array = (votes.astype(uint32) << LANES).sum(-1, uint32)
    return mask


@opcode("VOTE VOTEU", "ANY ALL")
def _vote(threads: Registers, modifiers: Modifiers, *operands: str) -> None:
    *to, p, vote = operands
    everyone = _ballot(threads.active())[:, None]
    ayes = _ballot(threads.active() & threads.test(vote))[:, None]
    for register in to:
        threads.write(register, ayes)
    threads.write(p, ayes != 0 if "ANY" in modifiers else ayes == everyone)


@opcode("MATCH", "ANY")
def _match(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    value = np.broadcast_to(threads.read(a), (len(threads.group), WARP))
    threads.write(to, _ballot((value[:, :, None] == value[:, None]) & threads.active()[:, None]))


@opcode("REDUX", "MIN MAX SUM OR XOR S32")
def _reduce(threads: Registers, modifiers: Modifiers, to: str, a: str) -> None:
    kind = int32 if "S32" in modifiers else uint32
    how, neutral = {
        "MIN": (np.minimum, np.iinfo(kind).max),
        "MAX": (np.maximum, np.iinfo(kind).min),
        "SUM": (np.add, 0),
        "OR": (np.bitwise_or, 0),
        "XOR": (np.bitwise_xor, 0),
    }.get(modifiers[0] if modifiers else "", (np.bitwise_and, ~kind(0)))
    values = np.where(threads.active(), threads.read(a, kind), kind(neutral))
    threads.write(to, how.reduce(values, 1, kind, keepdims=True))


@opcode("NOP YIELD ENDCOLLECTIVE MEMBAR ERRBAR CGAERRBAR", "SC ALL CTA GPU")
def _nothing(threads: Registers, modifiers: Modifiers) -> None:
    pass
