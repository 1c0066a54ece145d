"""Two 3 x 3 convolutions of stride 2, whose hidden tensor stays in registers.

A program is one warp, with a few channels in each thread. It walks along the bins of a frame, and
all of its threads read the same entries of the image.

Forward carries one hidden column from a step to the next, and takes 63 multiply-adds for each
element that it writes. In backward a step owns 2 x 2 hidden entries, and gathers the upstream
gradient of the four results that read them. That takes 90 multiply-adds, and no atomics: each
program writes its own sums, which torch adds in a fixed order.
"""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives import subsample as primitive
from fastctc._primitives.subsample import SubsampleGradients, SubsampleProblem
from fastctc.kernels.common.launch import ceil_div, launch
from fastctc.kernels.common.row_math import exp, reciprocal

_TAPS = tl.constexpr(primitive.TAPS)
_BIAS = tl.constexpr(primitive.BIAS)
_DEPTHWISE = tl.constexpr(primitive.DEPTHWISE)
_DEPTHWISE_BIAS = tl.constexpr(primitive.DEPTHWISE_BIAS)
_FILTER_ROWS = tl.constexpr(primitive.FILTER_ROWS)

_FORWARD_CHANNELS = 128
_BACKWARD_CHANNELS = 64  # a channel's filters and their sums take 40 registers
_BACKWARD_FRAMES = 4  # to a program
_VARYING = ["time", "bins", "left", "out_time", "out_bins"]


@triton.jit
def _load_filters(
    filters: tl.tensor, channel: tl.tensor, channels: tl.tensor, is_valid: tl.tensor
) -> tl.tuple:
    """They are NaN for a sample whose length is not valid."""
    rows: tl.tuple = ()
    for row in tl.static_range(_FILTER_ROWS):
        values = tl.load(filters + row * channels + channel, mask=channel < channels, other=0.0)
        rows += (tl.where(is_valid, values, float("nan")),)
    return rows


@triton.jit
def _hidden_bounds(
    lengths: tl.tensor, sample: tl.tensor, time: tl.tensor, bins: tl.tensor, left: tl.tensor
) -> tuple[tl.tuple, tl.tensor]:
    """The first hidden row and column that count, the row after the last, and that column. Then
    whether the sample's length is valid."""
    length = time
    if lengths is not None:
        length = tl.load(lengths + sample)
    is_valid = (length >= 0) & (length <= time)
    length = tl.where(is_valid, length, time).to(tl.int32)
    return (left, left + (length + left) // 2, left + (bins + left) // 2), is_valid


@triton.jit
def _counts(bounds: tl.tuple, row: tl.tensor, column: tl.tensor) -> tl.tensor:
    first, end_row, end_column = bounds
    return (row >= first) & (row < end_row) & (column >= first) & (column < end_column)


@triton.jit
def _load_patch(corner: tl.tensor, width: tl.tensor, is_read: tl.tensor) -> tl.tuple:
    patch: tl.tuple = ()
    for tap in tl.static_range(_TAPS):
        at = corner + tap // 3 * width + tap % 3
        if is_read is None:
            patch += (tl.load(at),)
        else:
            patch += (tl.load(at, mask=is_read, other=0.0),)
    return patch


@triton.jit
def _hidden(
    patch: tl.tuple, weights: tl.tuple, counts: tl.tensor, ACTIVATION: tl.constexpr
) -> tuple[tl.tensor, tl.tensor]:
    """Its value and the activation's slope, both zero unless it counts. NaN stays NaN."""
    total = weights[_BIAS]
    for tap in tl.static_range(_TAPS):
        total += weights[tap] * patch[tap]
    if ACTIVATION == "relu":
        value = tl.maximum(total, 0.0, propagate_nan=tl.PropagateNan.ALL)
        slope = tl.where(total <= 0, 0.0, 1.0)
    else:
        share = reciprocal(1 + exp(-total))
        value = total * share
        slope = share + value * (1 - share)
    return tl.where(counts, value, 0.0), tl.where(counts, slope, 0.0)


@triton.jit
def _hidden_column(
    image_rows: tl.tensor,
    width: tl.tensor,
    weights: tl.tuple,
    bounds: tl.tuple,
    frame: tl.tensor,
    column: tl.tensor,
    ACTIVATION: tl.constexpr,
) -> tl.tuple:
    """Its three entries that a frame of the result reads. Their loads have no mask, so that those
    which they share are made once."""
    values: tl.tuple = ()
    for i in tl.static_range(3):
        patch = _load_patch(image_rows + 2 * i * width + 2 * column, width, None)
        counts = _counts(bounds, 2 * frame + i, column)
        values += (_hidden(patch, weights, counts, ACTIVATION)[0],)
    return values


@triton.jit(do_not_specialize=_VARYING)
def _subsample_forward_kernel(
    image: tl.tensor,
    filters: tl.tensor,
    lengths: tl.tensor,
    time: tl.tensor,
    bins: tl.tensor,
    left: tl.tensor,
    out_time: tl.tensor,
    out_bins: tl.tensor,
    channels: tl.tensor,
    out: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
) -> None:
    sample = (tl.program_id(0) // out_time).to(tl.int64)
    frame = tl.program_id(0) % out_time
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < channels
    bounds, is_valid = _hidden_bounds(lengths, sample, time, bins, left)
    out += (sample * out_time + frame) * out_bins * channels + channel

    if frame < bounds[1] // 2:
        weights = _load_filters(filters, channel, channels, is_valid)
        width = 4 * out_bins + 3
        image += (sample * (4 * out_time + 3) + 4 * frame) * width
        before = _hidden_column(image, width, weights, bounds, frame, 0, ACTIVATION)
        for place in range(out_bins):
            middle = _hidden_column(image, width, weights, bounds, frame, 2 * place + 1, ACTIVATION)
            after = _hidden_column(image, width, weights, bounds, frame, 2 * place + 2, ACTIVATION)
            total = weights[_DEPTHWISE_BIAS]
            for i in tl.static_range(3):
                total += weights[_DEPTHWISE + 3 * i] * before[i]
                total += weights[_DEPTHWISE + 3 * i + 1] * middle[i]
                total += weights[_DEPTHWISE + 3 * i + 2] * after[i]
            tl.store(out + place * channels, total, mask=exists)
            before = after
    else:
        for place in range(out_bins):
            tl.store(out + place * channels, 0.0, mask=exists)


@triton.jit
def _add_hidden_entry(
    sums: tl.tuple,
    patch: tl.tuple,
    weights: tl.tuple,
    counts: tl.tensor,
    by_out: tl.tuple,
    ROW: tl.constexpr,
    COLUMN: tl.constexpr,
    ACTIVATION: tl.constexpr,
) -> tuple[tl.tuple, tl.tensor]:
    """`sums` with the terms of one entry of a step's 2 x 2, and the gradient by that entry before
    its activation. `by_out[p][q]` is that of the result p frames and q bins before the step's."""
    value, slope = _hidden(patch, weights, counts, ACTIVATION)
    by_value = tl.zeros_like(value)
    of_depthwise: tl.tuple = ()
    for tap in tl.static_range(_TAPS):
        total = sums[_DEPTHWISE + tap]
        if tap // 3 % 2 == ROW and tap % 3 % 2 == COLUMN:
            by_value += weights[_DEPTHWISE + tap] * by_out[tap // 6][tap % 3 // 2]
            total += value * by_out[tap // 6][tap % 3 // 2]
        of_depthwise += (total,)

    by_total = tl.where(slope == 0, 0.0, slope * by_value)
    of_first: tl.tuple = ()
    for tap in tl.static_range(_TAPS):
        of_first += (sums[tap] + by_total * patch[tap],)
    of_bias = (sums[_BIAS] + by_total,)
    return of_first + of_bias + of_depthwise, by_total


@triton.jit(do_not_specialize=_VARYING)
def _subsample_backward_kernel(
    image: tl.tensor,
    filters: tl.tensor,
    lengths: tl.tensor,
    time: tl.tensor,
    bins: tl.tensor,
    left: tl.tensor,
    out_time: tl.tensor,
    out_bins: tl.tensor,
    channels: tl.tensor,
    upstream: tl.tensor,
    by_filters: tl.tensor,
    by_patches: tl.tensor,
    ACTIVATION: tl.constexpr,
    CHANNELS: tl.constexpr,
    FRAMES: tl.constexpr,
) -> None:
    """`by_filters` has a part for each run of frames. `by_patches` starts as zeros, and has a last
    dimension for the blocks of channels."""
    runs = tl.cdiv(out_time + 1, FRAMES)
    sample = (tl.program_id(0) // runs).to(tl.int64)
    first_frame = tl.program_id(0) % runs * FRAMES
    channel = tl.program_id(1) * CHANNELS + tl.arange(0, CHANNELS)
    exists = channel < channels
    bounds, is_valid = _hidden_bounds(lengths, sample, time, bins, left)
    frames = bounds[1] // 2
    weights = _load_filters(filters, channel, channels, is_valid)
    width = 4 * out_bins + 3

    zeros = tl.zeros((CHANNELS,), tl.float32)
    sums: tl.tuple = ()
    for _ in tl.static_range(_DEPTHWISE_BIAS):
        sums += (zeros,)
    of_depthwise_bias = zeros
    for frame in range(first_frame, tl.minimum(first_frame + FRAMES, frames + 1)):
        image_rows = image + (sample * (4 * out_time + 3) + 4 * frame) * width
        own_frame = upstream + (sample * out_time + frame) * out_bins * channels + channel
        own_before = zeros
        above_before = zeros
        for place in range(out_bins + 1):
            at = own_frame + place * channels
            is_read = exists & (place < out_bins)
            own = tl.load(at, mask=is_read & (frame < frames), other=0.0).to(tl.float32)
            above = tl.load(at - out_bins * channels, mask=is_read & (frame > 0), other=0.0)
            above = above.to(tl.float32)
            by_out = ((own, own_before), (above, above_before))
            of_depthwise_bias += own
            for i in tl.static_range(2):
                for j in tl.static_range(2):
                    counts = _counts(bounds, 2 * frame + i, 2 * place + j)
                    corner = image_rows + 2 * i * width + 4 * place + 2 * j
                    patch = _load_patch(corner, width, counts)
                    sums, by_total = _add_hidden_entry(
                        sums, patch, weights, counts, by_out, i, j, ACTIVATION
                    )
                    if by_patches is not None:
                        row = sample * (2 * out_time + 1) + 2 * frame + i
                        entry = row * (2 * out_bins + 1) + 2 * place + j
                        _store_patch(by_patches, entry, by_total, weights, counts)
            own_before = own
            above_before = above

    sums += (of_depthwise_bias,)
    by_filters += tl.program_id(0).to(tl.int64) * _FILTER_ROWS * channels + channel
    for index in tl.static_range(_FILTER_ROWS):
        tl.store(by_filters + index * channels, sums[index], mask=exists)


@triton.jit
def _store_patch(
    by_patches: tl.tensor,
    entry: tl.tensor,
    by_total: tl.tensor,
    weights: tl.tuple,
    counts: tl.tensor,
) -> None:
    for tap in tl.static_range(_TAPS):
        at = by_patches + (entry * _TAPS + tap) * tl.num_programs(1) + tl.program_id(1)
        tl.store(at, tl.sum(by_total * weights[tap]), mask=counts)


def subsample_forward(problem: SubsampleProblem, out: Tensor) -> None:
    batch, out_time, out_bins, channels = out.shape
    *arguments, activation = problem
    launch(
        _subsample_forward_kernel,
        (batch * out_time, ceil_div(channels, _FORWARD_CHANNELS)),
        *arguments,
        out_time,
        out_bins,
        channels,
        out,
        ACTIVATION=activation,
        CHANNELS=_FORWARD_CHANNELS,
        num_warps=1,
    )


def subsample_backward(
    problem: SubsampleProblem, upstream: Tensor, out: SubsampleGradients
) -> None:
    batch, out_time, out_bins, channels = upstream.shape
    *arguments, activation = problem
    runs = batch * ceil_div(out_time + 1, _BACKWARD_FRAMES)
    blocks = ceil_div(channels, _BACKWARD_CHANNELS)
    by_filters = out.by_filters.new_empty(runs, *out.by_filters.shape)
    by_patches = None
    if out.by_patches is not None:
        by_patches = out.by_patches.new_zeros(*out.by_patches.shape, blocks)
    launch(
        _subsample_backward_kernel,
        (runs, blocks),
        *arguments,
        out_time,
        out_bins,
        channels,
        upstream,
        by_filters,
        by_patches,
        ACTIVATION=activation,
        CHANNELS=_BACKWARD_CHANNELS,
        FRAMES=_BACKWARD_FRAMES,
        num_warps=1,
    )
    torch.sum(by_filters, 0, out=out.by_filters)
    if by_patches is not None:
        torch.sum(by_patches, -1, out=out.by_patches)
