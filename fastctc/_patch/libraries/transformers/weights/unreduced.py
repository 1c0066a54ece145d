"""Weighted losses that somebody else's code is about to turn into a mean.

That code divides their sum by a number of tokens. Where it does, the divisor is replaced by the
total weight. If the trainer gets a loss that is still of this class, it was reduced in another way.
"""

from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._torch.compiler import never_compiled
from fastctc._torch.private import no_subclass_functions, tree_map_only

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
        by_field = zip(*self.parts.values(), strict=True)
        stacked = Part._make(map(torch.stack, by_field))
        by_items = self.items is not None and _is_count(denominator, self.items)
        if not by_items and not _is_count(denominator, stacked.tokens.sum()):
            return None
        rounding = max(1e-4, 2 * torch.finfo(numerator.dtype).eps)
        error = (numerator.detach().to(stacked.sum).sum() - stacked.sum.sum()).abs()
        if error > rounding * stacked.magnitude.sum():  # a loss that is NaN stays the user's
            return None
        items = self.items if by_items or self.always_scaled else None
        divisor = self.share.divisor(stacked.total.sum(), stacked.shift.min(), items)
        return divisor.to(numerator.device)


def _is_count(found: object, wanted: object) -> bool:
    """Code often clamps a count to 1, or adds a little to it."""
    count = _as_count(found)
    return count.numel() == 1 and torch.allclose(count, _as_count(wanted).flatten()[:1], rtol=1e-4)


def _as_count(value: object) -> Tensor:
    return torch.as_tensor(value).detach().float().cpu().clamp(min=1)


class Unreduced(Tensor):
    pending: Pending

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _ABOUT_THE_TENSOR:
            with no_subclass_functions():
                return func(*args, **kwargs or {})

        sources: list[Pending] = []

        def unwrap(losses: "Unreduced") -> Tensor:
            if "pending" in vars(losses):
                sources.append(losses.pending)
            return losses.as_subclass(Tensor)

        plain_args, plain_kwargs = tree_map_only(cls, unwrap, (args, kwargs or {}))
        if not sources:
            return func(*plain_args, **plain_kwargs)
        parts = {key: part for source in sources for key, part in source.parts.items()}
        return _follow(sources[0]._replace(parts=parts), name, func, plain_args, plain_kwargs)


def _follow(
    pending: Pending, name: str, func: Callable[..., Any], args: Sequence[Any], kwargs: Arguments
) -> Any:
    """Runs `func`. If it takes the mean, it gets another divisor and its result is plain."""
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
    return Part(
        sum=values.sum(),
        magnitude=values.abs().sum(),
        tokens=count.to(values.device),
        total=total.float().to(values.device),
        shift=shift.to(values.device),
    )


def awaiting_mean(
    values: Tensor, part: Part, share: Share, items: object, *, always_scaled: bool
) -> Tensor:
    """`values`, from which the caller will get this part's sum, to divide it by a count."""
    return _unreduced(values, Pending({object(): part}, share, items, always_scaled))
