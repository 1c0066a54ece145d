"""The arguments of a call of a library's `forward`, for a swap that takes its place."""

import inspect
from collections.abc import Callable, Mapping, Sequence
from inspect import Parameter
from typing import Any

from torch import Tensor

_VARIADIC = (Parameter.VAR_POSITIONAL, Parameter.VAR_KEYWORD)


def is_absent(value: object) -> bool:
    """WeNet passes an empty tensor where others pass None."""
    return value is None or (type(value) is Tensor and value.numel() == 0)


class Signature:
    """What torch.compile can follow of `inspect.Signature`, without `self`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        _, *parameters = inspect.signature(forward).parameters.values()
        named = [each for each in parameters if each.kind not in _VARIADIC]
        self.names = tuple(each.name for each in named)
        self._positional = tuple(each.name for each in named if each.kind != each.KEYWORD_ONLY)
        self._required = tuple(each.name for each in named if each.default is each.empty)
        self._takes_any_keyword = any(each.kind == each.VAR_KEYWORD for each in parameters)

    def by_name(self, args: Sequence[Any], kwargs: Mapping[str, Any]) -> dict[str, Any]:
        return {**dict(zip(self._positional, args, strict=False)), **kwargs}

    def why_unusual(
        self, args: Sequence[Any], kwargs: Mapping[str, Any], mask_name: str | None
    ) -> str | None:
        """None if the call has only its input and its mask, and no cache or the like."""
        given = self.by_name(args, kwargs)
        has_named_all = len(given) == len(args) + len(kwargs)
        if not (has_named_all and self._accepts(given) and self.names[0] in given):
            return "its arguments did not fit its forward"
        for name, value in given.items():
            if name not in (self.names[0], mask_name) and not is_absent(value):
                return f"it was given {name}"
        return None

    def _accepts(self, given: Mapping[str, Any]) -> bool:
        if not all(name in given for name in self._required):
            return False
        return self._takes_any_keyword or all(name in self.names for name in given)
