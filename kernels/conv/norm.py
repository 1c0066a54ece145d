"""The passes of the convolution's layer norm that need whole frames.

With v = act(x), a frame's stats are its mean m and r = 1 / sqrt(mean((v - m)^2) + eps). With
z = (v - m) r and h = dn * norm_weight, the gradients are

    x:  act'(x) r (h - mean(h) - z mean(h z))     norm_weight: sum dn z     norm_bias: sum dn

Both kernels are bound by memory, and read each element once however wide a frame is: all the sums
come from the convolution's backward kernel. A program is one warp, so its sums stay in registers.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import ConvProblem
from fastctc.kernels.common.launch import Arguments, block_size, ceil_div, launch
from fastctc.kernels.conv.arithmetic import (
    activate,
    address,
    as_lengths,
    as_rows,
    is_wide,
    sample,
    widen,
)

_TILE = 2048  # elements that a program holds at a time, from one frame or several
_BACKWARD_TILE = 1024
_MAX_STRIPS = 64  # whose sums a program adds at a time
_VARYING = ["lengths", "ragged", "rows", "time"]


@triton.jit
def _locate(
    lengths: tl.tensor, ragged: tl.tensor, rows: tl.tensor, time: tl.tensor, ROWS: tl.constexpr
) -> tuple[tl.tensor, ...]:
    """This program's rows, their b and t, and whether they count. Rows past the last do not."""
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    b = tl.minimum(row, rows - 1) // time
    t = row - b * time
    return row, b, t, t < sample(lengths, ragged, b, time)[0]


@triton.jit(do_not_specialize=_VARYING)
def _norm_stats_kernel(
    stats: tl.tensor,
    x: tl.tuple,
    eps: tl.tensor,
    lengths: tl.tensor,
    ragged: tl.tensor,
    rows: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row, b, t, live = _locate(lengths, ragged, rows, time, ROWS)
    # Measured from its first value, a constant frame has an exact mean and a variance of zero.
    origin, _ = activate(tl.load(address(x, b, t, 0), mask=live, other=0.0), ACTIVATION)
    mean, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, width, BLOCK):  # each block is centred on its own mean, then merged
        c = first + tl.arange(0, BLOCK)[None, :]
        mask = live & (c < width)  # with one comparison, Triton 3.8 would not widen the loads
        raw = tl.load(address(x, b, t, c.to(tl.int64)), mask=mask, other=0.0)
        v = activate(raw, ACTIVATION)[0] - origin
        size = tl.minimum(width - first, BLOCK).to(tl.float32)
        centre = tl.sum(tl.where(mask, v, 0.0), 1, keep_dims=True) / size
        v = tl.where(mask, v - centre, 0.0)
        gap, share = centre - mean, size / (first + size)
        squares += tl.sum(v * v, 1, keep_dims=True) + gap * gap * first * share
        mean += gap * share
    tl.store(stats + 2 * row, origin + mean, mask=live)
    # A variance that overflows would turn the frame into zeros, and nobody would know.
    variance = squares / width + eps
    scale = tl.where(variance < float("inf"), 1 / tl.sqrt(variance), float("nan"))
    tl.store(stats + 2 * row + 1, scale, mask=live)


@triton.jit(do_not_specialize=[*_VARYING, "strips"])
def _norm_backward_kernel(
    stats: tl.tensor,
    x: tl.tuple,
    dn: tl.tuple,
    grad_x: tl.tuple,
    norm_weight: tl.tensor,
    frame_sums: tl.tensor,
    strips: tl.tensor,
    lengths: tl.tensor,
    ragged: tl.tensor,
    rows: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    row, b, t, live = _locate(lengths, ragged, rows, time, ROWS)
    mean = tl.load(stats + 2 * row, mask=live, other=0.0)
    scale = tl.load(stats + 2 * row + 1, mask=live, other=0.0)
    h, hz = tl.zeros((ROWS, STRIPS), tl.float32), tl.zeros((ROWS, STRIPS), tl.float32)
    for first in range(0, strips, STRIPS):
        strip = first + tl.arange(0, STRIPS)[None, :]
        at, wanted = frame_sums + 2 * (row * strips + strip), live & (strip < strips)
        h += tl.load(at, mask=wanted, other=0.0)
        hz += tl.load(at + 1, mask=wanted, other=0.0)
    h_mean = tl.sum(h, 1, keep_dims=True) / width
    along = tl.sum(hz, 1, keep_dims=True) / width * scale
    for first in range(0, width, BLOCK):
        c = first + tl.arange(0, BLOCK)[None, :]
        mask, far = live & (c < width), c.to(tl.int64)
        v, slope = activate(tl.load(address(x, b, t, far), mask=mask, other=0.0), ACTIVATION)
        d = tl.load(address(dn, b, t, far), mask=mask, other=0.0)
        weight = widen(tl.load(norm_weight + c, mask=c < width, other=0.0))
        grad = (d * weight - h_mean - (v - mean) * along) * (slope * scale)
        tl.debug_barrier()  # grad_x may be dn, and a thread may write what another reads
        at = address(grad_x, b, t, far)
        tl.store(at, grad, mask=mask)
        tl.store(at, 0.0, mask=~live & (row < rows) & (c < width))


def _launch(
    kernel: triton.JITFunction,
    problem: ConvProblem,
    tile: int,
    stats: Tensor,
    own_arguments: Arguments,
    **settings: int,
) -> None:
    """Both kernels take the stats and x, then arguments of their own, and then the lengths."""
    batch, time, width = problem.x.shape
    block = block_size(width, 32, tile)
    x = as_rows(problem.x)
    launch(
        kernel,
        (ceil_div(batch * time, tile // block),),
        stats,
        x,
        *own_arguments,
        *as_lengths(problem.lengths, problem.x),
        batch * time,
        time,
        width,
        ACTIVATION=problem.activation,
        ROWS=tile // block,
        BLOCK=block,
        **settings,
        num_warps=1 if x and is_wide(x) else 4,  # else each element has an address of its own
        maxnreg=168,  # with 128, ptxas spills for some widths
    )


def norm_stats(problem: ConvProblem, stats: Tensor) -> None:
    _launch(_norm_stats_kernel, problem, _TILE, stats, (problem.eps,))


def norm_backward(
    problem: ConvProblem, stats: Tensor, dn: Tensor, frame_sums: Tensor, grad_x: Tensor | None
) -> None:
    """Fills `grad_x` from `dn`, the gradient of the norm's result, and `(B, T, strips, 2)` sums."""
    strips = frame_sums.shape[2]
    _launch(
        _norm_backward_kernel,
        problem,
        _BACKWARD_TILE,
        stats,
        (as_rows(dn), as_rows(grad_x), problem.norm_weight, frame_sums, strips),
        STRIPS=block_size(strips, 1, _MAX_STRIPS),
    )
