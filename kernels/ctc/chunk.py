"""A chunk of the fused CTC head's logits. With p the softmax, g a frame's factor and d the gradient
by p that the conditioning sends back,

    grad = g * (p - posterior) + p * (d - sum p d)

The label columns are set to -inf first, and are then taken from the lattice's own logits. So the
row's sum is that of the other classes alone, and nothing in the loss cancels.

Bound by memory. A row of up to 128 KiB stays in registers between its one read and its one write.
With d, which is read twice, that is 32 KiB. A wider row is read twice. A chunk's rows are aligned
and padded. A row that stays in registers has all its loads issued before the first is needed.
"""

import torch
import triton
import triton.language as tl

from fastctc._primitives.chunks import CtcChunk
from fastctc.kernels.common.launch import launch
from fastctc.kernels.common.row_math import LOWEST, exp, log1p, widen
from fastctc.kernels.common.row_tools import (
    MOST_HELD,
    by_pack,
    disguised,
    read,
    row_sum,
    step_of,
    tiling,
)


@triton.jit
def _labels(
    columns: tl.tensor, u: tl.tensor, max_columns: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    label = tl.load(columns + u, mask=live & (u < max_columns), other=-1)
    return label, label >= 0


@triton.jit
def _beside(
    bias: tl.tensor, d: tl.tensor, v: tl.tensor, real: tl.tensor = None, stored: tl.tensor = None
) -> tuple[tl.tensor, tl.tensor]:
    """A block's bias and d, or zeros."""
    zero = tl.zeros((1, 1), tl.float32)
    return (
        zero if bias is None else tl.load(bias + v, mask=real),
        zero if d is None else tl.load(d + v, mask=stored),
    )


@triton.jit
def _beside_group(
    bias: tl.tensor,
    d: tl.tensor,
    FIRST: tl.constexpr,
    HELD: tl.constexpr,
    GROUP: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tl.tuple:
    """The same for the held blocks from FIRST on, of which it takes up to GROUP."""
    found = ()
    for k in tl.static_range(FIRST, min(FIRST + GROUP, HELD)):
        v = k * BLOCK + tl.arange(0, BLOCK)[None, :]
        found += (_beside(bias, d, v),)  # type: ignore[assignment]
    return found


@triton.jit
def _add(
    state: tl.tuple, x: tl.tensor, beside: tl.tuple, MODE: tl.constexpr, real: tl.tensor = None
) -> tuple[tl.tensor, ...]:
    """Each pack keeps its maximum, and its sums of exp(z - that) and of that times d."""
    tops, sums, weighed = state
    z = widen(x) + widen(beside[0])
    packs = by_pack(z if real is None else tl.where(real, z, float("-inf")))
    higher = tl.maximum(tl.max(packs, 2), tops)
    terms, shrink = exp(packs - higher[:, :, None]), exp(tops - higher)
    if MODE == "feedback":
        ds = widen(beside[1])
        ds = ds if real is None else tl.where(real, ds, 0.0)
        weighed = weighed * shrink + tl.sum(terms * by_pack(ds), 2)
    return higher, sums * shrink + tl.sum(terms, 2), weighed


@triton.jit
def _write(
    row: tl.tensor,
    d: tl.tensor,
    v: tl.tensor,
    found: tl.tuple,
    x: tl.tensor,
    beside: tl.tuple,
    MODE: tl.constexpr,
    stored: tl.tensor = None,
) -> None:
    top, factor, g, mean = found
    p = exp(widen(x) + widen(beside[0]) - top) * factor
    if MODE == "feedback":
        tl.store(d + v, p * (widen(beside[1]) + (g - mean)), mask=stored)
    tl.store(row + v, tl.where(g != 0, p, 0.0) if MODE == "gradient" else p, mask=stored)


@triton.jit(
    do_not_specialize=["first_row", "count", "time", "max_columns", "upstream_stride"],
    do_not_specialize_on_alignment=["rows"],  # a chunk's part of it starts anywhere
)
def _ctc_chunk_kernel(
    logits: tl.tensor,
    bias: tl.tensor,
    feedback: tl.tensor,
    rows: tl.tensor,
    frames: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    label_logits: tl.tensor,
    label_stats: tl.tensor,
    posterior: tl.tensor,
    upstream: tl.tensor,
    excess: tl.tensor,
    scratch: tl.tensor,
    first_row: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    upstream_stride: tl.tensor,
    MODE: tl.constexpr,
    HELD: tl.constexpr,  # how many blocks stay in registers, beside the last
    GROUP: tl.constexpr,  # how many of them have their bias and d loaded together
    STREAMS: tl.constexpr,  # whether there are more between them
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = (i < count) | (ROWS == 1)
    picked = tl.load(rows + i, mask=exists & (first_row < 0), other=0)
    frame = tl.where(first_row < 0, picked, first_row + i)
    b = frame // time
    counts = frame - b * time < tl.load(frames + b, mask=exists, other=0)
    scale = tl.load(scales + b, mask=exists, other=0.0)
    g = scale
    if upstream is not None:
        outer = tl.load(upstream + b * upstream_stride, mask=exists, other=0.0)
        counts &= outer != 0
        g *= outer
    g = tl.where(counts & (scale != 0), g, 0.0)
    apart = counts & (tl.abs(scale) > 0)  # a scale of NaN goes with a loss that is not finite
    label_top = tl.load(label_stats + 2 * frame, mask=apart, other=LOWEST)
    label_sum = tl.load(label_stats + 2 * frame + 1, mask=apart, other=float("-inf"))
    x = logits + i * stride
    d = None if feedback is None else feedback + i * stride
    grad = x if feedback is None else d
    columns += b * max_columns
    label_logits += frame * max_columns

    fed = tl.zeros((ROWS, COLUMNS), tl.float32)  # exp(x - label_top) * d
    for first in range(0, max_columns, COLUMNS):
        u = first + tl.arange(0, COLUMNS)[None, :]
        label, used = _labels(columns, u, max_columns, apart)
        tl.store(x + label, float("-inf"), mask=used)
        if feedback is not None:
            at_label = tl.load(grad + label, mask=used, other=0.0).to(tl.float32)
            tl.store(scratch + i * max_columns + u, at_label, mask=used)
            fed += exp(read(label_logits + u, used) - label_top) * at_label
    labels_fed = row_sum(fed)
    tl.debug_barrier()

    held, within = (), tl.arange(0, BLOCK)[None, :]
    for k in tl.static_range(HELD):
        held += (tl.load(x + k * BLOCK + within),)  # type: ignore[assignment]
    # Only the last block needs masks. One that ended inside a pack would split every access.
    last = (tl.cdiv(width, BLOCK) - 1) * BLOCK if STREAMS else HELD * BLOCK
    stored, real = exists & (last + within < tl.cdiv(width, 8) * 8), last + within < width
    last_x = tl.load(x + last + within, mask=stored)
    last_beside = _beside(bias, d, last + within, real, stored)

    zeros = tl.zeros((ROWS, BLOCK // 8), tl.float32)
    state = (zeros + label_top, zeros, zeros)
    for group in tl.static_range(0, HELD, GROUP):
        beside = _beside_group(bias, d, group, HELD, GROUP, BLOCK)
        # ptxas would delay each load until it is nearly needed. No load can sink past a barrier,
        # and no arithmetic rises out of a branch, although this one is always taken.
        tl.debug_barrier()
        if width > group * BLOCK:
            for k in tl.static_range(len(beside)):
                state = _add(state, held[group + k], beside[k], MODE)
    for first in range(HELD * BLOCK, last, BLOCK):
        state = _add(state, tl.load(x + first + within), _beside(bias, d, first + within), MODE)
    tops, sums, weighed = _add(state, last_x, last_beside, MODE, real)

    top = tl.max(tops, 1, keep_dims=True)
    others, labels = row_sum(sums * exp(tops - top)), exp((label_top - top) + label_sum)
    share = 1 / (others + labels)
    mean = (row_sum(weighed * exp(tops - top)) + labels_fed * exp(label_top - top)) * share
    spoilt = counts & (share != share)  # NaN comes out even if the lattice dropped the sample
    g = tl.where(spoilt, float("nan"), g)
    if excess is not None:
        more = (top - label_top) + (tl.log(others + labels) - label_sum)
        more = tl.where(top == label_top, log1p(others / labels), more)
        more = tl.where(apart, scale * more, 0.0)
        tl.store(excess + frame, tl.where(spoilt, float("nan"), more), mask=exists)

    if MODE != "loss":
        if ROWS == 1:  # as columns, their layout would send held blocks through shared memory
            top, share, g, mean = tl.sum(top), tl.sum(share), tl.sum(g), tl.sum(mean)
        found = (top, share * g if MODE == "gradient" else share, g, mean)
        _write(x, d, last + within, found, last_x, last_beside, MODE, stored)
        # No load can pass a store, so a group's loads all come first.
        for group in tl.static_range(0, HELD, GROUP):
            beside = _beside_group(bias, d, group, HELD, GROUP, BLOCK)
            for k in tl.static_range(len(beside)):
                again = held[group + k]  # type: ignore[var-annotated]
                if again.dtype != tl.float32:
                    again = disguised(again, top != top)
                _write(x, d, (group + k) * BLOCK + within, found, again, beside[k], MODE)
        for first in range(HELD * BLOCK, last, BLOCK):
            v = first + within
            _write(x, d, v, found, tl.load(x + v), _beside(bias, d, v), MODE)

        tl.debug_barrier()  # other threads write the label columns again
        for first in range(0, max_columns, COLUMNS):
            u = first + tl.arange(0, COLUMNS)[None, :]
            label, used = _labels(columns, u, max_columns, apart)
            softmax = exp(read(label_logits + u, used) - top) * share
            if MODE != "gradient":
                tl.store(x + label, softmax, mask=used)
            if MODE != "softmax":
                values = (softmax - read(posterior + frame * max_columns + u, used)) * g
                if feedback is not None:
                    values += softmax * (read(scratch + i * max_columns + u, used) - mean)
                tl.store(grad + label, values, mask=used)


def _most_held(chunk: CtcChunk) -> int:
    """The bytes of a row that may stay in registers."""
    if chunk.feedback is not None:  # which needs registers too
        return MOST_HELD // 4
    if torch.version.hip:  # whose compiler spills sooner
        return MOST_HELD // 2
    return MOST_HELD


def ctc_chunk(chunk: CtcChunk) -> None:
    logits = chunk.logits
    lattice = chunk.lattice
    count, width = logits.shape
    _, time, max_columns = lattice.label_logits.shape
    if isinstance(chunk.rows, int):
        # None would make another variant, and a capture's warm-up may skip rows.
        rows = logits.new_empty(0, dtype=torch.int64)
        first_row = chunk.rows
    else:
        rows = chunk.rows
        first_row = -1
    grid, tile = tiling(1, count, width)
    row_bytes = width * logits.itemsize
    streams = row_bytes > _most_held(chunk)
    # Left alone, ptxas spills to fit more programs on an SM.
    has_float32_feedback = chunk.feedback is not None and logits.itemsize == 4
    two_fit = (streams or row_bytes <= MOST_HELD // 8) and not has_float32_feedback
    launch(
        _ctc_chunk_kernel,
        grid,
        logits,
        chunk.bias,
        chunk.feedback,
        rows,
        lattice.frames,
        lattice.scale,
        lattice.columns,
        lattice.label_logits,
        lattice.stats,
        lattice.posterior,
        chunk.upstream,
        chunk.excess,
        chunk.scratch,
        first_row,
        count,
        width,
        logits.stride(0),
        time,
        max_columns,
        step_of(chunk.upstream),
        MODE=chunk.mode,
        HELD=0 if streams else (width - 1) // tile["BLOCK"],
        GROUP=12 // logits.itemsize,
        STREAMS=streams,
        COLUMNS=max(32, 256 // tile["ROWS"]),
        maxnreg=128 if two_fit else 255,
        **tile,
    )
