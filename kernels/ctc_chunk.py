"""A chunk of the fused CTC head's logits, on the rows primitive. With p the softmax, g a frame's
factor and d the gradient by p that the conditioning sends back,

    grad = g * (p - posterior) + p * (d - sum p d)

Bound by memory: a row is read twice and written once, and so is d. The second read follows the
first at once, so it may come from L2. A chunk's rows are aligned and padded, and have no edges.
"""

import triton
import triton.language as tl

from fastctc._primitives.chunks import CtcChunk
from fastctc.kernels.launch import launch
from fastctc.kernels.row_scan import scan
from fastctc.kernels.row_tools import read, step_of, tiling


@triton.jit
def _labels(
    columns: tl.tensor, u: tl.tensor, max_columns: tl.tensor, live: tl.tensor
) -> tuple[tl.tensor, ...]:
    label = tl.load(columns + u, mask=live & (u < max_columns), other=-1)
    return label, label >= 0


@triton.jit(
    do_not_specialize=["count", "time", "max_columns", "upstream_stride"],
    do_not_specialize_on_alignment=["rows"],  # a chunk's part of it starts anywhere
)
def _ctc_chunk_kernel(
    logits: tl.tensor,
    feedback: tl.tensor,
    rows: tl.tensor,
    frames: tl.tensor,
    scales: tl.tensor,
    columns: tl.tensor,
    label_logits: tl.tensor,
    posterior: tl.tensor,
    upstream: tl.tensor,
    label_stats: tl.tensor,
    excess: tl.tensor,
    scratch: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    upstream_stride: tl.tensor,
    MODE: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    i = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = i < count
    frame = tl.load(rows + i, mask=exists, other=0)
    b = frame // time
    counts = frame - b * time < tl.load(frames + b, mask=exists, other=0)
    scale = tl.load(scales + b, mask=exists, other=0.0)
    g = scale
    if upstream is not None:
        outer = tl.load(upstream + b * upstream_stride, mask=exists, other=0.0)
        counts &= outer != 0
        g *= outer
    g = tl.where(counts & (scale != 0), g, 0.0)
    live = g != 0
    x = logits + i * stride
    grad = x if feedback is None else feedback + i * stride
    columns += b * max_columns
    padded = tl.cdiv(width, 8) * 8  # a mask that ends inside a pack would split every load

    for first in range(0, max_columns, COLUMNS):
        u = first + tl.arange(0, COLUMNS)[None, :]
        label, used = _labels(columns, u, max_columns, live)
        tl.store(x + label, tl.load(label_logits + frame * max_columns + u, mask=used), mask=used)
        if feedback is not None:
            tl.store(scratch + i * max_columns + u, tl.load(grad + label, mask=used), mask=used)
    tl.debug_barrier()

    top, total, _, _, weighed = scan(
        logits, i * stride, 1, width, exists, "padded", BLOCK, other=feedback
    )
    share = 1 / total.to(tl.float32)
    mean = weighed * share
    # NaN in a row comes out even if the lattice dropped its sample.
    spoilt = counts & (share != share)
    g = tl.where(spoilt, float("nan"), g)
    if excess is not None:
        label_top = tl.load(label_stats + 2 * frame, mask=counts, other=0.0)
        label_sum = tl.load(label_stats + 2 * frame + 1, mask=counts, other=0.0)
        more = (top - label_top) + (tl.log(total).to(tl.float32) - label_sum)
        # A scale of NaN goes with a loss that is infinite or NaN already.
        more = tl.where(tl.abs(scale) > 0, scale * more, 0.0)
        tl.store(excess + frame, tl.where(spoilt, float("nan"), more), mask=counts)

    if MODE != "loss":
        for first in range(0, width, BLOCK):
            v = first + tl.arange(0, BLOCK)[None, :]
            inside = exists & (v < padded)
            p = tl.exp(read(x + v, inside) - top) * share
            if feedback is not None:
                tl.store(grad + v, p * (read(grad + v, inside) + (g - mean)), mask=inside)
            tl.store(x + v, tl.where(g != 0, p * g, 0.0) if MODE == "gradient" else p, mask=inside)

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


def ctc_chunk(p: CtcChunk) -> None:
    grid, tile = tiling(1, *p.logits.shape)
    launch(
        _ctc_chunk_kernel,
        grid,
        *(p.logits, p.feedback, p.rows, *p.lattice, p.upstream, p.label_stats, p.excess, p.scratch),
        *(*p.logits.shape, p.logits.stride(0), *p.lattice.label_logits.shape[1:]),
        step_of(p.upstream),
        MODE=p.mode,
        COLUMNS=max(32, 256 // tile["ROWS"]),
        maxnreg=128,  # left alone, ptxas spills to fit more programs on an SM
        **tile,
    )
