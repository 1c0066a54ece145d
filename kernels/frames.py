"""A chunk of the fused CTC head's logits, on the rows primitive. With p the softmax, g a frame's
factor and d the gradient by p that the conditioning sends back,

    grad = g * (p - posterior) + p * (d - sum p d)

Bound by memory: a row is read twice and written once, and so is d. The second read follows the
first at once, so it may come from L2. A chunk's rows are aligned and padded, and have no edges.
"""

import triton
import triton.language as tl

from fastctc.backends.heads import FrameChunk
from fastctc.kernels.launch import launch
from fastctc.kernels.row_tools import add_to_sums, by_pack, merge_sums, read, start_sums, tiling

_INF = tl.constexpr(float("inf"))


@triton.jit
def _labels(
    columns: tl.tensor, u: tl.tensor, max_columns: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    label = tl.load(columns + u, mask=live & (u < max_columns), other=-1)
    return label, label >= 0


@triton.jit(
    do_not_specialize=["count", "time", "max_columns"],
    do_not_specialize_on_alignment=["frames"],  # a chunk's part of it starts anywhere
)
def _frames_kernel(
    logits: tl.tensor,
    feedback: tl.tensor,
    frames: tl.tensor,
    factor: tl.tensor,
    columns: tl.tensor,
    label_logits: tl.tensor,
    posterior: tl.tensor,
    label_stats: tl.tensor,
    excess: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = i < count
    frame = tl.load(frames + i, mask=exists, other=0)
    g = tl.load(factor + frame, mask=exists, other=0.0)
    live = g != 0
    x = logits + i * stride
    grad = x if feedback is None else feedback + i * stride
    columns += frame // time * max_columns
    padded = tl.cdiv(width, 8) * 8  # a mask that ends inside a pack would split every load

    for first in range(0, max_columns, COLUMNS):
        u = first + tl.arange(0, COLUMNS)[None, :]
        label, used = _labels(columns, u, max_columns, live)
        tl.store(x + label, tl.load(label_logits + frame * max_columns + u, mask=used), mask=used)
        if feedback is not None:
            tl.store(scratch + i * max_columns + u, tl.load(grad + label, mask=used), mask=used)
    tl.debug_barrier()

    tops, ones, rests = start_sums(ROWS, BLOCK)
    weighed = tl.zeros_like(tops)  # sum exp(x - top) * d
    for first in range(0, width, BLOCK):
        v = first + tl.arange(0, BLOCK)[None, :]
        block = tl.where(v < width, read(x + v, exists & (v < padded)), -_INF)
        before = tops
        tops, ones, rests = add_to_sums(tops, ones, rests, block)
        if feedback is not None:
            d = tl.where(v < width, read(grad + v, exists & (v < padded)), 0.0)
            terms = tl.exp(by_pack(block) - tops[:, :, None]) * by_pack(d)
            weighed = weighed * tl.exp(before - tops) + tl.sum(terms, 2)
    top, total = merge_sums(tops, ones, rests)
    share = 1 / total.to(tl.float32)
    mean = tl.sum(weighed * tl.exp(tops - top), 1, keep_dims=True) * share
    if excess is not None:
        label_top = tl.load(label_stats + 2 * frame, mask=live, other=0.0)
        label_sum = tl.load(label_stats + 2 * frame + 1, mask=live, other=0.0)
        more = (top - label_top) + (tl.log(total).to(tl.float32) - label_sum)
        # A frame whose labels are all impossible has made its loss infinite already.
        tl.store(excess + frame, tl.where(label_sum == -_INF, 0.0, more), mask=live)

    if MODE != "loss":
        for first in range(0, width, BLOCK):
            v = first + tl.arange(0, BLOCK)[None, :]
            inside = exists & (v < padded)
            p = tl.exp(read(x + v, inside) - top) * share
            if feedback is not None:
                tl.store(grad + v, p * (read(grad + v, inside) + (g - mean)), mask=inside)
            tl.store(x + v, tl.where(live, p * g, 0.0) if MODE == "gradient" else p, mask=inside)

    # The label columns are written again, by other threads, so that their difference is rounded
    # only once. A frame whose factor is NaN is complete without that, and has no posterior.
    if MODE == "gradient" or MODE == "feedback":
        tl.debug_barrier()
        for first in range(0, max_columns, COLUMNS):
            u = first + tl.arange(0, COLUMNS)[None, :]
            label, used = _labels(columns, u, max_columns, live & (g == g))
            softmax = tl.exp(read(label_logits + frame * max_columns + u, used) - top) * share
            values = (softmax - read(posterior + frame * max_columns + u, used)) * g
            if feedback is not None:
                values += softmax * (read(scratch + i * max_columns + u, used) - mean)
            tl.store(grad + label, values, mask=used)


def frame_chunk(p: FrameChunk) -> None:
    grid, tile = tiling(p.logits[None])
    launch(
        _frames_kernel,
        grid,
        *(p.logits, p.feedback, p.frames, p.factor, p.columns, p.label_logits, p.posterior),
        *(p.label_stats, p.excess, p.scratch),
        *(*p.logits.shape, p.logits.stride(0), p.factor.shape[1], p.columns.shape[1]),
        MODE=p.mode,
        COLUMNS=max(32, 256 // tile["ROWS"]),
        maxnreg=128,  # left alone, ptxas spills to fit more programs on an SM
        **tile,
    )
