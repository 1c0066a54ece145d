"""`causal_conv1d_fn` for K up to 4, where the input and the results have their frames adjacent in
memory. launchers.py has the derivation, and the arithmetic is that of short.py.

A thread takes a pack of frames (packs.py), which is 16 bytes, and its neighbours take the next
packs. It also reads the K - 1 frames before its pack. In backward it reads those after it too, and
computes their dy again, since they reach its own frames of dn. Its neighbours read the same frames
at the same time, so they come from the cache, and no thread waits for another.
"""

import math
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults, has_adjacent_frames
from fastctc.kernels.common.launch import Arguments, Settings, ceil_div, launch
from fastctc.kernels.conv import short
from fastctc.kernels.conv.arithmetic import widen
from fastctc.kernels.conv.frames import (
    as_steps,
    empty_window,
    is_live,
    is_padding,
    read_index,
    slide,
)
from fastctc.kernels.conv.gates import logistic, read_gate
from fastctc.kernels.conv.memory import parameter, place_of, read_state, write_state
from fastctc.kernels.conv.packs import aligned, as_state, read_packs, write_packs
from fastctc.kernels.conv.parts import own_frames, own_tiles
from fastctc.kernels.conv.reduce import add_partials, new_partials
from fastctc.kernels.conv.taps import convolve, own_channels, read_taps, spread, write_partials

_PACK_BYTES = 16
# A tile. Its strip is a whole sector of an upstream gradient that has adjacent channels.
_STRIP = 16
_PACKS = 16
_HALO = tl.constexpr(short.MAX_TAPS)  # the frames that are loaded beside a pack
_PROGRAMS = 2048  # shares are cut shorter until there are this many
# In tiles. A program's start and end cost almost one.
_SHORTEST_SHARE = 3
_LONGEST_SHARE = 16
_MAX_GROUPS = 256  # which bounds the partial sums
_VARYING = ["seq_idx", "batch", "time", "share"]


@triton.jit
def _read_onwards(
    rows: tl.tuple,
    place: tl.tuple,
    start: tl.tensor,
    PACK: tl.constexpr,
    PACKS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> tl.tuple:
    """Each pack, and the halo after it."""
    own = read_packs(rows, place, start, PACK, PACK, PACKS, ALIGNMENT)
    return own + read_packs(rows, place, start + PACK, _HALO, PACK, PACKS, ALIGNMENT)


@triton.jit
def _take(
    held: tl.tuple,
    x: tl.tensor,
    seq_idx: tl.tensor,
    place: tl.tuple,
    t: tl.tensor,
    OFFSET: tl.constexpr,
) -> tl.tuple:
    """Moves the window on to frame t + OFFSET, whose input is x."""
    no_gate = read_gate(None, place, t)
    return slide(held, (x, no_gate, read_index(seq_idx, place, t, OFFSET)), None)


@triton.jit
def _first_window(
    before: tl.tuple,
    state: tl.tuple,
    seq_idx: tl.tensor,
    place: tl.tuple,
    t: tl.tensor,
    LEFT: tl.constexpr,
) -> tl.tuple:
    """The frames that are held before the step for t, from the halo `before` it."""
    held = empty_window(LEFT + 1)
    for i in tl.static_range(-LEFT, 0):
        n = widen(before[_HALO + i])
        if state is not None:
            n += read_state(state, place, t + i, LEFT)
        held = _take(held, n, seq_idx, place, t, i)
    return held


@triton.jit(do_not_specialize=_VARYING)
def _time_forward_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tuple,
    state: tl.tuple,
    out: tl.tuple,
    seq_idx: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    STRIP: tl.constexpr,
    PACK: tl.constexpr,
    PACKS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    LEFT: tl.constexpr = TAPS - 1
    c = own_channels(STRIP)[:, None]
    taps = read_taps(weight, c, width, False, LEFT, TAPS)
    time = aligned(time, ALIGNMENT)
    tiles = own_tiles(batch, time, share, PACKS * PACK)
    for b in range(tiles[0], tiles[1]):
        first, end = own_frames(tiles, b, time)
        place = place_of(b, c, time, time, width)
        shift = parameter(bias, place)
        for start in range(first, end, PACKS * PACK):
            t = start + tl.arange(0, PACKS)[None, :] * PACK
            before = read_packs(x, place, start - _HALO, _HALO, PACK, PACKS, ALIGNMENT)
            xs = read_packs(x, place, start, PACK, PACK, PACKS, ALIGNMENT)
            held = _first_window(before, state, seq_idx, place, t, LEFT)
            results: tl.tuple = ()
            for i in tl.static_range(PACK):
                held = _take(held, xs[i], seq_idx, place, t, i)
                y = logistic(convolve(held, taps, shift, False, LEFT), ACTIVATION)[0]
                results += (tl.where(is_padding(held[LEFT]), 0.0, y),)
            write_packs(out, place, start, results, ALIGNMENT)


@triton.jit(do_not_specialize=_VARYING)
def _time_backward_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tuple,
    state: tl.tuple,
    upstream: tl.tuple,
    grad_x: tl.tuple,
    grad_state: tl.tuple,
    partials: tl.tensor,
    seq_idx: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    STRIP: tl.constexpr,
    PACK: tl.constexpr,
    PACKS: tl.constexpr,
    ALIGNMENT: tl.constexpr,
) -> None:
    LEFT: tl.constexpr = TAPS - 1
    c = own_channels(STRIP)[:, None]
    taps = read_taps(weight, c, width, False, LEFT, TAPS)
    zero = tl.zeros((STRIP, PACKS), tl.float32)
    bias_sums, tap_sums = zero, (zero,) * TAPS
    time = aligned(time, ALIGNMENT)
    tiles = own_tiles(batch, time, share, PACKS * PACK)
    for b in range(tiles[0], tiles[1]):
        first, end = own_frames(tiles, b, time)
        place = place_of(b, c, time, time, width)
        shift = parameter(bias, place)
        for start in range(first, end, PACKS * PACK):
            t = start + tl.arange(0, PACKS)[None, :] * PACK
            before = read_packs(x, place, start - _HALO, _HALO, PACK, PACKS, ALIGNMENT)
            xs = _read_onwards(x, place, start, PACK, PACKS, ALIGNMENT)
            d = _read_onwards(upstream, place, start, PACK, PACKS, ALIGNMENT)
            held = _first_window(before, state, seq_idx, place, t, LEFT)
            dn = (zero,) * TAPS
            results: tl.tuple = ()
            for i in tl.static_range(PACK + LEFT):
                held = _take(held, xs[i], seq_idx, place, t, i)
                y = convolve(held, taps, shift, False, LEFT)
                dy = widen(d[i]) * logistic(y, ACTIVATION)[1]
                # Frames that are accessed together exist together, and share one comparison.
                counts = is_live(held[LEFT], t + i // ALIGNMENT * ALIGNMENT, time)
                dn, bias_sums, tap_sums = spread(
                    dy, held, taps, dn, bias_sums, tap_sums, i < PACK, counts, LEFT
                )
                if i < LEFT:
                    write_state(grad_state, place, t + i - LEFT, LEFT, dn[0])
                else:
                    results += (dn[0],)
            write_packs(grad_x, place, start, results, ALIGNMENT)
    write_partials(partials, bias_sums, tap_sums, c, width, TIME_AXIS=1)


def serves(problem: ConvProblem, result: Tensor | None) -> bool:
    """`result` is the output, or the gradient of x. Only `causal_conv1d_fn` gives those adjacent
    frames, so these kernels have only its options."""
    if not has_adjacent_frames(problem.x):
        return False
    if result is not None and not has_adjacent_frames(result):
        return False
    is_causal = problem.left == problem.weight.shape[2] - 1
    is_gated = problem.gate is not None or problem.input_gate is not None
    is_plain = not is_gated and problem.lengths is None and not problem.residual
    return is_causal and is_plain and short.serves(problem)


def _alignment(frames: int, *tensors: Tensor | None) -> int:
    """The most of these `frames` that can be accessed at once, wherever frames are adjacent."""
    for x in tensors:
        if x is None or not has_adjacent_frames(x):
            continue
        if x.data_ptr() % _PACK_BYTES:  # Triton knows of no lesser alignment
            return 1
        stride_b, _, stride_c = x.stride()
        frames = math.gcd(frames, x.shape[1], stride_b, stride_c)
    return frames


class _Plan(NamedTuple):
    strips: int
    groups: int
    first: Arguments  # those that both kernels begin with
    last: Arguments  # and end with
    settings: Settings


def _plan(problem: ConvProblem, upstream: Tensor | None, result: Tensor | None) -> _Plan:
    x = problem.x
    batch, time, width = x.shape
    pack = _PACK_BYTES // x.element_size()
    strips = ceil_div(width, _STRIP)
    tiles = batch * ceil_div(time, _PACKS * pack)
    share = min(max(tiles * strips // _PROGRAMS, _SHORTEST_SHARE), _LONGEST_SHARE)
    share = max(share, ceil_div(tiles, _MAX_GROUPS))
    first = (problem.weight, problem.bias, as_steps(x), as_state(problem.initial_state))
    last = (problem.seq_idx, batch, time, width, share)
    settings: Settings = {
        "ACTIVATION": problem.output_activation,
        "TAPS": problem.weight.shape[2],
        "STRIP": _STRIP,
        "PACK": pack,
        "PACKS": _PACKS,
        "ALIGNMENT": _alignment(pack, x, upstream, result),
        "num_warps": 4,
    }
    return _Plan(strips, ceil_div(tiles, share), first, last, settings)


def forward(problem: ConvProblem, out: ConvResults) -> None:
    plan = _plan(problem, None, out.out)
    launch(
        _time_forward_kernel,
        (plan.strips, plan.groups),
        *plan.first,
        as_steps(out.out),
        *plan.last,
        **plan.settings,
    )


def backward(problem: ConvProblem, upstream: Tensor, grads: ConvGradients) -> None:
    plan = _plan(problem, upstream, grads.x)
    partials = new_partials(problem, grads, plan.groups)
    # Without a limit ptxas may spill, to fit more programs on an SM. With one it uses most of what
    # it may, so the simplest variants get a low one.
    is_simple = (
        plan.settings["ALIGNMENT"] == plan.settings["PACK"]
        and has_adjacent_frames(upstream)
        and problem.seq_idx is None
        and problem.initial_state is None
    )
    launch(
        _time_backward_kernel,
        (plan.strips, plan.groups),
        *plan.first,
        as_steps(upstream),
        as_steps(grads.x),
        as_state(grads.initial_state),
        partials,
        *plan.last,
        **plan.settings,
        maxnreg=168 if is_simple else 255,
    )
    if partials is not None:
        add_partials(partials, grads)
