"""The alignment primitive: Viterbi's recursion in float64, with a slot to each lane.

Slot i holds the best scores of the i-th blank and of the label after it. With `before` the label of
slot i - 1, and y a frame's log-probabilities,

    blank' = max(blank, before) + y[blank]
    label' = max(label, blank, before unless it is the same class) + y[label]

The frames are cut into segments, and the slots into tiles. `_checkpoint_kernel` takes one tile
through one segment. That needs the same tile's segment before, and the edge that the tile below
left in this segment, so each launch does one diagonal. `_path_kernel` then takes a sample's
segments from last to first. In n frames the path can have come from only n slots, so it sweeps just
those again, notes each one's move in a byte, and follows the moves back. A short input has one
segment, and needs only that kernel.

One more frame, in the last blank, makes the choice between the two ends a move like the others.
A step is bound by the latency of one exchange between threads. y is loaded for several at a time.
"""

from math import isqrt

import torch
import triton
import triton.language as tl

from fastctc._primitives.align import Alignment, AlignProblem
from fastctc.kernels.common.launch import block_size, ceil_div, launch
from fastctc.kernels.common.rows import row_stats

MIN_BLOCK = 128
MAX_BLOCK = 1024
LEAST_SEGMENT = 2040  # frames; the slots that they can come from fill two tiles
_GROUP = tl.constexpr(8)  # frames that are loaded together; a segment has a multiple of them
_INF = tl.constexpr(float("inf"))
# The bits of a move: the blank came from `before`; the label from its blank; or else from `before`.
_ENTERS = tl.constexpr(1)
_STARTS = tl.constexpr(2)
_SKIPS = tl.constexpr(4)
_SIZES = ["time", "width", "stride_b", "stride_t", "stride_v", "room", "blank", "longest", "span"]
_SIZES += ["wildcard"]
_UNALIGNED = ["x", "targets", "input_lengths", "target_lengths", "checkpoints", "edges"]


@triton.jit
def _lengths(
    input_lengths: tl.tensor, target_lengths: tl.tensor, time: tl.tensor, longest: tl.tensor
) -> tuple[tl.tensor, ...]:
    """Both within their bounds, and whether they were and the labels are no more than frames."""
    frames, size = tl.load(input_lengths), tl.load(target_lengths)
    valid = (frames <= time) & (size >= 0) & (size <= longest) & (size <= frames)
    frames = tl.minimum(tl.maximum(frames, 0), time).to(tl.int32)
    return frames, tl.where(valid, size, 0).to(tl.int32), valid


@triton.jit
def _certainty(stats: tl.tensor, row: tl.tensor, exists: tl.tensor) -> tl.tensor:
    """The score that stands for probability 1 in a row, which has `stats` if it is logits."""
    if stats is None:
        score = tl.zeros((), tl.float64)
    else:
        top = tl.load(stats + 2 * row, mask=exists, other=0.0)
        log_sum = tl.load(stats + 2 * row + 1, mask=exists, other=0.0)
        score = tl.where(log_sum == -_INF, 0.0, top.to(tl.float64) + log_sum.to(tl.float64))
    return score


@triton.jit
def _sweep(
    source: tl.tuple,
    target: tl.tuple,
    wildcard: tl.tensor,
    stats: tl.tensor,
    checkpoint: tl.tensor,
    slots: tl.tensor,
    inflow: tl.tensor,
    outflow: tl.tensor,
    moves: tl.tensor,
    slot: tl.tensor,
    receives: tl.tensor,
    begin: tl.tensor,
    steps: tl.tensor,
    pitch: tl.tensor,
    BLOCK: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """The states of the lanes' slots after `steps` frames, rounded up to groups. Lane 0 stands for
    the last slot of the tile below, whose label it loads at each step if it `receives`."""
    x, stride_t, stride_v, width, frames, first_row = source
    labels, size, last, blank_class = target
    lane = tl.arange(0, BLOCK)
    neighbour, own = tl.maximum(lane - 1, 0), (lane > 0) & (slot <= last)
    label_class = tl.load(labels + slot, mask=own & (slot < size), other=0)
    may_skip = label_class != tl.load(labels + slot - 1, mask=own & (slot > 0), other=0)
    if wildcard is not None:
        wild = label_class == wildcard
    label_class = tl.where((label_class >= 0) & (label_class < width), label_class, 0)
    blank_y = x + (blank_class.to(tl.int64) + lane * 0) * stride_v
    label_y = x + label_class * stride_v

    blank = tl.load(checkpoint + slot, mask=own & (begin > 0), other=-_INF)
    blank = tl.where((slot == 0) & (begin == 0), 0.0, blank)
    label = tl.load(checkpoint + slots + slot, mask=own & (begin > 0), other=-_INF)
    inflow, outflow = inflow + lane * 0, outflow + lane * 0
    for first in range(0, steps, _GROUP):
        loaded: tl.tuple = ()
        for k in tl.static_range(_GROUP):
            t = begin + first + k
            y_blank = tl.load(blank_y + t.to(tl.int64) * stride_t, mask=t < frames, other=0.0)
            y_label = tl.load(label_y + t.to(tl.int64) * stride_t, mask=t < frames, other=0.0)
            below = tl.load(inflow + first + k, mask=receives & (lane == 0), other=-_INF)
            loaded += ((y_blank, y_label, below, _certainty(stats, first_row + t, t < frames)),)
        for k in tl.static_range(_GROUP):
            y_blank, y_label, below, certainty = loaded[k]
            tl.store(outflow + first + k, label, mask=lane == BLOCK - 1)
            before = tl.gather(tl.where(lane == 0, below, label), neighbour, 0)
            enters = before > blank
            either = tl.where(enters, before, blank)
            other = tl.where(may_skip, either, blank)
            leaves = other > label
            if moves is not None:
                move = tl.where(leaves, tl.where(enters & may_skip, _SKIPS, _STARTS), 0)
                move |= tl.where(enters, _ENTERS, 0)
                tl.store(moves + (first + k) * pitch + lane, move.to(tl.int8), mask=own)
            emitted = y_label.to(tl.float32).to(tl.float64)
            if wildcard is not None:
                emitted = tl.where(wild, certainty, emitted)
            label = tl.where(leaves, other, label) + emitted
            blank = either + y_blank.to(tl.float32).to(tl.float64)
    return blank, label


@triton.jit(do_not_specialize=[*_SIZES, "turn"], do_not_specialize_on_alignment=_UNALIGNED)
def _checkpoint_kernel(
    x: tl.tensor,
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    checkpoints: tl.tensor,
    edges: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    room: tl.tensor,
    blank: tl.tensor,
    longest: tl.tensor,
    span: tl.tensor,
    wildcard: tl.tensor,
    stats: tl.tensor,
    turn: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    b, tile = tl.program_id(0).to(tl.int64), tl.program_id(1)
    frames, size, valid = _lengths(input_lengths + b, target_lengths + b, time, longest)
    segment, slots, later = turn - tile, longest.to(tl.int64) + 1, time // span
    if valid & (segment >= 0) & (segment < frames // span) & (tile * (BLOCK - 1) <= size):
        checkpoints += (b * later + segment) * 2 * slots  # the one after this segment
        edges += (b * (later + 1) + segment) * 2 * span
        lane = tl.arange(0, BLOCK)
        slot = tile * (BLOCK - 1) + lane - 1
        blanks, labels = _sweep(
            (x + b * stride_b, stride_t, stride_v, width, frames, b * time),
            (targets + b * room, size, size, blank),
            wildcard,
            stats,
            checkpoints - 2 * slots,
            slots,
            edges + (1 - tile % 2) * span,
            edges + tile % 2 * span,
            None,
            slot,
            tile > 0,
            segment * span,
            span,
            0,
            BLOCK,
        )
        tl.store(checkpoints + slot, blanks, mask=(lane > 0) & (slot <= size))
        tl.store(checkpoints + slots + slot, labels, mask=(lane > 0) & (slot <= size))


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=[*_UNALIGNED, "moves"])
def _path_kernel(
    x: tl.tensor,
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    checkpoints: tl.tensor,
    edges: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    room: tl.tensor,
    blank: tl.tensor,
    longest: tl.tensor,
    span: tl.tensor,
    wildcard: tl.tensor,
    stats: tl.tensor,
    moves: tl.tensor,
    path: tl.tensor,
    found: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """Writes each frame's state: twice its slot, and one more on a label. Without a path of finite
    score, the moves still keep to the lattice, but pass a -inf or do not lead back to its start."""
    b = tl.program_id(0).to(tl.int64)
    frames, size, valid = _lengths(input_lengths + b, target_lengths + b, time, longest)
    slots, later = longest.to(tl.int64) + 1, time // span
    pitch = tl.minimum(longest, span) + 1
    edges += b * (later + 1) * 2 * span
    moves += b * span * pitch
    state, segments = 2 * size, tl.where(valid, frames // span + 1, 0)
    for done in range(segments):
        segment = segments - 1 - done
        begin, last = segment * span, state // 2
        steps = tl.minimum(frames + 1 - begin, span)
        low = tl.maximum(last - steps, 0)
        for tile in range((last - low) // (BLOCK - 1) + 1):
            base = tile * (BLOCK - 1)
            # A tile stops once the path can no longer be in it. What the one above then reads of
            # its edge is stale, and reaches only slots that the path cannot be in either.
            above = tl.maximum(last - low - base - (BLOCK - 1), 0)
            _sweep(
                (x + b * stride_b, stride_t, stride_v, width, frames, b * time),
                (targets + b * room, size, last, blank),
                wildcard,
                stats,
                checkpoints + (b * later + segment - 1) * 2 * slots,
                slots,
                edges + (1 - tile % 2) * span,
                edges + tile % 2 * span,
                moves + base - 1,
                low + base + tl.arange(0, BLOCK) - 1,
                tile > 0,
                begin,
                steps - above,
                pitch,
                BLOCK,
            )
            tl.debug_barrier()  # other threads read this tile's edge, and all read its moves
        for back in range(steps):
            step = steps - 1 - back
            tl.store(path + b * time + begin + step, state, mask=begin + step < frames)
            move = tl.load(moves + step * pitch + state // 2 - low).to(tl.int32)
            state -= tl.where(state % 2 == 0, move & _ENTERS, move // _STARTS)
        tl.debug_barrier()  # a slow warp may still be reading the moves that the next sweep writes
    tl.store(found + b, valid & (state == 0))


@triton.jit(do_not_specialize=_SIZES, do_not_specialize_on_alignment=_UNALIGNED)
def _scores_kernel(
    x: tl.tensor,
    targets: tl.tensor,
    input_lengths: tl.tensor,
    stats: tl.tensor,
    path: tl.tensor,
    scores: tl.tensor,
    found: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    room: tl.tensor,
    blank: tl.tensor,
    wildcard: tl.tensor,
    FROM_LOGITS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    """Turns the states into classes and scores, and gives the sample up if one of those is bad. A
    path passes every label, so this sees them all."""
    b, lane = tl.program_id(0).to(tl.int64), tl.arange(0, BLOCK)
    frames, has_path = tl.load(input_lengths + b), tl.load(found + b)
    faults = tl.zeros((BLOCK,), tl.int32)
    for first in range(0, time, BLOCK):
        t = first + lane.to(tl.int64)
        row, live = b * time + t, has_path & (t < frames)
        state = tl.load(path + row, mask=live, other=0)
        on_label = state % 2 == 1
        label = tl.load(targets + b * room + state // 2, mask=on_label, other=0)
        wild = tl.zeros_like(on_label) if wildcard is None else on_label & (label == wildcard)
        bad = on_label & ~wild & ((label < 0) | (label >= width) | (label == blank))
        label = tl.where(on_label & ~bad, label, blank)
        at = x + b * stride_b + t * stride_t + tl.where(wild, 0, label) * stride_v
        score = tl.load(at, mask=live & ~wild, other=0.0).to(tl.float32)
        top = tl.load(stats + 2 * row, mask=live, other=0.0)
        log_sum = tl.load(stats + 2 * row + 1, mask=live, other=0.0)
        faults |= (bad | (score == -_INF) | ~(top + log_sum < _INF)).to(tl.int32)
        tl.store(path + row, label, mask=t < time)
        if FROM_LOGITS:
            score = tl.where(wild, 0.0, score - top - log_sum)
        tl.store(scores + row, score, mask=t < time)
    has_path &= tl.max(faults) == 0
    tl.debug_barrier()  # other threads may have read or written what follows
    tl.store(found + b, has_path)
    for first in range(0, tl.where(has_path, 0, time), BLOCK):
        t = first + lane.to(tl.int64)
        tl.store(path + b * time + t, blank, mask=t < time)
        tl.store(scores + b * time + t, tl.where(t < frames, -_INF, 0.0), mask=t < time)


def align(problem: AlignProblem, out: Alignment) -> None:
    x = problem.x
    batch, time, width = x.shape
    slots = problem.longest + 1
    span = min(time + 1, max(LEAST_SEGMENT, 4 * isqrt(time)))  # the frames of a segment
    span = ceil_div(span, _GROUP.value) * _GROUP.value
    later_segments = time // span  # those after the first
    block = block_size(slots + 1, MIN_BLOCK, MAX_BLOCK)
    warps = min(ceil_div(block, 32), 8)

    checkpoints = x.new_empty((batch, max(later_segments, 1), 2, slots), dtype=torch.float64)
    # There is one edge for even tiles and one for odd ones.
    edges = x.new_empty((batch, later_segments + 1, 2, span), dtype=torch.float64)
    moves = x.new_empty((batch, span, min(problem.longest, span) + 1), dtype=torch.int8)
    stats = x.new_empty((batch, time, 2), dtype=torch.float32)  # which also show NaN and +inf
    row_stats(x, problem.input_lengths, stats)

    sizes = (time, width, *x.stride(), problem.targets.shape[1], problem.blank)
    of_both_sweeps = (
        x,
        problem.targets,
        problem.input_lengths,
        problem.target_lengths,
        checkpoints,
        edges,
        *sizes,
        problem.longest,
        span,
        problem.wildcard,
        stats if problem.from_logits and problem.wildcard is not None else None,
    )
    tiles = ceil_div(slots, block - 1)
    diagonals = later_segments + tiles - 1 if later_segments else 0
    for turn in range(diagonals):
        launch(
            _checkpoint_kernel, (batch, tiles), *of_both_sweeps, turn, BLOCK=block, num_warps=warps
        )
    launch(
        _path_kernel,
        (batch,),
        *of_both_sweeps,
        moves,
        out.labels,
        out.found,
        BLOCK=block,
        num_warps=warps,
    )
    launch(
        _scores_kernel,
        (batch,),
        x,
        problem.targets,
        problem.input_lengths,
        stats,
        out.labels,
        out.scores,
        out.found,
        *sizes,
        problem.wildcard,
        FROM_LOGITS=problem.from_logits,
        # No two threads share a lane, or one could overwrite a state that the other has to read.
        BLOCK=512,
        num_warps=8,
    )
