"""Reads a kernel's instructions and constants out of a cubin."""

import functools
import re
import struct
import subprocess
import tempfile
from collections.abc import Iterator
from typing import NamedTuple

import triton

INSTRUCTION_BYTES = 16
_LINE = re.compile(
    r"/\*([0-9a-f]{4,})\*/\s+(?:@(\S+) )?([\w.]+)([^;]*);\s*/\* (0x\w+) \*/\s*/\* (0x\w+) \*/"
)
_NO_SCOREBOARD = 7


class Instruction(NamedTuple):
    text: str
    guard: str | None
    opcode: str
    modifiers: tuple[str, ...]
    operands: tuple[str, ...]
    signals: int | None  # the scoreboard that tells when its result has arrived
    awaits: int  # the scoreboards that it waits for, as bits


class Kernel(NamedTuple):
    name: str
    instructions: list[Instruction]
    constants: dict[int, bytes]  # the banks other than that of the arguments
    static_shared_bytes: int


def _decode(address: str, guard: str, name: str, rest: str, low: str, high: str) -> Instruction:
    opcode, *modifiers = name.split(".")
    prefix = f"@{guard} " if guard else ""
    text = f"{address}: {prefix}{name}{rest}"
    if opcode == "FSEL":  # it also moves integers, whose bits the text of a NaN does not give
        rest = re.sub(r"[+-][QS]NAN", hex(int(low, 16) >> 32), rest)
    operands = tuple(rest.replace(".reuse", "").replace(",", " ").split())
    signals = int(high, 16) >> 46 & 7
    awaits = int(high, 16) >> 52 & 63
    scoreboard = None if signals == _NO_SCOREBOARD else signals
    return Instruction(text, guard or None, opcode, tuple(modifiers), operands, scoreboard, awaits)


def _sections(cubin: bytes) -> Iterator[tuple[str, int, int]]:
    """The name, offset and size of each."""
    (table,) = struct.unpack_from("Q", cubin, 0x28)
    step, count, of_names = struct.unpack_from("3H", cubin, 0x3A)
    headers = [struct.unpack_from("I20xQQ", cubin, table + i * step) for i in range(count)]
    for name, offset, size in headers:
        start = headers[of_names][1] + name
        yield cubin[start : cubin.index(0, start)].decode(), offset, size


def kernel_names(cubin: bytes) -> list[str]:
    return [name[6:] for name, _, _ in _sections(cubin) if name.startswith(".text.")]


@functools.cache
def read_kernel(cubin: bytes, name: str) -> Kernel:
    tools = triton.knobs.nvidia
    with tempfile.NamedTemporaryFile(suffix=".cubin") as file:
        file.write(cubin)
        file.flush()
        command = [tools.cuobjdump.path, "-sass", "-fun", name, file.name]
        folder = {"PATH": tools.nvdisasm.path.rpartition("/")[0]}
        listing = subprocess.check_output(command, env=folder, text=True)
    assert "code for sm_90" in listing, listing[:500]
    instructions = [_decode(*fields) for fields in _LINE.findall(listing)]
    constants = {}
    sizes = {}
    for section, offset, size in _sections(cubin):
        sizes[section] = size
        if bank := re.fullmatch(rf"\.nv\.constant([23])(\.{re.escape(name)})?", section):
            constants[int(bank[1])] = cubin[offset : offset + size]
    assert len(instructions) * INSTRUCTION_BYTES == sizes[f".text.{name}"], "unread instructions"
    return Kernel(name, instructions, constants, sizes.get(f".nv.shared.{name}", 0))
