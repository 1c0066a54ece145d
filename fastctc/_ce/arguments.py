"""Brings the arguments of the cross-entropy ops into one form, checking types and shapes."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._arguments import MAX_CLASSES, as_constant, as_integer, as_number, require_tensor
from fastctc.backends.heads import TokenOptions


class Tokens(NamedTuple):
    """On any device. The first three have the target's shape."""

    target: Tensor  # int64
    mask: Tensor | None  # bool
    token_weight: Tensor | None  # real
    class_weight: Tensor | None  # real (V,)
    ignore_index: int


def as_tokens(
    target: object,
    weight: object,
    ignore_index: object,
    token_weight: object,
    mask: object,
    like: Tensor,
    classes: int | None,
) -> Tokens:
    labels = require_tensor("target", target)
    if labels.is_floating_point() or labels.is_complex() or labels.dtype == torch.bool:
        raise TypeError(f"target must hold class indices as integers, not {labels.dtype}")
    ignored = -100 if ignore_index is None else as_integer("ignore_index", ignore_index)
    if not -(1 << 63) <= ignored < 1 << 63:
        raise ValueError(f"ignore_index is {ignored}, which does not fit in int64")
    weights = as_weights(weight, token_weight, mask, labels.shape, like, classes)
    return Tokens(labels.long(), *weights, ignored)


def as_weights(
    weight: object,
    token_weight: object,
    mask: object,
    shape: Sequence[int],
    like: Tensor,
    classes: int | None,
) -> tuple[Tensor | None, Tensor | None, Tensor | None]:
    """The mask, the token weights and the class weights."""
    counts = None if mask is None else require_tensor("mask", mask).bool()
    by_token = None if token_weight is None else as_constant("token_weight", token_weight, like)
    for name, value in (("mask", counts), ("token_weight", by_token)):
        if value is not None and value.shape != shape:
            raise ValueError(
                f"{name} must have an entry a token, shape {tuple(shape)}, not {tuple(value.shape)}"
            )
    by_class = None if weight is None else as_constant("weight", weight, like)
    if by_class is not None and (
        by_class.dim() != 1 or by_class.shape[0] != (classes or by_class.shape[0] or 1)
    ):
        hint = ": per-token weights go in token_weight" if by_class.shape == shape else ""
        raise ValueError(
            f"weight must have an entry a class, shape ({classes or 'V'},), not "
            f"{tuple(by_class.shape)}{hint}"
        )
    return counts, by_token, by_class


def as_options(logit_scale: Any, softcap: Any, label_smoothing: Any, z_loss: Any) -> TokenOptions:
    options = TokenOptions(
        as_number("logit_scale", logit_scale),
        0.0 if softcap is None else as_number("softcap", softcap),
        as_number("label_smoothing", label_smoothing),
        as_number("z_loss", z_loss),
    )
    if softcap is not None and options.softcap < 1e-30:  # float32 would make it zero
        raise ValueError(f"softcap must be positive, or None for no cap, not {softcap}")
    if not 0 <= options.smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if options.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, but is {z_loss}")
    return options


def class_dimension(input: Tensor, dim: object) -> int:
    """`dim`, counted from the front. Unbatched input has only its classes, as in torch."""
    index, count = as_integer("dim", dim), input.dim()
    if count == 0:
        raise ValueError("input must have a class dimension, but has shape ()")
    index = 0 if count == 1 and index == 1 else index
    if not -count <= index < count:
        raise ValueError(f"dim is {index}, but input has shape {tuple(input.shape)}")
    if not 0 < input.shape[index] <= MAX_CLASSES:
        raise ValueError(
            f"input must have between 1 and {MAX_CLASSES} classes, but has shape "
            f"{tuple(input.shape)} with dim={index}"
        )
    return index % count


def token_shape(input: Tensor, dim: int) -> tuple[int, ...]:
    return (*input.shape[:dim], *input.shape[dim + 1 :])


def check_target_shape(input: Tensor, target: Tensor, dim: int) -> None:
    wanted = token_shape(input, dim)
    if target.shape == wanted or (input.dim() == 1 and target.shape == (1,)):
        return
    hint = ": if the classes come last, pass dim=-1" if dim != input.dim() - 1 else ""
    raise ValueError(
        f"target must have shape {wanted}, for input of shape {tuple(input.shape)} with its "
        f"classes in dimension {dim}, not {tuple(target.shape)}{hint}"
    )


def as_rows(input: Tensor, dim: int) -> Tensor:
    """`(B, T, V)`, with the tokens in order. It is a view, unless more than two dimensions of
    tokens have strides that do not merge."""
    x = input if dim == input.dim() - 1 else input.movedim(dim, -1)
    if x.dim() <= 3:
        return x if x.dim() == 3 else x.unsqueeze(0) if x.dim() == 2 else x[None, None]
    split = dim if 0 < dim < x.dim() - 1 else 1
    return x.reshape(math.prod(x.shape[:split]), math.prod(x.shape[split:-1]), x.shape[-1])
