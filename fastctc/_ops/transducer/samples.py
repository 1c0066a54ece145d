"""What a transducer loss does for each sample: finding its cells, and weighing its loss."""

from math import inf, nan
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._ops.ctc.label_values import check_values, labels_on
from fastctc._ops.ctc.labels import Names
from fastctc._ops.transducer.arguments import LossOptions
from fastctc._primitives import frame_mask
from fastctc._primitives.cells import Transcripts
from fastctc._primitives.lattice import CtcLabels
from fastctc._primitives.tokens import add_weights
from fastctc._torch.devices import check_lengths, debugging
from fastctc.backends.base import SHAPES_ONLY, Backend


class Samples(NamedTuple):
    transcripts: Transcripts  # in which a masked sample has no cells
    is_valid: Tensor  # bool (B,). Any other sample's bad values have been replaced.
    weight: Tensor | None
    normalizer: Tensor | None


def read_samples(
    backend: Backend,
    like: Tensor,
    shape: tuple[int, int, int, int],
    given: CtcLabels,
    names: Names,
) -> Samples:
    """On the device of `like`. `shape` is `(B, T, U + 1, K)`, for K tokens. Bad values on the host
    raise an error."""
    _, time, states, tokens = shape
    moved = labels_on(like.device, given, names.lengths)
    targets, input_lengths, target_lengths, weight, normalizer = moved
    frames = input_lengths.clamp(0, time)
    sizes = target_lengths.clamp(0, states - 1).clamp(max=targets.shape[1])
    is_valid = (frames == input_lengths) & (sizes == target_lengths)
    frames = frames.where(is_valid, time)
    if weight is not None:
        is_masked = weight == 0
        frames = frames.masked_fill(is_masked, 0)
        sizes = sizes.masked_fill(is_masked, 0)

    padded = F.pad(targets, (0, 1))
    padded = F.pad(padded, (0, states - padded.shape[1]))  # which may also cut them
    labels = padded.clamp(0, tokens - 1)
    is_valid &= ~((labels != padded) & frame_mask(sizes, states)).any(1)

    has_values = backend is not SHAPES_ONLY
    if has_values and not (like.is_cpu and bool(is_valid.all())):
        _check_values(given, like, shape, names)
    transcripts = Transcripts(frames.int(), sizes.int(), labels.int().contiguous())
    return Samples(transcripts, is_valid, weight, normalizer)


def reduce_losses(nll: Tensor, samples: Samples, options: LossOptions) -> tuple[Tensor, Tensor]:
    """The loss, and its derivative by each `nll`. That is zero for a sample that is masked or
    dropped, and otherwise NaN for one whose loss is not finite."""
    nll = nll.where(samples.is_valid, nan)
    scale = torch.ones_like(nll) if samples.weight is None else samples.weight
    divisor = samples.normalizer
    if divisor is None and options.reduction == "mean":
        divisor = add_weights(scale.abs())
    if divisor is not None:
        scale = (scale / divisor).masked_fill((scale == 0) | (divisor == 0), 0)
    if options.zero_infinity:
        scale = scale.masked_fill(nll == inf, 0)

    is_left_out = scale == 0
    losses = (scale * nll).masked_fill(is_left_out, 0)
    loss = losses if options.reduction == "none" else losses.sum()
    return loss, scale.where(nll.isfinite() | is_left_out, nan)


def with_gradient(
    transcripts: Transcripts, scale: Tensor, upstream: Tensor
) -> tuple[Transcripts, Tensor]:
    """For backward: the cells of the samples that get a gradient, and each sample's factor."""
    frames, sizes, labels = transcripts
    frames = frames.masked_fill((scale == 0) | (upstream == 0), 0)
    live = Transcripts(frames.contiguous(), sizes.contiguous(), labels.contiguous())
    return live, (scale * upstream).contiguous()


def _check_values(
    labels: CtcLabels, like: Tensor, shape: tuple[int, int, int, int], names: Names
) -> None:
    batch, time, states, tokens = shape
    check_values(labels, like, (batch, time, tokens), names)
    if labels.target_lengths.is_cpu or like.is_cpu or debugging():
        bound_name = f"one less than the {states} states of {names.states}"
        check_lengths("target_lengths", labels.target_lengths.tolist(), states - 1, bound_name)
