"""The frames that the short kernels read, a few steps at a time, and the window that holds them.

`t` has a frame for each row of the block. What is held of a frame is a tuple: n, x, n's slopes by x
and by the input gate, the frame's index, and its document. Documents are numbered as they come,
with odd numbers for padding. The compiler drops whatever a kernel does not use.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import has_adjacent_frames
from fastctc.kernels.conv.arithmetic import Rows, address, as_rows, widen
from fastctc.kernels.conv.gates import gate_input, read_gate
from fastctc.kernels.conv.memory import read_state, within


def as_steps(x: Tensor | None) -> Rows | None:
    """`as_rows`, with a sixth field if it is the frames that are adjacent in memory."""
    rows = as_rows(x)
    if rows is not None and len(rows) == 5 and has_adjacent_frames(rows[0]):
        return (*rows, 1)
    return rows


@triton.jit
def split_steps(block: tl.tensor) -> tl.tuple:
    """Along the last dimension."""
    if block.shape[2] == 1:
        parts: tl.tuple = (tl.reshape(block, (block.shape[0], block.shape[1])),)
    else:
        halves = tl.reshape(block, (block.shape[0], block.shape[1], 2, block.shape[2] // 2))
        early, late = tl.split(tl.permute(halves, (0, 1, 3, 2)))
        parts = split_steps(early) + split_steps(late)
    return parts


@triton.jit
def read_steps(rows: tl.tuple, place: tl.tuple, t: tl.tensor, STEPS: tl.constexpr) -> tl.tuple:
    """Frames t, t + 1, and so on. Where those are adjacent in memory, they are loaded as one block,
    so that a warp's load reaches a few cache lines and not 32."""
    if len(() if rows is None else rows) == 6:
        ts = t[:, :, None] + tl.arange(0, STEPS)
        at = address(rows, place[0], ts, place[1][:, :, None])
        steps = split_steps(tl.load(at, mask=within(ts, place[4][:, :, None]), other=0.0))
    else:
        steps = ()
        for i in tl.static_range(STEPS):
            steps += (read_gate(rows, place, t + i),)
    return steps


@triton.jit
def read_index(
    seq_idx: tl.tensor, place: tl.tuple, t: tl.tensor, OFFSET: tl.constexpr
) -> tl.tensor:
    """Of frame t + OFFSET, or zero if the row is not packed. Loads from one t share an address."""
    index = tl.zeros((), tl.int32)
    if seq_idx is not None:
        at = seq_idx + place[0] * place[3] + t + OFFSET
        index = tl.load(at, mask=within(t + OFFSET, place[2]), other=-1)
    return index


@triton.jit
def fetch(
    x: tl.tuple,
    input_gate: tl.tuple,
    seq_idx: tl.tensor,
    place: tl.tuple,
    t: tl.tensor,
    STEPS: tl.constexpr,
) -> tl.tuple:
    """Starts the loads for the frames of n from t on."""
    xs, gates = read_steps(x, place, t, STEPS), read_steps(input_gate, place, t, STEPS)
    fetched: tl.tuple = ()
    for i in tl.static_range(STEPS):
        fetched += ((xs[i], gates[i], read_index(seq_idx, place, t, i)),)
    return fetched


@triton.jit
def push(queue: tl.tuple, last: tl.tensor) -> tl.tuple:
    return queue[1:] + (last,)  # noqa: RUF005


@triton.jit
def slide(held: tl.tuple, fetched: tl.tuple, KIND: tl.constexpr) -> tl.tuple:
    """Moves the window on by a frame."""
    x, gate, index = fetched
    n, by_x, by_gate = gate_input(x, gate, KIND)
    before = held[len(held) - 1]
    document = tl.where(index == before[4], before[5], (before[5] | 1) + 1 + (index < 0))
    return push(held, (n, widen(x), by_x, by_gate, index, document))


@triton.jit
def empty_window(TAPS: tl.constexpr) -> tl.tuple:
    """Frames of padding."""
    return ((0, 0, 0, 0, -1, 1),) * TAPS


@triton.jit
def first_window(
    x: tl.tuple,
    input_gate: tl.tuple,
    state: tl.tuple,
    seq_idx: tl.tensor,
    place: tl.tuple,
    t: tl.tensor,
    KIND: tl.constexpr,
    LEFT: tl.constexpr,
    TAPS: tl.constexpr,
) -> tl.tuple:
    """The frames that are held before the step for t. That step drops the first of them."""
    held = empty_window(TAPS)
    for k in tl.static_range(TAPS):
        fetched = fetch(x, input_gate, seq_idx, place, t - LEFT - 1 + k, 1)
        held = slide(held, fetched[0], KIND)
    if state is not None:
        for k in tl.static_range(TAPS):
            early = read_state(state, place, t - LEFT - 1 + k, LEFT)
            held = push(held, (held[0][0] + early,) + held[0][1:])  # noqa: RUF005
    return held


@triton.jit
def is_padding(frame: tl.tuple) -> tl.tensor:
    return frame[5] & 1 != 0


@triton.jit
def is_live(frame: tl.tuple, t: tl.tensor, frames: tl.tensor) -> tl.tensor:
    return within(t, frames) & ~is_padding(frame)
