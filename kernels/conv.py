"""The conv primitive. With d the upstream gradient after dropout, and dy = d * act(gate):

    y[t]  = bias + sum over k of w[k] n[t + k - left]       grad gate = d y act'(gate)
    dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]    grad bias = sum over t of dy[t]
    dw[k] = sum over t of dy[t] n[t + k - left]

All three sums are one correlation, K multiply-adds to an element; at K = 31 they cost about what
memory does. The residual is 1 more in w[left].

A program takes a strip of channels through a range of tiles of frames. Triton can neither shift a
tile in registers nor address shared memory. So a program stages n and dy once, as float32, in
windows of global scratch that it alone uses, again for each tile, so that they can stay in cache.
It then slides over them with eight frames in registers: two loads to eight multiply-adds.
"""

import functools
from typing import Any, NamedTuple

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc.kernels.conv_math import activate, address, as_rows, dropout_factor, sample
from fastctc.kernels.conv_norm import norm_backward, norm_stats
from fastctc.kernels.conv_reduce import add_partials
from fastctc.kernels.launch import block_size, ceil_div, launch

_RUN = tl.constexpr(8)  # the sums of `_correlate`
_MAX_GROUPS = 256
_VARYING = ["batch", "time", "groups", "left", "threshold"]


class _Size(NamedTuple):
    tile: int
    warps: int
    registers: int  # left alone, ptxas takes so many that few programs fit an SM
    programs: int  # two waves of a large GPU, which bounds the scratch and the partial sums


_LARGE = _Size(128, 8, 128, 512)
_SMALL = _Size(64, 4, 168, 768)  # for the backward pass with a gate, which holds the most


@triton.jit
def _correlate(w: tl.tensor, x: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tensor:
    """Row 8 s + r is the sum over k < COUNT of line k * STEP from w[s], times line r + k from x[s].

    `w` and `x` point to lines of scratch, and have the shape (runs, strip).
    """
    STRIP: tl.constexpr = x.shape[1]
    x0, x1, x2 = tl.load(x), tl.load(x + STRIP), tl.load(x + 2 * STRIP)
    x3, x4 = tl.load(x + 3 * STRIP), tl.load(x + 4 * STRIP)
    x5, x6 = tl.load(x + 5 * STRIP), tl.load(x + 6 * STRIP)
    s0 = tl.zeros(x.shape, tl.float32)
    s1, s2, s3, s4, s5, s6, s7 = s0, s0, s0, s0, s0, s0, s0
    for k in tl.range(COUNT, loop_unroll_factor=_RUN):
        weight, x7 = tl.load(w + k * (STEP * STRIP)), tl.load(x + (k + 7) * STRIP)
        s0, s1 = tl.fma(weight, x0, s0), tl.fma(weight, x1, s1)
        s2, s3 = tl.fma(weight, x2, s2), tl.fma(weight, x3, s3)
        s4, s5 = tl.fma(weight, x4, s4), tl.fma(weight, x5, s5)
        s6, s7 = tl.fma(weight, x6, s6), tl.fma(weight, x7, s7)
        x0, x1, x2, x3, x4, x5, x6 = x1, x2, x3, x4, x5, x6, x7
    even = tl.join(tl.join(s0, s4), tl.join(s2, s6))
    odd = tl.join(tl.join(s1, s5), tl.join(s3, s7))
    sums = tl.reshape(tl.join(even, odd), (x.shape[0], STRIP, _RUN))
    return tl.reshape(tl.permute(sums, (0, 2, 1)), (x.shape[0] * _RUN, STRIP))


@triton.jit
def _lines(window: tl.tensor, i: tl.tensor) -> tl.tensor:
    """Scratch is made of lines, a value for each channel of the strip. `window` points to one."""
    return window + i * window.shape[1]


@triton.jit
def _parameter(values: tl.tensor, c: tl.tensor, width: tl.tensor) -> tl.tensor:
    return 0.0 if values is None else tl.load(values + c, mask=c < width, other=0.0).to(tl.float32)


@triton.jit
def _begin(
    scratch: tl.tensor,
    weight: tl.tensor,
    width: tl.tensor,
    left: tl.tensor,
    RESIDUAL: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """This program's channels and scratch, in whose first lines it puts their weights."""
    strip = tl.program_id(0).to(tl.int64)
    c = strip * STRIP + tl.arange(0, STRIP)[None, :]
    own = scratch + (strip * tl.num_programs(1) + tl.program_id(1)) * (LINES * STRIP)
    own += tl.arange(0, STRIP)[None, :]
    k = tl.arange(0, SPAN)[:, None]
    w = tl.load(weight + c * TAPS + k, mask=(c < width) & (k < TAPS), other=0.0).to(tl.float32)
    if RESIDUAL:
        w = tl.where(k == left, w + 1, w)
    tl.store(_lines(own, k), w)
    return c, own


@triton.jit
def _halo(before: tl.tensor, SPAN: tl.constexpr, TILE: tl.constexpr) -> tl.tensor:
    """The lines of a window on either side of its tile, followed by unused ones."""
    j = tl.arange(0, SPAN)
    return tl.where(j < before, j, j + TILE)


@triton.jit
def _input(
    x: tl.tuple,
    stats: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    b: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    time: tl.tensor,
    mask: tl.tensor,
    live: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tensor:
    """n in the frames `t`, of which the `live` ones count, and the channels that `mask` leaves.

    `t` has one dimension: a column of stats would be loaded again for each of a thread's channels.
    """
    raw = tl.load(address(x, b, t[:, None], c), mask=live[:, None] & mask, other=0.0)
    n, _ = activate(raw, ACTIVATION)
    if stats is not None:
        at = stats + 2 * (b * time + t)
        mean, scale = tl.load(at, mask=live, other=0.0), tl.load(at + 1, mask=live, other=0.0)
        n = (n - mean[:, None]) * scale[:, None] * norm_weight + norm_bias
        n = tl.where(live[:, None], n, 0.0)
    return n


@triton.jit
def _stage_input(
    window: tl.tensor,
    x: tl.tuple,
    stats: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    b: tl.tensor,
    start: tl.tensor,
    c: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    frames: tl.tensor,
    left: tl.tensor,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> None:
    """Makes line i of the window frame start + i - left of n."""
    gain, shift = _parameter(norm_weight, c, width), _parameter(norm_bias, c, width)
    i, j = tl.arange(0, TILE), _halo(left, SPAN, TILE)
    t, u = start + i, start + j - left
    in_halo = (j < TILE + TAPS - 1) & (u >= 0) & (u < frames)
    inner = _input(x, stats, gain, shift, b, t, c, time, c < width, t < frames, ACTIVATION)
    outer = _input(x, stats, gain, shift, b, u, c, time, c < width, in_halo, ACTIVATION)
    tl.store(_lines(window, i[:, None] + left), inner)
    tl.store(_lines(window, j[:, None]), outer)


@triton.jit(do_not_specialize=_VARYING)
def _conv_forward_kernel(
    scratch: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    out: tl.tuple,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    lengths: tl.tensor,
    seed: tl.tensor,
    stats: tl.tensor,
    lengths_copy: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    left: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    c, weights = _begin(scratch, weight, width, left, RESIDUAL, TAPS, SPAN, STRIP, LINES)
    window = _lines(weights, SPAN)
    runs = tl.arange(0, TILE // _RUN)[:, None] * _RUN
    group, per_sample = tl.program_id(1).to(tl.int64), (time + TILE - 1) // TILE

    # Hoisted out of this loop, addresses would take half of the registers.
    for tile in tl.range(group, batch.to(tl.int64) * per_sample, groups, disable_licm=True):
        b = tile // per_sample.to(tl.int64)
        start = (tile - b * per_sample).to(tl.int32) * TILE
        frames, factor = sample(lengths, b, time)
        if lengths is not None:
            first = (start == 0) & (tl.program_id(0) == 0)
            tl.store(lengths_copy + b, tl.load(lengths + b), mask=first)
        t = start + tl.arange(0, TILE)[:, None]
        y = tl.zeros((TILE, STRIP), tl.float32)
        if start < frames:
            _stage_input(
                window, x, stats, norm_weight, norm_bias, b, start, c, time, width, frames, left,
                ACTIVATION, TAPS, SPAN, TILE,
            )  # fmt: skip
            if gate is not None:  # it arrives during the arithmetic
                raw = tl.load(address(gate, b, t, c), mask=(t < frames) & (c < width), other=0.0)
            tl.debug_barrier()
            y = _correlate(_lines(weights, runs * 0), _lines(window, runs), TAPS, 1)
            tl.debug_barrier()  # before the next tile is staged
            y += _parameter(bias, c, width)
            if gate is not None:
                y *= activate(raw, ACTIVATION)[0]
            y *= dropout_factor(seed, threshold, factor * kept_scale, b, t, c)
            y = tl.where(t < frames, y, 0.0)
        tl.store(address(out, b, t, c), y, mask=(t < time) & (c < width))


@triton.jit
def _upstream(
    upstream: tl.tuple,
    gate: tl.tuple,
    b: tl.tensor,
    t: tl.tensor,
    c: tl.tensor,
    mask: tl.tensor,
    factor: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """dy and d act'(gate), which are zero where masked."""
    d = tl.load(address(upstream, b, t, c), mask=mask, other=0.0).to(tl.float32) * factor
    if gate is None:
        value, slope = 1.0, 1.0
    else:
        value, slope = activate(tl.load(address(gate, b, t, c), mask=mask, other=0.0), ACTIVATION)
    return d * value, d * slope


@triton.jit(do_not_specialize=_VARYING)
def _conv_backward_kernel(
    scratch: tl.tensor,
    x: tl.tuple,
    gate: tl.tuple,
    upstream: tl.tuple,
    grad_gate: tl.tuple,
    dn: tl.tuple,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    lengths: tl.tensor,
    seed: tl.tensor,
    stats: tl.tensor,
    frame_sums: tl.tensor,
    partials: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    groups: tl.tensor,
    left: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    GRAD_WEIGHT: tl.constexpr,
    GRAD_BIAS: tl.constexpr,
    RESIDUAL: tl.constexpr,
    ACTIVATION: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> None:
    c, weights = _begin(scratch, weight, width, left, RESIDUAL, TAPS, SPAN, STRIP, LINES)
    n_window = _lines(weights, SPAN)
    dy_window = _lines(n_window, TILE + SPAN)
    right = TAPS - 1 - left
    group, per_sample = tl.program_id(1).to(tl.int64), (time + TILE - 1) // TILE
    weight_sums = tl.zeros((SPAN, STRIP), tl.float32)
    bias_sums = tl.zeros((TILE // _RUN, STRIP), tl.float32)

    for tile in tl.range(group, batch.to(tl.int64) * per_sample, groups, disable_licm=True):
        b = tile // per_sample.to(tl.int64)
        start = (tile - b * per_sample).to(tl.int32) * TILE
        frames, factor = sample(lengths, b, time)
        i, runs = tl.arange(0, TILE)[:, None], tl.arange(0, TILE // _RUN)[:, None] * _RUN
        t = start + i
        exists = (t < time) & (c < width)
        if start >= frames:
            if grad_gate is not None:
                tl.store(address(grad_gate, b, t, c), 0.0, mask=exists)
            if dn is not None and frame_sums is None:
                tl.store(address(dn, b, t, c), 0.0, mask=exists)
        else:
            if GRAD_WEIGHT or grad_gate is not None or frame_sums is not None:
                _stage_input(
                    n_window, x, stats, norm_weight, norm_bias, b, start, c, time, width, frames,
                    left, ACTIVATION, TAPS, SPAN, TILE,
                )  # fmt: skip
            if grad_gate is not None:  # first, while registers are free
                tl.debug_barrier()
                y = _correlate(_lines(weights, runs * 0), _lines(n_window, runs), TAPS, 1)
                y += _parameter(bias, c, width)
            j = _halo(right, SPAN, TILE)[:, None]
            u = start + j - right
            live, in_halo = t < frames, (j < TILE + TAPS - 1) & (u >= 0) & (u < frames)
            kept = dropout_factor(seed, threshold, factor * kept_scale, b, t, c)
            dy, for_gate = _upstream(upstream, gate, b, t, c, live & (c < width), kept, ACTIVATION)
            if grad_gate is not None:
                tl.store(address(grad_gate, b, t, c), tl.where(live, for_gate * y, 0.0), exists)
            tl.store(_lines(dy_window, i + right), dy)
            # The halo comes after those stores, which free the registers that it needs.
            kept_halo = dropout_factor(seed, threshold, factor * kept_scale, b, u, c)
            halo = _upstream(upstream, gate, b, u, c, in_halo & (c < width), kept_halo, ACTIVATION)
            tl.store(_lines(dy_window, j), halo[0])
            tl.debug_barrier()

            if dn is not None:
                last_tap = _lines(weights, runs * 0 + (TAPS - 1))
                d = tl.where(live, _correlate(last_tap, _lines(dy_window, runs), TAPS, -1), 0.0)
                tl.store(address(dn, b, t, c), d, mask=exists)
                if frame_sums is not None:  # n - norm_bias is norm_weight * z
                    scaled = tl.load(_lines(n_window, i + left))
                    scaled -= _parameter(norm_bias, c, width)
                    gain = _parameter(norm_weight, c, width)
                    strips = tl.num_programs(0)
                    at = frame_sums + 2 * (b * time + t) * strips + tl.program_id(0)
                    tl.store(at, tl.sum(d * gain, 1, keep_dims=True), mask=live)
                    tl.store(at + strips, tl.sum(d * scaled, 1, keep_dims=True), mask=live)
            if GRAD_WEIGHT:  # row r is for tap r % SPAN, over the r // SPAN-th SPAN frames
                parts = _lines(dy_window, right + runs // SPAN * SPAN)
                dw = _correlate(parts, _lines(n_window, runs), SPAN, 1)
                weight_sums += tl.sum(tl.reshape(dw, (TILE // SPAN, SPAN, STRIP)), 0)
            if GRAD_BIAS:
                own = _lines(dy_window, right + runs)
                for r in tl.static_range(_RUN):
                    bias_sums += tl.load(own + r * STRIP)
            tl.debug_barrier()  # before the next tile is staged

    line = group * (1 + TAPS)
    if GRAD_BIAS:
        tl.store(partials + line * width + c, tl.sum(bias_sums, 0, keep_dims=True), mask=c < width)
    if GRAD_WEIGHT:
        k = tl.arange(0, SPAN)[:, None]
        tl.store(partials + (line + 1 + k) * width + c, weight_sums, mask=(k < TAPS) & (c < width))


@functools.lru_cache(256)
def _settings(
    taps: int,
    residual: bool,
    activation: Any,
    backward: bool,
    gated: bool,
    vectors: bool,
    dtype: Any,
) -> tuple[dict[str, Any], int]:
    """What both kernels are compiled for, and the most programs."""
    span = block_size(taps, _RUN.value, 256)
    size = _SMALL if backward and gated and span <= 32 else _LARGE
    tile, strip = max(span, size.tile), min(2048 // span, 32)  # a long halo needs the registers
    settings: dict[str, Any] = dict(RESIDUAL=residual, ACTIVATION=activation, TAPS=taps, SPAN=span)
    settings.update(TILE=tile, STRIP=strip, LINES=span + (1 + backward) * (tile + span))
    # The limit would make ptxas spill with a long halo, with an address for each element, or in
    # float32, which moves twice the bytes for a vector of channels.
    fits = span <= 32 and vectors and not (size is _SMALL and dtype == torch.float32)
    settings.update(num_warps=size.warps, maxnreg=size.registers if fits else 255)
    return settings, size.programs


def _plan(p: ConvProblem, *rows: Any) -> tuple[tuple[int, int], Tensor, dict[str, Any]]:
    """The grid of strips and groups, the scratch and the settings. `rows` are from `as_rows`: the
    input, the gate, and in backward the upstream gradient."""
    (batch, time, width), vectors = p.x.shape, True
    # Whether what Triton specialises a kernel on proves that wide accesses are aligned.
    for x, stride_b, stride_t, stride_c in filter(None, rows):
        vectors &= stride_c == 1 and (x.data_ptr() | stride_b | stride_t | width) % 16 == 0
    kind = (p.residual, p.activation, len(rows) == 3, p.gate is not None, vectors, p.x.dtype)
    settings, programs = _settings(p.weight.shape[2], *kind)
    strips, tiles = ceil_div(width, settings["STRIP"]), batch * ceil_div(time, settings["TILE"])
    most = min(programs // strips or 1, _MAX_GROUPS)
    # The fewest groups that finish as soon as the most would.
    groups = tiles if tiles <= most else ceil_div(tiles, ceil_div(tiles, most))
    size = strips * groups * settings["LINES"] * settings["STRIP"]
    return (strips, groups), p.x.new_empty(size, dtype=torch.float32), settings


def conv_forward(p: ConvProblem, out: ConvResults) -> None:
    if p.x.numel() == 0:
        return
    if out.stats is not None:
        norm_stats(p, out.stats)
    rows = as_rows(p.x), as_rows(p.gate)
    grid, scratch, settings = _plan(p, *rows)
    launch(
        _conv_forward_kernel,
        grid,
        *(scratch, *rows, as_rows(out.out)),
        *(p.norm_weight, p.norm_bias, p.weight, p.bias, p.lengths, p.seed, out.stats, out.lengths),
        *(*p.x.shape, grid[1], p.left, *p.dropout()),
        **settings,
    )


def conv_backward(
    p: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
) -> None:
    batch, time, width = p.x.shape
    if width == 0:
        return
    rows = as_rows(p.x), as_rows(p.gate), as_rows(upstream)
    (strips, groups), scratch, settings = _plan(p, *rows)
    partials = scratch.new_empty(groups, 1 + p.weight.shape[2], width)
    dn, frame_sums, norm_partials = grads.x, None, None
    if p.norm_weight is not None and any(g is not None for g in (grads.x, *grads[2:4])):
        frame_sums = scratch.new_empty(batch, time, 2, strips)
        # On its way through the norm dn stays in float32, so that x's gradient is rounded once.
        if dn is None or dn.dtype != torch.float32:
            dn = scratch.new_empty(batch, time, width)
    launch(
        _conv_backward_kernel,
        (strips, groups),
        *(scratch, *rows, as_rows(grads.gate), as_rows(dn)),
        *(p.norm_weight, p.norm_bias, p.weight, p.bias, p.lengths, p.seed),
        *(stats, frame_sums, partials),
        *(batch, time, width, groups, p.left, *p.dropout()),
        GRAD_WEIGHT=grads.weight is not None,
        GRAD_BIAS=grads.bias is not None,
        **settings,
    )
    if stats is not None and dn is not None and frame_sums is not None:
        norm_partials = norm_backward(p, stats, dn, frame_sums, grads.x)
    if not (grads.norm_weight is grads.norm_bias is grads.weight is grads.bias is None):
        add_partials(partials, norm_partials, grads)
