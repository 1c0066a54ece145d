"""The lattice primitive: CTC's forward-backward over each sample's label columns.

A sweep is one program. Its slot i holds the i-th blank and the i-th label that it meets, so the
backward sweep is the forward one on the reversed problem. With `before` the label of slot i - 1,

    blank' = (blank + before) * y[blank]
    label' = (label + (label differs from before ? blank + before : blank)) * y[label]

where y is the frame's probabilities relative to its likeliest column. The two sweeps run at the
same time. The forward one stores its states, and the backward one its sums before the product with
y. Their product is each state's share of the total, which a last kernel adds up by column.

That takes 32 bytes a slot and frame, written once and read once, and y takes 8 a column and frame.
So long inputs are cut into K segments of S frames, of which only two are held, in "windows". In
turn r the forward sweep takes segment r and the backward one segment K - 1 - r, and both leave a
checkpoint. Once they have met, two more programs repeat the opposite sweeps of those segments from
their checkpoints. That adds launches but no serial steps, and changes no bit. Short inputs have
K = 1.

The sweeps are serial in time and bound by the latency of a step: one exchange between threads, with
two barriers, and about 30 dependent operations. y is copied to shared memory several steps ahead.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.lattice import CtcColumns, CtcProblem, CtcResults, segment_frames
from fastctc._torch.memory import Allocator
from fastctc.kernels.common.launch import block_size, ceil_div, launch
from fastctc.kernels.ctc import cell
from fastctc.kernels.ctc.labels import PLANES
from fastctc.kernels.ctc.reduce import reduce

# Each power of two between these is compiled. A longer target is swept a tile at a time.
MIN_BLOCK = 128
MAX_BLOCK = 1024
# span is S, and segments is K.
_SIZES = ["batch", "time", "max_columns", "slots", "span", "segments", "turn"]
_INF = tl.constexpr(float("inf"))


@triton.jit
def _carve(
    scratch: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    slots: tl.tensor,
    span: tl.tensor,
    segments: tl.tensor,
) -> tuple[tl.tensor, ...]:
    """The arrays of 8-byte entries that follow `nll`, which is the first B of float64 `scratch`."""
    batch = batch.to(tl.int64)
    held = tl.minimum(segments, 2) * batch
    offsets = scratch + batch  # (B, T)
    emissions = (offsets + batch * time).to(tl.pointer_type(tl.int64))  # (windows, B, S, U)
    # (windows, B, sides, 2, S + 1): the last label of an even and an odd tile, around each step
    edges = emissions + held * span * max_columns
    checkpoints = edges + held * 4 * (span + 1)  # (B, sides, K // 2 + 1, 2, slots)
    # (windows, B, S, sides, 2, slots)
    states = checkpoints + batch * 4 * (segments // 2 + 1) * slots
    return offsets, emissions, edges, checkpoints, states


@triton.jit
def _frame_tile(
    frames: tl.tensor,
    batch: tl.tensor,
    span: tl.tensor,
    segments: tl.tensor,
    turn: tl.tensor,
    FRAMES: tl.constexpr,
) -> tuple[tl.tensor, ...]:
    """This program's sample, and as columns its frames, their rows in the windows, and whether
    they count."""
    tiles, window = tl.cdiv(span, FRAMES), tl.program_id(1).to(tl.int64)
    b = (tl.program_id(0) // tiles).to(tl.int64)
    step = (tl.program_id(0) % tiles).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)[:, None]
    t = tl.where(window == 0, turn, segments - 1 - turn) * span + step
    live = (step < span) & (t < tl.load(frames + b))
    return b, t, (window * batch + b) * span + step, live


@triton.jit
def _label_logits(
    rows: tl.tensor,
    stride_v: tl.tensor,
    columns: tl.tensor,
    u: tl.tensor,
    max_columns: tl.tensor,
    live: tl.tensor,
) -> tl.tensor:
    label = tl.load(columns + u, mask=u < max_columns, other=-1).to(tl.int64)
    return tl.load(rows + label * stride_v, mask=live & (label >= 0), other=-_INF).to(tl.float32)


@triton.jit(
    do_not_specialize=[*_SIZES, "stride_b", "stride_t", "stride_v"],
    do_not_specialize_on_alignment=["x"],
)
def _emissions_kernel(
    x: tl.tensor,
    stats: tl.tensor,
    frames: tl.tensor,
    columns: tl.tensor,
    scratch: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    slots: tl.tensor,
    span: tl.tensor,
    segments: tl.tensor,
    turn: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    FRAMES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes y, and the log-probability that each frame's y is relative to."""
    b, t, held, live = _frame_tile(frames, batch, span, segments, turn, FRAMES)
    offsets, emissions, _, _, _ = _carve(scratch, batch, time, max_columns, slots, span, segments)
    row = b * time + t
    rows = x + b * stride_b + t * stride_t
    columns += b * max_columns
    lane = tl.arange(0, COLUMNS)[None, :]
    top = tl.full((FRAMES, 1), -_INF, tl.float32)
    for first in range(0, max_columns, COLUMNS):
        logits = _label_logits(rows, stride_v, columns, first + lane, max_columns, live)
        # NaN counts as inf, which a maximum cannot lose.
        top = tl.maximum(top, tl.max(tl.where(logits < _INF, logits, _INF), 1, keep_dims=True))
    for first in range(0, max_columns, COLUMNS):
        u = first + lane
        y = cell.exp_cell(_label_logits(rows, stride_v, columns, u, max_columns, live), top)
        tl.store(emissions + held * max_columns + u, y, mask=live & (u < max_columns))
    offset = top.to(tl.float64)
    if stats is not None:
        row_top = tl.load(stats + 2 * row, mask=live, other=0.0).to(tl.float64)
        log_sum = tl.load(stats + 2 * row + 1, mask=live, other=0.0).to(tl.float64)
        offset = tl.where(log_sum == -_INF, -_INF, offset - row_top - log_sum)
    tl.store(offsets + row, tl.where(top == _INF, float("nan"), offset), mask=live)


@triton.jit
def _log_total(
    last: tl.tensor, slots: tl.tensor, size: tl.tensor, possible: tl.tensor
) -> tl.tensor:
    """From the forward sweep's `last` states."""
    blank_m, blank_e = cell.unpack(tl.load(last + size, mask=possible, other=cell.ZERO))
    label = tl.load(last + slots + size - 1, mask=possible & (size > 0), other=cell.ZERO)
    total_m, total_e = cell.add(label, blank_m, blank_e, 1)
    total_m, total_e = cell.unpack(cell.normalise(total_m, total_e))
    log_total = tl.log(total_m.to(tl.float64)) + total_e * tl.full((), cell.LN2, tl.float64)
    return tl.where(total_e < cell.IMPOSSIBLE_EXPONENT, -_INF, log_total)


@triton.jit(do_not_specialize=[*_SIZES, "longest", "keeps"])
def _sweep_kernel(
    scratch: tl.tensor,
    frame_counts: tl.tensor,
    sizes: tl.tensor,
    places: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    slots: tl.tensor,
    span: tl.tensor,
    segments: tl.tensor,
    turn: tl.tensor,
    longest: tl.tensor,
    keeps: tl.tensor,
    BLOCK: tl.constexpr,
    STAGES: tl.constexpr,
) -> None:
    """A sample's programs are its forward and backward sweep, and then the two that repeat."""
    b, side, leads = tl.program_id(0).to(tl.int64), tl.program_id(1) % 2, tl.program_id(1) < 2
    offsets, emissions, edges, checkpoints, states = _carve(
        scratch, batch, time, max_columns, slots, span, segments
    )
    forward, direction = side == 0, 1 - 2 * side
    frames, size = tl.load(frame_counts + b), tl.load(sizes + b)
    possible = (size >= 0) & (size <= frames)
    passed = tl.where(leads, turn, segments - 1 - turn)  # segments that this sweep has behind it
    segment = tl.where(forward, passed, segments - 1 - passed)
    steps = tl.minimum(tl.maximum(frames - segment * span, 0), span)
    held = tl.where(segment == turn, b, batch + b)
    first_row = held * span + tl.where(forward, 0, steps - 1)
    # No sweep is repeated beyond the middle, so from there on one checkpoint is overwritten.
    checkpoints += (b * 2 + side) * (segments // 2 + 1) * 2 * slots
    source = checkpoints + tl.minimum(passed, segments // 2).to(tl.int64) * 2 * slots
    sink = checkpoints + tl.minimum(passed + 1, segments // 2).to(tl.int64) * 2 * slots
    edges += (held * 2 + side) * 2 * (span + 1)
    column_of = places + b * PLANES * (longest + 1)
    lane = tl.arange(0, BLOCK)
    neighbour = tl.maximum(lane - 1, 0)

    # Lane 0 stands for the last slot of the tile before, and loads that label in place of its y.
    # Lanes beyond the target compute on the blank's y, which nothing reads. So no load is masked.
    # No access is known to be aligned, so that all have one layout and none needs a conversion.
    for tile in range(tl.where(possible, size // (BLOCK - 1) + 1, 0)):
        slot = tile * (BLOCK - 1) + lane - 1
        has_blank, has_label = (lane > 0) & (slot <= size), (lane > 0) & (slot < size)
        position = tl.where(forward, slot + 1, size - slot)
        column = tl.load(column_of + position, mask=has_label, other=0)
        skip = column != tl.load(column_of + position - direction, has_label & (slot > 0), 0)
        receives, sends = (lane == 0) & (tile > 0), (lane == BLOCK - 1) & has_label
        inflow = edges + (1 - tile % 2) * (span + 1) + lane * 0
        outflow = edges + tile % 2 * (span + 1) + lane * 0

        resumes = has_blank & (passed > 0)
        blank = tl.load(source + slot, mask=resumes, other=cell.ZERO)
        blank = tl.where((slot == 0) & (passed == 0), cell.ONE, blank)
        label = tl.load(
            tl.where(receives, inflow, source + slots + slot), resumes | receives, cell.ZERO
        )
        tl.store(outflow, label, mask=sends)

        blank_y = emissions + first_row * max_columns + tl.arange(0, 1)  # a scalar is not pipelined
        label_y = tl.where(receives, inflow + 1, blank_y + column)
        y_step = direction * max_columns
        label_step = tl.where(receives, 1, y_step)
        here, stored = states + (first_row * 2 + side) * 2 * slots + slot, has_blank & (keeps != 0)
        # These loads run ahead of the stores, so they must read nothing that this loop writes.
        for _step in tl.range(steps, num_stages=STAGES):
            y_blank, y_label = tl.load(blank_y), tl.load(label_y)
            blank_m, blank_e = cell.unpack(blank)
            both_m, both_e = cell.add(tl.gather(label, neighbour, 0), blank_m, blank_e, 1)
            sum_m, sum_e = cell.add(
                label, tl.where(skip, both_m, blank_m), tl.where(skip, both_e, blank_e), 32
            )
            blank = cell.multiply(y_blank, both_m, both_e)
            label = tl.where(receives, y_label, cell.multiply(y_label, sum_m, sum_e))
            outflow += 1
            tl.store(outflow, label, mask=sends)
            tl.store(here, tl.where(forward, blank, cell.pack(both_m, both_e)), mask=stored)
            tl.store(here + slots, tl.where(forward, label, cell.pack(sum_m, sum_e)), mask=stored)
            blank_y += y_step
            label_y += label_step
            here += direction * 4 * slots
        tl.store(sink + slot, blank, mask=has_blank & leads)
        tl.store(sink + slots + slot, label, mask=has_blank & leads)
        tl.debug_barrier()  # other threads read this tile's edge, and the last states

    if forward & leads & (turn == segments - 1):
        offset = tl.zeros((BLOCK,), tl.float64)
        for t in range(0, frames, BLOCK):
            offset += tl.load(offsets + b * time + t + lane, mask=t + lane < frames, other=0.0)
        nll = 0.0 - _log_total(sink, slots, size, possible) - tl.sum(offset)
        tl.store(scratch + b, tl.where(size < 0, float("nan"), nll))


@triton.jit
def _share(
    states: tl.tensor, slots: tl.tensor, slot: tl.tensor, last: tl.tensor, mask: tl.tensor
) -> tl.tensor:
    """Of the blank or label that the forward sweep has in `slot`, of 0 to `last`."""
    mantissa, exponent = cell.unpack(tl.load(states + 2 * slots + last - slot, mask, cell.ZERO))
    return cell.multiply(tl.load(states + slot, mask, cell.ZERO), mantissa, exponent)


@triton.jit
def _mass(
    states: tl.tensor, slots: tl.tensor, last: tl.tensor, live: tl.tensor, COLUMNS: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """The mantissa and exponent of each frame's sum of all those shares."""
    lane = tl.arange(0, COLUMNS)[None, :]
    sums = tl.full((live.shape[0], COLUMNS), cell.ZERO, tl.int64)
    for first in range(0, last + 1, COLUMNS):
        slot = first + lane
        mantissa, exponent = cell.unpack(_share(states, slots, slot, last, live & (slot <= last)))
        mantissa, exponent = cell.add(sums, mantissa, exponent, 1)
        sums = cell.normalise(mantissa, exponent)
    unit = tl.max(cell.unpack(sums)[1], 1, keep_dims=True)
    return tl.sum(cell.to_float(sums, unit), 1, keep_dims=True), unit


@triton.jit(
    do_not_specialize=[*_SIZES, "longest"], do_not_specialize_on_alignment=["weight", "normalizer"]
)
def _posterior_kernel(
    scratch: tl.tensor,
    frames: tl.tensor,
    sizes: tl.tensor,
    columns: tl.tensor,
    places: tl.tensor,
    posterior: tl.tensor,
    weight: tl.tensor,
    normalizer: tl.tensor,
    loss: tl.tensor,
    scale: tl.tensor,
    counted: tl.tensor,
    batch: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    slots: tl.tensor,
    span: tl.tensor,
    segments: tl.tensor,
    turn: tl.tensor,
    longest: tl.tensor,
    REDUCTION: tl.constexpr,
    ZERO_INFINITY: tl.constexpr,
    FRAMES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """A last program has no frames. In the last turn it makes the reduction, saving a launch."""
    if tl.program_id(0) == tl.num_programs(0) - 1:
        if (turn == segments - 1) & (tl.program_id(1) == 0):
            reduce(
                scratch, frames, sizes, weight, normalizer, loss, scale, counted, batch,
                REDUCTION, ZERO_INFINITY,
            )  # fmt: skip
        return
    b, t, held, live = _frame_tile(frames, batch, span, segments, turn, FRAMES)
    _, _, _, _, states = _carve(scratch, batch, time, max_columns, slots, span, segments)
    size = tl.load(sizes + b)
    if (size >= 0) & (size <= tl.load(frames + b)):
        blanks = states + held * 4 * slots
        labels = blanks + slots
        lane = tl.arange(0, COLUMNS)[None, :]
        blank_m, blank_e = _mass(blanks, slots, size, live, COLUMNS)
        label_m, label_e = _mass(labels, slots, size - 1, live, COLUMNS)
        unit = tl.maximum(blank_e, label_e)
        blank = cell.to_float(cell.normalise(blank_m, blank_e), unit)
        # Dividing by the frame's own sum, not the total, removes the rounding drift of the sweeps.
        whole = blank + cell.to_float(cell.normalise(label_m, label_e), unit)

        next_of = places + (b * PLANES + 1) * (longest + 1)
        first_of = next_of + (longest + 1)
        for first in range(0, tl.minimum(size + 1, max_columns), COLUMNS):
            u = first + lane
            used = tl.load(columns + b * max_columns + u, mask=u < max_columns, other=-1) >= 0
            position = tl.load(first_of + u, mask=used, other=-1)
            mass = tl.where(u == 0, blank, 0.0)
            while tl.max(position) >= 0:
                share = _share(labels, slots, position - 1, size - 1, live & (position > 0))
                mass += cell.to_float(share, unit)
                position = tl.load(next_of + position, mask=position >= 0, other=-1)
            tl.store(posterior + (b * time + t) * max_columns + u, mass / whole, mask=live & used)


def ctc_lattice(problem: CtcProblem, found: CtcColumns, out: CtcResults, new: Allocator) -> Tensor:
    """Fills the posterior, if there is one, and along with it makes the problem's reduction.
    Returns scratch from `new`, whose first B entries are the negative log-likelihoods."""
    x = problem.x
    batch, time, _ = x.shape
    frames, sizes, columns, places = found
    max_columns = columns.shape[1]
    longest = problem.options.longest
    slots = (longest if longest < time else time) + 1  # a longer target has no alignment
    has_posterior = out.posterior is not None
    sides = 2 if has_posterior else 1  # the forward sweep, and the backward one

    span = segment_frames(problem, max_columns)
    segments = ceil_div(time, span) or 1
    # The tile of the kernels that are parallel in time. A segment of many columns has few frames.
    tile_frames, tile_columns = (16, 64) if max_columns <= 256 else (4, 256)
    tiles = batch * ceil_div(span, tile_frames)
    block = block_size(slots + 1, MIN_BLOCK, MAX_BLOCK)

    # A sample's entries of the arrays in `_carve`.
    states = 4 * span * slots if has_posterior else 0
    window = span * max_columns + 4 * (span + 1) + states
    checkpoints = 4 * (segments // 2 + 1) * slots
    entries = 1 + time + window * (2 if segments > 1 else 1) + checkpoints
    scratch = new((batch * entries,), (1,), torch.float64)

    for turn in range(segments):
        shape = (batch, time, max_columns, slots, span, segments, turn)
        beyond = 2 * turn + 1 - segments  # how far the sweeps have passed each other
        windows = sides if beyond else 1
        keeps_states = has_posterior and beyond >= 0
        launch(
            _emissions_kernel,
            (tiles, windows),
            x,
            out.stats,
            frames,
            columns,
            scratch,
            *shape,
            *x.stride(),
            FRAMES=tile_frames,
            COLUMNS=tile_columns,
        )
        launch(
            _sweep_kernel,
            (batch, 2 * windows if keeps_states else sides),
            scratch,
            frames,
            sizes,
            places,
            *shape,
            longest,
            1 if keeps_states else 0,
            BLOCK=block,
            STAGES=8 if block <= 512 else 5,  # which keeps shared memory within 48 KiB
            num_warps=8 if block > 256 else block // 32,
            maxnreg=255 if block > 256 else None,  # or ptxas spills to fit two sweeps on an SM
        )
        if keeps_states:
            launch(
                _posterior_kernel,
                (tiles + 1, windows),
                scratch,
                frames,
                sizes,
                columns,
                places,
                out.posterior,
                problem.labels.sample_weight,
                problem.labels.normalizer,
                out.loss,
                out.scale,
                out.frames,
                *shape,
                longest,
                REDUCTION=problem.options.reduction,
                ZERO_INFINITY=problem.options.zero_infinity,
                FRAMES=tile_frames,
                COLUMNS=tile_columns,
            )
    return scratch
