"""The convolution's prologues: n and dy, from memory into windows.

A fetch starts the loads of COUNT frames from `first` on. Staging turns what it gave into a window's
lines, from LINE on. They are apart so that a tile's input can arrive during the tile before.

Both belong in one turn of a loop, so the kernels' first turn has no tile of its own. Half-precision
values that pass to the next turn are unpacked, into twice the registers.
"""

import triton
import triton.language as tl

from fastctc.kernels.common.dropout import dropout_factor
from fastctc.kernels.conv.arithmetic import activate, widen
from fastctc.kernels.conv.gates import gate_input
from fastctc.kernels.conv.memory import parameter, read, read_state, within
from fastctc.kernels.conv.window import lines


@triton.jit
def fetch_input(
    x: tl.tuple,
    input_gate: tl.tuple,
    stats: tl.tensor,
    place: tl.tuple,
    first: tl.tensor,
    COUNT: tl.constexpr,
) -> tl.tuple:
    # With one dimension: a column of stats would be loaded again for each of a thread's channels.
    t = first + tl.arange(0, COUNT)
    fetched: tl.tuple = first, read(x, place, t[:, None])
    if input_gate is not None:
        fetched += (read(input_gate, place, t[:, None]),)
    if stats is not None:
        b, _, frames, time = place[:4]
        at, live = stats + 2 * (b * time + t), within(t, frames)
        fetched += tl.load(at, mask=live, other=0.0), tl.load(at + 1, mask=live, other=0.0)
    return fetched


@triton.jit
def stage_input(
    window: tl.tensor,
    z_window: tl.tensor,
    LINE: tl.constexpr,
    fetched: tl.tuple,
    norm: tl.tuple,
    state: tl.tuple,
    place: tl.tuple,
    left: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stages n, and unless `z_window` is None the norm's result before its weight and bias. That
    cannot be had from n, which keeps few of its digits where the weight is far below the bias.
    With an input gate, the activation is the gate's."""
    if len(fetched) == 3:
        n = gate_input(fetched[1], fetched[2], ACTIVATION)[0]
    else:
        n = activate(fetched[1], ACTIVATION)[0]
    i = tl.arange(0, n.shape[0])[:, None]
    if state is not None:
        n += read_state(state, place, fetched[0] + i, left)
    if norm is not None:
        first, _, mean, scale = fetched
        z = (n - mean[:, None]) * scale[:, None]
        if z_window is not None:
            tl.store(lines(z_window, LINE + i), z)
        n = z * parameter(norm[0], place) + parameter(norm[1], place)
        n = tl.where(within(first + i, place[2]), n, 0.0)
    tl.store(lines(window, LINE + i), n)


@triton.jit
def fetch_upstream(
    upstream: tl.tuple, gate: tl.tuple, place: tl.tuple, first: tl.tensor, COUNT: tl.constexpr
) -> tl.tuple:
    t = first + tl.arange(0, COUNT)[:, None]
    fetched: tl.tuple = first, read(upstream, place, t)
    if gate is not None:
        fetched += (read(gate, place, t),)
    return fetched


@triton.jit
def stage_upstream(
    window: tl.tensor,
    factor_window: tl.tensor,
    LINE: tl.constexpr,
    fetched: tl.tuple,
    dropout: tl.tuple,
    ACTIVATION: tl.constexpr,
) -> None:
    """Stages dy, and unless `factor_window` is None d act'(gate)."""
    i = tl.arange(0, fetched[1].shape[0])[:, None]
    d = widen(fetched[1]) * dropout_factor(dropout, fetched[0] + i)
    if len(fetched) == 3:
        value, slope = activate(fetched[2], ACTIVATION)
        if factor_window is not None:
            tl.store(lines(factor_window, LINE + i), d * slope)
        d *= value
    tl.store(lines(window, LINE + i), d)
