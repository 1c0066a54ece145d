"""The lattice primitive: CTC's forward-backward over each sample's label columns.

A sweep is one program. Its slot i holds the i-th blank and the i-th label that it meets, so the
backward sweep is the forward one on the reversed problem. With `before` the label of slot i - 1,

    blank' = (blank + before) * y[blank]
    label' = (label + (label differs from before ? blank + before : blank)) * y[label]

where y is the frame's probabilities relative to its likeliest column. The two sweeps run at the
same time. The first launch takes each to the middle and stores its states. In the second each
crosses the other's half, and multiplies the states there by its own sums before the product with y.
That is each state's share of the total, which a last kernel adds up by column.

The sweeps are serial in time and bound by the latency of a step: one exchange between threads and
about 30 dependent operations, with the next step's loads in flight. The states take 16 bytes a slot
and frame, as torch's alpha and beta do together, and are written twice and read twice.
"""

import functools
from typing import Any

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.lattice import CtcColumns, CtcResults
from fastctc.kernels import cell
from fastctc.kernels.ctc_labels import PLANES
from fastctc.kernels.launch import block_size, ceil_div, launch

MAX_SLOTS = 1024  # in one program's registers; a longer target is swept a tile at a time
_FRAMES = 16
_TILE = dict(FRAMES=_FRAMES, COLUMNS=64)  # of the kernels that are parallel in time
_WHOLE, _FIRST_HALF, _SECOND_HALF = map(tl.constexpr, range(3))
_INF = tl.constexpr(float("inf"))


@triton.jit
def _frame_tile(frames: tl.tensor, time: tl.tensor, FRAMES: tl.constexpr) -> tuple[tl.tensor, ...]:
    """This program's sample, its frames as a column, and whether they count."""
    tiles = tl.cdiv(time, FRAMES)
    b = (tl.program_id(0) // tiles).to(tl.int64)
    t = (tl.program_id(0) % tiles).to(tl.int64) * FRAMES + tl.arange(0, FRAMES)[:, None]
    return b, t, t < tl.load(frames + b)


@triton.jit
def _carve(
    scratch: tl.tensor, batch: tl.tensor, time: tl.tensor, max_columns: tl.tensor, slots: tl.tensor
) -> tuple[tl.tensor, ...]:
    """The arrays of 8-byte entries that follow `nll`, which is the first B of float64 `scratch`."""
    batch = batch.to(tl.int64)
    offsets = scratch + batch  # (B, T)
    emissions = (offsets + batch * time).to(tl.pointer_type(tl.int64))  # (B, T, U)
    units = emissions + batch * time * max_columns  # (B,): about the total's exponent
    carry = units + batch  # (B, 2, 2, slots): each sweep's blanks and labels where it stopped
    states = carry + batch * 4 * slots  # (B, T, 2, slots): blanks from the left, labels by position
    return offsets, emissions, units, carry, states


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


@triton.jit(do_not_specialize=["time", "max_columns", "stride_b", "stride_t", "stride_v"])
def _emissions_kernel(
    x: tl.tensor,
    stats: tl.tensor,
    frames: tl.tensor,
    columns: tl.tensor,
    scratch: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    stride_b: tl.tensor,
    stride_t: tl.tensor,
    stride_v: tl.tensor,
    FRAMES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    """Writes y, and the log-probability that each frame's y is relative to."""
    b, t, live = _frame_tile(frames, time, FRAMES)
    batch = tl.num_programs(0) // tl.cdiv(time, FRAMES)
    offsets, emissions, _, _, _ = _carve(scratch, batch, time, max_columns, 0)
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
        tl.store(emissions + row * max_columns + u, y, mask=live & (u < max_columns))
    offset = top.to(tl.float64)
    if stats is not None:
        row_top = tl.load(stats + 2 * row, mask=live, other=0.0).to(tl.float64)
        log_sum = tl.load(stats + 2 * row + 1, mask=live, other=0.0).to(tl.float64)
        offset = tl.where(log_sum == -_INF, -_INF, offset - row_top - log_sum)
    tl.store(offsets + row, tl.where(top == _INF, float("nan"), offset), mask=live)


@triton.jit(do_not_specialize=["time", "max_columns", "longest", "slots"])
def _sweep_kernel(
    scratch: tl.tensor,
    frame_counts: tl.tensor,
    sizes: tl.tensor,
    places: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    longest: tl.tensor,
    slots: tl.tensor,
    PART: tl.constexpr,
    TILED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b, side = tl.program_id(0).to(tl.int64), tl.program_id(1)
    batch = tl.num_programs(0).to(tl.int64)
    offsets, emissions, units, carry, states = _carve(scratch, batch, time, max_columns, slots)
    # (B, 2, tiles, T): each tile's last label before each step. A whole sweep keeps no states.
    edges = states if PART == _WHOLE else states + batch * time * 2 * slots
    forward = side == 0
    frames, size = tl.load(frame_counts + b), tl.load(sizes + b)
    possible = (size >= 0) & (size <= frames)
    half = (frames + side) // 2
    begin = half if PART == _SECOND_HALF else half * 0
    end = half if PART == _FIRST_HALF else frames
    first_row = b * time + tl.where(forward, begin, frames - 1 - begin)
    direction = (1 - 2 * side).to(tl.int64)
    y_step, state_step = direction * max_columns, direction * 2 * slots
    column_of = places + b * PLANES * (longest + 1)
    carry += (b * 2 + side) * 2 * slots
    lane = tl.arange(0, BLOCK)
    neighbour = tl.maximum(lane - 1, 0)

    for first in range(0, tl.where(possible, size + 1, 0), BLOCK):
        slot = first + lane
        has_blank, has_label = slot <= size, slot < size
        blank_at = tl.where(forward, slot, size - slot)
        position = tl.where(forward, slot + 1, size - slot)
        column = tl.load(column_of + position, mask=has_label, other=0)
        skip = column != tl.load(column_of + position - direction, has_label & (slot > 0), 0)
        if PART == _SECOND_HALF:
            blank = tl.load(carry + slot, mask=has_blank, other=cell.ZERO)
            label = tl.load(carry + slots + slot, mask=has_blank, other=cell.ZERO)
        else:
            label = tl.full((BLOCK,), cell.ZERO, tl.int64)
            blank = tl.where(slot == 0, cell.ONE, label)

        # Each step starts the loads of the next.
        y, more = emissions + first_row * max_columns, begin < end
        y_blank = tl.load(y, mask=more, other=cell.ZERO)
        y_label = tl.load(y + column, mask=has_label & more, other=cell.ZERO)
        if PART != _WHOLE:
            here = states + first_row * 2 * slots
        if PART == _SECOND_HALF:
            other_blank = tl.load(here + blank_at, mask=has_blank & more, other=cell.ZERO)
            other_label = tl.load(here + slots + position, mask=has_label & more, other=cell.ZERO)
        if TILED:
            edge = edges + ((b * 2 + side) * tl.cdiv(slots, BLOCK) + first // BLOCK) * time
            inflow = tl.load(edge - time + begin, mask=more & (first > 0), other=cell.ZERO)
        for step in range(begin, end):
            y += y_step
            more = step + 1 < end
            next_y_blank = tl.load(y, mask=more, other=cell.ZERO)
            next_y_label = tl.load(y + column, mask=has_label & more, other=cell.ZERO)
            if PART == _SECOND_HALF:
                there = here + state_step
                next_blank = tl.load(there + blank_at, mask=has_blank & more, other=cell.ZERO)
                next_label = tl.load(there + slots + position, has_label & more, cell.ZERO)

            before = tl.gather(label, neighbour, 0)
            if not TILED:
                before = tl.where(lane == 0, cell.ZERO, before)
            else:
                before = tl.where(lane == 0, inflow, before)
                inflow = tl.load(edge - time + step + 1, mask=more & (first > 0), other=cell.ZERO)
                tl.store(edge + step + lane * 0, label, mask=lane == BLOCK - 1)
            blank_m, blank_e = cell.unpack(blank)
            both_m, both_e = cell.add(before, blank_m, blank_e, 1)
            sum_m, sum_e = cell.add(
                label, tl.where(skip, both_m, blank_m), tl.where(skip, both_e, blank_e), 32
            )
            blank = cell.multiply(y_blank, both_m, both_e)
            label = cell.multiply(y_label, sum_m, sum_e)
            y_blank, y_label = next_y_blank, next_y_label

            if PART == _FIRST_HALF:
                tl.store(here + blank_at, blank, mask=has_blank)
                tl.store(here + slots + position, label, mask=has_label)
                here += state_step
            elif PART == _SECOND_HALF:
                tl.store(here + blank_at, cell.multiply(other_blank, both_m, both_e), has_blank)
                share = cell.multiply(other_label, sum_m, sum_e)
                tl.store(here + slots + position, share, mask=has_label)
                here, other_blank, other_label = there, next_blank, next_label
        tl.store(carry + slot, blank, mask=has_blank)
        tl.store(carry + slots + slot, label, mask=has_blank)
        tl.debug_barrier()  # other threads read this tile's edge, and the last states

    if PART != _FIRST_HALF:  # noqa: SIM102 (only this condition is known when compiling)
        if forward:
            offset = tl.zeros((BLOCK,), tl.float64)
            for t in range(0, frames, BLOCK):
                offset += tl.load(offsets + b * time + t + lane, mask=t + lane < frames, other=0.0)
            last_blank = tl.load(carry + size, mask=possible, other=cell.ZERO)
            last_label = tl.load(carry + slots + size - 1, possible & (size > 0), cell.ZERO)
            last_m, last_e = cell.unpack(last_blank)
            total_m, total_e = cell.add(last_label, last_m, last_e, 1)
            total_m, total_e = cell.unpack(
                cell.multiply(tl.full((), cell.ONE, tl.int64), total_m, total_e)
            )
            log_total = tl.log(total_m.to(tl.float64)) + total_e * tl.full((), cell.LN2, tl.float64)
            log_total = tl.where(total_e < cell.IMPOSSIBLE_EXPONENT, -_INF, log_total)
            nll = tl.where(size < 0, float("nan"), 0.0 - log_total - tl.sum(offset))
            tl.store(scratch + b, nll)
            tl.store(units + b, total_e)


@triton.jit
def _share(at: tl.tensor, mask: tl.tensor, unit: tl.tensor) -> tl.tensor:
    return cell.to_float(tl.load(at, mask=mask, other=cell.ZERO), unit)


@triton.jit(do_not_specialize=["time", "max_columns", "longest", "slots"])
def _posterior_kernel(
    scratch: tl.tensor,
    frames: tl.tensor,
    sizes: tl.tensor,
    columns: tl.tensor,
    places: tl.tensor,
    posterior: tl.tensor,
    time: tl.tensor,
    max_columns: tl.tensor,
    longest: tl.tensor,
    slots: tl.tensor,
    FRAMES: tl.constexpr,
    COLUMNS: tl.constexpr,
) -> None:
    b, t, live = _frame_tile(frames, time, FRAMES)
    batch = tl.num_programs(0) // tl.cdiv(time, FRAMES)
    _, _, units, _, states = _carve(scratch, batch, time, max_columns, slots)
    if tl.abs(tl.load(scratch + b)) < _INF:
        size, unit = tl.load(sizes + b), tl.load(units + b).to(tl.int32)
        row = b * time + t
        blanks = states + row * 2 * slots
        labels = blanks + slots
        lane = tl.arange(0, COLUMNS)[None, :]
        blank_mass = tl.zeros((FRAMES, COLUMNS), tl.float32)
        label_mass = tl.zeros((FRAMES, COLUMNS), tl.float32)
        for first in range(0, size + 1, COLUMNS):
            i = first + lane
            blank_mass += _share(blanks + i, live & (i <= size), unit)
            label_mass += _share(labels + i, live & (i <= size) & (i > 0), unit)
        blank = tl.sum(blank_mass, 1, keep_dims=True)
        # Dividing by the frame's own sum, not the total, removes the rounding drift of the sweeps.
        whole = blank + tl.sum(label_mass, 1, keep_dims=True)

        next_of = places + (b * PLANES + 1) * (longest + 1)
        first_of = next_of + (longest + 1)
        for first in range(0, tl.minimum(size + 1, max_columns), COLUMNS):
            u = first + lane
            used = tl.load(columns + b * max_columns + u, mask=u < max_columns, other=-1) >= 0
            position = tl.load(first_of + u, mask=used, other=-1)
            mass = tl.where(u == 0, blank, 0.0)
            while tl.max(position) >= 0:
                mass += _share(labels + position, live & (position > 0), unit)
                position = tl.load(next_of + position, mask=position >= 0, other=-1)
            tl.store(posterior + row * max_columns + u, mass / whole, mask=live & used)


@functools.lru_cache(64)
def _sweeps(block: int, tiled: bool, with_posterior: bool) -> list[dict[str, Any]]:
    """The settings of each launch."""
    parts = (_FIRST_HALF, _SECOND_HALF) if with_posterior else (_WHOLE,)
    # With several slots to a thread, ptxas would spill to fit a second sweep on an SM.
    limits = dict(num_warps=min(block // 32, 8), maxnreg=255 if block > 256 else None)
    return [dict(PART=part.value, TILED=tiled, BLOCK=block, **limits) for part in parts]


def ctc_lattice(x: Tensor, c: CtcColumns, out: CtcResults, longest: int, new: Any) -> Any:
    """Fills the posterior, and returns scratch from the allocator `new`. Its first B entries are
    the negative log-likelihoods."""
    (batch, time, _), (frames, sizes, columns, places), posterior = x.shape, c, out.posterior
    max_columns = columns.shape[1]
    slots = (longest if longest < time else time) + 1  # a longer target has no alignment
    block = block_size(slots, 32, MAX_SLOTS)
    per_frame = 1 + max_columns + (0 if posterior is None else 2 * slots)
    per_frame += 2 * ceil_div(slots, block) if slots > block else 0
    scratch = new((batch * (2 + 4 * slots + time * per_frame),), (1,), torch.float64)

    by_frames, shape = (batch * ceil_div(time, _FRAMES),), (time, max_columns, longest, slots)
    tensors = (x, out.stats, frames, columns, scratch)
    launch(_emissions_kernel, by_frames, *tensors, time, max_columns, *x.stride(), **_TILE)
    sweeps = _sweeps(block, slots > block, posterior is not None)
    for sweep in sweeps:
        launch(_sweep_kernel, (batch, len(sweeps)), scratch, frames, sizes, places, *shape, **sweep)
    if posterior is not None:
        launch(_posterior_kernel, by_frames, scratch, *c, posterior, *shape, **_TILE)
    return scratch
