"""The convolution's forward kernel. launchers.py has the derivation.

Given the upstream gradient, it writes dy in place of the result, and the gate's gradient.
"""

import triton
import triton.language as tl

from fastctc.kernels.common.dropout import dropout_factor, dropout_of
from fastctc.kernels.conv.arithmetic import activate, widen
from fastctc.kernels.conv.gates import logistic, read_gate, through_output
from fastctc.kernels.conv.memory import clear, copy_length, parameter, place_of, read, write
from fastctc.kernels.conv.parts import count_parts, next_part, own_tiles
from fastctc.kernels.conv.stage import fetch_input, stage_input
from fastctc.kernels.conv.window import VARYING, as_tile, barrier_and_carry, begin, convolve


@triton.jit(do_not_specialize=[*VARYING, "lengths_copy"])
def _conv_forward_kernel(
    scratch: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    input_gate: tl.tuple,
    upstream: tl.tuple,
    state: tl.tuple,
    out: tl.tuple,
    grad_gate: tl.tuple,
    norm: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    stats: tl.tensor,
    lengths_copy: tl.tensor,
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
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    FULL_OUTPUT: tl.constexpr,
    OUTPUT_ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    ADD_X: tl.constexpr = RESIDUAL and input_gate is not None
    ONE_MORE: tl.constexpr = RESIDUAL and not ADD_X
    c, window, weights = begin(scratch, weight, width, left, ONE_MORE, TAPS, SPAN, STRIP, LINES)
    right = TAPS - 1 - left
    tiles = own_tiles(batch, time, share, TILE)
    parts, cursor = count_parts(tiles, seq_idx, time)

    # Hoisted out of these loops, addresses would take half of the registers.
    for part in tl.range(tiles[0], parts, disable_licm=True):
        b, origin, first, end, frames, factor, cursor = next_part(
            part, cursor, tiles, lengths, ragged, seq_idx, time, SPAN, TILE
        )
        if upstream is None:
            copy_length(lengths_copy, lengths, ragged, b, first)
        place = place_of(b, c, tl.minimum(frames, end + right), time, width, origin)
        shown = place_of(b, c, end, time, width) if FULL_OUTPUT else place
        halo = fetch_input(x, input_gate, stats, place, first + right - SPAN, SPAN)
        dropout = dropout_of(seed, threshold, factor * kept_scale, b, c)
        stage_input(window, None, 0, halo, norm, state, place, left, ACTIVATION)
        last = end if FULL_OUTPUT else tl.minimum(end, frames)
        for start in tl.range(first - TILE, last, TILE, disable_licm=True):
            fetched = fetch_input(x, input_gate, stats, place, start + TILE + right, TILE)
            if start >= first:
                t = start + tl.arange(0, TILE)[:, None]
                raw = read_gate(gate, place, t)  # it arrives during the arithmetic
                tl.debug_barrier()
                y = as_tile(convolve(weights, window, False, TAPS, SPAN, TILE))
                y += parameter(bias, place)
                if ADD_X:
                    y += widen(read(x, place, t))
                if upstream is None:
                    y = logistic(y, OUTPUT_ACTIVATION)[0]
                    if gate is not None:
                        y *= activate(raw, None if norm is None else ACTIVATION)[0]
                    write(out, shown, t, y * dropout_factor(dropout, t))
                else:
                    d = widen(read(upstream, place, t)) * factor
                    dy, d_gate = through_output(d, y, raw, OUTPUT_ACTIVATION)
                    write(out, place, t, dy)
                    write(grad_gate, place, t, d_gate)
                barrier_and_carry(window, 1, SPAN, TILE)
            if start + TILE < last:
                stage_input(window, None, SPAN, fetched, norm, None, place, left, ACTIVATION)
        clear(out if upstream is None else grad_gate, shown, end, first, SPAN)
        tl.debug_barrier()  # the next halo is staged over the one just carried
