"""A batch's weights, as a user's own `compute_loss` gets them. They show what becomes of them."""

from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastctc._core import watching
from fastctc._core.watching import never_compiled, tree_map_only

# What code does to every tensor of a batch, whether or not it knows them.
_COPIES = {"to", "cpu", "cuda", "clone", "contiguous", "detach", "pin_memory", "__deepcopy__"}
_QUESTIONS = {"__get__", "size", "dim", "numel", "is_floating_point", "is_complex", "__len__"}


@dataclass
class Uses:
    read: bool = False
    edited: bool = False  # in place


class Watched(Tensor):
    uses: Uses

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name = getattr(func, "__name__", "")
        if name in _QUESTIONS:
            with watching.no_subclass_functions():
                return func(*args, **kwargs or {})
        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        first = vars(args[0]).get("uses") if args and type(args[0]) is cls else None
        if first and name in _COPIES:
            return watched(result, first)
        tree_map_only(cls, _note_read, (args, kwargs))
        if first and (name == "__setitem__" or (result is plain_args[0] and name.endswith("_"))):
            first.edited = True
        return result


def _note_read(weights: Watched) -> None:
    vars(weights).get("uses", Uses()).read = True


def watched(weights: Any, uses: Uses) -> Any:
    if not isinstance(weights, Tensor):  # nothing of ours can apply these
        uses.read = True
        return weights
    result = weights.as_subclass(Watched)
    result.uses = uses
    return result


def plain(weights: Any) -> Any:
    return weights.as_subclass(Tensor) if type(weights) is Watched else weights
