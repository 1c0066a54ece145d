"""Weighted losses that somebody else's code is about to turn into a mean.

That code divides their sum by a number of tokens. Where it does, the divisor is replaced by the
total weight. If the trainer gets a loss that is still of this class, it was reduced in another way.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core import watching
from fastctc._core.watching import never_compiled, tree_map_only
from fastctc._patch.share import Share

_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"}


class Mean(NamedTuple):
    """How to know the division that takes the mean, and what to divide by in its place."""

    losses: Tensor
    counts: list[Tensor]  # this batch's number of tokens, and the trainer's
    divisor: Tensor
    share: Share

    def is_taken_by(self, numerator: Tensor, denominator: object) -> bool:
        if numerator.numel() != 1 or not isinstance(denominator, Tensor | int | float):
            return False
        count = torch.as_tensor(denominator).flatten().float().cpu()
        if len(count) != 1 or not any(_is_count(count, each) for each in self.counts):
            return False
        rounding = max(1e-4, 2 * torch.finfo(self.losses.dtype).eps)
        losses = self.losses.float()
        error = (numerator.detach().to(losses).sum() - losses.sum()).abs()
        return not error > rounding * losses.abs().sum()  # a loss that is NaN stays the user's


def _is_count(found: Tensor, count: Tensor) -> bool:
    """Code often clamps a count to 1, or adds a little to it."""
    wanted = count.flatten()[:1].to(found).clamp(min=1)
    return torch.allclose(found.clamp(min=1), wanted, rtol=1e-4)


class Unreduced(Tensor):
    mean_to_take: Mean

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__", "register_hook", "retain_grad", "backward", "grad"):
            with watching.no_subclass_functions():
                return func(*args, **kwargs or {})

        means: list[Mean] = []

        def unwrap(losses: "Unreduced") -> Tensor:
            if hasattr(losses, "mean_to_take"):
                means.append(losses.mean_to_take)
            return losses.as_subclass(Tensor)

        plain_args, plain_kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
        if not means:
            return func(*plain_args, **plain_kwargs)
        mean = means[0]
        if name in _DIVISIONS and len(args) == 2 and mean.is_taken_by(*plain_args):
            mean.share.applied = True
            return func(plain_args[0], mean.divisor.to(plain_args[0].device), **plain_kwargs)
        result = func(*plain_args, **plain_kwargs)
        if name == "mean" and result.numel() == 1:
            count = plain_args[0].numel()
            if mean.is_taken_by(result * count, count):
                mean.share.applied = True
                return result * (count / mean.divisor).to(result)
        return tree_map_only(Tensor, lambda each: unreduced(each, mean), result)


def unreduced(losses: Tensor, mean: Mean) -> Tensor:
    if type(losses) is not Tensor or not losses.is_floating_point():
        return losses
    result = losses.as_subclass(Unreduced)
    result.mean_to_take = mean
    return result


def awaiting_mean(
    values: Tensor, losses: Tensor, count: Tensor, items: object, divisor: Tensor, share: Share
) -> Tensor:
    """`values`, from which the caller will get the sum of `losses`, to divide it by their `count`
    or by the trainer's `items`."""
    counts = [count] if items is None else [count, torch.as_tensor(items)]
    return unreduced(values, Mean(losses.detach(), counts, divisor, share))
