"""Checks each sample's lengths and labels, and finds its distinct label columns.

A target is read as the sequence blank, label 0, label 1, ..., whose indices are "positions". The
kernel fills three planes of `places`:

    0: the column of each position
    1: the next position with the same label, or -1
    2: the first position of each column

The last two chain a column's positions, so that its posterior adds up in a fixed order with no
atomics. Comparing all pairs takes O(L^2), which is less than the lattice's O(T * L).
"""

import triton
import triton.language as tl

from fastctc._primitives import lattice
from fastctc.kernels.common.launch import launch

PLANES = tl.constexpr(lattice.PLANES)
_NOWHERE = tl.constexpr(1 << 30)


@triton.jit
def _label_at(
    target: tl.tensor, position: tl.tensor, size: tl.tensor, blank: tl.tensor
) -> tl.tensor:
    return tl.load(target + position - 1, mask=(position > 0) & (position <= size), other=blank)


@triton.jit(
    do_not_specialize=["room", "time", "width", "blank", "longest", "max_columns"],
    do_not_specialize_on_alignment=["targets", "input_lengths", "target_lengths", "weight"],
)
def _labels_kernel(
    targets: tl.tensor,
    input_lengths: tl.tensor,
    target_lengths: tl.tensor,
    weight: tl.tensor,
    frames_out: tl.tensor,
    sizes_out: tl.tensor,
    columns: tl.tensor,
    places: tl.tensor,
    room: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    blank: tl.tensor,
    longest: tl.tensor,
    max_columns: tl.tensor,
    PADDED: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    b = tl.program_id(0).to(tl.int64)
    lane = tl.arange(0, BLOCK)
    given, length = tl.load(input_lengths + b), tl.load(target_lengths + b)
    frames = tl.where((given >= 0) & (given <= time), given, time)
    good = (frames == given) & (length >= 0) & (length <= longest)
    if PADDED:
        start = b * room
    else:
        # One wrong length moves the labels of other samples, so it spoils them all.
        start, total, batch = b * 0, b * 0, tl.num_programs(0)
        for first in range(0, batch, BLOCK):
            share = tl.load(target_lengths + first + lane, mask=first + lane < batch, other=0)
            share = tl.where((share >= 0) & (share <= room), share, room + 1)
            start += tl.sum(tl.where(first + lane < b, share, 0))
            total += tl.sum(share)
        good &= total == room
    counts = b >= 0 if weight is None else tl.load(weight + b) != 0
    target = targets + start

    size = tl.where(good & counts, length, 0).to(tl.int32)
    for first in range(0, size + 1, BLOCK):
        label = _label_at(target, first + lane, size, blank)
        good &= tl.sum(((label < 0) | (label >= width)).to(tl.int32)) == 0
    size = tl.where(good, size, 0)
    tl.store(frames_out + b, tl.where(counts, frames, 0))
    tl.store(sizes_out + b, tl.where(counts & ~good, -1, size))

    size = tl.where(size > frames, 0, size)  # no alignment, and `columns` may have no room for it
    columns += b * max_columns
    column_of = places + b * PLANES * (longest + 1)
    next_of, first_of = column_of + (longest + 1), column_of + 2 * (longest + 1)
    count = size * 0
    for first in range(0, size + 1, BLOCK):
        position = first + lane
        mine = _label_at(target, position, size, blank).to(tl.int32)
        earliest = position
        following = tl.full((BLOCK,), _NOWHERE, tl.int32)
        for other_first in range(0, size + 1, BLOCK):
            other = (other_first + lane)[None, :]
            theirs = _label_at(target, other, size, blank).to(tl.int32)
            twin = tl.where((mine[:, None] == theirs) & (other <= size), other, _NOWHERE)
            earliest = tl.minimum(earliest, tl.min(twin, 1))
            later = tl.where(other > position[:, None], twin, _NOWHERE)
            following = tl.minimum(following, tl.min(later, 1))
        exists = position <= size
        new, repeated = exists & (earliest == position), exists & (earliest != position)
        column = count + tl.cumsum(new.to(tl.int32), 0) - 1
        count += tl.sum(new.to(tl.int32))
        tl.store(columns + column, mine, mask=new)
        tl.store(first_of + column, position, mask=new)
        tl.store(column_of + position, column, mask=new)
        tl.store(next_of + position, tl.where(following == _NOWHERE, -1, following), mask=exists)
        tl.debug_barrier()  # a repeated label takes the column that another thread just stored
        tl.store(column_of + position, tl.load(column_of + earliest, mask=repeated), mask=repeated)
    for first in range(count, max_columns, BLOCK):
        tl.store(columns + first + lane, -1, mask=first + lane < max_columns)


def ctc_labels(problem: lattice.ColumnsProblem, out: lattice.CtcColumns) -> None:
    batch, time, width = problem.shape
    labels = problem.labels
    targets_shape = labels.targets.shape
    launch(
        _labels_kernel,
        (batch,),
        labels.targets,
        labels.input_lengths,
        labels.target_lengths,
        labels.sample_weight,
        out.frames,
        out.sizes,
        out.columns,
        out.places,
        targets_shape[-1],
        time,
        width,
        problem.options.blank,
        problem.options.longest,
        out.columns.shape[1],
        PADDED=len(targets_shape) == 2,
        BLOCK=64,
        num_warps=8,
    )
