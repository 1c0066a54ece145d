"""Brings every form of the CTC ops' labels into one, checking types and shapes on the way."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastctc._core import checks
from fastctc._core.checks import MAX_CLASSES, MAX_FRAMES
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments
from fastctc._primitives.lattice import CtcLabels, CtcOptions
from fastctc._torch.devices import is_capturing
from fastctc._torch.watchers import is_readable

Lengths: TypeAlias = Tensor | Sequence[int] | int

MAX_TARGET_LENGTH = 65_535


class Names(NamedTuple):
    """What errors speak of."""

    frames: str  # the argument that has the frames
    classes: str  # the one that has the classes
    if_transposed: str  # a hint for a call that seems to have swapped B and T
    lengths: str = "input_lengths"  # the argument that has each sample's frames
    states: str = ""  # in a transducer, the one that has the U + 1 states


def as_labels(
    like: Tensor,
    shape: tuple[int, ...],
    names: Names,
    targets: Tensor,
    input_lengths: Lengths | None,
    target_lengths: Lengths | None,
    blank: int,
    reduction: str,
    zero_infinity: bool,
    sample_weight: Tensor | None,
    normalizer: Tensor | float | None,
) -> tuple[CtcLabels, CtcOptions]:
    """For logits of `shape`, which is `(B, T, V)`, and of the dtype of `like`."""
    batch, time, classes = shape
    blank = checks.as_integer("blank", blank)
    reduction = checks.as_reduction(reduction)
    if time > MAX_FRAMES:
        raise ValueError(f"{names.frames} has {time} frames, above the limit of {MAX_FRAMES}")
    if classes > MAX_CLASSES:
        raise ValueError(f"{names.classes} has {classes} classes, above the limit of {MAX_CLASSES}")
    if not 0 <= blank < classes:
        raise ValueError(f"blank is {blank}, but {names.classes} has {classes} classes")

    input_lengths = _as_lengths(names.lengths, input_lengths, batch, time, names)
    target_lengths = _as_lengths("target_lengths", target_lengths, batch, time, names)
    targets_shape = checks.require_tensor("targets", targets).shape
    is_padded = len(targets_shape) == 2 and targets_shape[0] == batch
    if not is_padded and len(targets_shape) != 1:
        raise ValueError(
            f"targets must be padded, of shape ({batch}, S), or concatenated, with one dimension, "
            f"not of shape {tuple(targets_shape)}"
        )
    if targets.dtype is not torch.int64:
        targets = targets.long()
    if sample_weight is not None:
        sample_weight = _as_sample_weight(sample_weight, batch, like)
    divisor = checks.as_normalizer(normalizer, reduction, like)

    longest = _longest_target(targets_shape, target_lengths)
    options = CtcOptions(blank, longest, reduction, checks.as_flag("zero_infinity", zero_infinity))
    return CtcLabels(targets, input_lengths, target_lengths, sample_weight, divisor), options


def example_labels(make: Maker, batch: int, time: int, classes: int, longest: int) -> Arguments:
    return dict(
        targets=make.labels(classes, batch, longest),
        input_lengths=make.lengths(batch, time),
        target_lengths=make.lengths(batch, longest),
    )


def _as_lengths(name: str, value: object, batch: int, time: int, names: Names) -> Tensor:
    # The usual form needs no conversion, and a tiny call is faster for seeing that at once.
    if (
        type(value) is Tensor
        and value.dtype is torch.int64
        and value.layout is torch.strided
        and not value.is_nested
        and value.shape == (batch,)
    ):
        return value
    lengths = checks.as_lengths(name, value)
    count = lengths.numel()
    if count != batch:
        hint = f": {names.if_transposed}" if count == time else ""
        raise ValueError(
            f"{name} has {count} entries, but {names.frames} has a batch of {batch}{hint}"
        )
    return lengths.reshape(batch)


def _as_sample_weight(value: object, batch: int, like: Tensor) -> Tensor:
    weight = checks.as_constant("sample_weight", value, like)
    if weight.dim() > 1 or weight.numel() != batch:
        raise ValueError(f"sample_weight must have shape ({batch},), not {tuple(weight.shape)}")
    return weight.reshape(batch)


def _longest_target(targets_shape: torch.Size, lengths: Tensor) -> int:
    """Its length where that is cheap to know, and otherwise what the shape allows."""
    room = targets_shape[-1]
    if lengths.is_cpu:
        can_read = is_readable(lengths)
    else:
        # Concatenated targets' shape says so little that their lengths are worth a wait.
        is_worth_a_wait = len(targets_shape) == 1 and lengths.is_cuda
        can_read = is_worth_a_wait and is_readable(lengths) and not is_capturing(lengths.device)
    if can_read:
        longest: int = max([0, *lengths.tolist()])
        return min(longest, room, MAX_TARGET_LENGTH)
    # Dynamo makes min() symbolic by itself, and in torch 2.11 cannot trace sym_min of two ints.
    if isinstance(room, torch.SymInt):
        return torch.sym_min(room, MAX_TARGET_LENGTH)
    return min(room, MAX_TARGET_LENGTH)
