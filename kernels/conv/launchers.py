"""The conv primitive. With d the upstream gradient after dropout, and dy = d * act(gate):

    y[t]  = bias + sum over k of w[k] n[t + k - left]       grad gate = d y act'(gate)
    dn[t] = sum over k of w[K - 1 - k] dy[t + k - right]    grad bias = sum over t of dy[t]
    dw[k] = sum over t of dy[t] n[t + k - left]

All three sums are one correlation, K multiply-adds to an element; at K = 31 they cost about what
memory does. The residual is 1 more in w[left].

A program takes a strip of channels through a range of tiles of frames. It stages each frame of n
and dy once (stage.py), in windows that slide along with it (window.py). This file plans those
launches. Short kernels without a norm need no windows, and go to short.py, or to along_time.py if
their results have adjacent frames.

gates.py has the input gate and the activation of y. That activation's slope is needed in the halo
of dy too, so backward first has the forward kernel write dy.
"""

import functools
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc._primitives.dropout import dropout_rule
from fastctc.kernels.common.launch import Arguments, Settings, block_size, ceil_div, launch
from fastctc.kernels.conv import along_time, short
from fastctc.kernels.conv.arithmetic import as_lengths, as_rows, is_wide
from fastctc.kernels.conv.backward import _conv_backward_kernel
from fastctc.kernels.conv.forward import _conv_forward_kernel
from fastctc.kernels.conv.norm import norm_backward, norm_stats
from fastctc.kernels.conv.reduce import add_partials
from fastctc.kernels.conv.window import RUN

_WAVE = 256  # the programs that a large GPU holds at once
_LONG_SHARE = 6  # tiles, beside which a program's start and its first halo cost little
# These bound the scratch and the partial sums.
_FORWARD_PROGRAMS = 1536
_BACKWARD_PROGRAMS = 512
_MAX_GROUPS = 256


class _Tiling(NamedTuple):
    """What both kernels are compiled for."""

    tile: int  # frames
    strip: int  # channels
    lines: int  # of a program's scratch
    settings: Settings


@functools.lru_cache(256)
def _tiling(
    taps: int,
    residual: bool,
    activation: str | None,
    full_output: bool,
    windows: int,
    gates: int,
    wide: bool,
    itemsize: int,
) -> _Tiling:
    """Only forward has a single window. `gates` counts what else is read for each element."""
    span = block_size(taps, RUN.value, 256)
    tile = max(span, 128)
    strip = min(2048 // span, 32)  # a long halo needs the registers
    lines = windows * (span + tile) + span
    if windows > 1:
        lines += tile
    # With four warps a thread has four channels, and loads 16 bytes of scratch at a time. It has
    # too few registers for that with a long halo, with an address for each element, or for many
    # gates, which in float32 is any in backward.
    fits = span <= 32 and wide and gates <= 1 and (itemsize == 2 or windows + gates <= 2)
    is_light = fits and windows == 1 and itemsize == 2 and not gates  # three can share an SM
    settings: Settings = {
        "RESIDUAL": residual,
        "ACTIVATION": activation,
        "FULL_OUTPUT": full_output,
        "TAPS": taps,
        "SPAN": span,
        "TILE": tile,
        "STRIP": strip,
        "LINES": lines,
        "num_warps": 4 if fits else 8,
        "maxnreg": 168 if is_light else 255,
    }
    return _Tiling(tile, strip, lines, settings)


class _Plan(NamedTuple):
    strips: int
    groups: int
    first: Arguments  # those that both kernels begin with: the scratch and the inputs
    last: Arguments  # and end with
    settings: Settings


def _plan(problem: ConvProblem, upstream: Tensor | None, windows: int, programs: int) -> _Plan:
    x = problem.x
    batch, time, width = x.shape
    inputs = (as_rows(x), as_rows(problem.gate), as_rows(problem.input_gate), as_rows(upstream))
    given = [rows for rows in inputs if rows is not None]
    gates = len(given) - (2 if windows > 1 else 1)  # x is none, nor is backward's upstream
    gates += (problem.initial_state is not None) + (problem.seq_idx is not None)
    tiling = _tiling(
        problem.weight.shape[2],
        problem.residual,
        problem.activation or problem.input_activation,
        problem.full_output,
        windows,
        gates,
        all(map(is_wide, given)),
        x.element_size(),
    )

    strips = ceil_div(width, tiling.strip)
    tiles = batch * ceil_div(time, tiling.tile)
    # A wave of programs, and more once each has a long share of the tiles.
    share = min(ceil_div(tiles, _WAVE // strips or 1), _LONG_SHARE)
    share = max(share, ceil_div(tiles, min(programs // strips or 1, _MAX_GROUPS)), 1)
    groups = ceil_div(tiles, share)

    scratch = x.new_empty(strips * groups * tiling.lines * tiling.strip, dtype=torch.float32)
    first = (scratch, *inputs, as_rows(problem.initial_state))
    dropout = dropout_rule(problem.dropout_p)
    last = (
        *as_lengths(problem.lengths, x),
        problem.seq_idx,
        problem.seed,
        dropout.threshold,
        dropout.kept_scale,
        batch,
        time,
        width,
        share,
        problem.left,
    )
    return _Plan(strips, groups, first, last, tiling.settings)


def _norm(problem: ConvProblem) -> tuple[Tensor, Tensor | None] | None:
    return None if problem.norm_weight is None else (problem.norm_weight, problem.norm_bias)


def conv_forward(problem: ConvProblem, out: ConvResults) -> None:
    if problem.x.numel() == 0:
        return
    if along_time.serves(problem, out.out):
        along_time.forward(problem, out)
    elif short.serves(problem):
        short.forward(problem, out)
    else:
        if out.stats is not None:
            norm_stats(problem, out.stats)
        _forward(problem, out, upstream=None, grad_gate=None)


def _forward(
    problem: ConvProblem, out: ConvResults, upstream: Tensor | None, grad_gate: Tensor | None
) -> None:
    """With `upstream`, it writes dy in the place of the result, and the gate's gradient."""
    plan = _plan(problem, upstream, 1, _FORWARD_PROGRAMS)
    lengths_copy, _ = as_lengths(out.lengths, problem.x)
    launch(
        _conv_forward_kernel,
        (plan.strips, plan.groups),
        *plan.first,
        as_rows(out.out),
        as_rows(grad_gate),
        _norm(problem),
        problem.weight,
        problem.bias,
        out.stats,
        lengths_copy,
        *plan.last,
        OUTPUT_ACTIVATION=problem.output_activation,
        **plan.settings,
    )


def conv_backward(
    problem: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
) -> None:
    if problem.x.shape[2] == 0:
        return
    has_both_gates = problem.gate is not None and problem.input_gate is not None
    if along_time.serves(problem, grads.x):
        along_time.backward(problem, upstream, grads)
    elif short.serves(problem):
        short.backward(problem, upstream, grads)
    elif problem.output_activation is not None or has_both_gates:
        dy = problem.x.new_empty(problem.x.shape, dtype=torch.float32)
        _forward(problem, ConvResults(dy, stats=None, lengths=None), upstream, grads.gate)
        _backward(problem._replace(gate=None), stats, dy, grads._replace(gate=None))
    else:
        _backward(problem, stats, upstream, grads)


def _backward(
    problem: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
) -> None:
    x = problem.x
    batch, time, width = x.shape
    norm_has_gradient = grads.norm_weight is not None or grads.norm_bias is not None
    through_norm = stats is not None and (grads.x is not None or norm_has_gradient)
    windows = 2 + (grads.gate is not None) + through_norm
    plan = _plan(problem, upstream, windows, _BACKWARD_PROGRAMS)
    partials = x.new_empty(plan.groups, 3 + problem.weight.shape[2], width, dtype=torch.float32)
    dn = grads.x
    frame_sums = None
    if through_norm:
        frame_sums = partials.new_empty(batch, time, plan.strips, 2)
        # On its way through the norm dn stays in float32, so that x's gradient is rounded once.
        if dn is not None and dn.dtype != torch.float32:
            dn = partials.new_empty(batch, time, width)
    launch(
        _conv_backward_kernel,
        (plan.strips, plan.groups),
        *plan.first,
        as_rows(dn),
        as_rows(grads.gate),
        as_rows(grads.input_gate),
        as_rows(grads.initial_state),
        _norm(problem),
        problem.weight,
        problem.bias,
        stats,
        frame_sums,
        partials,
        *plan.last,
        GRAD_WEIGHT=grads.weight is not None,
        GRAD_BIAS=grads.bias is not None,
        **plan.settings,
    )
    if stats is not None and dn is not None and frame_sums is not None:
        norm_backward(problem, stats, dn, frame_sums, grads.x)
    if norm_has_gradient or grads.weight is not None or grads.bias is not None:
        add_partials(partials, grads)
