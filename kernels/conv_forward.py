"""The convolution's forward kernel. conv.py has the derivation."""

import triton
import triton.language as tl

from fastctc.kernels.conv_io import clear, parameter, place_of, read, write
from fastctc.kernels.conv_math import activate, dropout_factor, dropout_of, sample
from fastctc.kernels.conv_stage import fetch_input, stage_input
from fastctc.kernels.conv_window import (
    VARYING,
    as_tile,
    barrier_and_carry,
    begin,
    convolve,
    own_frames,
    own_tiles,
)


@triton.jit(do_not_specialize=[*VARYING, "lengths_copy"])
def _conv_forward_kernel(
    scratch: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    norm: tl.tuple,
    weight: tl.tensor,
    bias: tl.tensor,
    stats: tl.tensor,
    lengths_copy: tl.tensor,
    lengths: tl.tensor,
    ragged: tl.tensor,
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
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    c, window, weights = begin(scratch, weight, width, left, RESIDUAL, TAPS, SPAN, STRIP, LINES)
    right = TAPS - 1 - left
    tiles = own_tiles(batch, time, share, TILE)

    # Hoisted out of these loops, addresses would take half of the registers.
    for b in tl.range(tiles[0], tiles[1], disable_licm=True):
        first, end = own_frames(tiles, b, time)
        frames, factor = sample(lengths, ragged, b, time)
        copies = (ragged != 0) & (first == 0) & (tl.program_id(0) == 0)
        tl.store(lengths_copy + b, tl.load(lengths + b, mask=copies), mask=copies)
        place = place_of(b, c, tl.minimum(frames, end + right), time, width)
        halo = fetch_input(x, stats, place, first + right - SPAN, SPAN)
        dropout = dropout_of(seed, threshold, factor * kept_scale, b, c)
        stage_input(window, None, 0, halo, norm, place, ACTIVATION)
        last = tl.minimum(end, frames)
        for start in tl.range(first - TILE, last, TILE, disable_licm=True):
            fetched = fetch_input(x, stats, place, start + TILE + right, TILE)
            if start >= first:
                t = start + tl.arange(0, TILE)[:, None]
                if gate is not None:  # it arrives during the arithmetic
                    raw = read(gate, place, t)
                tl.debug_barrier()
                y = as_tile(convolve(weights, window, False, TAPS, SPAN, TILE))
                y += parameter(bias, place)
                if gate is not None:
                    y *= activate(raw, ACTIVATION)[0]
                write(out, place, t, y * dropout_factor(dropout, t))
                barrier_and_carry(window, 1, SPAN, TILE)
            if start + TILE < last:
                stage_input(window, None, SPAN, fetched, norm, place, ACTIVATION)
        clear(out, place, end, first, SPAN)
        tl.debug_barrier()  # the next halo is staged over the one just carried
