"""The matrix product of a group of four warps, with the left operand in registers.

Each warp has 16 rows of the left operand and of the result. The right operand is in shared memory,
with 32 adjacent bytes for each column of the result. The product finishes at once here, so nothing
notices a kernel that does not wait for it.
"""

import numpy as np
from numpy import float32, float64, uint32, uint64

from devtools.machine_code.memory import Threads
from devtools.machine_code.registers import LANES, WARP, Array, parse, widen_half
from devtools.machine_code.table import Modifiers, opcode

_SHAPES = " ".join(f"64x{columns}x{depth}" for columns in range(8, 257, 8) for depth in (8, 16))
_SWIZZLED_BYTES = {1: 128, 2: 64, 3: 32}  # by the descriptor's top two bits
_TF32_BITS = uint32(0xFFFFE000)


def _numbers(words: Array, modifiers: Modifiers) -> Array:
    """From 8 words in the last dimension to their 8 or 16 numbers."""
    if "TF32" in modifiers:
        return (words & _TF32_BITS).view(float32).astype(float64)
    halves = [widen_half(words >> shift, brain="BF16" in modifiers) for shift in (0, 16)]
    return np.concatenate(halves, -1).astype(float64)


def _left_words(threads: Threads, source: str) -> Array:
    """`(warps, 16, 8)`. Four adjacent lanes share a row, and the registers are its quadrants."""
    shape = threads.active().shape
    first, second, third, fourth = (
        np.broadcast_to(register, shape).reshape(-1, 8, 4) for register in threads.words(source, 4)
    )
    return np.block([[first, third], [second, fourth]])


def _right_words(threads: Threads, descriptors: str, columns: int) -> Array:
    """`(warps, columns, 8)`. Of the two descriptors, the first would be the left operand's."""
    first = parse(descriptors.removeprefix("gdesc[").removesuffix("]")).index
    descriptor = threads.read(f"UR{first + 2}", uint64)
    start = (descriptor & 0x3FFF) << 4
    group_bytes = (descriptor >> 32 & 0x3FFF) << 4  # from eight columns to the next
    width = _SWIZZLED_BYTES[int(descriptor.max() >> 62)]

    pieces = []
    for first_column in range(0, columns, WARP // 2):
        column = first_column + LANES // 2
        at = start + column // 8 * group_bytes + column % 8 * width + LANES % 2 * 16
        at ^= at >> 3 & width - 16
        is_wanted = threads.active() & (column < columns)
        pieces.append(threads.load("shared", at, is_wanted, 16).view(uint32))
    words = np.concatenate(pieces, 1)
    return words.reshape(len(words), -1, 8)[:, :columns]


@opcode("HGMMA", f"{_SHAPES} F32 BF16 TF32")
def _multiply_add(
    threads: Threads, modifiers: Modifiers, to: str, left: str, right: str, added: str, *rest: str
) -> None:
    assert set(rest) <= {"gsb0", "!UPT"}, "an unknown operand"
    columns = int(modifiers[0].split("x")[1])
    rows = _numbers(_left_words(threads, left), modifiers)
    product = rows @ _numbers(_right_words(threads, right, columns), modifiers).swapaxes(1, 2)

    # A lane has two adjacent columns out of every eight, in each of two rows.
    by_lane = product.reshape(-1, 2, 8, columns // 8, 4, 2).transpose(3, 1, 5, 0, 2, 4)
    sums = by_lane.reshape(columns // 2, -1, WARP)
    earlier = threads.words("RZ" if "!UPT" in rest else added, len(sums))
    totals = (new + old.view(float32) for new, old in zip(sums, earlier, strict=True))
    threads.write(to, *(total.astype(float32) for total in totals))
