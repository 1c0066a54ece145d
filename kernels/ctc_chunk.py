"""A chunk of the fused CTC head's logits. With p the softmax, g a frame's factor and d the gradient
by p that the conditioning sends back,

    grad = g * (p - posterior) + p * (d - sum p d)

The label columns are set to -inf first, and are then taken from the lattice's own logits. So the
row's sum is that of the other classes alone, and nothing in the loss cancels.

Bound by memory. A row of up to 128 KiB stays in registers between its one read and its one write.
A wider row is read twice, and so is d. A chunk's rows are aligned and padded.
"""

import torch
import triton
import triton.language as tl

from fastctc._primitives.chunks import CtcChunk
from fastctc.kernels.launch import launch
from fastctc.kernels.row_math import LOWEST, exp, log1p
from fastctc.kernels.row_tools import by_pack, read, row_sum, step_of, tiling

_MOST_HELD = 128 << 10  # bytes, which are half of an SM's registers


@triton.jit
def _labels(
    columns: tl.tensor, u: tl.tensor, max_columns: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    label = tl.load(columns + u, mask=live & (u < max_columns), other=-1)
    return label, label >= 0


@triton.jit
def _words(row: tl.tensor, first: tl.tensor, end: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    """A block as it is in memory, which takes the fewest registers. It stops at `end`, if given."""
    EACH: tl.constexpr = 32 // row.dtype.element_ty.primitive_bitwidth
    w = tl.arange(0, BLOCK // EACH)[None, :]
    at = (row + first).to(tl.pointer_type(tl.int32)) + w
    return tl.load(at, mask=None if end is None else w < (end - first) // 8 * (8 // EACH))


@triton.jit
def _values(
    words: tl.tensor, row: tl.tensor, bias: tl.tensor, first: tl.tensor, width: tl.tensor
) -> tl.tensor:
    """Those words in float32, plus the bias, which stops at `width` if that is given."""
    if row.dtype.element_ty != tl.float32:
        words = tl.interleave(words.to(tl.int16), (words >> 16).to(tl.int16))
    values = words.to(row.dtype.element_ty, bitcast=True).to(tl.float32)
    if bias is not None:
        v = first + tl.arange(0, values.shape[1])[None, :]
        values += tl.load(bias + v, mask=None if width is None else v < width).to(tl.float32)
    return values


@triton.jit
def _add(
    state: tl.tuple,
    z: tl.tensor,
    feedback: tl.tensor,
    first: tl.tensor,
    width: tl.tensor,
    end: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """Each pack keeps its maximum, and its sums of exp(z - that) and of that times d."""
    tops, sums, weighed = state
    v = first + tl.arange(0, z.shape[1])[None, :]
    packs = by_pack(z if width is None else tl.where(v < width, z, float("-inf")))
    higher = tl.maximum(tl.max(packs, 2), tops)
    terms, shrink = exp(packs - higher[:, :, None]), exp(tops - higher)
    if feedback is not None:
        d = _values(_words(feedback, first, end, z.shape[1]), feedback, None, first, None)
        d = d if width is None else tl.where(v < width, d, 0.0)
        weighed = weighed * shrink + tl.sum(terms * by_pack(d), 2)
    return higher, sums * shrink + tl.sum(terms, 2), weighed


@triton.jit
def _write(
    x: tl.tensor,
    z: tl.tensor,
    feedback: tl.tensor,
    first: tl.tensor,
    end: tl.tensor,
    found: tl.tuple,
    MODE: tl.constexpr,
) -> None:
    top, share, g, mean = found
    v = first + tl.arange(0, z.shape[1])[None, :]
    mask, p = None if end is None else v < end, exp(z - top) * share
    if feedback is not None:
        d = _values(_words(feedback, first, end, z.shape[1]), feedback, None, first, None)
        tl.store(feedback + v, p * (d + (g - mean)), mask=mask)
    tl.store(x + v, tl.where(g != 0, p * g, 0.0) if MODE == "gradient" else p, mask=mask)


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

    # Only the last block needs masks. One that ended inside a pack would split every access.
    end = tl.where(exists, tl.cdiv(width, 8), 0) * 8
    last = (tl.cdiv(width, BLOCK) - 1) * BLOCK if STREAMS else HELD * BLOCK
    held = ()
    for k in tl.static_range(HELD):
        held += (_words(x, k * BLOCK, None, BLOCK),)
    last_words = _words(x, last, end, BLOCK)

    zeros = tl.zeros((ROWS, BLOCK // 8), tl.float32)
    state = (zeros + label_top, zeros, zeros)
    for k in tl.static_range(HELD):
        state = _add(state, _values(held[k], x, bias, k * BLOCK, None), d, k * BLOCK, None, None)
    for first in range(HELD * BLOCK, last, BLOCK):
        z = _values(_words(x, first, None, BLOCK), x, bias, first, None)
        state = _add(state, z, d, first, None, None)
    last_z = _values(last_words, x, bias, last, width)
    tops, sums, weighed = _add(state, last_z, d, last, width, end)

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
        found = (top, share, g, mean)
        # Zero, but the compiler cannot know. Otherwise it would keep the float32 values, and spill.
        unknown = (top != top).to(tl.int32)
        for k in tl.static_range(HELD):
            z = _values(held[k] ^ unknown, x, bias, k * BLOCK, None)
            _write(x, z, d, k * BLOCK, None, found, MODE)
        _write(x, last_z, d, last, end, found, MODE)
        for first in range(HELD * BLOCK, last, BLOCK):
            z = _values(_words(x, first, None, BLOCK), x, bias, first, None)
            _write(x, z, d, first, None, found, MODE)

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


def ctc_chunk(p: CtcChunk) -> None:
    (count, width), rows, first_row = p.logits.shape, p.rows, -1
    if isinstance(rows, int):  # the same variant, since a capture's warm-up may skip rows
        rows, first_row = p.logits.new_empty(0, dtype=torch.int64), rows
    grid, tile = tiling(1, count, width)
    size = width * p.logits.itemsize
    streams = size > _MOST_HELD
    launch(
        _ctc_chunk_kernel,
        grid,
        *(p.logits, p.bias, p.feedback, rows, *p.lattice, p.upstream, p.excess, p.scratch),
        *(first_row, count, width, p.logits.stride(0), *p.lattice.label_logits.shape[1:]),
        step_of(p.upstream),
        MODE=p.mode,
        HELD=0 if streams else (width - 1) // tile["BLOCK"],
        STREAMS=streams,
        COLUMNS=max(32, 256 // tile["ROWS"]),
        # Left alone, ptxas spills to fit more programs on an SM.
        maxnreg=128 if streams or size <= _MOST_HELD // 4 else 255,
        **tile,
    )
