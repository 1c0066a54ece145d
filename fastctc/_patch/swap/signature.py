"""The arguments of a call of a library's `forward`, for a swap that takes its place."""

import inspect
from collections.abc import Callable, Sequence
from typing import Any

from torch import Tensor


def is_absent(value: object) -> bool:
    return value is None or (type(value) is Tensor and value.numel() == 0)  # as WeNet has it


class Signature:
    """What torch.compile can follow of `inspect.Signature`, without `self`."""

    def __init__(self, forward: Callable[..., Any]) -> None:
        _, *parameters = inspect.signature(forward).parameters.values()
        named = [p for p in parameters if p.kind not in (p.VAR_POSITIONAL, p.VAR_KEYWORD)]
        self.names = tuple(p.name for p in named)
        self._positional = tuple(p.name for p in named if p.kind != p.KEYWORD_ONLY)
        self._required = tuple(p.name for p in named if p.default is p.empty)
        self._takes_any_keyword = any(p.kind == p.VAR_KEYWORD for p in parameters)

    def named(self, args: Sequence[Any], kwargs: dict[str, Any]) -> dict[str, Any]:
        """By their names; or none of them, if the library's own code would refuse the call."""
        given = dict(zip(self._positional, args, strict=False)) | kwargs
        fits = len(given) == len(args) + len(kwargs)
        fits = fits and all(name in given for name in self._required)
        fits = fits and (self._takes_any_keyword or all(name in self.names for name in kwargs))
        return given if fits else {}

    def why_unusual(self, given: dict[str, Any], mask_name: str | None) -> str | None:
        """None if the call has only its input and its mask, and no cache or the like."""
        if self.names[0] not in given:
            return "its arguments did not fit its forward"
        for name, value in given.items():
            if name not in (self.names[0], mask_name) and not is_absent(value):
                return f"it was given {name}"
        return None
