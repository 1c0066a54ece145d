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


def access_size(modifiers: Modifiers) -> int:
    return next((_SIZES[name] for name in modifiers if name in _SIZES), 4)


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
        self.loaded = Traffic()
        self.stored = Traffic()

    def locate(self, at: Array, size: int, tally: Traffic) -> Iterator[_Located]:
        """For each buffer: which of the accesses go there, its items, and their indices."""
        first, last = self._starts.searchsorted([at.min(), at.max()], "right") - 1
        assert first >= 0, "an access outside of every tensor"
        owners = None if first == last else self._starts.searchsorted(at, "right") - 1
        for owner in [first] if owners is None else np.unique(owners):
            start = int(self._starts[owner])
            which = slice(None) if owners is None else owners == owner
            items = _items(self._data[start], size)
            indices = _indices(at[which] - start, size)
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
            size = values.itemsize
            chosen = _chosen(values, on)
            for which, items, indices in self._locate(space, at, on, size, self.memory.stored):
                items.put(indices, chosen[which])

    def place(self, text: str) -> Array:
        return self.address(text[text.rindex("[") + 1 : -1])


def _chosen(values: Array, on: Array) -> Array:
    values = np.broadcast_to(values, on.shape)
    return values.reshape(-1) if on.all() else values[on]


def _load(space: str, threads: Threads, modifiers: Modifiers, to: str, address: str) -> None:
    size = access_size(modifiers)
    items = threads.load(space, threads.place(address), threads.active(), size)
    if size < 4:
        kind = "i" if "S8" in modifiers or "S16" in modifiers else "u"
        return threads.write(to, items.view(f"{kind}{size}").astype(uint32))
    words = items.view(uint32).reshape(*items.shape, -1)
    threads.write(to, *np.ascontiguousarray(words.transpose(2, 0, 1)))


def _store(space: str, threads: Threads, modifiers: Modifiers, address: str, source: str) -> None:
    size = access_size(modifiers)
    words = np.stack(np.broadcast_arrays(*threads.words(source, max(size // 4, 1))), -1)
    items = np.ascontiguousarray(words, f"u{min(size, 4)}").view(f"V{size}")[..., 0]
    threads.store(space, threads.place(address), threads.active(), items)


for _letter, _space in (("G", "global"), ("", "global"), ("S", "shared"), ("L", "local")):
    opcode(f"LD{_letter}", _MODIFIERS)(functools.partial(_load, _space))
    opcode(f"ST{_letter}", _MODIFIERS)(functools.partial(_store, _space))


@opcode("LDGSTS", _MODIFIERS)
def _copy(
    threads: Threads, modifiers: Modifiers, sink: str, source: str, present: str = "PT"
) -> None:
    items = threads.load(
        "global",
        threads.place(source),
        threads.active() & threads.test(present),
        access_size(modifiers),
    )
    threads.store("shared", threads.place(sink), threads.active(), items)


@opcode("LDGDEPBAR DEPBAR CCTL", "LE E PF1 PF2 IVALL")
@opcode("MEMBAR FENCE WARPGROUP", "ALL CTA VIEW ASYNC S ARRIVE DEPBAR LE")
def _only_timing(threads: Threads, modifiers: Modifiers, *operands: str) -> None:
    pass


def _matrix_lanes(threads: Threads, modifiers: Modifiers) -> tuple[int, Array]:
    """How many 8 x 8 matrices there are, and the lanes that have a row's address."""
    count = next((int(name) for name in ("4", "2") if name in modifiers), 1)
    return count, threads.active() & (8 * count > LANES)


def _oriented(modifiers: Modifiers, matrices: Array) -> Array:
    halves = matrices.view(np.uint16).reshape(len(matrices), 4, 8, 8)
    return np.ascontiguousarray(halves.swapaxes(2, 3) if "MT88" in modifiers else halves)


@opcode("LDSM", "16 M88 MT88 2 4")
def _load_matrices(threads: Threads, modifiers: Modifiers, to: str, address: str) -> None:
    count, on = _matrix_lanes(threads, modifiers)
    words = _oriented(modifiers, threads.load("shared", threads.place(address), on, 16)).view(
        uint32
    )
    threads.write(to, *(words[:, i].reshape(-1, WARP) for i in range(count)))


@opcode("STSM", "16 M88 MT88 2 4")
def _store_matrices(threads: Threads, modifiers: Modifiers, address: str, source: str) -> None:
    count, on = _matrix_lanes(threads, modifiers)
    words = np.zeros((len(on), 4, WARP), uint32)
    for i, word in enumerate(threads.words(source, count)):
        words[:, i] = word
    threads.store(
        "shared",
        threads.place(address),
        on,
        _oriented(modifiers, words).view("V16").reshape(on.shape),
    )
