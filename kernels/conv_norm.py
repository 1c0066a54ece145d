"""The passes of the convolution's layer norm that need whole frames.

With v = act(x), a frame's stats are its mean m and r = 1 / sqrt(mean((v - m)^2) + eps). With
z = (v - m) r and h = dn * norm_weight, the gradients are

    x:  act'(x) r (h - mean(h) - z mean(h z))     norm_weight: sum dn z     norm_bias: sum dn

Both kernels are bound by memory, and read each element once however wide a frame is: the sums of h
and h z come from the convolution's backward kernel.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import ConvProblem
from fastctc.kernels.conv_math import activate, address, as_rows, sample
from fastctc.kernels.launch import block_size, ceil_div, launch

_TILE = 2048  # elements that a program holds at a time, from one frame or several
_BACKWARD_BLOCK = 512
_MAX_STRIPS = 64  # whose sums a program adds at a time
_MAX_GROUPS = 256


@triton.jit
def _locate(
    row: tl.tensor, lengths: tl.tensor, rows: tl.tensor, time: tl.tensor
) -> tuple[tl.tensor, ...]:
    """b, t, and whether the frame counts. Rows past the last do not."""
    b = tl.minimum(row, rows - 1) // time
    t = row - b * time
    return b, t, t < sample(lengths, b, time)[0]


@triton.jit(do_not_specialize=["rows", "time"])
def _norm_stats_kernel(
    stats: tl.tensor,
    x: tl.tuple,
    lengths: tl.tensor,
    rows: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    eps: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
) -> None:
    row = tl.program_id(0).to(tl.int64) * ROWS + tl.arange(0, ROWS)[:, None]
    b, t, live = _locate(row, lengths, rows, time)
    # Measured from its first value, a constant frame has an exact mean and a variance of zero.
    origin, _ = activate(tl.load(address(x, b, t, 0), mask=live, other=0.0), ACTIVATION)
    mean, squares = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
    for first in range(0, width, BLOCK):  # each block is centred on its own mean, then merged
        c = first + tl.arange(0, BLOCK)[None, :].to(tl.int64)
        mask = live & (c < width)
        v = activate(tl.load(address(x, b, t, c), mask=mask, other=0.0), ACTIVATION)[0] - origin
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


@triton.jit(do_not_specialize=["rows", "time", "strips", "groups"])
def _norm_backward_kernel(
    partials: tl.tensor,
    x: tl.tuple,
    dn: tl.tuple,
    grad_x: tl.tuple,
    norm_weight: tl.tensor,
    lengths: tl.tensor,
    stats: tl.tensor,
    frame_sums: tl.tensor,
    rows: tl.tensor,
    time: tl.tensor,
    width: tl.tensor,
    strips: tl.tensor,
    groups: tl.tensor,
    ACTIVATION: tl.constexpr,
    ROWS: tl.constexpr,
    BLOCK: tl.constexpr,
    STRIPS: tl.constexpr,
) -> None:
    """A program takes BLOCK channels through every `groups`-th tile of frames."""
    group = tl.program_id(1).to(tl.int64)
    c = tl.program_id(0).to(tl.int64) * BLOCK + tl.arange(0, BLOCK)[None, :]
    weight = tl.load(norm_weight + c, mask=c < width, other=0.0).to(tl.float32)
    weight_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    bias_sums = tl.zeros((ROWS, BLOCK), tl.float32)
    for first in range(group * ROWS, rows, groups * ROWS):
        row = first + tl.arange(0, ROWS)[:, None].to(tl.int64)
        b, t, live = _locate(row, lengths, rows, time)
        mask = live & (c < width)
        raw = tl.load(address(x, b, t, c), mask=mask, other=0.0)
        d = tl.load(address(dn, b, t, c), mask=mask, other=0.0)
        mean = tl.load(stats + 2 * row, mask=live, other=0.0)
        scale = tl.load(stats + 2 * row + 1, mask=live, other=0.0)
        h, hz = tl.zeros((ROWS, 1), tl.float32), tl.zeros((ROWS, 1), tl.float32)
        for first_strip in range(0, strips, STRIPS):
            strip = first_strip + tl.arange(0, STRIPS)[None, :]
            at, wanted = frame_sums + 2 * row * strips + strip, live & (strip < strips)
            h += tl.sum(tl.load(at, mask=wanted, other=0.0), 1, keep_dims=True)
            hz += tl.sum(tl.load(at + strips, mask=wanted, other=0.0), 1, keep_dims=True)
        v, slope = activate(raw, ACTIVATION)
        z = (v - mean) * scale
        weight_sums += d * z
        bias_sums += d
        if grad_x is not None:
            grad = (d * weight - h / width - z * (hz / width)) * (slope * scale)
            tl.debug_barrier()  # grad_x may be dn, and a thread may write what another reads
            tl.store(
                address(grad_x, b, t, c), tl.where(live, grad, 0.0), mask=(row < rows) & (c < width)
            )
    at_group = partials + 2 * group * width + c
    tl.store(at_group, tl.sum(weight_sums, 0, keep_dims=True), mask=c < width)
    tl.store(at_group + width, tl.sum(bias_sums, 0, keep_dims=True), mask=c < width)


def norm_stats(p: ConvProblem, stats: Tensor) -> None:
    batch, time, width = p.x.shape
    block = block_size(width, 32, _TILE)
    launch(
        _norm_stats_kernel,
        (ceil_div(batch * time, _TILE // block),),
        *(stats, as_rows(p.x), p.lengths, batch * time, time, width, p.eps),
        ACTIVATION=p.activation,
        ROWS=_TILE // block,
        BLOCK=block,
    )


def norm_backward(
    p: ConvProblem, stats: Tensor, dn: Tensor, frame_sums: Tensor, grad_x: Tensor | None
) -> Tensor:
    """Fills `grad_x` from `dn`, the gradient of the norm's result, and `(B, T, 2, strips)` sums.

    Returns `(groups, 2, C)` partial sums of the gradients of norm_weight and norm_bias.
    """
    batch, time, width = p.x.shape
    block, strips = block_size(width, 32, _BACKWARD_BLOCK), frame_sums.shape[3]
    groups = min(ceil_div(batch * time, _TILE // block), _MAX_GROUPS)
    partials = stats.new_empty(groups, 2, width)
    launch(
        _norm_backward_kernel,
        (ceil_div(width, block), groups),
        *(partials, as_rows(p.x), as_rows(dn), as_rows(grad_x), p.norm_weight, p.lengths),
        *(stats, frame_sums, batch * time, time, width, strips, groups),
        ACTIVATION=p.activation,
        ROWS=_TILE // block,
        BLOCK=block,
        STRIPS=block_size(strips, 1, _MAX_STRIPS),
        num_warps=8,
    )
    return partials
