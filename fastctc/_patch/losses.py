"""torch's loss functions on our ops, where those give the same."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from fastctc._patch.swap import why_declined


def _cross_entropy(
    input: Any,
    target: Any,
    weight: Any = None,
    size_average: Any = None,
    ignore_index: int = -100,
    reduce: Any = None,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
) -> Any:
    """Why it declines, or else the op, its arguments and its options."""
    if reason := why_declined(input, target, weight):
        return reason
    if target.dtype != torch.int64:
        return "its targets were not int64 class indices"
    if size_average is not None or reduce is not None or getattr(weight, "requires_grad", False):
        return "it was given size_average, reduce, or class weights that are trained"
    options = dict(ignore_index=ignore_index, reduction=reduction, label_smoothing=label_smoothing)
    return fastctc.cross_entropy, (input, target, weight), options


def _ctc_loss(
    log_probs: Any,
    targets: Any,
    input_lengths: Any,
    target_lengths: Any,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
) -> Any:
    arguments = (log_probs, targets, input_lengths, target_lengths, blank, reduction, zero_infinity)
    return why_declined(log_probs, targets) or (fastctc.ctc_loss, arguments, {})


TORCHS = (F.cross_entropy, F.ctc_loss)


def as_torch_returns(loss: Tensor, x: Tensor) -> Tensor:
    return loss if torch.is_autocast_enabled(x.device.type) else loss.to(x.dtype)


def attempt(
    func: Any, args: Sequence[Any], kwargs: Any, divisor: Tensor | None = None, **more: Any
) -> Tensor | str:
    """`func(*args, **kwargs)` with `more` options for our op, or why it declines. A `divisor` is
    that of a cross-entropy's mean."""
    call = (_cross_entropy if func is F.cross_entropy else _ctc_loss)(*args, **kwargs)
    if isinstance(call, str):
        return call
    op, arguments, options = call
    if divisor is not None and options.get("reduction") == "mean":
        more["normalizer"] = divisor.to(arguments[0].device)
    loss: Tensor = op(*arguments, **options | more)
    return as_torch_returns(loss, arguments[0]) if func is F.cross_entropy else loss


def run(func: Any, args: Sequence[Any], kwargs: Any) -> Any:
    loss = attempt(func, args, kwargs)
    return func(*args, **kwargs) if isinstance(loss, str) else loss
