"""A chunk of a token head's logits becomes its gradient, and leaves its losses, in one kernel.

Bound by memory. A row of up to 128 KiB stays in registers between its one read and its one write,
and all its loads are issued before the first is needed. Of a wider row, the start is kept and the
rest is read twice. A chunk's rows are aligned and padded.

Left alone, ptxas delays each load until it is nearly needed, and mixes the arithmetic of so many
blocks that it spills. So a barrier, which no load can sink past, ends each run of loads, and each
block's arithmetic is in a branch of its own.
"""

from typing import NamedTuple

import torch
import triton
import triton.language as tl

from fastctc._primitives.tokens import TokenChunk, TokenProblem
from fastctc.kernels.common.launch import ceil_div, launch
from fastctc.kernels.common.row_math import transform, widen
from fastctc.kernels.common.row_scan import Sums, add, merged, no_sums, pack_size
from fastctc.kernels.common.row_tools import MOST_HELD, disguised, read, step_of, tiling, weights_at
from fastctc.kernels.tokens.arithmetic import (
    BY_TOKEN,
    NO_STATS,
    Terms,
    by_logit,
    loss_and_terms,
    read_token,
    store_stats,
    upstream_factor,
)

_MOST_HELD_WITH_OPTIONS = 112 << 10  # bytes, since a softcap or smoothing needs registers too
_STREAMED = 32 << 10  # bytes that are loaded together, of those that are read twice


@triton.jit
def _classes(first: tl.tensor, BLOCK: tl.constexpr) -> tl.tensor:
    return first + tl.arange(0, BLOCK)[None, :]


@triton.jit
def _within(v: tl.tensor, exists: tl.tensor, end: tl.tensor, WHOLE: tl.constexpr) -> tl.tensor:
    """The mask of a block. That of a WHOLE one, which cannot reach the `end`, costs nothing."""
    return tl.full(v.shape, True, tl.int1) if WHOLE else exists & (v < end)


@triton.jit
def _padded(width: tl.tensor) -> tl.tensor:
    """A mask that ended inside a pack would split every access."""
    return tl.cdiv(width, 8) * 8


@triton.jit
def _load_run(
    x: tl.tensor,
    first: tl.tensor,
    exists: tl.tensor,
    width: tl.tensor,
    COUNT: tl.constexpr,
    WHOLE: tl.constexpr,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """A run is COUNT blocks from the class `first` on, of which the first WHOLE need no mask."""
    run = ()
    for k in tl.static_range(COUNT):
        v = _classes(first + k * BLOCK, BLOCK)
        block = tl.load(x + v, mask=_within(v, exists, _padded(width), k < WHOLE))
        run += (block,)  # type: ignore[assignment]
    tl.debug_barrier()
    return run


@triton.jit
def _add_run(
    sums: Sums,
    run: tl.tuple,
    first: tl.tensor,
    exists: tl.tensor,
    width: tl.tensor,
    class_weight: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    SMOOTH: tl.constexpr,
    EXTRAS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> Sums:
    BLOCK: tl.constexpr = run[0].shape[1]
    for k in tl.static_range(len(run)):
        if first + k * BLOCK < width:
            v = _classes(first + k * BLOCK, BLOCK)
            present = _within(v, exists, width, k < WHOLE)
            z = transform(widen(run[k]), scale, softcap, SCALED, CAPPED)[0]
            z = tl.where(present, z, float("-inf"))
            sums = add(sums, z, v, present, class_weight, width, SMOOTH, EXTRAS)
    return sums


@triton.jit
def _write_run(
    x: tl.tensor,
    run: tl.tuple,
    first: tl.tensor,
    exists: tl.tensor,
    width: tl.tensor,
    terms: Terms,
    factor: tl.tensor,
    class_weight: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    OF_STATS: tl.constexpr,
    WHOLE: tl.constexpr,
) -> None:
    BLOCK: tl.constexpr = run[0].shape[1]
    top, dense, smooth = terms.top, factor * terms.dense, factor * terms.smooth
    if exists.shape[0] == 1:  # as columns, their layout would send the run through shared memory
        top, dense, smooth, factor = tl.sum(top), tl.sum(dense), tl.sum(smooth), tl.sum(factor)
    for k in tl.static_range(len(run)):
        if first + k * BLOCK < width:
            v = _classes(first + k * BLOCK, BLOCK)
            present = _within(v, exists, width, k < WHOLE)
            block = widen(disguised(run[k], top != top))
            z, slope = transform(block, scale, softcap, SCALED, CAPPED)
            grad = by_logit(z, top, dense, smooth, weights_at(class_weight, v, present), OF_STATS)
            grad = tl.where(present, tl.where(factor != 0, grad * slope, 0.0), 0.0)
            tl.store(x + v, grad, mask=_within(v, exists, _padded(width), k < WHOLE))


@triton.jit(
    do_not_specialize=["count", "ignore_index", "upstream_stride"],
    do_not_specialize_on_alignment=BY_TOKEN,
)
def _token_chunk_kernel(
    logits: tl.tensor,
    target: tl.tensor,
    mask: tl.tensor,
    token_weight: tl.tensor,
    class_weight: tl.tensor,
    loss_out: tl.tensor,
    stats_upstream: tl.tensor,
    log_probs: tl.tensor,
    entropy: tl.tensor,
    argmax: tl.tensor,
    logsumexp: tl.tensor,
    mean_logit: tl.tensor,
    upstream: tl.tensor,
    divisor: tl.tensor,
    count: tl.tensor,
    width: tl.tensor,
    stride: tl.tensor,
    ignore_index: tl.tensor,
    upstream_stride: tl.tensor,
    scale: tl.tensor,
    softcap: tl.tensor,
    smoothing: tl.tensor,
    z_loss: tl.tensor,
    SCALED: tl.constexpr,
    CAPPED: tl.constexpr,
    SMOOTH: tl.constexpr,
    HELD: tl.constexpr,  # how many blocks stay in registers
    STREAMED: tl.constexpr,  # how many of the others are loaded together; 0 if there are none
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    OF_STATS: tl.constexpr = stats_upstream is not None
    EXTRAS: tl.constexpr = OF_STATS or argmax is not None
    WHOLE: tl.constexpr = HELD if STREAMED > 0 else HELD - 1
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    exists = (row < count) | (ROWS == 1)
    x = logits + row * stride
    token = read_token(target, mask, token_weight, row, exists, ignore_index, width)
    held = _load_run(x, 0, exists, width, HELD, WHOLE, BLOCK)
    x_label = read(x + token.label, token.live)
    label_weight = weights_at(class_weight, token.label, token.live)
    factor = upstream_factor(upstream, upstream_stride, divisor, row, token.counts)

    sums = no_sums(ROWS, BLOCK, pack_size(logits.dtype.element_ty))
    sums = _add_run(
        sums, held, 0, exists, width, class_weight,
        scale, softcap, SCALED, CAPPED, SMOOTH, EXTRAS, WHOLE,
    )  # fmt: skip
    if STREAMED > 0:
        for first in range(HELD * BLOCK, width, STREAMED * BLOCK):
            run = _load_run(x, first, exists, width, STREAMED, 0, BLOCK)
            sums = _add_run(
                sums, run, first, exists, width, class_weight,
                scale, softcap, SCALED, CAPPED, SMOOTH, EXTRAS, 0,
            )  # fmt: skip
    sums = merged(sums, tl.max(sums.top, 1, keep_dims=True), SMOOTH, EXTRAS)
    tl.debug_barrier()  # every thread has read the label's logit before any overwrites it

    z_label, label_slope = transform(x_label, scale, softcap, SCALED, CAPPED)
    loss, terms = loss_and_terms(
        token,
        sums,
        z_label,
        label_slope,
        label_weight,
        stats_upstream,
        width,
        smoothing,
        z_loss,
        SMOOTH,
    )
    tl.store(loss_out + row, loss, mask=exists)
    if argmax is not None:
        store_stats(log_probs, entropy, argmax, logsumexp, mean_logit, token, sums, z_label, width)

    _write_run(
        x, held, 0, exists, width, terms, factor, class_weight if SMOOTH else None,
        scale, softcap, SCALED, CAPPED, OF_STATS, WHOLE,
    )  # fmt: skip
    if STREAMED > 0:
        for first in range(HELD * BLOCK, width, STREAMED * BLOCK):
            run = _load_run(x, first, exists, width, STREAMED, 0, BLOCK)
            _write_run(
                x, run, first, exists, width, terms, factor, class_weight if SMOOTH else None,
                scale, softcap, SCALED, CAPPED, OF_STATS, 0,
            )  # fmt: skip
    tl.debug_barrier()  # another thread writes the label's column again
    tl.store(x + token.label, factor * terms.at_label, mask=token.live & (factor != 0))


class _Plan(NamedTuple):
    held: int  # the blocks of a row that stay in registers
    streamed: int  # how many of the others are loaded together
    registers: int  # for each thread. Left alone, ptxas spills to fit more programs on an SM.


def _plan(problem: TokenProblem, block: int) -> _Plan:
    blocks = ceil_div(problem.x.shape[1], block)
    block_bytes = block * problem.x.itemsize
    is_plain = not (problem.options.softcap or problem.options.smoothing)
    room = MOST_HELD if is_plain else _MOST_HELD_WITH_OPTIONS
    if torch.version.hip:  # whose compiler spills sooner
        room = MOST_HELD // 2
    if blocks * block_bytes > room:
        held = (room - _STREAMED) // block_bytes
        return _Plan(held, streamed=_STREAMED // block_bytes, registers=255)
    two_fit = is_plain and blocks * block_bytes <= MOST_HELD // 4
    return _Plan(blocks, streamed=0, registers=128 if two_fit else 255)


def token_chunk(chunk: TokenChunk) -> None:
    """For a chunk `with_gradient`."""
    problem = chunk.problem
    tokens = problem.tokens
    options = problem.options
    count, width = problem.x.shape
    grid, tile = tiling(1, count, width)
    plan = _plan(problem, tile["BLOCK"])
    launch(
        _token_chunk_kernel,
        grid,
        problem.x,
        tokens.target,
        tokens.mask,
        tokens.token_weight,
        tokens.weight,
        chunk.losses,
        problem.stats_upstream,
        *(problem.stats or NO_STATS),
        chunk.upstream,
        chunk.divisor,
        count,
        width,
        problem.x.stride(0),
        problem.ignore_index,
        step_of(chunk.upstream),
        options.scale,
        options.softcap,
        options.smoothing,
        options.z_loss,
        SCALED=options.scale != 1,
        CAPPED=options.softcap != 0,
        SMOOTH=options.smoothing != 0,
        HELD=plan.held,
        STREAMED=plan.streamed,
        maxnreg=plan.registers,
        **tile,
    )
