"""Takes a launch's threads through its kernel, and counts."""

import math
import struct
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np
from numpy import uint32

from devtools.machine_code import floats, tensor_cores  # noqa: F401 (they fill the table)
from devtools.machine_code.code import INSTRUCTION_BYTES, Instruction, Kernel
from devtools.machine_code.memory import LOCAL_BYTES, GlobalMemory, Threads, Traffic, access_size
from devtools.machine_code.observer import Observer, current_observer
from devtools.machine_code.registers import LANES, PREDICATE, WARP, ZERO, Array
from devtools.machine_code.table import OPCODES

_WARPS_AT_ONCE = 1024
_RESERVED_SHARED_BYTES = 1024
# Offsets in the first bank of constants.
_STACK_POINTER = 0x28
_ARGUMENTS = 0x210
_MEETINGS = {"BAR", "BSYNC", "WARPSYNC"}
_JUMPS = {"BRA", "BRX", "BRXU", "CALL", "RET", "EXIT", "BSSY", "BREAK"}
_OF_CONTROL = {"SYNC", "DEFER_BLOCKING", "ALL", "DIV", "REL", "NOINC", "NODEC", "U"}
_FLOAT64 = {"DADD", "DMUL", "DFMA", "DSETP", "F64", "RCP64H", "RSQ64H"}


class Launch(NamedTuple):
    kernel: Kernel
    grid: tuple[int, ...]
    block: tuple[int, ...]
    shared_bytes: int
    arguments: bytes

    @property
    def warps_per_block(self) -> int:
        return math.ceil(math.prod(self.block) / WARP)


@dataclass
class Execution:
    """An instruction counts once for each warp that reaches it, even if its predicate is false."""

    launch: Launch
    instructions: Array  # for each warp, as is the next
    float64: Array
    loaded: Traffic  # of global memory
    stored: Traffic
    visits: Array  # for each instruction, by all warps
    first_visits: Array  # and by the first warp
    # Each global load of the first warp: its place, and the instructions until it is waited for.
    leads: list[tuple[int, int]] = field(default_factory=list)
    # The bytes that it has in flight each time that it stalls. A stall lets all of them arrive.
    flights: list[int] = field(default_factory=list)

    def opcodes(self) -> Counter[str]:
        found: Counter[str] = Counter()
        for instruction, visits in zip(self.launch.kernel.instructions, self.visits, strict=True):
            found[instruction.opcode] += int(visits)
        return +found


class _Scoreboards:
    """Follows the first warp's global loads. A wait on a scoreboard is for all that it counts."""

    def __init__(self, found: Execution) -> None:
        self._leads = found.leads
        self._clock = 0
        self._flights = found.flights
        self._in_flight = 0  # bytes, of the loads since the last stall
        self._last_stall = 0
        # Places and times. Loads arrive in order, so it may be only the last of a run that signals.
        self._latest: list[tuple[int, int]] = []
        self._open: dict[int, list[list[tuple[int, int]]]] = defaultdict(list)

    def _wait(self, board: int, left: int = 0) -> None:
        while len(self._open[board]) > left:
            loads = self._open[board].pop(0)
            self._leads += [(place, self._clock - issued) for place, issued in loads]
            if any(issued >= self._last_stall for _, issued in loads):
                self._flights.append(self._in_flight)
                self._in_flight = 0
                self._last_stall = self._clock

    def step(self, place: int, instruction: Instruction, threads: Threads) -> None:
        self._clock += 1
        for board in range(instruction.awaits.bit_length()):
            if instruction.awaits >> board & 1:
                self._wait(board)
        if instruction.opcode == "DEPBAR":
            self._wait(int(instruction.operands[0][2:]), int(instruction.operands[1], 16))
        elif instruction.opcode in ("LD", "LDG", "LDGSTS", "LDGDEPBAR"):
            if instruction.opcode != "LDGDEPBAR" and threads.active()[0].any():
                self._latest.append((place, self._clock))
                self._in_flight += access_size(instruction.modifiers) * int(
                    threads.active()[0].sum()
                )
            if instruction.signals is not None and instruction.opcode != "LDGSTS":
                self._open[instruction.signals].append(self._latest)
                self._latest = []


def _first_bank(launch: Launch) -> bytes:
    """The constants that the driver fills in: the launch's sizes, and the kernel's arguments."""
    header = struct.pack("6I", *launch.block, *launch.grid).ljust(_STACK_POINTER, b"\0")
    header += struct.pack("2I", LOCAL_BYTES, launch.shared_bytes)
    return header.ljust(_ARGUMENTS, b"\0") + launch.arguments


def _special_registers(launch: Launch, thread: Array, block: Array) -> dict[str, Array]:
    """From the flat indices of each thread in its block, and of that block in the grid."""
    special = {"SR_LANEID": LANES, "SR_CgaCtaId": ZERO, "SR_LTMASK": (1 << LANES) - 1}
    for name, index, sizes in (("TID", thread, launch.block), ("CTAID", block, launch.grid)):
        for axis, size in zip("XYZ", sizes, strict=True):
            special[f"SR_{name}.{axis}"] = (index % size).astype(uint32)
            index = index // size
    return special


def _is_float64(instruction: Instruction) -> bool:
    return instruction.opcode in _FLOAT64 or not _FLOAT64.isdisjoint(instruction.modifiers)


class _Blocks:
    """Threads at the same instruction move together, and those furthest behind go first."""

    def __init__(
        self, found: Execution, memory: GlobalMemory, observer: Observer, first: int, count: int
    ) -> None:
        launch = found.launch
        per_block = launch.warps_per_block
        # Each array has a row for each warp.
        warps = slice(first * per_block, (first + count) * per_block)
        block = np.arange(warps.start, warps.stop)[:, None] // per_block
        thread = np.tile(np.arange(per_block * WARP).reshape(per_block, WARP), (count, 1))
        shared = max(launch.kernel.static_shared_bytes, _RESERVED_SHARED_BYTES)
        shared += launch.shared_bytes
        self._threads = Threads(
            launch.kernel.constants | {0: _first_bank(launch)},
            _special_registers(launch, thread, block),
            memory=memory,
            blocks=block - first,
            shared_bytes=shared + -shared % 16,
            observer=observer,
        )
        self._found = found
        self._warps = warps
        self._warps_per_block = per_block
        self._alive = thread < math.prod(launch.block)
        # Groups of threads, by the place of their next instruction.
        self._ready = {0: self._alive}
        self._waiting: dict[int, Array] = {}
        # By register, the place of the BSSY that each thread is within, or 0. Two arms of a branch
        # may use the same register.
        self._within: dict[str, Array] = defaultdict(lambda: np.zeros(thread.shape, np.int32))
        self._scoreboards = _Scoreboards(found) if first == 0 else None

    def run(self) -> None:
        while self._ready or self._waiting:
            if not self._ready:
                self._release()
            place = min(self._ready)
            self._advance(place, self._ready.pop(place))

    def _advance(self, place: int, group: Array) -> None:
        """Up to a jump, a meeting, or a place where other threads are."""
        threads = self._threads
        code = self._found.launch.kernel.instructions
        start = place
        threads.group = group
        threads.alone = not (self._ready or self._waiting)
        scoreboards = self._scoreboards if group[0].any() else None
        while True:
            instruction = code[place]
            place += 1
            try:
                threads.guard = threads.test(instruction.guard) if instruction.guard else None
                threads.observer.instruction(instruction, threads)
                if scoreboards:
                    scoreboards.step(place - 1, instruction, threads)
                if instruction.opcode in _JUMPS or instruction.opcode in _MEETINGS:
                    self._steer(instruction, place)
                    break
                effect, modifiers = OPCODES.get(instruction.opcode, (None, frozenset()))
                assert effect, "an unknown opcode"
                assert modifiers.issuperset(instruction.modifiers), "an unknown modifier"
                if threads.guard is not None and threads.guard.all():
                    threads.guard = None
                if threads.guard is None or threads.guard.any():
                    effect(threads, instruction.modifiers, *instruction.operands)
            except Exception as error:
                name = self._found.launch.kernel.name
                raise RuntimeError(
                    f"cannot interpret `{instruction.text}` in {name}: {error!r}"
                ) from error
            if place in self._ready:
                _send(self._ready, place, group)
                break
        self._count(slice(start, place), np.any(group, 1))

    def _count(self, passed: slice, warps: Array) -> None:
        found = self._found
        seen = self._found.launch.kernel.instructions[passed]
        doubles = sum(map(_is_float64, seen))
        found.instructions[self._warps] += len(seen) * warps
        found.float64[self._warps] += doubles * warps
        found.visits[passed] += np.count_nonzero(warps)
        found.first_visits[passed] += bool(self._scoreboards and warps[0])

    def _steer(self, instruction: Instruction, following: int) -> None:
        threads = self._threads
        name = instruction.opcode
        operands = instruction.operands
        assert _OF_CONTROL.issuperset(instruction.modifiers), "an unknown modifier"
        taken = threads.active()
        if operands and PREDICATE.fullmatch(operands[0]):
            taken = taken & threads.test(operands[0])
            operands = operands[1:]
        _send(self._ready, following, threads.group & ~taken)
        if name in _MEETINGS or "DIV" in instruction.modifiers:
            assert name != "BAR" or operands == ("0x0",), "a barrier of part of a block"
            _send(self._waiting, following, taken)
        elif name == "EXIT":
            self._alive = self._alive & ~taken
        elif name in ("BSSY", "BREAK"):
            within = following if name == "BSSY" else 0
            np.copyto(self._within[operands[0]], within, where=taken)
            _send(self._ready, following, taken)
        elif name in ("BRA", "CALL"):
            (target,) = operands
            _send(self._ready, int(target, 16) // INSTRUCTION_BYTES, taken)
        else:
            base = int(operands[1], 16) + (0 if name == "RET" else following * INSTRUCTION_BYTES)
            targets = np.broadcast_to(threads.read(operands[0], np.int32) + base, taken.shape)
            for target in np.unique(targets[taken]):
                _send(self._ready, int(target) // INSTRUCTION_BYTES, taken & (targets == target))

    def _release(self) -> None:
        """Lets the warps go on that are complete, or if there are none, the blocks."""
        code = self._found.launch.kernel.instructions
        for of_blocks in (False, True):
            for place, group in list(self._waiting.items()):
                meeting = code[place - 1]
                if (meeting.opcode == "BAR") != of_blocks:
                    continue
                missing = self._alive & ~group
                if meeting.opcode == "BSYNC":
                    within = self._within[meeting.operands[0]]
                    missing &= (within > 0) & (within == (within * group).max(1, keepdims=True))
                warps = self._warps_per_block if of_blocks else 1
                held = missing.reshape(-1, warps * WARP).any(1).repeat(warps)[:, None]
                if meeting.opcode == "BSYNC":
                    np.copyto(within, 0, where=group & ~held)
                del self._waiting[place]
                _send(self._waiting, place, group & held)
                _send(self._ready, place, group & ~held)
            if self._ready:
                return
        places = [code[place - 1].text for place in self._waiting]
        raise RuntimeError(f"the threads of {self._found.launch.kernel.name} are stuck at {places}")


def _send(groups: dict[int, Array], place: int, threads: Array) -> None:
    if threads.any():
        groups[place] = groups[place] | threads if place in groups else threads


def execute(launch: Launch, buffers: dict[int, int]) -> Execution:
    """Runs it on `buffers`, which are sizes by address."""
    blocks = math.prod(launch.grid)
    warps = launch.warps_per_block
    memory = GlobalMemory(buffers)
    step = _WARPS_AT_ONCE // warps
    code_size = len(launch.kernel.instructions)
    found = Execution(
        launch,
        instructions=np.zeros(blocks * warps, np.int64),
        float64=np.zeros(blocks * warps, np.int64),
        loaded=memory.loaded,
        stored=memory.stored,
        visits=np.zeros(code_size, np.int64),
        first_visits=np.zeros(code_size, np.int64),
    )
    observer = current_observer.get(Observer())
    observer.begin_launch(launch.kernel, warps)
    with np.errstate(all="ignore"):
        for first in range(0, blocks, step):
            count = min(step, blocks - first)
            observer.begin_blocks(first, count)
            _Blocks(found, memory, observer, first, count).run()
    observer.end_launch()
    return found
