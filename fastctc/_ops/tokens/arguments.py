"""The cross-entropy ops' targets, masks and weights: their one form, and their checks."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._core import checks
from fastctc._core.checks import as_constant, as_int64, as_number, require_tensor
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenOptions, Tokens, TokenStats, stats_of
from fastctc._torch.devices import debugging, to_device


def as_tokens(
    target: Tensor, weight: Any, token_weight: Any, mask: Any, like: Tensor, classes: int | None
) -> Tokens:
    if target.dtype is not torch.int64:
        target = as_int64("target", target, "class indices as integers")
    if weight is None and token_weight is None and mask is None:
        return Tokens(target, None, None, None)
    return Tokens(target, *as_weights(weight, token_weight, mask, target.shape, like, classes))


def as_ignore_index(value: object) -> int:
    return -100 if value is None else checks.as_label("ignore_index", value)


def as_weights(
    weight: Any, token_weight: Any, mask: Any, shape: Any, like: Tensor, classes: int | None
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
    if by_class is not None and by_class.shape != (classes or by_class.numel() or 1,):
        hint = ": per-token weights go in token_weight" if by_class.shape == shape else ""
        raise ValueError(
            f"weight must have an entry a class, shape ({classes or 'V'},), not "
            f"{tuple(by_class.shape)}{hint}"
        )
    return counts, by_token, by_class


def as_options(logit_scale: Any, softcap: Any, label_smoothing: Any, z_loss: Any) -> TokenOptions:
    given = (logit_scale, 0.0 if softcap is None else softcap, label_smoothing, z_loss)
    names = ("logit_scale", "softcap", "label_smoothing", "z_loss")
    options = TokenOptions._make(map(as_number, names, given))
    if softcap is not None and options.softcap < 1e-30:  # float32 would make it zero
        raise ValueError(f"softcap must be positive, or None for no cap, not {softcap}")
    if not 0 <= options.smoothing <= 1:
        raise ValueError(f"label_smoothing must be between 0 and 1, not {label_smoothing}")
    if options.z_loss < 0:
        raise ValueError(f"z_loss must not be negative, but is {z_loss}")
    return options


@checks.remembered
def as_settings(ignore_index: Any, reduction: Any, *options: Any) -> tuple[TokenOptions, int, str]:
    return as_options(*options), as_ignore_index(ignore_index), checks.as_reduction(reduction)


def token_shape(shape: Sequence[int], dim: int) -> tuple[int, ...]:
    sizes = tuple(shape)
    return sizes[:dim] + sizes[dim + 1 :]


def flat_on(device: torch.device, tokens: Tokens) -> Tokens:
    """With one dimension, contiguous, and on `device`."""
    target, mask, token_weight, weight = tokens
    if mask is token_weight is weight is None and target.device == device and target.dim() == 1:
        return tokens if target.is_contiguous() else tokens._replace(target=target.contiguous())
    moved = map(to_device, Tokens._fields, tokens, [device] * len(tokens))
    return Tokens._make([x if x is None or x.dim() == 1 else x.view(-1) for x in moved])


def empty_stats(like: Tensor, *shape: int) -> TokenStats:
    real = result_dtype(like)
    dtypes = (real, real, torch.int64, real, real)
    return TokenStats._make([like.new_empty(shape, dtype=dtype) for dtype in dtypes])


def shaped(tensors: Any, shape: Sequence[int]) -> list[Tensor]:
    """These are not views, so that callers may change them."""
    return [x.resize_(shape) for x in tensors]


def plain_stats(z: Tensor, target: Tensor, counts: Tensor) -> TokenStats:
    """Of `(..., V)` logits, in plain PyTorch."""
    z = z.to(result_dtype(z)).where(counts[..., None], 0)
    found: Any = stats_of(z, target.where(counts, 0))
    return TokenStats._make([x.where(counts, 0 if x.is_floating_point() else -1) for x in found])


def check_labels(
    tokens: Tokens, ignore_index: int, classes: int, owner: str, hint: str = ""
) -> None:
    """Gives the error for labels that are on the host. Safety does not rest on it: every backend
    gives NaN for a label that is out of range, and never uses it as an index."""
    by_token = (tokens.target, tokens.mask, tokens.token_weight)
    if not all(value is None or value.is_cpu for value in by_token):
        if not debugging():
            return
        tokens = Tokens._make(value if value is None else value.cpu() for value in tokens)
    bad = ((tokens.target < 0) | (tokens.target >= classes)) & tokens.counting(ignore_index)
    if bad.any():
        where = bad.nonzero()[0].tolist()
        place = f" at index {where[0] if len(where) == 1 else tuple(where)}" if where else ""
        raise ValueError(
            f"target is {int(tokens.target[tuple(where)])}{place}, but {owner} has classes 0 to "
            f"{classes - 1} and ignore_index is {ignore_index}{hint}"
        )
