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


def _kind(m: Modifiers) -> Kind:
    return uint32 if "U32" in m else int32


def _carries(r: Registers, operands: tuple[str, ...]) -> tuple[list[str], list[str], list[Array]]:
    """The predicates before the values, which take carries; the values; the carries after them."""
    places = [i for i, text in enumerate(operands) if not PREDICATE.fullmatch(text)]
    first, end = places[0], places[-1] + 1
    return list(operands[:first]), list(operands[first:end]), list(map(r.test, operands[end:]))


def _add(r: Registers, to: str, out: list[str], terms: list[Array]) -> None:
    total = functools.reduce(operator.add, [t.astype(uint64) for t in terms] if out else terms)
    r.write(to, total.astype(uint32, copy=False))
    for i, predicate in enumerate(out):
        r.write(predicate, total >> uint64(32) > i)


def _signed(value: Array, sign: str) -> list[Array]:
    """A negation is a complement plus one, which carries."""
    return [~value, TRUE] if sign == "-" else [~value] if sign else [value]


def _term(r: Registers, text: str) -> list[Array]:
    return _signed(r.bits(parse(text)), parse(text).sign)


@opcode("MOV UMOV")
def _move(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.write(to, r.read(a))


@opcode("S2R S2UR CS2R", "32")
def _special(r: Registers, m: Modifiers, to: str, name: str) -> None:
    r.write(to, *([ZERO] * (1 if m else 2) if name == "SRZ" else [r.special[name]]))


@opcode("LDC ULDC", " ".join(CONSTANT_KINDS))
def _constant(r: Registers, m: Modifiers, to: str, a: str) -> None:
    bank, address = parse(a).index
    value = r.constant(bank, address, CONSTANT_KINDS[m[0]] if m else uint32)
    r.write(to, value if value.itemsize == 8 else value.astype(uint32))


@opcode("SEL USEL FSEL", "FTZ")
def _select(r: Registers, m: Modifiers, to: str, a: str, b: str, first: str) -> None:
    chosen = np.where(r.test(first), r.read(a, np.float32), r.read(b, np.float32))
    r.write(to, chosen)


@opcode("IADD3 UIADD3 VIADD", "X")
def _sum(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    out, values, carries = _carries(r, operands)
    _add(r, to, out, [term for text in values for term in _term(r, text)] + carries)


@opcode("IMAD UIMAD", "U32 MOV IADD SHL X WIDE HI")
def _multiply_add(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    out, (a, b, c), carries = _carries(r, operands)
    if "WIDE" not in m and "HI" not in m:
        return _add(r, to, out, [r.read(a) * r.read(b), *_term(r, c), *carries])
    product = (r.read(a, _kind(m)).astype(int64) * r.read(b, _kind(m))).view(uint64)
    addend = r.read(c, uint64)
    total = sum(carries, product + addend)
    r.write(to, (total >> uint64(32)).astype(uint32) if "HI" in m else total)
    for predicate in out:
        r.write(predicate, total < product)


@opcode("LEA ULEA", "HI X SX32")
def _shift_add(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    out, (a, b, *high, count), carries = _carries(r, operands)
    value, shift = r.bits(parse(a)), int(count, 16)
    if "HI" in m:
        whole = value.view(int32).astype(int64) if "SX32" in m else join(value, r.read(high[0]))
        value = (whole >> 32 - shift).astype(uint32)
    else:
        value = value << shift
    _add(r, to, out, [*_signed(value, parse(a).sign), *_term(r, b), *carries])


@opcode("SHF USHF", "L R W U32 S32 U64 S64 HI")
def _funnel(r: Registers, m: Modifiers, to: str, low: str, count: str, high: str) -> None:
    size = 64 if "U64" in m or "S64" in m else 32
    shift = r.read(count) & size - 1 if "W" in m else np.minimum(r.read(count), size)
    whole = join(r.read(low), r.read(high)).view(int64 if "S32" in m or "S64" in m else uint64)
    whole = whole << shift if "L" in m else whole >> shift
    r.write(to, (whole >> 32 if "HI" in m else whole).astype(uint32))


def _truth(table: int, first: Array, *others: Array) -> Array:
    """The bitwise function with that table, in which `first` chooses the upper half."""
    ones = (1 << (1 << len(others))) - 1
    high, low = divmod(table, ones + 1)
    if table in (0, ones * (ones + 2)):
        nothing: Array = np.zeros((1, 1), first.dtype)
        return ~nothing if table else nothing
    if high == low:
        return _truth(low, *others)
    if high ^ low == ones:
        return first if low == 0 else ~first if high == 0 else first ^ _truth(low, *others)
    if low == 0:
        return first & _truth(high, *others)
    return first & _truth(high, *others) | ~first & _truth(low, *others)


@opcode("LOP3 ULOP3", "LUT")
def _bitwise(r: Registers, m: Modifiers, *operands: str) -> None:
    out, (to, a, b, c, table), (also,) = _carries(r, operands)
    value = _truth(int(table, 16), r.read(a), r.read(b), r.read(c))
    r.write(to, value)
    for predicate in out:
        r.write(predicate, (value != 0) | also)


@opcode("PLOP3 UPLOP3", "LUT")
def _logic(r: Registers, m: Modifiers, first: str, second: str, *operands: str) -> None:
    inputs = list(map(r.test, operands[:3]))
    for to, table in zip((first, second), operands[3:], strict=True):
        r.write(to, _truth(int(table, 16), *inputs))


def combined(r: Registers, m: Modifiers, holds: Array, other: str) -> Array:
    both: Array = next(_LOGIC[name] for name in m if name in _LOGIC)(holds, r.test(other))
    return both


def set_predicates(
    r: Registers, m: Modifiers, to: Sequence[str], results: Sequence[Array], other: str
) -> None:
    values = [combined(r, m, holds, other) for holds in results]
    for predicate, value in zip(to, values, strict=True):
        r.write(predicate, value)


@opcode("ISETP UISETP", f"{' '.join(ORDERS | _LOGIC)} U32 EX")
def _compare(r: Registers, m: Modifiers, p: str, q: str, a: str, b: str, *others: str) -> None:
    x, y = r.read(a, _kind(m)), r.read(b, _kind(m))
    holds = ORDERS[m[0]](x, y)
    if "EX" in m:  # the low words decide where the high ones are equal
        holds = np.where(x == y, r.test(others[1]), holds)
    set_predicates(r, m, (p, q), (holds, ~holds), others[0])


@opcode("VIMNMX VIADDMNMX", "U32")
def _bound(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    *terms, y = (r.read(text, _kind(m)) for text in operands[:-1])
    x = functools.reduce(operator.add, terms)
    r.write(to, np.where(r.test(operands[-1]), np.minimum(x, y), np.maximum(x, y)))


@opcode("VIMNMX3", "U32")
def _bound_of_three(r: Registers, m: Modifiers, to: str, *operands: str) -> None:
    values = np.stack(np.broadcast_arrays(*(r.read(text, _kind(m)) for text in operands[:-1])))
    r.write(to, np.where(r.test(operands[-1]), values.min(0), values.max(0)))


@opcode("IABS")
def _absolute(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.write(to, np.abs(r.read(a, int32)))


@opcode("PRMT UPRMT")
def _permute(r: Registers, m: Modifiers, to: str, a: str, selector: str, b: str) -> None:
    words, choices = (r.read(a), r.read(b)), r.read(selector)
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
    r.write(to, value)


def _bits_of(x: Array) -> Array:
    bits: Array = x[..., None] >> LANES[0] & 1
    return bits


@opcode("POPC UPOPC")
def _population(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.write(to, _bits_of(r.read(a)).sum(-1, uint32))


@opcode("BREV UBREV")
def _reverse(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.write(to, (_bits_of(r.read(a))[..., ::-1] << LANES[0]).sum(-1, uint32))


@opcode("FLO UFLO", "U32 SH")
def _leading_one(r: Registers, m: Modifiers, to: str, a: str) -> None:
    assert "U32" in m
    place = np.frexp(r.read(a).astype(np.float64))[1].astype(int32) - 1
    r.write(to, np.where(place < 0, place, 31 - place) if "SH" in m else place)


@opcode("SGXT USGXT", "U32")
def _extend(r: Registers, m: Modifiers, to: str, a: str, count: str) -> None:
    unused: Array = (32 - np.minimum(r.read(count), 32)).view(_kind(m))
    r.write(to, r.read(a, _kind(m)) << unused >> unused)


@opcode("BMSK UBMSK")
def _bit_mask(r: Registers, m: Modifiers, to: str, start: str, count: str) -> None:
    r.write(to, ((1 << r.read(count)) - 1) << r.read(start))


@opcode("P2R", "B1 B2 B3")
def _save_predicates(r: Registers, m: Modifiers, to: str, _: str, a: str, mask: str) -> None:
    shift, chosen = 8 * int(m[0][1]) if m else 0, int(mask, 16)
    value: Array = r.read(a) & ~uint32(chosen << shift)
    for i in (i for i in range(7) if chosen >> i & 1):
        value = value | r.test(f"P{i}").astype(uint32) << shift + i
    r.write(to, value)


@opcode("R2P")
def _restore_predicates(r: Registers, m: Modifiers, _: str, a: str, mask: str) -> None:
    value = r.bits(parse(a)) >> 8 * int((parse(a).part or "B0")[1])
    for i in (i for i in range(7) if int(mask, 16) >> i & 1):
        r.write(f"P{i}", value >> i & 1 != 0)


def _from_lanes(r: Registers, value: Array, lanes: Array) -> Array:
    value = np.broadcast_to(value, r.group.shape)
    return value[:, lanes[0]] if len(lanes) == 1 else np.take_along_axis(value, lanes, 1)


@opcode("R2UR")
def _to_uniform(r: Registers, m: Modifiers, to: str, a: str) -> None:
    r.write(to, _from_lanes(r, r.read(a), r.active().argmax(1)[:, None]))


@opcode("SHFL", "IDX UP DOWN BFLY")
def _shuffle(r: Registers, m: Modifiers, p: str, to: str, a: str, b: str, c: str) -> None:
    lane, step, limits = LANES.view(int32), r.read(b, int32) & 31, r.read(c, int32)
    segment = limits >> 8 & 31
    limit = lane & segment | limits & 31 & ~segment
    source = dict(IDX=lane & segment | step & ~segment, UP=lane - step, DOWN=lane + step)
    chosen = source.get(m[0], lane ^ step)
    valid = chosen >= limit if m[0] == "UP" else chosen <= limit
    r.write(to, np.ascontiguousarray(_from_lanes(r, r.read(a), np.where(valid, chosen, lane))))
    r.write(p, valid)


def _ballot(votes: Array) -> Array:
    mask: Array = (votes.astype(uint32) << LANES).sum(-1, uint32)
    return mask


@opcode("VOTE VOTEU", "ANY ALL")
def _vote(r: Registers, m: Modifiers, *operands: str) -> None:
    *to, p, vote = operands
    everyone, ayes = _ballot(r.active())[:, None], _ballot(r.active() & r.test(vote))[:, None]
    for register in to:
        r.write(register, ayes)
    r.write(p, ayes != 0 if "ANY" in m else ayes == everyone)


@opcode("MATCH", "ANY")
def _match(r: Registers, m: Modifiers, to: str, a: str) -> None:
    value = np.broadcast_to(r.read(a), (len(r.group), WARP))
    r.write(to, _ballot((value[:, :, None] == value[:, None]) & r.active()[:, None]))


@opcode("REDUX", "MIN MAX SUM OR XOR S32")
def _reduce(r: Registers, m: Modifiers, to: str, a: str) -> None:
    kind = int32 if "S32" in m else uint32
    how, neutral = {
        "MIN": (np.minimum, np.iinfo(kind).max),
        "MAX": (np.maximum, np.iinfo(kind).min),
        "SUM": (np.add, 0),
        "OR": (np.bitwise_or, 0),
        "XOR": (np.bitwise_xor, 0),
    }.get(m[0] if m else "", (np.bitwise_and, ~kind(0)))
    values = np.where(r.active(), r.read(a, kind), kind(neutral))
    r.write(to, how.reduce(values, 1, kind, keepdims=True))


@opcode("NOP YIELD ENDCOLLECTIVE MEMBAR ERRBAR CGAERRBAR", "SC ALL CTA GPU")
def _nothing(r: Registers, m: Modifiers) -> None:
    pass
