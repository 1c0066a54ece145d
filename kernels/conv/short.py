"""The conv primitive for K up to 4 and no norm, which is bound by memory. launchers.py and gates.py
have the derivation.

A row of a program's block walks along a run of frames, and holds its last K frames of n in
registers (frames.py). A step reads n[t + right] and computes y[t]. In backward it goes on to dy[t]
and adds that to the K frames of dn that it reaches, which completes dn[t - left]. So there is no
scratch, and each tensor is read or written once, but for K - 1 frames at either end of a run.
taps.py has a step's arithmetic.
"""

import functools
from typing import NamedTuple

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc.kernels.common.launch import Arguments, Settings, ceil_div, launch
from fastctc.kernels.conv.arithmetic import address, as_lengths, as_rows, is_wide, sample, widen
from fastctc.kernels.conv.frames import (
    as_steps,
    fetch,
    first_window,
    is_live,
    push,
    read_steps,
    slide,
)
from fastctc.kernels.conv.gates import logistic, through_output
from fastctc.kernels.conv.memory import copy_length, parameter, place_of, write_state
from fastctc.kernels.conv.reduce import add_partials, new_partials
from fastctc.kernels.conv.taps import convolve, own_channels, read_taps, spread, write_partials

MAX_TAPS = 4
_RUNS = tl.constexpr(8)  # in a tile, one for each row of the block
_SHORTEST_RUN = 16
_LONGEST_RUN = 128
_PROGRAMS = 512  # runs are cut shorter until there are this many
_MAX_GROUPS = 256  # which bounds the partial sums
_VARYING = ["lengths", "ragged", "seq_idx", "batch", "time", "run"]


@triton.jit
def _runs(tile: tl.tensor, time: tl.tensor, run: tl.tensor) -> tuple[tl.tensor, ...]:
    """The tile's sample, and each row's range of frames. A row without any ends at 0."""
    per_sample = tl.cdiv(time, _RUNS * run)
    first = ((tile % per_sample).to(tl.int32) * _RUNS + tl.arange(0, _RUNS)[:, None]) * run
    return tile // per_sample, first, tl.where(first < time, tl.minimum(first + run, time), 0)


@triton.jit
def _put(
    rows: tl.tuple,
    place: tl.tuple,
    t: tl.tensor,
    values: tl.tensor,
    own: tl.tensor,
    counts: tl.tensor,
) -> None:
    """Writes zeros where a frame does not count: a store costs less than a choice of each value."""
    if rows is not None:
        at, own = address(rows, place[0], t, place[1]), own & (place[5] > 0)
        tl.store(at, values, mask=own & counts)
        tl.store(at, 0.0, mask=own & ~counts)


@triton.jit(do_not_specialize=[*_VARYING, "lengths_copy"])
def _short_forward_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    input_gate: tl.tuple,
    state: tl.tuple,
    out: tl.tuple,
    lengths_copy: tl.tensor,
    lengths: tl.tensor,
    ragged: tl.tensor,
    seq_idx: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    run: tl.tensor,
    RESIDUAL: tl.constexpr,
    INPUT_ACTIVATION: tl.constexpr,
    OUTPUT_ACTIVATION: tl.constexpr,
    FULL_OUTPUT: tl.constexpr,
    LEFT: tl.constexpr,
    TAPS: tl.constexpr,
    STRIP: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    RIGHT: tl.constexpr = TAPS - 1 - LEFT
    ADD_X: tl.constexpr = RESIDUAL and input_gate is not None
    c = own_channels(STRIP)[None, :]
    taps = read_taps(weight, c, width, RESIDUAL and not ADD_X, LEFT, TAPS)
    tiles = batch.to(tl.int64) * tl.cdiv(time, _RUNS * run)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
        b, first, end = _runs(tile, time, run)
        frames, factor = sample(lengths, ragged, b, time)
        copy_length(lengths_copy, lengths, ragged, b, tile % tl.cdiv(time, _RUNS * run))
        place = place_of(b, c, tl.minimum(frames, end + RIGHT), time, width)
        shift = parameter(bias, place) * factor
        held = first_window(
            x, input_gate, state, seq_idx, place, first, INPUT_ACTIVATION, LEFT, TAPS
        )
        for step in range(0, run, STEPS):
            # A load cannot pass a store, so all of them come first.
            fetched = fetch(x, input_gate, seq_idx, place, first + step + RIGHT, STEPS)
            gates = read_steps(gate, place, first + step, STEPS)
            for i in tl.static_range(STEPS):
                t = first + step + i
                held = slide(held, fetched[i], INPUT_ACTIVATION)
                y = logistic(convolve(held, taps, shift, ADD_X, LEFT), OUTPUT_ACTIVATION)[0]
                counts = is_live(held[LEFT], t, time if FULL_OUTPUT else frames)
                _put(out, place, t, y * widen(gates[i]), t < end, counts)


@triton.jit(do_not_specialize=_VARYING)
def _short_backward_kernel(
    weight: tl.tensor,
    bias: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    input_gate: tl.tuple,
    state: tl.tuple,
    upstream: tl.tuple,
    grad_x: tl.tuple,
    grad_gate: tl.tuple,
    grad_input_gate: tl.tuple,
    grad_state: tl.tuple,
    partials: tl.tensor,
    lengths: tl.tensor,
    ragged: tl.tensor,
    seq_idx: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    run: tl.tensor,
    RESIDUAL: tl.constexpr,
    INPUT_ACTIVATION: tl.constexpr,
    OUTPUT_ACTIVATION: tl.constexpr,
    FULL_OUTPUT: tl.constexpr,
    LEFT: tl.constexpr,
    TAPS: tl.constexpr,
    STRIP: tl.constexpr,
    STEPS: tl.constexpr,
) -> None:
    RIGHT: tl.constexpr = TAPS - 1 - LEFT
    ADD_X: tl.constexpr = RESIDUAL and input_gate is not None
    c = own_channels(STRIP)[None, :]
    taps = read_taps(weight, c, width, RESIDUAL and not ADD_X, LEFT, TAPS)
    zero = tl.zeros((_RUNS, STRIP), tl.float32)
    bias_sums, tap_sums = zero, (zero,) * TAPS
    tiles = batch.to(tl.int64) * tl.cdiv(time, _RUNS * run)
    for tile in tl.range(tl.program_id(1), tiles, tl.num_programs(1), disable_licm=True):
        b, first, end = _runs(tile, time, run)
        frames, factor = sample(lengths, ragged, b, time)
        place = place_of(b, c, tl.minimum(frames, end + TAPS - 1), time, width)
        results = tl.minimum(time if FULL_OUTPUT else frames, end + LEFT)
        shown, shift = place_of(b, c, results, time, width), parameter(bias, place)
        start = first - RIGHT
        held = first_window(
            x, input_gate, state, seq_idx, place, start, INPUT_ACTIVATION, LEFT, TAPS
        )
        dn, dys = (zero,) * TAPS, (zero,) * (LEFT + 1)  # both from frame t - left on
        for step in range(0, run + TAPS - 1, STEPS):
            fetched = fetch(x, input_gate, seq_idx, place, start + step + RIGHT, STEPS)
            d = read_steps(upstream, shown, start + step, STEPS)
            gates = read_steps(gate, shown, start + step, STEPS)
            for i in tl.static_range(STEPS):
                t = start + step + i
                held = slide(held, fetched[i], INPUT_ACTIVATION)
                y = convolve(held, taps, shift, ADD_X, LEFT)
                dy, d_gate = through_output(widen(d[i]) * factor, y, gates[i], OUTPUT_ACTIVATION)
                own, counts = (t >= first) & (t < end), is_live(held[LEFT], t, results)
                _put(grad_gate, place, t, d_gate, own, counts)

                dn, bias_sums, tap_sums = spread(
                    dy, held, taps, dn, bias_sums, tap_sums, own, counts, LEFT
                )
                dys = push(dys, dy)

                t -= LEFT
                own, counts = (t >= first) & (t < end), is_live(held[0], t, frames)
                dx = dn[0] * held[0][2]
                _put(grad_x, place, t, dx + dys[0] if ADD_X else dx, own, counts)
                _put(grad_input_gate, place, t, dn[0] * held[0][3], own, counts)
                if grad_state is not None:
                    write_state(grad_state, place, tl.where(first == 0, t, 0), LEFT, dn[0])

    write_partials(partials, bias_sums, tap_sums, c, width, TIME_AXIS=0)


def serves(problem: ConvProblem) -> bool:
    return problem.norm_weight is None and problem.weight.shape[2] <= MAX_TAPS


@functools.lru_cache(256)
def _settings(
    taps: int,
    left: int,
    residual: bool,
    input_activation: str | None,
    output_activation: str | None,
    full_output: bool,
    streams: int,
    backward: bool,
    wide: bool,
    itemsize: int,
) -> tuple[int, Settings]:
    """The channels of a strip, and the settings, for a kernel that reads `streams` tensors. A
    thread takes 16 bytes of each in STEPS frames at a time, or 8 bytes where its registers are too
    few for eight channels."""
    has_extras = bool(residual or output_activation or input_activation)
    is_crowded = backward and wide and itemsize == 2 and streams > 2 and taps + has_extras > 3
    if streams == 1 or (streams == 2 and not wide):
        steps = 8
    elif streams == 2 or is_crowded or not backward:
        steps = 4
    else:
        steps = 2
    strip = 256 // itemsize if wide else 32
    return strip, {
        "LEFT": left,
        "RESIDUAL": residual,
        "INPUT_ACTIVATION": input_activation,
        "OUTPUT_ACTIVATION": output_activation,
        "FULL_OUTPUT": full_output,
        "TAPS": taps,
        "STRIP": strip,
        "STEPS": steps,
        "num_warps": 8 if is_crowded else 4,
        "maxnreg": 255 if backward else 168,
    }


class _Plan(NamedTuple):
    strips: int
    groups: int
    first: Arguments  # the parameters and inputs, which in backward end with the upstream gradient
    last: Arguments  # those that both kernels end with
    settings: Settings


def _plan(problem: ConvProblem, upstream: Tensor | None) -> _Plan:
    batch, time, width = problem.x.shape
    x = as_steps(problem.x)
    gate = as_steps(problem.gate)
    input_gate = as_steps(problem.input_gate)
    upstream_rows = as_steps(upstream)
    streams = [rows for rows in (x, gate, input_gate, upstream_rows) if rows is not None]
    strip, settings = _settings(
        problem.weight.shape[2],
        problem.left,
        problem.residual,
        problem.input_activation,
        problem.output_activation,
        problem.full_output,
        len(streams),
        upstream is not None,
        all(map(is_wide, streams)),
        problem.x.element_size(),
    )

    strips = ceil_div(width, strip)
    runs = _RUNS.value
    run = min(max(batch * time * strips // (runs * _PROGRAMS), _SHORTEST_RUN), _LONGEST_RUN)
    tiles_per_sample = ceil_div(time, runs * run)
    run = ceil_div(time, runs * tiles_per_sample) if time else 1  # so that tiles are evenly full
    tiles = batch * tiles_per_sample
    groups = ceil_div(tiles, ceil_div(tiles, _MAX_GROUPS) or 1)

    state = as_rows(problem.initial_state)
    first: Arguments = (problem.weight, problem.bias, x, gate, input_gate, state)
    if upstream_rows is not None:
        first = (*first, upstream_rows)
    last = (*as_lengths(problem.lengths, problem.x), problem.seq_idx, batch, time, width, run)
    return _Plan(strips, groups, first, last, settings)


def forward(problem: ConvProblem, out: ConvResults) -> None:
    plan = _plan(problem, None)
    lengths_copy, _ = as_lengths(out.lengths, problem.x)
    launch(
        _short_forward_kernel,
        (plan.strips, plan.groups),
        *plan.first,
        as_rows(out.out),
        lengths_copy,
        *plan.last,
        **plan.settings,
    )


def backward(problem: ConvProblem, upstream: Tensor, grads: ConvGradients) -> None:
    plan = _plan(problem, upstream)
    partials = new_partials(problem, grads, plan.groups)
    launch(
        _short_backward_kernel,
        (plan.strips, plan.groups),
        *plan.first,
        as_rows(grads.x),
        as_rows(grads.gate),
        as_rows(grads.input_gate),
        as_rows(grads.initial_state),
        partials,
        *plan.last,
        **plan.settings,
    )
    if partials is not None:
        add_partials(partials, grads)
