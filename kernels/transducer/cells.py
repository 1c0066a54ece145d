"""From a cell's row of logits to its scores, and from its terms to the row's gradient.

    top  = max x and rest = sum exp(x - top), over the tokens other than the blank and the label
    grad = factor * clamp(terms[REST] * exp(x - terms[TOP])), in those tokens

Both are bound by memory: the first reads each logit once, and the second reads and writes it once.
A cell that does not count is not read, and neither is one whose `REST` is zero. There are always
many rows, so 16 threads take a whole one, however wide it is. Few threads then repeat the work
of finding its cell.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives import cells as primitive
from fastctc._primitives.cells import CellGradient, CellRows
from fastctc.kernels.common.launch import Settings, block_size, ceil_div, launch
from fastctc.kernels.common.row_math import LOWEST, exp, widen
from fastctc.kernels.common.row_scan import scan
from fastctc.kernels.common.row_tools import aligned, cut, read
from fastctc.kernels.transducer.places import (
    BLANK,
    INF,
    LABEL,
    REST,
    TOKEN_FIELDS,
    TOP,
    Places,
    duration_block,
    fields_of,
    locate_rows,
)

_ROWS = 64  # to a program
_STRIDED_ROWS = 16  # whose elements each take registers for an address
_BLOCK_BYTES = 256  # of each row at a time, so that a thread has four loads in flight
# A chunk's rows are chosen by their values, so neither their number nor the address of their
# `cells` may make a variant. The strides have 64 bits, so that a large one makes none either.
_VARYING = ["count", "time", "states", "tokens", "durations", "blank"]
_VARYING += ["stride_b", "stride_t", "stride_u"]


@triton.jit
def _start(
    row: tl.tensor,
    places: Places,
    cells: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_u: tl.tensor,
) -> tl.tensor:
    """The offset of each row. In a chunk they are `stride_u` apart."""
    if cells is None:
        start = places.sample * stride_b + places.frame * stride_t + places.state * stride_u
    else:
        start = row * stride_u
    return start


@triton.jit(do_not_specialize=_VARYING, do_not_specialize_on_alignment=["cells"])
def _cell_scores_kernel(
    x: tl.tensor,
    scores: tl.tensor,
    cells: tl.tensor,
    transcripts: tl.tuple,
    count: tl.int64,
    time: tl.tensor,
    states: tl.tensor,
    tokens: tl.tensor,
    durations: tl.tensor,
    blank: tl.tensor,
    stride_b: tl.int64,
    stride_t: tl.int64,
    stride_u: tl.int64,
    stride_v: tl.tensor,
    FROM_LOGITS: tl.constexpr,
    CONTIGUOUS: tl.constexpr,
    DURATIONS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, places = locate_rows(cells, count, transcripts, time, states, ROWS)
    start = _start(row, places, cells, stride_b, stride_t, stride_u)
    fields = fields_of(scores, places, durations)
    of_blank = read(x + start + blank.to(tl.int64) * stride_v, places.counts)
    of_label = read(x + start + places.label.to(tl.int64) * stride_v, places.label >= 0)
    tl.store(fields + BLANK, of_blank, mask=places.counts)
    tl.store(fields + LABEL, of_label, mask=places.counts)

    duration = tl.arange(0, DURATIONS)[None, :]
    is_wanted = places.counts & (duration < durations)
    of_durations = read(x + start + (tokens + duration).to(tl.int64) * stride_v, is_wanted)
    tl.store(fields + TOKEN_FIELDS + duration, of_durations, mask=is_wanted)

    # The scan comes last, so that the addresses above need no registers while it runs.
    if FROM_LOGITS:
        own = (blank, places.label)
        sums = scan(x, start, stride_v, tokens, places.counts, CONTIGUOUS, BLOCK, left_out=own)
        top = sums.top
        rest = sums.total
    else:
        top = LOWEST
        rest = 0.0
    tl.store(fields + TOP, top, mask=places.counts)
    tl.store(fields + REST, rest, mask=places.counts)


@triton.jit
def _scaled(gradient: tl.tensor, limit: tl.tensor, factor: tl.tensor) -> tl.tensor:
    gradient = tl.minimum(gradient, limit, propagate_nan=tl.PropagateNan.ALL)
    return factor * tl.maximum(gradient, -limit, propagate_nan=tl.PropagateNan.ALL)


@triton.jit(do_not_specialize=[*_VARYING, "grad_stride"], do_not_specialize_on_alignment=["cells"])
def _cell_gradient_kernel(
    x: tl.tensor,
    grad: tl.tensor,
    terms: tl.tensor,
    factors: tl.tensor,
    limit: tl.tensor,
    grad_stride: tl.tensor,
    cells: tl.tensor,
    transcripts: tl.tuple,
    count: tl.int64,
    time: tl.tensor,
    states: tl.tensor,
    tokens: tl.tensor,
    durations: tl.tensor,
    blank: tl.tensor,
    stride_b: tl.int64,
    stride_t: tl.int64,
    stride_u: tl.int64,
    stride_v: tl.tensor,
    ALIGNED: tl.constexpr,
    DURATIONS: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, places = locate_rows(cells, count, transcripts, time, states, ROWS)
    exists = row < count
    fields = fields_of(terms, places, durations)
    factor = tl.load(factors + places.sample, mask=places.counts, other=0.0)
    rest = tl.load(fields + REST, mask=places.counts, other=0.0)
    is_read = rest != 0
    top = tl.load(fields + TOP, mask=is_read, other=0.0)

    source = _start(row, places, cells, stride_b, stride_t, stride_u)
    target = row * grad_stride
    head, body, edge, on_edge = cut(target, tokens)
    ends = rest * exp(read(x + source + edge * stride_v, is_read & on_edge) - top)
    tl.store(grad + target + edge, _scaled(ends, limit, factor), mask=exists & on_edge)
    x_body = x + aligned(source + head.to(tl.int64) * stride_v, ALIGNED)
    grad_body = grad + aligned(target + head, True)
    for first in range(0, tokens, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        present = v < body
        logits = tl.load(x_body + v.to(tl.int64) * stride_v, mask=is_read & present, other=-INF)
        block = rest * exp(widen(logits) - top)
        tl.store(grad_body + v, _scaled(block, limit, factor), mask=exists & present)

    # The blank and the label are written again, by other threads. That spares the loop a choice.
    tl.debug_barrier()
    has_label = (places.label >= 0) & (places.label != blank)
    by_blank = tl.load(fields + BLANK, mask=places.counts, other=0.0)
    by_label = tl.load(fields + LABEL, mask=has_label, other=0.0)
    tl.store(grad + target + blank, _scaled(by_blank, limit, factor), mask=places.counts)
    tl.store(grad + target + places.label, _scaled(by_label, limit, factor), mask=has_label)

    duration = tl.arange(0, DURATIONS)[None, :]
    is_duration = duration < durations
    by_duration = tl.load(fields + TOKEN_FIELDS + duration, places.counts & is_duration, 0.0)
    tl.store(grad + target + tokens + duration, factor * by_duration, mask=exists & is_duration)


def _described(rows: CellRows, fields: Tensor) -> tuple[object, ...]:
    """The arguments that both kernels end with. `fields` has the scores or the terms."""
    x = rows.x
    _, time, states, field_count = fields.shape
    durations = field_count - primitive.TOKEN_FIELDS
    strides = x.stride() if rows.cells is None else (0, 0, *x.stride())
    return (
        rows.cells,
        tuple(rows.transcripts),
        x.shape[:-1].numel(),
        time,
        states,
        x.shape[-1] - durations,
        durations,
        rows.blank,
        *strides,
    )


def _tiling(x: Tensor, fields: Tensor, rows: int) -> tuple[tuple[int], Settings]:
    """With `_ROWS`, each thread has at least 8 elements of a block, so that none is shared."""
    tile: Settings = {
        "DURATIONS": duration_block(fields.shape[3] - primitive.TOKEN_FIELDS),
        "ROWS": rows,
        "BLOCK": block_size(x.shape[-1], 32, _BLOCK_BYTES // x.itemsize),
        "num_warps": 8,
    }
    return (ceil_div(x.shape[:-1].numel(), rows),), tile


def _is_in_step(x: Tensor, grad: Tensor) -> bool:
    """As `row_tools.in_step`, for any number of dimensions."""
    outer = zip(x.shape[:-1], x.stride(), grad.stride(), strict=False)
    return x.stride(-1) == 1 and all(size == 1 or (a - b) % 8 == 0 for size, a, b in outer)


def cell_scores(rows: CellRows, scores: Tensor) -> None:
    is_contiguous = rows.x.stride(-1) == 1
    grid, tile = _tiling(rows.x, scores, _ROWS if is_contiguous else _STRIDED_ROWS)
    launch(
        _cell_scores_kernel,
        grid,
        rows.x,
        scores,
        *_described(rows, scores),
        FROM_LOGITS=rows.from_logits,
        CONTIGUOUS=is_contiguous,
        maxnreg=255,  # or ptxas spills, to fit one more program on an SM
        **tile,
    )


def cell_gradient(problem: CellGradient) -> None:
    rows, terms, factor, clamp, grad = problem
    grid, tile = _tiling(rows.x, terms, _ROWS)
    launch(
        _cell_gradient_kernel,
        grid,
        rows.x,
        grad,
        terms,
        factor,
        float(clamp if clamp > 0 else "inf"),
        grad.shape[-1] if rows.cells is None else grad.stride(0),
        *_described(rows, terms),
        ALIGNED=_is_in_step(rows.x, grad),
        maxnreg=255,  # or ptxas spills, to fit one more program on an SM
        **tile,
    )
