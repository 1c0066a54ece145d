"""torch's loss functions on our ops, where those give the same."""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from fastctc._core.op import Arguments
from fastctc._patch.swap.checks import why_not_plain_call

TORCHS = (F.cross_entropy, F.ctc_loss)


class Targets(Tensor):
    """Labels whose own class runs the loss that they are given to, whatever its logits are."""


class Call(NamedTuple):
    """A call of one of torch's losses, in the terms of our op."""

    op: Callable[..., Tensor]
    arguments: tuple[Any, ...]  # the scores, and then the labels
    options: Arguments

    def run(self, **more: object) -> Tensor:
        loss = self.op(*self.arguments, **self.options | more)
        if self.op is fastctc.ctc_loss:
            return loss
        return as_torch_returns(loss, self.arguments[0])


def _cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    size_average: bool | None = None,
    ignore_index: int = -100,
    reduce: bool | None = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Call | str:
    is_deprecated = size_average is not None or reduce is not None
    if reason := why_not_cross_entropy(input, target, weight, is_deprecated=is_deprecated):
        return reason
    return cross_entropy_call(input, target, weight, ignore_index, reduction, label_smoothing)


def why_not_cross_entropy(
    input: Tensor, target: Tensor, weight: Tensor | None, is_deprecated: bool = False
) -> str | None:
    if reason := why_not_plain_call(input, target, weight):
        return reason
    if target.dtype != torch.int64:
        return "its targets were not int64 class indices"
    if is_deprecated or getattr(weight, "requires_grad", False):
        return "it was given size_average, reduce, or class weights that are trained"
    return None


def cross_entropy_call(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None,
    ignore_index: int,
    reduction: str,
    label_smoothing: float,
) -> Call:
    options = dict(
        weight=weight,
        ignore_index=ignore_index,
        reduction=reduction,
        label_smoothing=label_smoothing,
    )
    return Call(fastctc.cross_entropy, (input, target), options)


def _ctc_loss(
    log_probs: Tensor,
    targets: Tensor,
    input_lengths: Tensor | Sequence[int],
    target_lengths: Tensor | Sequence[int],
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Call | str:
    if reason := why_not_plain_call(log_probs, targets):
        return reason
    arguments = (log_probs, targets, input_lengths, target_lengths)
    return ctc_loss_call(arguments, blank, reduction, zero_infinity)


def ctc_loss_call(
    arguments: tuple[Any, ...], blank: int, reduction: str, zero_infinity: bool
) -> Call:
    # A patched model keeps torch's gradient, whatever came before the loss.
    options = dict(blank=blank, reduction=reduction, zero_infinity=zero_infinity, exact_grad=False)
    return Call(fastctc.ctc_loss, arguments, options)


def as_torch_returns(loss: Tensor, logits: Tensor) -> Tensor:
    """Our loss is in float32. torch's has the dtype of the logits, except under autocast."""
    return loss if torch.is_autocast_enabled(logits.device.type) else loss.to(logits.dtype)


def translate(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Arguments) -> Call | str:
    """`func(*args, **kwargs)` for our op, or why that declines."""
    if func is F.cross_entropy:
        return _cross_entropy(*args, **kwargs)
    return _ctc_loss(*args, **kwargs)


def run(func: Callable[..., Tensor], args: Sequence[Any], kwargs: Arguments) -> Tensor:
    """`func(*args, **kwargs)`, on our op unless that declines."""
    call = translate(func, args, kwargs)
    return func(*args, **kwargs) if isinstance(call, str) else call.run()
