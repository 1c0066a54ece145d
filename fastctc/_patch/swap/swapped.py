"""How a swapped module behaves toward other tools, and the way back to its own class."""

import functools
import warnings
from typing import Any, ClassVar

from torch import nn

from fastctc._patch.swap import review, usage
from fastctc._pickles import key_of, restore_swap


class Swapped(nn.Module):
    """The first base of every class that a swap makes."""

    _fastctc_swap: ClassVar[Any]  # a `Swap`, which is built on this file

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        """pickle could not find the class by its name."""
        reduced: Any = super().__reduce_ex__(2)
        state = reduced[2:]
        key = key_of(type(self._fastctc_swap))
        return (restore_swap, (key, own_class(self)), *state)

    def _replicate_for_data_parallel(self) -> Any:
        replica = super()._replicate_for_data_parallel()
        usage.count_with(usage.usage_of(self), replica)
        return replica

    def __prepare_scriptable__(self) -> Any:
        warnings.warn("torch.jit.script undoes fastctc.patch: patch after it", stacklevel=1)
        _give_up(self, "torch.jit.script undid the swap")
        own_hook = getattr(self, "__prepare_scriptable__", None)
        return self if own_hook is None else own_hook()

    def __setattr__(self, name: str, value: Any) -> None:
        if name != "qconfig":
            super().__setattr__(name, value)
            return
        # torch.ao.quantization looks each module's class up, and then sets this, parents first.
        if value is None and isinstance(self, (nn.Linear, nn.Conv1d)):
            warnings.warn(
                f"quantisation by class passes over a {type(self).__name__} that fastctc has "
                "swapped: call fastctc.unpatch(model) first",
                stacklevel=2,
            )
        for part in self.modules():
            _give_up(part, "quantisation undid the swap")
        setattr(self, name, value)


class _SwappedType(type):
    """How such a class behaves for whoever takes `type(module)`."""

    def __call__(cls, *args: Any, **kwargs: Any) -> Any:
        # peft builds its adapters in this way, and they must be ordinary modules.
        return _without_swap(cls)(*args, **kwargs)

    def __repr__(cls) -> str:
        # This appears in the errors of tools that look classes up.
        return f"<{cls.__name__} swapped by fastctc.patch: call fastctc.unpatch(model) first>"

    def __str__(cls) -> str:
        # transformers looks up by this which outputs a model can record.
        return type.__repr__(cls)


def metaclass_for(original: type) -> type:
    return _joined_metaclass(type(original))


@functools.cache
def _joined_metaclass(other: Any) -> type:
    if other is type:
        return _SwappedType
    return type(_SwappedType.__name__, (_SwappedType, other), {})


def is_made_by_swap(cls: type) -> bool:
    return "_fastctc_original" in vars(cls)


def _without_swap(cls: type[Any]) -> type[Any]:
    if is_made_by_swap(cls):
        original: type[Any] = cls._fastctc_original
        return original
    if not issubclass(cls, Swapped):
        return cls
    # This is a subclass that came after the swap, such as FSDP's.
    bases = tuple(_without_swap(base) for base in cls.__bases__)
    return type(cls.__name__, bases, dict(vars(cls)))


def own_class(module: nn.Module) -> type[Any]:
    """The class that it would have without a swap."""
    return _without_swap(type(module))


def class_method(module: object, name: str) -> Any:
    """The method that its class would have without a swap, or None."""
    for cls in type(module).__mro__:
        is_ours = is_made_by_swap(cls) or cls.__module__.startswith("fastctc._patch")
        if name in vars(cls) and not is_ours:
            return vars(cls)[name]
    return None


def own_method(module: nn.Module, name: str = "forward") -> Any:
    """The method that it would run without a swap, which may have been set on the module itself."""
    return vars(module).get(name) or class_method(module, name)


def undo(module: nn.Module) -> None:
    if isinstance(module, Swapped):
        module.__class__ = own_class(module)
        review.end_review(module)


def _give_up(module: nn.Module, reason: str) -> None:
    if isinstance(module, Swapped):
        usage.note(module, reason)
        undo(module)
