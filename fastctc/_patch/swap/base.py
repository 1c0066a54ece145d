"""Changes one module's behaviour by giving it a subclass of its own class.

Nothing is stored on the instance, so its parameters, hooks and state dict stay as they are, and a
copy of it uses its own weights. The subclass keeps the name of the class, which libraries look at.
"""

import functools
import warnings
from typing import Any, ClassVar, NamedTuple

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastctc._core import watching
from fastctc._core.internals import PutOff
from fastctc._patch.swap import usage
from fastctc._pickles import key_of, restore_swap


class Swap(nn.Module):
    """The methods that come before a module's own."""

    what: ClassVar[str]  # for the report
    # If set, they come only before this base class's, so that a subclass's `super()` finds them.
    beneath: ClassVar[type[nn.Module] | None] = None

    def _fastctc_patched(self) -> None:
        """Called once `patch` has swapped the whole model."""

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        """More attributes for the subclass of `original`."""
        return {}

    @classmethod
    def subclass_of(cls, original: type[Any]) -> Any:
        return subclass(cls, original)  # type: ignore[arg-type]

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        # pickle could not find the subclass by its name.
        reduced: Any = super().__reduce_ex__(2)
        key = key_of(self._fastctc_swap)  # type: ignore[arg-type]
        return (restore_swap, (key, _without_swap(type(self))), *reduced[2:])

    def _replicate_for_data_parallel(self) -> Any:
        usage.count_with(usage.usage(self), replica := super()._replicate_for_data_parallel())
        return replica

    def __prepare_scriptable__(self) -> Any:
        warnings.warn("torch.jit.script undoes fastctc.patch: patch after it", stacklevel=1)
        _retire(self, "torch.jit.script undid the swap")
        return getattr(self, "__prepare_scriptable__", lambda: self)()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "qconfig":
            return super().__setattr__(name, value)
        # torch.ao.quantization looks each module's class up, and then sets this, parents first.
        if value is None and isinstance(self, (nn.Linear, nn.Conv1d)):
            warnings.warn(
                f"quantisation by class passes over a {type(self).__name__} that fastctc has "
                "swapped: call fastctc.unpatch(model) first",
                stacklevel=2,
            )
        for part in self.modules():
            _retire(part, "quantisation undid the swap")
        return setattr(self, name, value)


def _retire(module: nn.Module, reason: str) -> None:
    if isinstance(module, Swap):
        usage.note(module, reason)
        undo(module)


class _Swapped(type):
    """For whoever takes `type(module)`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        return _without_swap(cls)(*args, **kwargs)  # as peft does, to build its adapters

    def __repr__(cls) -> str:  # in the errors of tools that look classes up
        return f"<{cls.__name__} swapped by fastctc.patch: call fastctc.unpatch(model) first>"

    def __str__(cls) -> str:  # by which transformers looks up the outputs that a model can record
        return type.__repr__(cls)


class Choice(NamedTuple):
    """What to do with a module: a swap, the reason to leave it, or None to pass over it."""

    module: nn.Module
    outcome: type[Swap] | str | None
    guard: type[Swap] | None = None  # what it gets even if it is left


@functools.cache
def _metaclass(other: Any) -> Any:
    return _Swapped if other is type else type("_Swapped", (_Swapped, other), {})


@functools.cache
def subclass(swap: Any, original: Any) -> Any:
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    members = names | swap.members_for(original)
    members |= {"_fastctc_original": original, "_fastctc_swap": swap}
    bases = (swap, original)
    if swap.beneath not in (None, original):
        bases = (original, subclass(swap, swap.beneath))
    return _metaclass(original.__class__)(original.__name__, bases, members)


def _without_swap(cls: type[Any]) -> Any:
    if "_fastctc_original" in vars(cls):
        return cls._fastctc_original
    if not issubclass(cls, Swap):
        return cls
    # A subclass that came later, such as FSDP's.
    return type(cls.__name__, tuple(map(_without_swap, cls.__bases__)), dict(vars(cls)))


def own_class(module: nn.Module) -> Any:
    return _without_swap(type(module))


def apply(module: nn.Module, swap: Any) -> None:
    if not isinstance(module, swap):
        module.__class__ = subclass(swap, own_class(module))


def undo(module: nn.Module) -> None:
    if isinstance(module, Swap):
        module.__class__ = own_class(module)
        usage.end_review(module)


def forward_like(original: type[Any], swap: Any) -> dict[str, Any]:
    """The swap's `forward` with the signature of the original's, which export and tracing read."""

    @functools.wraps(original.forward)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        # A wrapper such as accelerate's may hold on to this after `unpatch`.
        return (swap if isinstance(self, swap) else original).forward(self, *args, **kwargs)

    return {"forward": forward}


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
    for method in methods or ("forward",):
        if own(module, method) is not getattr(cls, method):
            return f"its {method} is not that of {cls.__name__}"
    return None


def why_not_plain_weights(module: nn.Module) -> str | None:
    """FSDP's shards are plain tensors again by the time that they are used."""
    for weight in module.parameters():
        sharded = watching.is_under_fsdp(module) and hasattr(weight, "device_mesh")
        if type(weight) not in (Tensor, nn.Parameter) and not sharded:
            return f"its weight is a {type(weight).__name__}, which has products of its own"
    return None


def why_declined(first: Any, *others: Any) -> str | None:
    """Why a module's own code has to run on these tensors, of which the `others` may be None."""
    if tool := watching.transform():
        return f"it ran under {tool}"
    for x in (first, *others):
        if x is None:
            continue
        if type(x) not in (Tensor, nn.Parameter) and not isinstance(x, PutOff):
            return f"it was given a {type(x).__name__}, not a plain tensor"
        if x.layout != torch.strided or x.is_nested or x.is_meta:
            return "it was given a sparse, nested or meta tensor"
    return None if first.is_floating_point() else f"its input was {first.dtype}"
