"""The transducer's lattice, in float64 logarithms.

    alpha(cell) = log sum exp(alpha(start) + score), over the arcs that arrive in it
    beta(cell)  = log sum exp(score + beta(end)), over the arcs that leave it

No arc stays within a diagonal t + u. A sweep is one program, which takes a diagonal at a time and
then passes a barrier. It reads earlier diagonals back from its plane, so an arc may be of any
length, and a diagonal may take several tiles. The two sweeps run at the same time.

With A arcs, a sweep takes A exponentials and a logarithm for a cell, reads 16 A bytes, mostly from
cache, and writes 8. It is bound by the latency of its T + U steps. The planes take 16 + 8 A bytes a
cell. arcs.py has the launches before and after this one.
"""

import torch
import triton
import triton.language as tl

from fastctc._primitives.transducer import TransducerProblem, TransducerResults
from fastctc.kernels.common.launch import Settings, ceil_div, launch
from fastctc.kernels.transducer.arcs import arcs_kernel, terms_kernel
from fastctc.kernels.transducer.places import INF, duration_block, extent_of
from fastctc.kernels.transducer.planes import (
    ALPHA,
    BETA,
    FIRST_ARC,
    arc_count,
    frames_taken,
    log_sum_exp,
    plane_at,
    plane_count,
    row_of,
)

# The threads of a sweep, for diagonals of up to NARROW cells and for longer ones.
NARROW = 128
WIDE = 512
_HELD_ARCS = 2048  # by a sweep's tile, which leaves each thread registers for all of its own
_HELD_DURATIONS = 512  # by a tile of the other two kernels


@triton.jit(do_not_specialize=["time", "states"])
def _diagonals_kernel(
    scratch: tl.tensor,
    nll: tl.tensor,
    transcripts: tl.tuple,
    durations: tl.tuple,
    time: tl.tensor,
    states: tl.tensor,
    ARCS: tl.constexpr,
    STATES: tl.constexpr,
) -> None:
    """A sample's first program sweeps backward and writes the nll. Its second sweeps forward."""
    sample = tl.program_id(0).to(tl.int64)
    is_backward = tl.program_id(1) == 0
    frames, size = extent_of(transcripts, sample)
    diagonals = tl.where(frames > 0, frames + size, 0)

    # A cell's *neighbours* are at the other ends of its arcs, where the sweep has been already.
    arc = tl.arange(0, ARCS)[:, None]
    toward = tl.where(is_backward, 1, -1)
    states_away = toward * (arc % 2)
    diagonals_away = toward * frames_taken(durations, arc) + states_away
    # A blank that takes no frames would lead to the cell itself.
    is_arc = (arc < arc_count(durations)) & (diagonals_away != 0)
    sums = plane_at(scratch, sample, tl.where(is_backward, BETA, ALPHA), durations, time, states)
    scores = plane_at(scratch, sample, FIRST_ARC + arc, durations, time, states)

    lane = tl.arange(0, STATES)[None, :]
    spoilt = tl.zeros((1, STATES), tl.int32)
    for step in range(diagonals):
        diagonal = tl.where(is_backward, diagonals - 1 - step, step)
        row = row_of(diagonal, time, states)
        far_diagonal = diagonal + diagonals_away
        far_row = row_of(far_diagonal, time, states) + states_away
        score_row = tl.where(is_backward, row, far_row)
        last = tl.minimum(diagonal, size)
        for first in range(tl.maximum(diagonal - frames + 1, 0), last + 1, STATES):
            state = first + lane
            far_state = state + states_away
            far_frame = far_diagonal - far_state
            has_score = is_arc & (state <= last) & (far_frame >= 0) & (far_state >= 0)
            # The only arcs that are allowed to leave the cells lead to the end, whose beta is zero.
            has_neighbour = has_score & (far_frame < frames) & (far_state <= size)
            paths = tl.load(scores + score_row + state, mask=has_score, other=-INF)
            paths += tl.load(sums + far_row + state, mask=has_neighbour, other=0.0)
            total = tl.where(is_backward | (step > 0), log_sum_exp(paths), 0.0)
            tl.store(sums + row + state, total, mask=state <= last)
            spoilt |= (total != total).to(tl.int32)
        tl.debug_barrier()

    if is_backward:
        without_frames = tl.where(size == 0, 0.0, -INF).to(tl.float64)
        log_total = tl.load(sums, mask=frames > 0, other=without_frames)
        tl.store(nll + sample, tl.where(tl.max(spoilt) != 0, float("nan"), 0 - log_total))


def _sweep_tile(arcs: int, longest_diagonal: int) -> Settings:
    """A thread has all of a cell's arcs where they fit, so that their sum needs no exchange."""
    threads = NARROW if longest_diagonal <= NARROW else WIDE
    states = min(threads, _HELD_ARCS // arcs)
    return {"ARCS": arcs, "STATES": states, "num_warps": max(states // 32, 4)}


def transducer_lattice(problem: TransducerProblem, out: TransducerResults) -> None:
    scores, transcripts, options = problem
    batch, time, states, _ = scores.shape
    planes = plane_count(len(options.durations))
    scratch = scores.new_empty(batch, planes, time, states, dtype=torch.float64)
    lattice = (tuple(transcripts), options.durations or None, time, states)

    durations = duration_block(len(options.durations))
    cells = min(128, _HELD_DURATIONS // durations)
    tile: Settings = {"FROM_LOGITS": options.from_logits, "DURATIONS": durations, "CELLS": cells}
    grid = (batch * ceil_div(time * states, cells),)
    penalties = (float(options.sigma), float(options.delay_penalty))
    launch(arcs_kernel, grid, scores, scratch, *lattice, options.blank, *penalties, **tile)

    needs_alpha = out.shares is not None or out.terms is not None
    sweeps = (batch, 2 if needs_alpha else 1)
    sweep_tile = _sweep_tile(2 * durations, min(time, states))
    launch(_diagonals_kernel, sweeps, scratch, out.nll, *lattice, **sweep_tile)

    if needs_alpha:
        fastemit = float(options.fastemit_lambda)
        arguments = (scores, scratch, *lattice, options.blank, fastemit, *out)
        # Without a limit, ptxas spills to fit one more program on an SM.
        launch(terms_kernel, grid, *arguments, maxnreg=255, **tile)
