"""How a program of the windowed kernels goes through its tiles, a part at a time.

A part is what its tiles cover of one sample. In a packed row each document is a sample, whose
frames are numbered from its own start. So no window ever holds two documents, and a tile in which
several meet is computed once for each.
"""

import triton
import triton.language as tl

from fastctc.kernels.conv.arithmetic import sample

_SCAN = tl.constexpr(256)  # indices that are compared at a time


@triton.jit
def own_tiles(
    batch: tl.tensor, time: tl.tensor, share: tl.tensor, TILE: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's range of samples, its first frame in the first, and its end in the last. It
    takes `share` tiles, or those that are left."""
    per_sample = tl.cdiv(time, TILE).to(tl.int64)
    first = tl.program_id(1).to(tl.int64) * share
    last = tl.minimum(first + share, batch * per_sample) - 1
    start, end = first % per_sample * TILE, (last % per_sample + 1) * TILE
    return first // per_sample, last // per_sample + 1, start.to(tl.int32), end.to(tl.int32)


@triton.jit
def own_frames(tiles: tl.tuple, b: tl.tensor, time: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """The range of frames that `tiles` cover in sample b."""
    return tl.where(b == tiles[0], tiles[2], 0), tl.where(
        b == tiles[1] - 1, tl.minimum(tiles[3], time), time
    )


@triton.jit
def count_parts(tiles: tl.tuple, seq_idx: tl.tensor, time: tl.tensor) -> tuple[tl.tensor, tl.tuple]:
    """The parts are numbered from `tiles[0]` up to the first result. The second is the row and the
    frame at which the first part begins."""
    end = tiles[1]
    if seq_idx is not None:
        for b in range(tiles[0], tiles[1]):
            first, last = own_frames(tiles, b, time)
            for start in range(first + 1, last, _SCAN):
                t = start + tl.arange(0, _SCAN)
                at = seq_idx + b * time + t
                index, before = tl.load(at, t < last, 0), tl.load(at - 1, t < last, 0)
                end += tl.sum((index != before).to(tl.int32))
    return end, (tiles[0], tiles[2])


@triton.jit
def _document(
    row: tl.tensor, at: tl.tensor, limit: tl.tensor, SPAN: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """The index at frame `at`, and the range of its run, cut off SPAN before and at `limit`."""
    index, t = tl.load(row + at), at - SPAN + tl.arange(0, SPAN)
    other = (t < 0) | (tl.load(row + t, t >= 0, 0) != index)
    low, high, start = tl.max(tl.where(other, t + 1, at - SPAN)), limit, at
    while start < high:
        ahead = start + tl.arange(0, _SCAN)
        high = tl.min(tl.where(tl.load(row + ahead, ahead < high, index) != index, ahead, high))
        start += _SCAN
    return index, low, high


@triton.jit
def next_part(
    part: tl.tensor,
    cursor: tl.tuple,
    tiles: tl.tuple,
    lengths: tl.tensor,
    ragged: tl.tensor,
    seq_idx: tl.tensor,
    time: tl.tensor,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The part's row and its sample's origin there; its first frame, which may be negative, and its
    end; what `sample` gives; and where the next part begins."""
    if seq_idx is None:
        b, origin = part, 0
        first, end = own_frames(tiles, b, time)
        frames, factor = sample(lengths, ragged, b, time)
    else:
        b, at = cursor
        last = own_frames(tiles, b, time)[1]
        index, origin, high = _document(seq_idx + b * time, at, tl.minimum(last + SPAN, time), SPAN)
        # Where the document goes on in another program, its tiles must end with this one's.
        first = tl.where(high > last, at // TILE * TILE, at) - origin
        end, frames = tl.minimum(high, last) - origin, tl.where(index < 0, 0, high - origin)
        factor, cursor = 1.0, (b + (high == time), tl.where(high == time, 0, high))
    return b, origin, first, end, frames, factor, cursor
