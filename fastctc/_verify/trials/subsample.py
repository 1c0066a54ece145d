"""The trials of the subsampling's primitives."""

from collections.abc import Iterator

from torch import Tensor

from fastctc._primitives.subsample import (
    FILTER_ROWS,
    TAPS,
    SubsampleGradients,
    SubsampleProblem,
    halved,
)
from fastctc._verify.miniature import Miniature
from fastctc._verify.trials.trial import Trial

_FRAMES = 21  # enough for two programs of backward
_BINS = 7
_MOST_CHANNELS = 144  # more than one program takes


def _problem(make: Miniature, real: SubsampleProblem) -> tuple[SubsampleProblem, list[int]]:
    """With the shape of its result. Float32 holds its first sums exactly, so ReLU's kink is at the
    same entries as in the reference."""
    batch = make.batch(real.image, 2)
    time = make.count(real.time, _FRAMES)
    bins = make.count(real.bins, _BINS)
    channels = make.width(real.filters.shape[1], _MOST_CHANNELS)
    out_time = halved(halved(time, real.left), real.left)
    out_bins = halved(halved(bins, real.left), real.left)
    image = make.factors(real.image, batch, 4 * out_time + 3, 4 * out_bins + 3)
    problem = real._replace(
        image=image.sub_(0.75),
        filters=make.factors(real.filters, FILTER_ROWS, channels).sub_(0.875),
        lengths=make.holding(real.lengths, make.lengths(batch, time)),
        time=time,
        bins=bins,
    )
    return problem, [batch, out_time, out_bins, channels]


def subsample_forward(make: Miniature, real: SubsampleProblem, out: Tensor) -> Iterator[Trial]:
    problem, shape = _problem(make, real)
    yield Trial((problem, make.result(out, *shape)), lambda _, out, __: [out])


def subsample_backward(
    make: Miniature, real: SubsampleProblem, upstream: Tensor, out: SubsampleGradients
) -> Iterator[Trial]:
    problem, shape = _problem(make, real)
    batch, out_time, out_bins, channels = shape
    gradients = SubsampleGradients(
        by_filters=make.result(out.by_filters, FILTER_ROWS, channels),
        by_patches=make.result(out.by_patches, batch, 2 * out_time + 1, 2 * out_bins + 1, TAPS),
    )
    arguments = (problem, make.factors(upstream, *shape), gradients)
    yield Trial(arguments, lambda _, __, out, ___: out)
