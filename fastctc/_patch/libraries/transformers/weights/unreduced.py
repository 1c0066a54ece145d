"""Weighted losses that somebody else's code is about to turn into a mean.

That code divides their sum by a number of tokens. Where it does, the divisor is replaced by the
total weight. If the trainer gets a loss that is still of this class, it was reduced in another way.
"""

from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core import watching
from fastctc._core.watching import never_compiled, tree_map_only
from fastctc._patch.libraries.transformers.weights.share import Share

_DIVISIONS = {"div", "div_", "divide", "true_divide", "__truediv__", "__itruediv__", "__idiv__"}
_PRODUCTS = {"mul", "__mul__", "__rmul__"}
_ABOUT_THE_TENSOR = {"__get__", "__set__", "register_hook", "retain_grad", "backward", "grad"}


class Part(NamedTuple):
    """The weighted losses from one call of an op."""

    sum: Tensor
    magnitude: Tensor  # the sum of their sizes, which bounds the rounding of that
    tokens: Tensor  # how many count
    total: Tensor  # of the weights' sizes
    shift: Tensor


class Pending(NamedTuple):
    """What a tensor has been made from. Code may add up the losses of several chunks."""

    parts: dict[object, Part]  # each under a key of its own, so that none counts twice
    share: Share
    items: object  # the trainer's number of tokens, if the code has that
    # Whether the trainer multiplies by its ranks, even after a division by the batch's own count.
    always_scaled: bool

    def times(self, factor: float) -> "Pending":
        parts = {
            key: part._replace(sum=part.sum * factor, magnitude=part.magnitude * abs(factor))
            for key, part in self.parts.items()
        }
        return self._replace(parts=parts)

    def divisor_for(self, numerator: Tensor, denominator: object) -> Tensor | None:
        """What to divide by instead, if this division takes the mean of all the parts."""
        if numerator.numel() != 1 or not isinstance(denominator, Tensor | int | float):
            return None
        all_of = Part(*map(torch.stack, zip(*self.parts.values(), strict=True)))
        by_items = self.items is not None and _is_count(denominator, self.items)
        if not by_items and not _is_count(denominator, all_of.tokens.sum()):
            return None
        rounding = max(1e-4, 2 * torch.finfo(numerator.dtype).eps)
        error = (numerator.detach().to(all_of.sum).sum() - all_of.sum.sum()).abs()
        if error > rounding * all_of.magnitude.sum():  # a loss that is NaN stays the user's
            return None
        items = self.items if by_items or self.always_scaled else None
        divisor = self.share.divisor(all_of.total.sum(), all_of.shift.min(), items)
        return divisor.to(numerator.device)


def _is_count(found: object, wanted: object) -> bool:
    """Code often clamps a count to 1, or adds a little to it."""
    first, second = (torch.as_tensor(each).detach().float().cpu() for each in (found, wanted))
    if first.numel() != 1:
        return False
    return torch.allclose(first.clamp(min=1), second.flatten()[:1].clamp(min=1), rtol=1e-4)


class Unreduced(Tensor):
    pending: Pending

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ABOUT_THE_TENSOR:
            with watching.no_subclass_functions():
                return func(*args, **kwargs or {})

        sources: list[Pending] = []

        def unwrap(losses: "Unreduced") -> Tensor:
            if "pending" in vars(losses):
                sources.append(losses.pending)
            return losses.as_subclass(Tensor)

        args, kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
        if not sources:
            return func(*args, **kwargs)
        parts = {key: part for source in sources for key, part in source.parts.items()}
        return _follow(sources[0]._replace(parts=parts), name, func, args, kwargs)


def _follow(pending: Pending, name: str, func: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    if name in _DIVISIONS and len(args) == 2:
        divisor = pending.divisor_for(*args)
        if divisor is not None:
            return pending.share.applied(func(args[0], divisor, **kwargs))
    result = func(*args, **kwargs)
    if name == "mean" and result.numel() == 1:
        count = args[0].numel()
        divisor = pending.divisor_for(result * count, count)
        if divisor is not None:
            return pending.share.applied(result * (count / divisor).to(result))
    if name in _PRODUCTS and isinstance(args[-1], int | float):
        pending = pending.times(args[-1])
    return tree_map_only(Tensor, lambda each: _unreduced(each, pending), result)


def _unreduced(values: Tensor, pending: Pending) -> Tensor:
    if type(values) is not Tensor or not values.is_floating_point():
        return values
    result = values.as_subclass(Unreduced)
    result.pending = pending
    return result


def part_of(losses: Tensor, count: Tensor, total: Tensor, shift: Tensor) -> Part:
    values = losses.detach().float()
    others = (each.to(values.device) for each in (count, total.float(), shift))
    return Part(values.sum(), values.abs().sum(), *others)


def awaiting_mean(
    values: Tensor, part: Part, share: Share, items: object, *, always_scaled: bool
) -> Tensor:
    """`values`, from which the caller will get this part's sum, to divide it by a count."""
    return _unreduced(values, Pending({object(): part}, share, items, always_scaled))
