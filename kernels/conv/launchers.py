"""The conv primitive. With d the upstream gradient after dropout, and dy = d * act(gate):

    y[t]  = bias + sum over k of w[k] n[t + k - left]       grad gate = d y act'(gate)
    dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]    grad bias = sum over t of dy[t]
    dw[k] = sum over t of dy[t] n[t + k - left]

All three sums are one correlation, K multiply-adds to an element; at K = 31 they cost about what
memory does. The residual is 1 more in w[left].

A program takes a strip of channels through a range of tiles of frames. It stages each frame of n
and dy once (conv_stage.py), in windows that slide along with it (conv_window.py). This file plans
those launches. Short kernels without a norm need no windows, and go to conv_short.py, or to
conv_time.py if their results have adjacent frames.

conv_gates.py has the input gate and the activation of y. That activation's slope is needed in the
halo of dy too, so backward first has the forward kernel write dy.
"""

import functools
from typing import Any

import torch
from torch import Tensor

from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc.kernels.common.launch import block_size, ceil_div, launch
from fastctc.kernels.conv import along_time as conv_time
from fastctc.kernels.conv import short as conv_short
from fastctc.kernels.conv.arithmetic import as_lengths, as_rows, is_wide
from fastctc.kernels.conv.backward import _conv_backward_kernel
from fastctc.kernels.conv.forward import _conv_forward_kernel
from fastctc.kernels.conv.norm import norm_backward, norm_stats
from fastctc.kernels.conv.reduce import add_partials
from fastctc.kernels.conv.window import RUN

_WAVE = 256  # the programs that a large GPU holds at once
_LONG_SHARE = 6  # tiles, beside which a program's start and its first halo cost little
# These bound the scratch and the partial sums.
_FORWARD_PROGRAMS, _BACKWARD_PROGRAMS, _MAX_GROUPS = 1536, 512, 256
_OPTIONS = ("RESIDUAL", "ACTIVATION", "FULL_OUTPUT")


@functools.lru_cache(256)
def _settings(
    taps: int, options: tuple[Any, ...], windows: int, gates: int, wide: bool, itemsize: int
) -> dict[str, Any]:
    """What both kernels are compiled for. Only forward has a single window. `gates` counts what
    else is read for each element."""
    span = block_size(taps, RUN.value, 256)
    tile, strip = max(span, 128), min(2048 // span, 32)  # a long halo needs the registers
    settings: dict[str, Any] = dict(zip(_OPTIONS, options, strict=True), TAPS=taps, SPAN=span)
    lines = windows * (span + tile) + tile * (windows > 1) + span
    settings.update(TILE=tile, STRIP=strip, LINES=lines)
    # With four warps a thread has four channels, and loads 16 bytes of scratch at a time. It has
    # too few registers for that with a long halo, with an address for each element, or for many
    # gates, which in float32 is any in backward.
    fits = span <= 32 and wide and gates <= 1 and (itemsize == 2 or windows + gates <= 2)
    light = fits and windows == 1 and itemsize == 2 and not gates  # three can share an SM
    return settings | dict(num_warps=4 if fits else 8, maxnreg=168 if light else 255)


def _plan(
    p: ConvProblem, rows: tuple[Any, ...], windows: int, programs: int
) -> tuple[tuple[int, int], Tensor, tuple[Any, ...], dict[str, Any]]:
    """The grid of strips and groups, the scratch, the arguments that both kernels end with, and
    the settings. `rows` are the inputs, from `as_rows`."""
    (batch, time, width), wide = p.x.shape, all(map(is_wide, filter(None, rows)))
    options = p.residual, p.activation or p.input_activation, p.full_output
    gates = len([*filter(None, rows)]) - 1 - (windows > 1)
    gates += (p.initial_state is not None) + (p.seq_idx is not None)
    settings = _settings(p.weight.shape[2], options, windows, gates, wide, p.x.element_size())
    strips, tiles = ceil_div(width, settings["STRIP"]), batch * ceil_div(time, settings["TILE"])
    # A wave of programs, and more once each has a long share of the tiles.
    share = min(ceil_div(tiles, _WAVE // strips or 1), _LONG_SHARE)
    share = max(share, ceil_div(tiles, min(programs // strips or 1, _MAX_GROUPS)), 1)
    groups = ceil_div(tiles, share)
    size = strips * groups * settings["LINES"] * settings["STRIP"]
    masks = *as_lengths(p.lengths, p.x), p.seq_idx, p.seed, *p.dropout()
    rest = *masks, batch, time, width, share, p.left
    return (strips, groups), p.x.new_empty(size, dtype=torch.float32), rest, settings


def _norm(p: ConvProblem) -> tuple[Any, ...] | None:
    return None if p.norm_weight is None else (p.norm_weight, p.norm_bias)


def _forward(
    p: ConvProblem, out: ConvResults, upstream: Tensor | None, grad_gate: Tensor | None
) -> None:
    rows = as_rows(p.x), as_rows(p.gate), as_rows(p.input_gate), as_rows(upstream)
    grid, scratch, rest, settings = _plan(p, rows, 1, _FORWARD_PROGRAMS)
    launch(
        _conv_forward_kernel,
        grid,
        *(scratch, *rows, as_rows(p.initial_state), as_rows(out.out), as_rows(grad_gate)),
        *(_norm(p), p.weight, p.bias, out.stats, as_lengths(out.lengths, p.x)[0], *rest),
        OUTPUT_ACTIVATION=p.output_activation,
        **settings,
    )


def conv_forward(p: ConvProblem, out: ConvResults) -> None:
    if p.x.numel() == 0:
        return
    if conv_time.serves(p, out.out):
        return conv_time.forward(p, out)
    if conv_short.serves(p):
        return conv_short.forward(p, out)
    if out.stats is not None:
        norm_stats(p, out.stats)
    _forward(p, out, None, None)


def conv_backward(
    p: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
) -> None:
    batch, time, width = p.x.shape
    if width == 0:
        return
    if conv_time.serves(p, grads.x):
        return conv_time.backward(p, upstream, grads)
    if conv_short.serves(p):
        return conv_short.backward(p, upstream, grads)
    if p.output_activation is not None or not (p.gate is None or p.input_gate is None):
        dy = p.x.new_empty(p.x.shape, dtype=torch.float32)
        _forward(p, ConvResults(dy, None, None), upstream, grads.gate)
        p, upstream, grads = p._replace(gate=None), dy, grads._replace(gate=None)
    rows = as_rows(p.x), as_rows(p.gate), as_rows(p.input_gate), as_rows(upstream)
    norm = stats is not None and any(g is not None for g in (grads.x, *grads[2:4]))
    windows = 2 + (grads.gate is not None) + norm
    (strips, groups), scratch, rest, settings = _plan(p, rows, windows, _BACKWARD_PROGRAMS)
    partials = scratch.new_empty(groups, 3 + p.weight.shape[2], width)
    dn, frame_sums = grads.x, scratch.new_empty(batch, time, strips, 2) if norm else None
    # On its way through the norm dn stays in float32, so that x's gradient is rounded once.
    if norm and dn is not None and dn.dtype != torch.float32:
        dn = scratch.new_empty(batch, time, width)
    launch(
        _conv_backward_kernel,
        (strips, groups),
        *(scratch, *rows, as_rows(p.initial_state), as_rows(dn), as_rows(grads.gate)),
        *(as_rows(grads.input_gate), as_rows(grads.initial_state)),
        *(_norm(p), p.weight, p.bias, stats, frame_sums, partials, *rest),
        GRAD_WEIGHT=grads.weight is not None,
        GRAD_BIAS=grads.bias is not None,
        **settings,
    )
    if stats is not None and dn is not None and frame_sums is not None:
        norm_backward(p, stats, dn, frame_sums, grads.x)
    if not (grads.norm_weight is grads.norm_bias is grads.weight is grads.bias is None):
        add_partials(partials, grads)
