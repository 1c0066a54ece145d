"""The cross-entropy ops' targets, masks, weights and options: their one form, and their checks."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core import checks
from fastctc._core.checks import as_constant, as_int64, as_number, require_tensor
from fastctc._primitives.tokens import TokenOptions, Tokens
from fastctc._torch.devices import debugging, to_device


class Weights(NamedTuple):
    """The fields of `Tokens` other than the target."""

    mask: Tensor | None
    token_weight: Tensor | None
    weight: Tensor | None


def as_tokens(
    target: Tensor,
    weight: Tensor | None,
    token_weight: Tensor | None,
    mask: Tensor | None,
    like: Tensor,
    classes: int | None,
) -> Tokens:
    """The weights get the dtype of the loss of `like`. `classes` is None where it is not known."""
    if target.dtype is not torch.int64:
        target = as_int64("target", target, "class indices as integers")
    if weight is None and token_weight is None and mask is None:
        return Tokens(target, None, None, None)
    return Tokens(target, *as_weights(weight, token_weight, mask, target.shape, like, classes))


def as_weights(
    weight: Tensor | None,
    token_weight: Tensor | None,
    mask: Tensor | None,
    shape: tuple[int, ...],
    like: Tensor,
    classes: int | None,
) -> Weights:
    """`shape` is that of the tokens."""
    if mask is not None:
        mask = require_tensor("mask", mask).bool()
    if token_weight is not None:
        token_weight = as_constant("token_weight", token_weight, like)
    for name, value in (("mask", mask), ("token_weight", token_weight)):
        if value is not None and value.shape != shape:
            raise ValueError(
                f"{name} must have an entry a token, shape {tuple(shape)}, not {tuple(value.shape)}"
            )
    if weight is not None:
        weight = as_constant("weight", weight, like)
        if weight.shape != (classes or weight.numel() or 1,):
            hint = ": per-token weights go in token_weight" if weight.shape == shape else ""
            raise ValueError(
                f"weight must have an entry a class, shape ({classes or 'V'},), not "
                f"{tuple(weight.shape)}{hint}"
            )
    return Weights(mask, token_weight, weight)


def as_ignore_index(value: int | None) -> int:
    return -100 if value is None else checks.as_label("ignore_index", value)


def as_token_options(
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
    prefix: str = "",
) -> TokenOptions:
    """`prefix` is that of the first two arguments' names."""
    options = TokenOptions(
        scale=as_number(f"{prefix}logit_scale", logit_scale),
        softcap=0.0 if softcap is None else as_number(f"{prefix}softcap", softcap),
        smoothing=as_number("label_smoothing", label_smoothing),
        z_loss=as_number("z_loss", z_loss),
    )
    if softcap is not None and options.softcap < 1e-30:  # float32 would make it zero
        raise ValueError(f"{prefix}softcap must be positive, or None for no cap, not {softcap}")
    if not 0 <= options.smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if options.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, but is {z_loss}")
    return options


def as_temperature(value: float, *logits: TokenOptions) -> float:
    """One with which the options of these logits stay within float32."""
    temperature = as_number("temperature", value)
    if temperature <= 0:
        raise ValueError(f"temperature must be positive, not {value}")
    for options in logits:
        scale, softcap, _, _ = tempered(options, temperature)
        as_token_options(scale, softcap if options.softcap else None, 0.0, 0.0)
    return temperature


def tempered(options: TokenOptions, temperature: float) -> TokenOptions:
    """Dividing capped logits is the same as dividing both the scale and the cap."""
    scale, softcap, smoothing, z_loss = options
    return TokenOptions(scale / temperature, softcap / temperature, smoothing, z_loss)


def token_shape(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    """That of logits, without their class dimension."""
    sizes = tuple(shape)
    return sizes[:dim] + sizes[dim + 1 :]


def flat_on(device: torch.device, tokens: Tokens) -> Tokens:
    """With one dimension, contiguous, and on `device`."""
    target, mask, token_weight, weight = tokens
    is_bare = mask is None and token_weight is None and weight is None
    if is_bare and target.device == device and target.dim() == 1 and target.is_contiguous():
        return tokens
    flat = []
    for name, tensor in zip(Tokens._fields, tokens, strict=True):
        if tensor is not None:
            tensor = to_device(name, tensor, device)
            if tensor.dim() != 1:
                tensor = tensor.view(-1)
        flat.append(tensor)
    return Tokens._make(flat)


def check_labels(
    tokens: Tokens, ignore_index: int, classes: int, owner: str, hint: str = ""
) -> None:
    """Gives the error for labels that are on the host. Safety does not rest on it: every backend
    gives NaN for a label that is out of range, and never uses it as an index.

    `owner` is the argument that the number of classes comes from.
    """
    by_token = (tokens.target, tokens.mask, tokens.token_weight)
    if not all(tensor is None or tensor.is_cpu for tensor in by_token):
        if not debugging():
            return
        tokens = Tokens._make(None if tensor is None else tensor.cpu() for tensor in tokens)
    is_outside = (tokens.target < 0) | (tokens.target >= classes)
    is_bad = is_outside & tokens.counting(ignore_index)
    if not is_bad.any():
        return
    index = tuple(is_bad.nonzero()[0].tolist())
    place = f" at index {index[0] if len(index) == 1 else index}" if index else ""
    raise ValueError(
        f"target is {int(tokens.target[index])}{place}, but {owner} has classes 0 to "
        f"{classes - 1} and ignore_index is {ignore_index}{hint}"
    )
