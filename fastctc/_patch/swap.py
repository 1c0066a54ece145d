"""Changes one module's behaviour by giving it a subclass of its own class.

Nothing is stored on the instance, so its parameters, hooks and state dict stay as they are, and a
copy of it uses its own weights. The subclass keeps the name of the class, which libraries look at.
"""

import functools
import importlib
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from typing import Any, ClassVar, NamedTuple

from torch import nn
from torch.nn.utils import parametrize


class Swap(nn.Module):
    """The methods that come before a module's own."""

    what: ClassVar[str]  # for the report
    _fastctc_call: Any = None  # what an enclosing module shares with this one, while it runs

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        """More attributes for the subclass of `original`."""
        return {}

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle could not find the subclass by its name.
        reduced: Any = super().__reduce_ex__(2)
        ours = next(cls for cls in type(self).__mro__ if "_fastctc_original" in vars(cls))
        swap = ours.__bases__[0]
        name = f"{swap.__module__.rpartition('.')[2]}.{swap.__name__}"
        return (restore_swap, (name, _without_swap(type(self))), *reduced[2:])


class Choice(NamedTuple):
    """What to do with a module: a swap, the reason to leave it, or None to pass over it."""

    module: nn.Module
    outcome: type[Swap] | str | None


@functools.cache
def _subclass(swap: Any, original: Any) -> type[Any]:
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = {**names, **swap.members_for(original), "_fastctc_original": original}
    return type(original.__name__, (swap, original), members)


def _blank(swap: Any, original: Any) -> Any:
    """Pickles of earlier releases call this, with a swap by its module and name."""
    return object.__new__(_subclass(swap, original))


def restore_swap(name: str, original: Any) -> Any:
    """What a pickle of a swapped module calls, with a name such as "causal_lm.Head"."""
    family, _, swap = name.partition(".")
    return _blank(getattr(importlib.import_module(f"fastctc._patch.{family}"), swap), original)


restore_swap.__module__ = "fastctc"


def _without_swap(cls: type[Any]) -> Any:
    if "_fastctc_original" in vars(cls):
        return cls._fastctc_original
    if not issubclass(cls, Swap):
        return cls
    # A subclass that came later, such as FSDP's.
    return type(cls.__name__, tuple(map(_without_swap, cls.__bases__)), dict(vars(cls)))


def apply(module: nn.Module, swap: Any) -> None:
    if not isinstance(module, swap):
        module.__class__ = _subclass(swap, _without_swap(type(module)))


def undo(module: nn.Module) -> None:
    if isinstance(module, Swap):
        module.__class__ = _without_swap(type(module))
        module.__dict__.pop("_fastctc_call", None)


def own(module: nn.Module, method: str = "forward") -> Any:
    """The method as it is without a swap."""
    return module.__dict__.get(method) or class_method(module, method)


def class_method(module: nn.Module, method: str) -> Any:
    for cls in type(module).__mro__:
        ours = "_fastctc_original" in vars(cls) or cls.__module__.startswith("fastctc._patch")
        if method in vars(cls) and not ours:
            return vars(cls)[method]
    return None


def why_not_stock(module: nn.Module, cls: type[Any], *methods: str) -> str | None:
    if parametrize.is_parametrized(module) and not isinstance(module, Swap):
        return "it is parametrized, and torch needs its class to undo that"
    for method in ("forward", *methods):
        if own(module, method) is not getattr(cls, method):
            return f"its {method} is not that of {cls.__name__}"
    return None


@contextmanager
def sharing(modules: Iterable[Any], call: object) -> Iterator[None]:
    modules = list(modules)
    for module in modules:
        module._fastctc_call = call
    try:
        yield
    finally:
        for module in modules:
            module._fastctc_call = None
