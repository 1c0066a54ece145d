"""The keywords that a patched transformers model takes for its loss, and whose they are."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn

from fastctc._patch.libraries.transformers.inspection import Model, forwards_reached
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.swapped import Swapped
from fastctc._torch.compiler import while_compiling

KEYWORDS = (*COLUMNS, "label_smoothing", "z_loss")


class WatchesForTrl(Swapped):
    """A trainer of TRL's that is built after `patch` puts a forward of its own on the model."""

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward" and trl_forward.find(self) is getattr(value, "__func__", value):
            trl_forward.install(self)


class TakesKeywords(Swap[Model]):
    """The base of the swaps that apply these keywords, and of those that refuse them."""

    mixin = WatchesForTrl
    counts_calls = False  # a call counts when its loss runs on our op

    def members(self) -> dict[str, Any]:
        claimed: set[str] = set()
        for forward in forwards_reached(self.original):
            claimed.update(named_by(forward))
        ours = tuple(name for name in KEYWORDS if name not in claimed)
        return super().members() | {"_fastctc_keywords": ours}


@while_compiling
def named_by(function: Callable[..., object]) -> tuple[str, ...]:
    """The keywords that it has as parameters, and which are so its own."""
    if isinstance(function, nn.Module):
        function = function.forward
    parameters = inspect.signature(function).parameters
    return tuple(name for name in KEYWORDS if name in parameters)


def unclaimed(model: nn.Module) -> tuple[str, ...]:
    """Those that neither its own forward nor a loss function of the user's has as parameters."""
    users_loss = model.__dict__.get("_loss_function")
    claimed = () if users_loss is None else named_by(users_loss)
    ours: Any = model._fastctc_keywords
    return tuple(name for name in ours if name not in claimed)


class TakenKeywordError(ValueError, AttributeError):
    """It is an AttributeError too, so that libraries can probe a `Taken` with `hasattr`."""


class Taken:
    """Stands in a user's `**kwargs` for a keyword that fastctc applies. Passing it on is harmless.
    Using it means that the user's code wanted the keyword for itself, which is then an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *args: object, **kwargs: object) -> NoReturn:
        raise TakenKeywordError(
            f"fastctc applies {vars(self).get('_name')}, but your code reads it from **kwargs too: "
            "make it a named parameter, and fastctc will leave it to you"
        )

    @classmethod
    def __torch_function__(
        cls,
        func: object,
        types: object,
        args: tuple[object, ...] = (),
        kwargs: dict[str, object] | None = None,
    ) -> NoReturn:
        for value in (*args, *(kwargs or {}).values()):
            if isinstance(value, cls):
                value._refuse()
        cls("a keyword")._refuse()  # it is inside a list

    __getattr__ = __getitem__ = __bool__ = __float__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


TAKEN = {name: Taken(name) for name in KEYWORDS}


def is_given(value: object) -> bool:
    return value is not None and not isinstance(value, Taken)
