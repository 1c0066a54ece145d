"""What the cross-entropy ops do with the values of targets and weights, in torch's own ops."""

from typing import Any

import torch
from torch import Tensor

from fastctc._ce.arguments import Tokens
from fastctc._devices import debugging, refuse_meta, to_device
from fastctc.reference.tokens import counted

_NAMES = ("target", "mask", "token_weight", "weight")


def flat_on(device: torch.device, tokens: Tokens) -> Tokens:
    """With one dimension, contiguous, and on `device`."""
    fields: list[Any] = list(tokens)
    for i, name in enumerate(_NAMES):
        if fields[i] is not None and (moved := to_device(name, fields[i], device)) is not None:
            fields[i] = moved if moved.dim() == 1 else moved.view(-1)
    return Tokens._make(fields)


def refuse_meta_tokens(tokens: Tokens, normalizer: Tensor | None, x: Tensor) -> None:
    for name, value in zip((*_NAMES, "normalizer"), (*tokens[:4], normalizer), strict=True):
        refuse_meta(name, value, "input", x)


def counting(tokens: Tokens) -> Tensor:
    return counted(tokens.target, tokens.mask, tokens.token_weight, tokens.ignore_index)


def sum_of_weights(tokens: Tokens, counts: Tensor, dtype: torch.dtype) -> Tensor:
    """The total weight. A label that is out of range weighs as its nearest class."""
    weights = tokens.token_weight
    if tokens.class_weight is not None:
        by_class = tokens.class_weight.take(tokens.target.clamp(0, len(tokens.class_weight) - 1))
        weights = by_class if weights is None else weights * by_class
    return counts.sum().to(dtype) if weights is None else weights.where(counts, 0).sum()


def check_labels(tokens: Tokens, classes: int, owner: str, hint: str = "") -> None:
    """Gives the error for labels that are on the host. Safety does not rest on it: every backend
    gives NaN for a label that is out of range, and never uses it as an index."""
    if not all(value is None or value.is_cpu for value in tokens[:3]):
        if not debugging():
            return
        tokens = Tokens._make((*(t if t is None else t.cpu() for t in tokens[:3]), *tokens[3:]))
    bad = ((tokens.target < 0) | (tokens.target >= classes)) & counting(tokens)
    if bad.any():
        where = bad.nonzero()[0].tolist()
        place = f" at index {where[0] if len(where) == 1 else tuple(where)}" if where else ""
        raise ValueError(
            f"target is {int(tokens.target[tuple(where)])}{place}, but {owner} has classes 0 to "
            f"{classes - 1} and ignore_index is {tokens.ignore_index}{hint}"
        )


def divided(total: Tensor, divisor: Tensor | None) -> Tensor:
    """`total / divisor` in the memory of `total`, or zero where the divisor is."""
    if divisor is None:
        return total
    if divisor.is_cpu:  # where looking at it costs less than two more ops
        return total.div_(divisor) if divisor.item() else total.zero_()
    return total.div_(divisor).masked_fill_(divisor.logical_not(), 0)
