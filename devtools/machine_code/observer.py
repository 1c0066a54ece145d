"""The hook through which other code follows what the interpreter executes."""

import contextlib
from collections.abc import Iterator
from contextvars import ContextVar
from typing import NamedTuple

from devtools.machine_code.code import Instruction, Kernel
from devtools.machine_code.registers import Array, Registers


class Access(NamedTuple):
    """One instruction's loads or stores. Each array broadcasts to (warps, 32)."""

    space: str  # "global", "shared" or "local"
    addresses: Array
    active: Array
    size: int  # in bytes, for each thread
    stored: Array | None  # the values, or None for a load


class Observer:
    """Its methods are called in the order in which they are listed, and by default do nothing."""

    def begin_launch(self, kernel: Kernel, warps_per_block: int) -> None:
        pass

    def begin_blocks(self, first: int, count: int) -> None:
        """Until the next call, each array has a row for each warp of these blocks."""

    def instruction(self, instruction: Instruction, threads: Registers) -> None:
        """The active threads are about to execute it."""

    def access(self, access: Access) -> None:
        """The latest instruction makes it."""

    def end_launch(self) -> None:
        pass


current_observer: ContextVar[Observer] = ContextVar("current_observer")


@contextlib.contextmanager
def observing(observer: Observer) -> Iterator[None]:
    """`observer` is told of every launch that is executed in the block."""
    token = current_observer.set(observer)
    try:
        yield
    finally:
        current_observer.reset(token)
