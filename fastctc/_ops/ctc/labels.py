"""Brings every form of the CTC ops' labels into one, checking types and shapes on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastctc._core import checks
from fastctc._core.checks import MAX_CLASSES, MAX_FRAMES, as_flag, as_normalizer, as_reduction
from fastctc._core.examples import Maker
from fastctc._core.internals import is_readable
from fastctc._primitives.lattice import CtcLabels, CtcOptions
from fastctc._torch.devices import is_capturing

Lengths: TypeAlias = Tensor | Sequence[int] | int

MAX_TARGET_LENGTH = 65_535


class Names(NamedTuple):
    """The arguments that errors speak of."""

    frames: str
    classes: str
    if_transposed: str  # the hint


def as_labels(x: Tensor, shape: Any, names: Names, given: Any, options: Any) -> Any:
    """`CtcLabels` and `CtcOptions` from what was given, for `(B, T, V)` logits like `x`."""
    targets, input_lengths, target_lengths, weight, normalizer = given
    (batch, time, width), (blank, reduction, zero) = shape, options
    blank, reduction = checks.as_integer("blank", blank), as_reduction(reduction)
    if time > MAX_FRAMES:
        raise ValueError(f"{names.frames} has {time} frames, above the limit of {MAX_FRAMES}")
    if width > MAX_CLASSES:
        raise ValueError(f"{names.classes} has {width} classes, above the limit of {MAX_CLASSES}")
    if not 0 <= blank < width:
        raise ValueError(f"blank is {blank}, but {names.classes} has {width} classes")

    frames = _as_lengths("input_lengths", input_lengths, batch, time, names)
    sizes = _as_lengths("target_lengths", target_lengths, batch, time, names)
    room = checks.require_tensor("targets", targets).shape
    if len(room) != 1 and (len(room) != 2 or room[0] != batch):
        raise ValueError(
            f"targets must be padded, of shape ({batch}, S), or concatenated, with one dimension, "
            f"not of shape {tuple(room)}"
        )
    labels = targets if targets.dtype is torch.int64 else targets.long()

    if weight is not None:
        weight = checks.as_constant("sample_weight", weight, x)
        if weight.dim() > 1 or weight.numel() != batch:
            raise ValueError(f"sample_weight must have shape ({batch},), not {tuple(weight.shape)}")
        weight = weight.reshape(batch)
    divisor = None if normalizer is None else as_normalizer(normalizer, reduction, x)
    options = CtcOptions(blank, _longest(room, sizes), reduction, as_flag("zero_infinity", zero))
    return CtcLabels(labels, frames, sizes, weight, divisor), options


def _as_lengths(name: str, value: Any, batch: int, time: int, names: Names) -> Any:
    usual = type(value) is Tensor and value.dtype is torch.int64 and value.layout is torch.strided
    if usual and not value.is_nested and value.shape == (batch,):
        return value
    lengths = checks.as_lengths(name, value)
    if (count := lengths.numel()) != batch:
        hint = f": {names.if_transposed}" if count == time else ""
        message = f"{name} has {count} entries, but {names.frames} has a batch of {batch}{hint}"
        raise ValueError(message)
    return lengths.reshape(batch)


def _longest(room: Any, sizes: Tensor) -> Any:
    """The longest target where it is cheap to know, else what targets of shape `room` allow."""
    # Concatenated targets' shape says so little that their lengths are worth a synchronisation.
    worth_it = sizes.is_cpu or (len(room) == 1 and sizes.is_cuda)
    if worth_it and is_readable(sizes) and (sizes.is_cpu or not is_capturing(sizes.device)):
        return min(max([0, *sizes.tolist()]), room[-1], MAX_TARGET_LENGTH)
    # Dynamo makes min() symbolic by itself, and in torch 2.11 cannot trace sym_min of two ints.
    least: Any = torch.sym_min if isinstance(room[-1], torch.SymInt) else min
    return least(room[-1], MAX_TARGET_LENGTH)


def example_labels(make: Maker, batch: int, time: int, classes: int, size: int) -> dict[str, Any]:
    targets, frames = make.labels(classes, batch, size), make.lengths(batch, time)
    return dict(targets=targets, input_lengths=frames, target_lengths=make.lengths(batch, size))
