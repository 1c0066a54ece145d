"""The convolution's backward kernel. launchers.py has the derivation."""

import triton
import triton.language as tl

from fastctc.kernels.common.dropout import dropout_of
from fastctc.kernels.conv.gates import gate_input
from fastctc.kernels.conv.memory import clear, parameter, place_of, read, write, write_state
from fastctc.kernels.conv.parts import count_parts, next_part, own_tiles
from fastctc.kernels.conv.stage import fetch_input, fetch_upstream, stage_input, stage_upstream
from fastctc.kernels.conv.window import (
    RUN,
    VARYING,
    as_tile,
    barrier_and_carry,
    begin,
    convolve,
    correlate,
    lines,
)


@triton.jit
def _runs(window: tl.tensor, TILE: tl.constexpr) -> tl.tuple:
    """TILE lines, in the form that `correlate` gives."""
    at = lines(window, tl.arange(0, TILE // RUN)[:, None] * RUN)
    return [tl.load(lines(at, r)) for r in (0, 1, 2, 3, 4, 5, 6, 7)]


@triton.jit
def _total(s: tl.tuple) -> tl.tensor:
    return s[0] + s[1] + s[2] + s[3] + s[4] + s[5] + s[6] + s[7]


@triton.jit
def _write_frame_sums(
    frame_sums: tl.tensor,
    place: tl.tuple,
    t: tl.tensor,
    dn: tl.tensor,
    z: tl.tensor,
    norm_weight: tl.tensor,
) -> None:
    """This strip's share of each frame's sums of h and h z, which norm.py defines."""
    b, _, frames, time = place[:4]
    h = dn * parameter(norm_weight, place)
    at = frame_sums + ((b * time + t) * tl.num_programs(0) + tl.program_id(0)) * 2
    tl.store(at + tl.arange(0, 2), tl.join(tl.sum(h, 1), tl.sum(h * z, 1)), mask=t < frames)


@triton.jit
def _add_weight_sums(
    sums: tl.tensor,
    dy: tl.tensor,
    n: tl.tensor,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Line i of `sums` is for tap i % SPAN, over the i // SPAN-th SPAN frames of each tile. `dy`
    points to the tile's first frame, and `n` to its window."""
    runs = tl.arange(0, TILE // RUN)[:, None] * RUN
    dw = correlate(lines(dy, runs // SPAN * SPAN), lines(n, runs + (SPAN + 1 - TAPS)), SPAN, 1)
    before = _runs(sums, TILE)
    for r in tl.static_range(RUN):
        tl.store(lines(sums, runs + r), before[r] + dw[r])


@triton.jit(do_not_specialize=VARYING)
def _conv_backward_kernel(
    scratch: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    input_gate: tl.tuple,
    upstream: tl.tuple,
    state: tl.tuple,
    grad_n: tl.tuple,
    grad_gate: tl.tuple,
    grad_input_gate: tl.tuple,
    grad_state: tl.tuple,
    norm: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    stats: tl.tensor,
    frame_sums: tl.tensor,
    partials: tl.tensor,
    lengths: tl.tensor,
    ragged: tl.tensor,
    seq_idx: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    share: tl.tensor,
    left: tl.tensor,
    GRAD_WEIGHT: tl.constexpr,
    GRAD_BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FULL_OUTPUT: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    NORM: tl.constexpr = frame_sums is not None
    GATE: tl.constexpr = grad_gate is not None
    INPUT: tl.constexpr = GRAD_WEIGHT or GATE or NORM
    WINDOW: tl.constexpr = SPAN + TILE
    ADD_X: tl.constexpr = RESIDUAL and input_gate is not None
    ONE_MORE: tl.constexpr = RESIDUAL and not ADD_X
    c, n, weights = begin(scratch, weight, width, left, ONE_MORE, TAPS, SPAN, STRIP, LINES)
    right = TAPS - 1 - left
    dy = lines(n, WINDOW)
    factors = lines(dy, WINDOW)
    z = lines(factors, WINDOW * GATE)
    tiles = own_tiles(batch, time, share, TILE)
    bias_sums = tl.zeros((TILE // RUN, STRIP), tl.float32)
    gain_sums, shift_sums = bias_sums, bias_sums
    weight_sums = lines(z, WINDOW * NORM)  # in scratch, since registers are too few
    if GRAD_WEIGHT:
        tl.store(lines(weight_sums, tl.arange(0, TILE)[:, None]), 0.0)

    parts, cursor = count_parts(tiles, seq_idx, time)
    for part in tl.range(tiles[0], parts, disable_licm=True):
        b, origin, first, end, frames, factor, cursor = next_part(
            part, cursor, tiles, lengths, ragged, seq_idx, time, SPAN, TILE
        )
        if grad_state is not None:  # which is dn in a tile before the first
            first = tl.where(first == 0, -TILE, first)
        place = place_of(b, c, tl.minimum(frames, end + TAPS), time, width, origin)
        shown = place_of(b, c, tl.minimum(time, end + TAPS), time, width) if FULL_OUTPUT else place
        halo = fetch_upstream(upstream, gate, shown, first + left - SPAN, SPAN)
        dropout = dropout_of(seed, threshold, factor * kept_scale, b, c)
        if INPUT:
            n_halo = fetch_input(x, input_gate, stats, place, first + right - SPAN, SPAN)
            stage_input(n, z if NORM else None, 0, n_halo, norm, state, place, left, ACTIVATION)
        stage_upstream(dy, factors if GATE else None, 0, halo, dropout, ACTIVATION)
        last = end if FULL_OUTPUT else tl.minimum(end, frames)
        for start in tl.range(first - TILE, last, TILE, disable_licm=True):
            t, runs = start + tl.arange(0, TILE)[:, None], tl.arange(0, TILE // RUN)[:, None] * RUN
            if start >= first:
                tl.debug_barrier()
                if GATE:
                    y = as_tile(convolve(weights, n, False, TAPS, SPAN, TILE))
                    y += parameter(bias, place)
                    y *= as_tile(_runs(lines(factors, SPAN - left), TILE))
                    write(grad_gate, place, t, y)
                if NORM:
                    dn = convolve(weights, dy, True, TAPS, SPAN, TILE)
                    zs = _runs(lines(z, SPAN - right), TILE)
                    for r in tl.static_range(RUN):
                        write(grad_n, place, start + runs + r, dn[r])
                        gain_sums += dn[r] * zs[r]
                        shift_sums += dn[r] * (start + runs + r < frames).to(tl.float32)
                    _write_frame_sums(frame_sums, place, t, as_tile(dn), as_tile(zs), norm[0])
                elif grad_n is not None or grad_input_gate is not None or grad_state is not None:
                    dx = as_tile(convolve(weights, dy, True, TAPS, SPAN, TILE))
                    write_state(grad_state, place, t, left, dx)
                    if input_gate is not None:  # both were read for this tile, so they are in cache
                        slopes = gate_input(
                            read(x, place, t), read(input_gate, place, t), ACTIVATION
                        )
                        write(grad_input_gate, place, t, dx * slopes[2])
                        dx *= slopes[1]
                    if ADD_X:
                        dx += as_tile(_runs(lines(dy, SPAN - left), TILE))
                    write(grad_n, place, t, dx)
                if GRAD_BIAS:
                    bias_sums += _total(_runs(lines(dy, SPAN - left), TILE))
            # Any sooner, the next tile's input would take registers that the work above needs.
            for_dy = fetch_upstream(upstream, gate, shown, start + TILE + left, TILE)
            if INPUT:
                for_n = fetch_input(x, input_gate, stats, place, start + TILE + right, TILE)
            if start >= first:
                if GRAD_WEIGHT:
                    _add_weight_sums(weight_sums, lines(dy, SPAN - left), n, TAPS, SPAN, TILE)
                barrier_and_carry(n, 2 + GATE + NORM, SPAN, TILE)
            if start + TILE < last:
                if INPUT:
                    stage_input(
                        n, z if NORM else None, SPAN, for_n, norm, state, place, left, ACTIVATION
                    )
                stage_upstream(dy, factors if GATE else None, SPAN, for_dy, dropout, ACTIVATION)
        clear(grad_gate, place, end, first, SPAN)
        clear(grad_input_gate, place, end, first, SPAN)
        if not NORM:
            clear(grad_n, place, end, first, SPAN)
        tl.debug_barrier()  # the next halo is staged over the one just carried

    at = partials + tl.program_id(1).to(tl.int64) * (3 + TAPS) * width + c
    if NORM:
        tl.store(at, tl.sum(gain_sums, 0, keep_dims=True), mask=c < width)
        tl.store(at + width, tl.sum(shift_sums, 0, keep_dims=True), mask=c < width)
    if GRAD_BIAS:
        tl.store(at + 2 * width, tl.sum(bias_sums, 0, keep_dims=True), mask=c < width)
    if GRAD_WEIGHT:
        k = tl.arange(0, SPAN)[:, None]
        total = tl.load(lines(weight_sums, k))
        for part in tl.static_range(SPAN, TILE, SPAN):
            total += tl.load(lines(weight_sums, part + k))
        tl.store(at + (3 + k.to(tl.int64)) * width, total, mask=(k < TAPS) & (c < width))
