"""The hidden rows of a chunk's cells, and what their gradient adds to the joiner's two inputs.

    row(t, u)        = dropout(activation(encoder[t] + predictor[u]))
    by_encoder[t]   += sum over u of upstream(t, u) * dropout * slope
    by_predictor[u] += sum over t of the same

Both are bound by memory. The first writes each row once, from inputs that stay in cache.

For the second, a *line* is the cells of one frame, or of one state. Each line has one owner for
each channel, which gathers the rows of the line's cells and adds them in a fixed order, so there
are no atomics. That reads the upstream gradient twice, at 8 bytes an element. A table of 4 bytes a
cell says which row each cell has.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.joiner import JoinerCells, JoinerGradient
from fastctc.kernels.common.dropout import dropout_factor, dropout_of
from fastctc.kernels.common.launch import ceil_div, launch
from fastctc.kernels.transducer.hidden import VARYING, activated, as_arguments, through_activation
from fastctc.kernels.transducer.places import locate_rows

_CHANNELS = 128  # 16 bytes for each thread of a warp
_ROWS = 16  # to a program of `joiner_rows`
_NUMBERED = 256  # rows to a program
_LINES = 4  # to a program, which has a warp for each
_STEPS = 4  # along a line, whose loads are in flight together
_SEARCHED = tl.constexpr(128)  # steps along a line at a time


# A chunk's rows are chosen by their values, so neither their number nor the address of their
# `cells` may make a variant.
@triton.jit(do_not_specialize=[*VARYING, "count"], do_not_specialize_on_alignment=["cells"])
def _joiner_rows_kernel(
    encoder: tl.tensor,
    predictor: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    time: tl.tensor,
    states: tl.tensor,
    width: tl.tensor,
    transcripts: tl.tuple,
    cells: tl.tensor,
    count: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    row, places = locate_rows(cells, count, transcripts, time, states, ROWS)
    encoder += (places.sample * time + places.frame) * width
    predictor += (places.sample * states + places.state) * width
    for first in range(0, width, CHANNELS):
        channel = first + tl.arange(0, CHANNELS)[None, :]
        is_read = places.counts & (channel < width)
        sums = tl.load(encoder + channel, mask=is_read, other=0.0)
        sums += tl.load(predictor + channel, mask=is_read, other=0.0)
        hidden = activated(sums, ACTIVATION)
        if seed is not None:
            dropout = dropout_of(seed, threshold, kept_scale, places.sample, channel)
            hidden *= dropout_factor(dropout, places.frame * states + places.state)
        hidden = tl.where(places.counts, hidden, 0.0)
        tl.store(out + row * width + channel, hidden, mask=(row < count) & (channel < width))


@triton.jit(do_not_specialize=["count", "time", "states"], do_not_specialize_on_alignment=["cells"])
def _number_rows_kernel(
    table: tl.tensor,
    transcripts: tl.tuple,
    cells: tl.tensor,
    count: tl.tensor,
    time: tl.tensor,
    states: tl.tensor,
    ROWS: tl.constexpr,
) -> None:
    row, places = locate_rows(cells, count, transcripts, time, states, ROWS)
    tl.store(table + places.cell, row, mask=places.counts)


@triton.jit
def _stretch(
    entries: tl.tensor, exists: tl.tensor, steps: tl.tensor, stride: tl.tensor
) -> tuple[tl.tensor, tl.tensor]:
    """Each line's first step that has a row, and the step after its last. If it has none, they are
    `steps` and zero. A line's `entries` in the table are `stride` apart."""
    begin = tl.zeros(entries.shape, tl.int32) + steps
    end = tl.zeros(entries.shape, tl.int32)
    for first in range(0, steps, _SEARCHED):
        step = first + tl.arange(0, _SEARCHED)[None, :]
        at = entries + step.to(tl.int64) * stride
        has_row = tl.load(at, mask=exists & (step < steps), other=-1) >= 0
        begin = tl.minimum(begin, tl.min(tl.where(has_row, step, steps), 1, keep_dims=True))
        end = tl.maximum(end, tl.max(tl.where(has_row, step + 1, 0), 1, keep_dims=True))
    return begin, end


@triton.jit(
    do_not_specialize=[*VARYING, "batch", "count"], do_not_specialize_on_alignment=["cells"]
)
def _joiner_gradient_kernel(
    encoder: tl.tensor,
    predictor: tl.tensor,
    seed: tl.tensor,
    threshold: tl.tensor,
    kept_scale: tl.tensor,
    time: tl.tensor,
    states: tl.tensor,
    width: tl.tensor,
    batch: tl.tensor,
    cells: tl.tensor,
    count: tl.tensor,
    table: tl.tensor,
    upstream: tl.tensor,
    by_encoder: tl.tensor,
    by_predictor: tl.tensor,
    ACTIVATION: tl.constexpr,
    LINES: tl.constexpr,
    STEPS: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    """A program takes some channels of a sample's adjacent states, or of its adjacent frames."""
    state_tiles = tl.cdiv(states, LINES)
    sample = (tl.program_id(0) % batch).to(tl.int64)
    tile = tl.program_id(0) // batch
    of_states = tile < state_tiles  # these have the longer lines, so they start first
    lines = tl.where(of_states, states, time)
    steps = tl.where(of_states, time, states)
    line_stride = tl.where(of_states, 1, states).to(tl.int64)  # in cells, as is the next
    step_stride = tl.where(of_states, states, 1).to(tl.int64)
    first_line = tl.where(of_states, tile, tile - state_tiles) * LINES

    # Most programs lie outside of a chunk, whose cells are in rising order.
    of_sample = sample * time * states
    lowest = of_sample + first_line * line_stride
    highest = lowest + (LINES - 1) * line_stride + (steps - 1) * step_stride
    if (highest >= tl.load(cells)) & (lowest <= tl.load(cells + count - 1)):
        line = first_line + tl.arange(0, LINES)[:, None]
        entries = table + of_sample + line * line_stride
        begin, end = _stretch(entries, line < lines, steps, step_stride)

        channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)[None, :]
        is_owned = (begin < end) & (channel < width)
        at_own = (sample * lines + line) * width + channel
        own = tl.load(tl.where(of_states, predictor, encoder) + at_own, mask=is_owned, other=0.0)
        others = tl.where(of_states, encoder, predictor) + sample * steps * width + channel
        dropout = dropout_of(seed, threshold, kept_scale, sample, channel)

        total = tl.zeros((LINES, CHANNELS), tl.float32)
        for first in range(0, tl.max(end - begin), STEPS):
            step = (begin + first + tl.arange(0, STEPS)[:, None, None]).to(tl.int64)
            row = tl.load(entries + step * step_stride, mask=step < end, other=-1).to(tl.int64)
            is_read = (row >= 0) & (channel < width)
            by_hidden = tl.load(upstream + row * width + channel, mask=is_read, other=0.0)
            sums = own + tl.load(others + step * width, mask=is_read, other=0.0)
            if seed is not None:
                by_hidden *= dropout_factor(dropout, line * line_stride + step * step_stride)
            by_sums = through_activation(sums, by_hidden, ACTIVATION)
            total += tl.sum(tl.where(row >= 0, by_sums, 0.0), 0)

        sink = tl.where(of_states, by_predictor, by_encoder) + at_own
        tl.store(sink, tl.load(sink, mask=is_owned) + total, mask=is_owned)


def joiner_rows(rows: JoinerCells, out: Tensor) -> None:
    joiner, transcripts, cells = rows
    count = cells.shape[0]
    launch(
        _joiner_rows_kernel,
        (ceil_div(count, _ROWS),),
        *as_arguments(joiner),
        tuple(transcripts),
        cells,
        count,
        out,
        ACTIVATION=joiner.activation,
        ROWS=_ROWS,
        CHANNELS=_CHANNELS,
        num_warps=8,
        maxnreg=128,  # or ptxas spills, to fit one more program on an SM
    )


def joiner_gradient(problem: JoinerGradient) -> None:
    joiner, transcripts, cells = problem.rows
    batch, time, width = joiner.encoder.shape
    states = joiner.predictor.shape[1]
    count = cells.shape[0]
    table = cells.new_full((batch, time, states), -1, dtype=torch.int32)
    launch(
        _number_rows_kernel,
        (ceil_div(count, _NUMBERED),),
        table,
        tuple(transcripts),
        cells,
        count,
        time,
        states,
        ROWS=_NUMBERED,
        num_warps=8,
    )

    tiles = ceil_div(states, _LINES) + ceil_div(time, _LINES)
    launch(
        _joiner_gradient_kernel,
        (batch * tiles if count else 0, ceil_div(width, _CHANNELS)),
        *as_arguments(joiner),
        batch,
        cells,
        count,
        table,
        problem.upstream,
        problem.by_encoder,
        problem.by_predictor,
        ACTIVATION=joiner.activation,
        LINES=_LINES,
        STEPS=_STEPS,
        CHANNELS=_CHANNELS,
        num_warps=_LINES,
        maxnreg=128,  # as above
    )
