"""Brings every argument form of `ctc_loss` into one, checking types and shapes on the way."""

from collections.abc import Sequence
from typing import Any, NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastctc._arguments import (
    MAX_CLASSES,
    MAX_FRAMES,
    as_constant,
    as_integer,
    as_lengths,
    require_floats,
    require_tensor,
)

Lengths: TypeAlias = Tensor | Sequence[int] | int

MAX_TARGET_LENGTH = 65_535


class Names(NamedTuple):
    """The arguments that errors speak of."""

    frames: str = "log_probs"
    classes: str = "log_probs"


LOG_PROBS = Names()


class Batch(NamedTuple):
    x: Tensor  # (B, T, V), a view
    targets: Tensor  # (B, S) or (S,), int64
    input_lengths: Tensor  # (B,), int64
    target_lengths: Tensor  # (B,), int64
    sample_weight: Tensor | None  # (B,)
    blank: int
    longest: int  # no valid target is longer


def canonical_batch(
    log_probs: object,
    targets: object,
    input_lengths: object,
    target_lengths: object,
    sample_weight: object,
    blank: object,
    batch_first: bool,
    names: Names = LOG_PROBS,
) -> Batch:
    x = batch_major(require_floats("log_probs", log_probs), batch_first)
    batch, time, width = x.shape
    if time > MAX_FRAMES:
        raise ValueError(f"{names.frames} has {time} frames, above the limit of {MAX_FRAMES}")
    if width > MAX_CLASSES:
        raise ValueError(f"{names.classes} has {width} classes, above the limit of {MAX_CLASSES}")
    blank = as_integer("blank", blank)
    if not 0 <= blank < width:
        raise ValueError(f"blank is {blank}, but {names.classes} has {width} classes")

    frames = _as_lengths("input_lengths", input_lengths, x, batch_first, names)
    sizes = _as_lengths("target_lengths", target_lengths, x, batch_first, names)
    labels = require_tensor("targets", targets)
    if labels.dim() != 1 and (labels.dim() != 2 or labels.shape[0] != batch):
        raise ValueError(
            f"targets must be padded, of shape ({batch}, S), or concatenated, with one dimension, "
            f"not of shape {tuple(labels.shape)}"
        )
    if labels.dtype != torch.int64:
        labels = labels.long()

    weight = None
    if sample_weight is not None:
        weight = as_constant("sample_weight", sample_weight, x)
        if weight.dim() > 1 or weight.numel() != batch:
            raise ValueError(f"sample_weight must have shape ({batch},), not {tuple(weight.shape)}")
        weight = weight.reshape(batch)
    return Batch(x, labels, frames, sizes, weight, blank, _longest(labels, sizes))


def batch_major(log_probs: Tensor, batch_first: bool) -> Tensor:
    if log_probs.dim() == 3:
        return log_probs if batch_first else log_probs.transpose(0, 1)
    if log_probs.dim() == 2:
        return log_probs.unsqueeze(0)
    layout = "(B, T, V)" if batch_first else "(T, B, V)"
    raise ValueError(f"log_probs must have shape {layout} or (T, V), not {tuple(log_probs.shape)}")


def _as_lengths(name: str, value: Any, x: Tensor, batch_first: bool, names: Names) -> Tensor:
    lengths = as_lengths(name, value)
    batch, time, _ = x.shape
    if lengths.numel() != batch:
        hint = (
            f"should batch_first be {not batch_first}?" if names is LOG_PROBS else "B comes first"
        )
        hint = f": {hint}" if lengths.numel() == time else ""
        raise ValueError(
            f"{name} has {lengths.numel()} entries, but {names.frames} has a batch of {batch}{hint}"
        )
    return lengths if lengths.dim() == 1 else lengths.reshape(batch)


def _longest(targets: Tensor, target_lengths: Tensor) -> int:
    """The longest target where it is cheap to know, else what the shape of `targets` allows."""
    room = targets.shape[-1]
    # Dynamo makes min() symbolic by itself, and in torch 2.11 cannot trace sym_min of two ints.
    bound: int = (torch.sym_min if isinstance(room, torch.SymInt) else min)(room, MAX_TARGET_LENGTH)
    if torch.compiler.is_compiling() or type(target_lengths) is not Tensor:
        return bound
    # Concatenated targets' shape says so little that their lengths are worth a synchronisation.
    if target_lengths.is_cpu or (
        targets.dim() == 1
        and target_lengths.is_cuda
        and not torch.cuda.is_current_stream_capturing()
    ):
        return min(max([0, *target_lengths.tolist()]), bound)
    return bound
