"""Another library's classes, which are recognised without importing that library."""

import sys
from typing import Any, Generic, TypeGuard, TypeVar

from torch import nn

from fastctc._patch.swap.checks import why_not_stock

_Described = TypeVar("_Described", bound=nn.Module)


class Known(Generic[_Described]):
    """One or several classes, of which `_Described` tells."""

    def __init__(self, *names: tuple[str, str]) -> None:
        """Each name is a module's path, and a class in it."""
        self._names = names

    def loaded(self) -> list[type[Any]]:
        """A class that nobody has imported can have no instance."""
        found = [getattr(sys.modules.get(path), name, None) for path, name in self._names]
        return [cls for cls in found if cls is not None]

    def class_of(self, module: object) -> type[Any] | None:
        """The one of them that it is an instance of."""
        return next((cls for cls in self.loaded() if isinstance(module, cls)), None)

    def why_not_stock(self, module: nn.Module, *methods: str) -> str | None:
        """For an instance of one of them."""
        cls = self.class_of(module)
        assert cls is not None
        return why_not_stock(module, cls, *methods)

    def includes(self, module: object) -> TypeGuard[_Described]:
        return self.class_of(module) is not None
