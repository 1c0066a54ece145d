"""What a swap is, and how a module gets one.

A swap changes one module by giving it a subclass of its own class, in which one method is replaced.
Nothing is stored on the module, so its parameters, hooks and state dict stay as they are, and a
copy of it uses its own weights. The subclass keeps the name of the class, which libraries look at.
"""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar, Generic, NamedTuple, TypeVar

from torch import nn

from fastctc._patch.swap import usage
from fastctc._patch.swap.functions import copy_of
from fastctc._patch.swap.swapped import Swapped, metaclass_for, own_class

_Module = TypeVar("_Module", bound=nn.Module)

# The class that each swap has made for each class of module.
_subclasses: dict[tuple[type, type], type[Any]] = {}


class Choice(NamedTuple):
    """What `patch` does with one module."""

    module: nn.Module
    # A swap, the reason to leave the module, or None to keep it out of the report.
    outcome: "type[Swap[Any]] | str | None"
    # A swap that the module gets even if it is left.
    guard: "type[Swap[Any]] | None" = None


class Swap(Generic[_Module]):
    """Runs one of our ops in place of a module's own code.

    A subclass defines `why_not_applicable`, `why_declined` and `run`, and has a key in
    `fastctc._pickles`. This class counts the calls, and runs the module's own code for those that
    are declined. One instance serves all modules of one class, so `__init__` is the place for
    whatever follows from that class, and which torch.compile could not work out during a call.
    """

    # What the module then runs, for the report.
    description: ClassVar[str]
    # The name of the module's method that is replaced.
    replaces: ClassVar[str] = "forward"
    # If this is set, only this base class's method is replaced, which a subclass's `super()` finds.
    beneath: ClassVar[type[nn.Module] | None] = None
    # Any other methods that the module gets.
    mixin: ClassVar[type[Swapped]] = Swapped
    # If this is false, `run` itself calls `usage.note` where an op runs, which may be much later.
    counts_calls: ClassVar[bool] = True

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        # A graph break in a module's own code makes torch.compile start again at this frame. It
        # keeps only a few graphs for one function, so each swap gets its own.
        cls.decline = copy_of(cls.decline)  # type: ignore[method-assign]

    def __init__(self, original: type[Any]) -> None:
        self.original = original

    @classmethod
    def why_not_applicable(cls, module: _Module) -> str | None:
        """Why `patch` has to leave this module, or None."""
        return None

    def why_declined(self, module: _Module, /, *args: Any, **kwargs: Any) -> str | None:
        """Why the module's own code has to take this call, or None."""
        return None

    def run(self, module: _Module, /, *args: Any, **kwargs: Any) -> Any:
        """Returns what the replaced method would."""
        raise NotImplementedError

    def after_patch(self, module: _Module) -> None:
        """Is called once `patch` has swapped the whole model."""

    @property
    def stock(self) -> Any:
        """The replaced method, which takes the module first."""
        return getattr(self.original, self.replaces)

    def decline(self, module: _Module, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """Runs the module's own code. `run` may call this, if it finds a reason on its way."""
        usage.note(module, reason)
        return self.stock(module, *args, **kwargs)

    def members(self) -> dict[str, Any]:
        """The attributes that the module's new class defines."""
        return {self.replaces: self._replacement()}

    def _replacement(self) -> Callable[..., Any]:
        def method(module: _Module, /, *args: Any, **kwargs: Any) -> Any:
            # A wrapper such as accelerate's may hold on to this function after `unpatch`.
            if not self.is_on(module):
                return self.stock(module, *args, **kwargs)
            reason = self.why_declined(module, *args, **kwargs)
            if reason is not None:
                return self.decline(module, reason, *args, **kwargs)
            if self.counts_calls:
                usage.note(module, None)
            return self.run(module, *args, **kwargs)

        # Each swap has a copy, or they would share torch.compile's few graphs for one function.
        # It shows the signature of the original, which export and tracing read.
        replacement = functools.update_wrapper(copy_of(method), self.stock)
        vars(replacement)["__signature__"] = inspect.signature(self.stock)  # for `getfullargspec`
        return replacement

    @classmethod
    def choice(cls, module: _Module, guard: "type[Swap[Any]] | None" = None) -> Choice:
        """Gives the module this swap, or leaves it with the reason."""
        return Choice(module, cls.why_not_applicable(module) or cls, guard)

    @classmethod
    def is_on(cls, module: object) -> bool:
        """Whether the module has this swap, or one that derives from it."""
        return isinstance(module, Swapped) and isinstance(module._fastctc_swap, cls)

    @classmethod
    def apply(cls, module: nn.Module) -> None:
        if not cls.is_on(module):
            module.__class__ = cls.subclass_of(own_class(module))

    @classmethod
    def subclass_of(cls, original: type[Any]) -> type[Any]:
        """The class that a module of class `original` has with this swap."""
        key = (cls, original)
        if key not in _subclasses:
            _subclasses.setdefault(key, cls(original)._new_subclass())
        return _subclasses[key]

    def _new_subclass(self) -> type[Any]:
        original = self.original
        members = {
            "__module__": original.__module__,
            "__qualname__": original.__qualname__,
            "__doc__": original.__doc__,
            "_fastctc_original": original,
            "_fastctc_swap": self,
        }
        if self.beneath is None or self.beneath is original:
            bases = (self.mixin, original)
            members |= self.members()
        else:
            bases = (original, self.subclass_of(self.beneath))
        subclass: type[Any] = metaclass_for(original)(original.__name__, bases, members)
        return subclass
