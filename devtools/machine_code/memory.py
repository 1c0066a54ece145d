"""Global, shared and local memory, and the instructions that reach them."""

import ctypes
import functools
from collections import Counter
from collections.abc import Iterable, Iterator
from typing import TypeAlias

import numpy as np
from numpy import int64, uint32

from devtools.machine_code.observer import Access, Observer
from devtools.machine_code.registers import LANES, WARP, Array, Registers
from devtools.machine_code.table import Modifiers, opcode

LOCAL_BYTES = 2048
_SECTOR = 32
_SIZES = {"U8": 1, "S8": 1, "U16": 2, "S16": 2, "64": 8, "128": 16}
_HINTS = "E CONSTANT STRONG GPU SM CTA SYS EF EL LU EU NA BYPASS LTC64B LTC128B LTC256B"
_MODIFIERS = f"{' '.join(_SIZES)} {_HINTS}"
_Located: TypeAlias = tuple[slice | Array, Array, Array]


def _items(data: Array, size: int) -> Array:
    return data[: len(data) // size * size].view(f"V{size}")


def _size(m: Modifiers) -> int:
    return next((_SIZES[name] for name in m if name in _SIZES), 4)


def _indices(at: Array, size: int) -> Array:
    assert not np.bitwise_or.reduce(at) % size, "a misaligned access"
    return at >> size.bit_length() - 1


class Traffic:
    """Loads or stores, by the address of the buffer."""

    def __init__(self) -> None:
        self.requested: Counter[int] = Counter()  # bytes, however often the same ones
        self._sectors: dict[int, Array] = {}

    def note(self, start: int, items: Array, indices: Array) -> None:
        self.requested[start] += items.itemsize * len(indices)
        if start not in self._sectors:
            self._sectors[start] = np.zeros(items.nbytes // _SECTOR + 2, bool)
        self._sectors[start][indices >> (_SECTOR // items.itemsize).bit_length() - 1] = True

    def distinct(self, start: int) -> int:
        """The bytes of the sectors that were touched at all."""
        return _SECTOR * int(np.count_nonzero(self._sectors.get(start, 0)))


class GlobalMemory:
    """Buffers of this process, as sizes by address. It notes what threads ask of each."""

    def __init__(self, buffers: dict[int, int]) -> None:
        self._starts = np.array(sorted(buffers), int64)
        self._data = {
            start: np.frombuffer(memoryview((ctypes.c_ubyte * size).from_address(start)), np.uint8)
            for start, size in buffers.items()
        }
        self.loaded, self.stored = Traffic(), Traffic()

    def locate(self, at: Array, size: int, tally: Traffic) -> Iterator[_Located]:
        """For each buffer: which of the accesses go there, its items, and their indices."""
        first, last = self._starts.searchsorted([at.min(), at.max()], "right") - 1
        assert first >= 0, "an access outside of every tensor"
        owners = None if first == last else self._starts.searchsorted(at, "right") - 1
        for owner in [first] if owners is None else np.unique(owners):
            start = int(self._starts[owner])
            which = slice(None) if owners is None else owners == owner
            items, indices = _items(self._data[start], size), _indices(at[which] - start, size)
            assert indices.max() < len(items), "an access outside of every tensor"
            tally.note(start, items, indices)
            yield which, items, indices


class Threads(Registers):
    """Some blocks of a launch."""

    def __init__(
        self,
        constants: dict[int, bytes],
        special: dict[str, Array],
        *,
        memory: GlobalMemory,
        blocks: Array,
        shared_bytes: int,
        observer: Observer,
    ) -> None:
        super().__init__(constants, special)
        self.memory = memory
        self.observer = observer
        threads = np.arange(len(blocks) * WARP).reshape(-1, WARP)
        self._owners = {"shared": (blocks, shared_bytes), "local": (threads, LOCAL_BYTES)}
        self._own = {
            space: np.zeros((owners.max() + 1) * size, np.uint8)
            for space, (owners, size) in self._owners.items()
        }

    def _locate(
        self, space: str, at: Array, on: Array, size: int, tally: Traffic
    ) -> Iterable[_Located]:
        if space == "global":
            return self.memory.locate(_chosen(at.view(int64), on), size, tally)
        owners, room = self._owners[space]
        offsets = _chosen(at.view(int64), on)
        assert offsets.max() + size <= room, f"an access outside of {space} memory"
        indices = _indices(_chosen(owners * room, on) + offsets, size)
        return [(slice(None), _items(self._own[space], size), indices)]

    def load(self, space: str, at: Array, on: Array, size: int) -> Array:
        """An item for each thread, which is zero where it is not `on`."""
        self.observer.access(Access(space, at, on, size, None))
        found = np.empty(np.count_nonzero(on), f"V{size}")
        if len(found):
            for which, items, indices in self._locate(space, at, on, size, self.memory.loaded):
                found[which] = items.take(indices)
        if len(found) == on.size:
            return found.reshape(on.shape)
        spread = np.zeros(on.shape, found.dtype)
        spread[on] = found
        return spread

    def store(self, space: str, at: Array, on: Array, values: Array) -> None:
        self.observer.access(Access(space, at, on, values.itemsize, values))
        if on.any():
            size, chosen = values.itemsize, _chosen(values, on)
            for which, items, indices in self._locate(space, at, on, size, self.memory.stored):
                items.put(indices, chosen[which])

    def place(self, text: str) -> Array:
        return self.address(text[text.rindex("[") + 1 : -1])


def _chosen(values: Array, on: Array) -> Array:
    values = np.broadcast_to(values, on.shape)
    return values.reshape(-1) if on.all() else values[on]


def _load(space: str, r: Threads, m: Modifiers, to: str, address: str) -> None:
    size = _size(m)
    items = r.load(space, r.place(address), r.active(), size)
    if size < 4:
        return r.write(
            to, items.view(f"{'i' if {'S8', 'S16'} & {*m} else 'u'}{size}").astype(uint32)
        )
    words = items.view(uint32).reshape(*items.shape, -1)
    r.write(to, *np.ascontiguousarray(words.transpose(2, 0, 1)))


def _store(space: str, r: Threads, m: Modifiers, address: str, source: str) -> None:
    size = _size(m)
    words = np.stack(np.broadcast_arrays(*r.words(source, max(size // 4, 1))), -1)
    items = np.ascontiguousarray(words, f"u{min(size, 4)}").view(f"V{size}")[..., 0]
    r.store(space, r.place(address), r.active(), items)


for _letter, _space in (("G", "global"), ("", "global"), ("S", "shared"), ("L", "local")):
    opcode(f"LD{_letter}", _MODIFIERS)(functools.partial(_load, _space))
    opcode(f"ST{_letter}", _MODIFIERS)(functools.partial(_store, _space))


@opcode("LDGSTS", _MODIFIERS)
def _copy(r: Threads, m: Modifiers, sink: str, source: str, present: str = "PT") -> None:
    items = r.load("global", r.place(source), r.active() & r.test(present), _size(m))
    r.store("shared", r.place(sink), r.active(), items)


@opcode("LDGDEPBAR DEPBAR CCTL", "LE E PF1 PF2 IVALL")
def _only_timing(r: Threads, m: Modifiers, *operands: str) -> None:
    pass


def _matrix_lanes(r: Threads, m: Modifiers) -> tuple[int, Array]:
    """How many 8 x 8 matrices there are, and the lanes that have a row's address."""
    count = 4 if "4" in m else 2 if "2" in m else 1
    return count, r.active() & (8 * count > LANES)


def _oriented(m: Modifiers, matrices: Array) -> Array:
    halves = matrices.view(np.uint16).reshape(len(matrices), 4, 8, 8)
    return np.ascontiguousarray(halves.swapaxes(2, 3) if "MT88" in m else halves)


@opcode("LDSM", "16 M88 MT88 2 4")
def _load_matrices(r: Threads, m: Modifiers, to: str, address: str) -> None:
    count, on = _matrix_lanes(r, m)
    words = _oriented(m, r.load("shared", r.place(address), on, 16)).view(uint32)
    r.write(to, *(words[:, i].reshape(-1, WARP) for i in range(count)))


@opcode("STSM", "16 M88 MT88 2 4")
def _store_matrices(r: Threads, m: Modifiers, address: str, source: str) -> None:
    count, on = _matrix_lanes(r, m)
    words = np.zeros((len(on), 4, WARP), uint32)
    for i, word in enumerate(r.words(source, count)):
        words[:, i] = word
    r.store("shared", r.place(address), on, _oriented(m, words).view("V16").reshape(on.shape))
