"""Finds the races of a launch, in global and shared memory.

Two accesses by different threads race if they touch the same byte, at least one writes, and nothing
orders them. A barrier orders the threads of a block, `__syncwarp` those of a warp, and nothing
those of different blocks. So a race is found even if the interpreter's order gives right values.

Where several of Triton's threads hold copies of one number, they all store it to shared memory. So
it is no race there if warps store the same value, or a warp's threads store in one instruction.
The copies within a warp can differ in their last bits, after a sum whose first step was fused.
"""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from devtools.machine_code.code import Instruction, Kernel
from devtools.machine_code.observer import Access, Observer
from devtools.machine_code.registers import WARP, Array, Registers

# Where the assembler knows that a warp moves together, it leaves a NOP in place of `__syncwarp`.
_ORDERING_A_WARP = {"BAR", "WARPSYNC", "NOP"}
_COPY_SCOREBOARD = "SB0"  # which counts the groups of asynchronous copies

# An access by one thread. Its `phase` counts the barriers that the thread has passed, and its
# `warp_phase` the times that its warp has been ordered. `value` has the bytes that it stores.
_TOUCH = np.dtype(
    [
        ("address", np.int64),
        ("size", np.int8),
        ("thread", np.int32),
        ("phase", np.int32),
        ("warp_phase", np.int32),
        ("instruction", np.int32),
        ("writes", bool),
        ("value", np.uint8, 16),
    ]
)


class Race(NamedTuple):
    kernel: str
    space: str
    between: str  # "blocks", "warps" or "threads"
    write: str  # the text of an instruction, as is the next
    other: str


class _Copy(NamedTuple):
    """An asynchronous copy may read and write at any time until its thread waits for its group."""

    instruction: int
    access: Access
    group: Array


class RaceFinder(Observer):
    def __init__(self) -> None:
        self.races: set[Race] = set()

    def begin_launch(self, kernel: Kernel, warps_per_block: int) -> None:
        self._kernel = kernel
        self._block_size = warps_per_block * WARP
        self._places = {each.text: place for place, each in enumerate(kernel.instructions)}
        self._touches: dict[str, list[Array]] = {"global": [], "shared": []}

    def begin_blocks(self, first: int, count: int) -> None:
        threads = first * self._block_size + np.arange(count * self._block_size)
        self._threads = threads.reshape(-1, WARP)
        self._phases = np.zeros_like(self._threads)
        self._warp_phases = np.zeros_like(self._threads)
        self._committed_groups = np.zeros_like(self._threads)
        self._finished_groups = np.zeros_like(self._threads)
        self._copies: list[_Copy] = []

    def instruction(self, instruction: Instruction, threads: Registers) -> None:
        self._latest = instruction
        if instruction.opcode in _ORDERING_A_WARP:
            self._warp_phases += np.any(threads.active(), 1, keepdims=True)
        if instruction.opcode == "BAR":
            self._pass_barrier(threads.active())
        elif instruction.opcode == "LDGDEPBAR":
            self._committed_groups = self._committed_groups + threads.active()
        elif instruction.opcode == "DEPBAR" and instruction.operands[0] == _COPY_SCOREBOARD:
            awaited = self._committed_groups - int(instruction.operands[1], 16)
            finished = self._finished_groups
            np.maximum(finished, awaited, out=finished, where=threads.active())

    def access(self, access: Access) -> None:
        if access.space == "local":
            return
        place = self._places[self._latest.text]
        self._note(place, access)
        if self._latest.opcode == "LDGSTS":
            self._copies.append(_Copy(place, access, self._committed_groups))

    def end_launch(self) -> None:
        for space, touches in self._touches.items():
            if not touches:
                continue
            for between, *places in _races(space, np.concatenate(touches), self._block_size):
                write, other = (self._kernel.instructions[place].text for place in places)
                self.races.add(Race(self._kernel.name, space, between, write, other))
            touches.clear()

    def _pass_barrier(self, arriving: Array) -> None:
        """The copies that are still under way reach into the next phase."""
        self._phases += arriving
        under_way = []
        for copy in self._copies:
            unfinished = copy.access.active & (copy.group >= self._finished_groups)
            if unfinished.any():
                self._note(copy.instruction, copy.access._replace(active=unfinished & arriving))
                under_way.append(copy)
        self._copies = under_way

    def _note(self, place: int, access: Access) -> None:
        active = np.broadcast_to(access.active, self._threads.shape)
        touches = np.zeros(np.count_nonzero(active), _TOUCH)
        touches["address"] = np.broadcast_to(access.addresses, active.shape)[active]
        touches["size"] = access.size
        touches["thread"] = self._threads[active]
        touches["phase"] = self._phases[active]
        touches["warp_phase"] = self._warp_phases[active]
        touches["instruction"] = place
        if access.stored is not None:
            stored = np.broadcast_to(access.stored, active.shape)[active]
            touches["writes"] = True
            touches["value"][:, : access.size] = stored.view(np.uint8).reshape(-1, access.size)
        if len(touches):
            self._touches[access.space].append(touches)


class _Cells(NamedTuple):
    """Touches that are cut to one size, so that two either coincide or do not overlap."""

    address: Array
    thread: Array
    phase: Array
    warp_phase: Array
    instruction: Array
    writes: Array
    value: Array


def _cut_into_cells(touches: Array) -> _Cells:
    """Accesses are aligned and their sizes are powers of two, so the smallest divides them all."""
    size = min(int(touches["size"].min()), 8)
    values = np.ascontiguousarray(touches["value"]).view(f"u{size}")
    offsets = size * np.arange(values.shape[1])
    touch, part = np.nonzero(offsets < touches["size"][:, None])
    return _Cells(
        address=touches["address"][touch] + offsets[part],
        thread=touches["thread"][touch],
        phase=touches["phase"][touch],
        warp_phase=touches["warp_phase"][touch],
        instruction=touches["instruction"][touch],
        writes=touches["writes"][touch],
        value=values[touch, part],
    )


def _races(space: str, touches: Array, block_size: int) -> Iterator[tuple[str, int, int]]:
    """What each race is between, and the places of its write and of its other access."""
    cells = _cut_into_cells(touches)
    block = cells.thread // block_size
    warp = cells.thread // WARP
    within_warp = (cells.warp_phase, warp, cells.address)
    within_block = (cells.phase, block, cells.address)
    if space == "shared":
        conflicts = {
            "threads": _conflicts(cells, cells.thread, within_warp, alike=cells.instruction),
            "warps": _conflicts(cells, warp, within_block, alike=cells.value),
        }
    else:
        conflicts = {
            "threads": _conflicts(cells, cells.thread, within_warp),
            "warps": _conflicts(cells, warp, within_block),
            "blocks": _conflicts(cells, block, (cells.address,)),
        }
    for between, (write, other) in conflicts.items():
        for pair in set(zip(cells.instruction[write], cells.instruction[other], strict=True)):
            yield between, *pair


def _conflicts(
    cells: _Cells, owner: Array, keys: tuple[Array, ...], alike: Array | None = None
) -> tuple[Array, Array]:
    """Cells with the same `keys` form a set, which races if it has a write and several owners,
    unless it has only writes that agree in `alike`. For each racing set, this gives the index of a
    write beside that of each cell of another owner."""
    order = np.lexsort((~cells.writes, *keys))  # so that a set starts with a write, if it has one
    is_start = np.zeros(len(order), bool)
    is_start[0] = True
    for key in keys:
        is_start[1:] |= np.diff(key[order]) != 0
    starts = np.flatnonzero(is_start)
    set_number = np.cumsum(is_start) - 1
    first = order[starts][set_number]
    racing = cells.writes[first] & (owner[order] != owner[first])
    if alike is not None:
        is_repeat = cells.writes[order] & (alike[order] == alike[first])
        racing &= ~np.logical_and.reduceat(is_repeat, starts)[set_number]
    return first[racing], order[racing]
