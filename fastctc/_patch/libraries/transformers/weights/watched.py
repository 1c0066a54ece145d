"""A batch's weights, as a user's own `compute_loss` gets them. They show what becomes of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._torch.compiler import never_compiled
from fastctc._torch.private import no_subclass_functions, tree_map_only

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
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in _QUESTIONS:
            with no_subclass_functions():
                return func(*args, **kwargs or {})
        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        result = func(*plain_args, **plain_kwargs)
        uses = _uses_of(args[0]) if args else None
        if uses is not None and name in _COPIES:
            return watched(result, uses)
        tree_map_only(cls, _note_read, (args, kwargs))
        if uses is not None:
            is_in_place = result is plain_args[0] and name.endswith("_")
            uses.edited |= is_in_place or name == "__setitem__"
        return result


def _uses_of(weights: object) -> Uses | None:
    """A copy that a library has made of such weights, behind their back, has none."""
    return vars(weights).get("uses") if type(weights) is Watched else None


def _note_read(weights: Watched) -> None:
    if uses := _uses_of(weights):
        uses.read = True


def watched(weights: object, uses: Uses) -> object:
    if not isinstance(weights, Tensor):  # nothing of ours can apply these
        uses.read = True
        return weights
    result = weights.as_subclass(Watched)
    result.uses = uses
    return result


def plain(weights: Tensor | None) -> Tensor | None:
    return weights.as_subclass(Tensor) if type(weights) is Watched else weights
