"""Two 3 x 3 convolutions of stride 2, with an activation between them:

    hidden[s, r, c] = activation(bias[c] + sum of first[i, j, c] * image[2s + i, 2r + j])
    out[t, f, c]    = depthwise_bias[c] + sum of depthwise[i, j, c] * hidden[2t + i, 2f + j]

The image comes with the padding of both, so no index leaves it. Entries of `hidden` that stand for
the second convolution's padding are zero, as are those past a sample's end. Kernels never store
`hidden`, which is four times the size of `out`: backward computes it again.
"""

from typing import NamedTuple, TypeVar

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._primitives import frame_mask, widen

LEFT_PADDING = {"same": 1, "causal": 2}
TAPS = 9
# The rows of `filters`.
FIRST = 0
BIAS = 9
DEPTHWISE = 10
DEPTHWISE_BIAS = 19
FILTER_ROWS = 20

_Size = TypeVar("_Size", int, Tensor)


class SubsampleProblem(NamedTuple):
    """For a result of shape `(B, T', F', C)`."""

    image: Tensor  # (B, 4T' + 3, 4F' + 3), real. The input starts at 3 * left in both directions.
    filters: Tensor  # (20, C), real
    lengths: Tensor | None  # (B,) int64. On a GPU, one outside [0, time] makes its sample NaN.
    time: int  # the input's T
    bins: int  # its F
    left: int  # the zeros that each convolution puts first, 1 or 2. One zero comes last.
    activation: str  # "relu" or "silu"


class SubsampleGradients(NamedTuple):
    by_filters: Tensor  # (20, C), real
    # (B, 2T' + 1, 2F' + 1, 9), real: what each place of `hidden` adds to the gradient of the nine
    # entries of the image that it reads.
    by_patches: Tensor | None


def halved(size: _Size, left: int) -> _Size:
    """What one convolution makes of a size."""
    return (size + left) // 2


def subsample_forward(problem: SubsampleProblem, out: Tensor) -> None:
    counts, out_counts = _what_counts(problem)
    for sample, image in enumerate(problem.image):
        filters = _filters_for(problem, sample)
        _, _, hidden = _hidden(image, filters, counts[sample], problem.activation)
        sums = (_patches(hidden) * filters[DEPTHWISE:DEPTHWISE_BIAS].t()).sum(-1)
        out[sample] = (sums + filters[DEPTHWISE_BIAS]).where(out_counts[sample], 0)


def subsample_backward(
    problem: SubsampleProblem, upstream: Tensor, out: SubsampleGradients
) -> None:
    counts, out_counts = _what_counts(problem)
    by_filters = torch.zeros_like(widen(problem.filters))
    for sample, image in enumerate(problem.image):
        filters = _filters_for(problem, sample)
        patches, sums, hidden = _hidden(image, filters, counts[sample], problem.activation)
        by_out = widen(upstream[sample]).where(out_counts[sample], 0)
        by_filters[DEPTHWISE_BIAS] += by_out.sum((0, 1))
        by_hidden = torch.zeros_like(hidden)
        for tap in range(TAPS):
            by_filters[DEPTHWISE + tap] += (by_out * _under(hidden, tap)).sum((0, 1))
            _under(by_hidden, tap).add_(by_out * filters[DEPTHWISE + tap])

        if problem.activation == "relu":
            by_sums = by_hidden.masked_fill(sums <= 0, 0)
        else:
            by_sums = by_hidden * sums.sigmoid() * (1 + sums * (-sums).sigmoid())
        by_sums = by_sums.where(counts[sample], 0)
        by_filters[BIAS] += by_sums.sum((0, 1))
        by_filters[FIRST:BIAS] += patches.flatten(0, 1).t() @ by_sums.flatten(0, 1)
        if out.by_patches is not None:
            out.by_patches[sample] = by_sums @ filters[FIRST:BIAS].t()
    out.by_filters.copy_(by_filters)


def _what_counts(problem: SubsampleProblem) -> tuple[Tensor, Tensor]:
    """Masks for `hidden` and for `out`, which broadcast over their channels."""
    image, _, lengths, time, bins, left, _ = problem
    batch, height, width = image.shape
    if lengths is None:
        lengths = image.new_full((batch,), time, dtype=torch.int64)
    frames = halved(lengths.where(_is_valid(lengths, time), time), left)
    row = torch.arange(height // 2, device=image.device) - left
    column = torch.arange(width // 2, device=image.device) - left
    row_counts = (row >= 0) & (row < frames[:, None])
    column_counts = (column >= 0) & (column < halved(bins, left))
    counts = row_counts[:, :, None] & column_counts
    return counts[..., None], frame_mask(halved(frames, left), height // 4)[..., None, None]


def _is_valid(lengths: Tensor, time: int) -> Tensor:
    return (lengths >= 0) & (lengths <= time)


def _filters_for(problem: SubsampleProblem, sample: int) -> Tensor:
    filters = widen(problem.filters)
    if problem.lengths is None:
        return filters
    return filters.where(_is_valid(problem.lengths[sample], problem.time), torch.nan)


def _hidden(
    image: Tensor, filters: Tensor, counts: Tensor, activation: str
) -> tuple[Tensor, Tensor, Tensor]:
    """One sample's patches, their sums before the activation, and `hidden`."""
    patches = _patches(widen(image)).where(counts, 0)
    sums = patches @ filters[FIRST:BIAS] + filters[BIAS]
    hidden = sums.relu() if activation == "relu" else F.silu(sums)
    return patches, sums, hidden.where(counts, 0)


def _under(plane: Tensor, tap: int) -> Tensor:
    """A view of the entries that a tap meets."""
    row, column = divmod(tap, 3)
    return plane[row : row + plane.shape[0] - 2 : 2, column : column + plane.shape[1] - 2 : 2]


def _patches(plane: Tensor) -> Tensor:
    return torch.stack([_under(plane, tap) for tap in range(TAPS)], -1)
