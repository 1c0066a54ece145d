"""The windows that the convolution's kernels slide along time, and the correlation over them.

Triton can neither shift a tile in registers nor address shared memory. So a program has global
scratch that it alone uses, again for each tile, so that it can stay in cache. Scratch is made of
lines: a float32 for each channel of the program's strip. It has windows of SPAN + TILE lines, in
backward TILE lines of sums, and then SPAN lines of weights.

A window is staged some frames ahead of the tile, as far as the taps reach: line SPAN + i is frame
start + ahead + i. The SPAN lines before those are its halo. That is staged only for the first tile
that a program takes from a sample, and after that is carried over from the window's end.
"""

import triton
import triton.language as tl

RUN = tl.constexpr(8)  # the sums of `correlate`
VARYING = ["lengths", "ragged", "seq_idx", "threshold", "batch", "time", "share", "left"]


@triton.jit
def lines(window: tl.tensor, i: tl.tensor) -> tl.tensor:
    """`window` points to a line, and has the shape (1, strip)."""
    return window + i * window.shape[1]


@triton.jit
def begin(
    scratch: tl.tensor,
    weight: tl.tensor,
    width: tl.tensor,
    left: tl.tensor,
    RESIDUAL: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    STRIP: tl.constexpr,
    LINES: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor, tl.tensor]:
    """This program's channels, its first window, and the lines in which it puts the weights."""
    strip = tl.program_id(0).to(tl.int64)
    # Widened last, since 64-bit arithmetic here makes some compilers spill.
    c = (tl.program_id(0) * STRIP + tl.arange(0, STRIP)[None, :]).to(tl.int64)
    own = scratch + (strip * tl.num_programs(1) + tl.program_id(1)) * (LINES * STRIP)
    own += tl.arange(0, STRIP)[None, :]
    k = tl.arange(0, SPAN)[:, None]
    w = tl.load(weight + c * TAPS + k, mask=(c < width) & (k < TAPS), other=0.0).to(tl.float32)
    if RESIDUAL:
        w = tl.where(k == left, w + 1, w)
    weights = lines(own, LINES - SPAN)
    tl.store(lines(weights, k), w)
    return c, own, weights


@triton.jit
def barrier_and_carry(
    window: tl.tensor, COUNT: tl.constexpr, SPAN: tl.constexpr, TILE: tl.constexpr
) -> None:
    """Ends a tile: the end of each of COUNT windows in a row becomes its halo."""
    halo = lines(window, tl.arange(0, SPAN)[:, None])
    ends: tl.tuple = ()
    for i in tl.static_range(COUNT):
        ends += (tl.load(lines(halo, i * (SPAN + TILE) + TILE)),)
    tl.debug_barrier()
    for i in tl.static_range(COUNT):
        tl.store(lines(halo, i * (SPAN + TILE)), ends[i])


@triton.jit
def _add_taps(
    sums: tl.tuple,
    held: tl.tuple,
    w: tl.tensor,
    x: tl.tensor,
    COUNT: tl.constexpr,
    STEP: tl.constexpr,
) -> tl.tuple:
    """Eight lines of `x` slide through registers, so there are two loads to eight multiply-adds."""
    # LLVM unrolls loops this short. Triton would take time cubic in the loads that it unrolls.
    for first in tl.static_range(0, COUNT, RUN):
        for k in range(first, min(first + RUN, COUNT)):
            weight = tl.load(lines(w, k * STEP))
            window = held + [tl.load(lines(x, k + 7))]  # noqa: RUF005
            sums = [tl.fma(weight, window[r], sums[r]) for r in (0, 1, 2, 3, 4, 5, 6, 7)]
            held = window[1:]
    return sums, held


@triton.jit
def correlate(w: tl.tensor, x: tl.tensor, COUNT: tl.constexpr, STEP: tl.constexpr) -> tl.tuple:
    """Row s of result r is the sum over k < COUNT of line k * STEP from w[s], times line r + k from
    x[s]. `w` and `x` point to lines, and have the shape (runs, strip)."""
    # With more taps in a piece, ptxas starts so many loads at once that it spills.
    PIECES: tl.constexpr = 1 if COUNT <= RUN else max(2, (COUNT + 15) // 16)
    SIZE: tl.constexpr = COUNT // PIECES
    sums = (tl.zeros(x.shape, tl.float32),) * 8
    held = [tl.load(lines(x, r)) for r in (0, 1, 2, 3, 4, 5, 6)]
    for k in range(0, PIECES * SIZE, SIZE):
        sums, held = _add_taps(sums, held, lines(w, k * STEP), lines(x, k), SIZE, STEP)
    DONE: tl.constexpr = PIECES * SIZE
    if DONE < COUNT:
        sums, held = _add_taps(
            sums, held, lines(w, DONE * STEP), lines(x, DONE), COUNT - DONE, STEP
        )
    return sums


@triton.jit
def as_tile(s: tl.tuple) -> tl.tensor:
    """Row 8 i + r is row i of s[r]."""
    even = tl.join(tl.join(s[0], s[4]), tl.join(s[2], s[6]))
    odd = tl.join(tl.join(s[1], s[5]), tl.join(s[3], s[7]))
    sums = tl.reshape(tl.join(even, odd), (s[0].shape[0], s[0].shape[1], RUN))
    return tl.reshape(tl.permute(sums, (0, 2, 1)), (s[0].shape[0] * RUN, s[0].shape[1]))


@triton.jit
def convolve(
    weights: tl.tensor,
    window: tl.tensor,
    REVERSED: tl.constexpr,
    TAPS: tl.constexpr,
    SPAN: tl.constexpr,
    TILE: tl.constexpr,
) -> tl.tuple:
    """The tile's sums over all the taps, as `correlate` gives them."""
    runs = tl.arange(0, TILE // RUN)[:, None] * RUN
    first = lines(weights, runs * 0 + (TAPS - 1 if REVERSED else 0))
    return correlate(first, lines(window, runs + (SPAN + 1 - TAPS)), TAPS, -1 if REVERSED else 1)
