"""The keywords that a patched transformers model takes for its loss, and whose they are."""

import inspect
from collections.abc import Callable
from typing import Any, NoReturn

from torch import nn
from transformers import PreTrainedModel

from fastctc._core.watching import while_compiling
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.sharing import shared

KEYWORDS = (*COLUMNS, "label_smoothing", "z_loss")
own_loss_function = PreTrainedModel.loss_function.fget  # torch.compile cannot look this up itself


def is_librarys(code: object) -> bool:
    """Whether transformers or TRL defines this class or function."""
    return (getattr(code, "__module__", None) or "").startswith(("transformers.", "trl."))


def library_names(cls: type[Any]) -> list[str]:
    """Those of the library's own classes that it derives from. A user's names mean nothing."""
    return [each.__name__ for each in cls.__mro__ if is_librarys(each)]


@while_compiling
def named_by(function: Callable[..., Any]) -> tuple[str, ...]:
    """The keywords that it has as parameters, and which are so its own."""
    function = function.forward if isinstance(function, nn.Module) else function
    parameters = inspect.signature(function).parameters
    return tuple(name for name in KEYWORDS if name in parameters)


def takes_any_keyword(function: Callable[..., Any]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def forwards_reached(cls: type[Any]) -> list[Callable[..., Any]]:
    """Its forward, and then those of its bases, to which a user's may pass on its `**kwargs`."""
    found = []
    for base in cls.__mro__:
        if base is not nn.Module and (forward := vars(base).get("forward")):
            found.append(forward)
            if is_librarys(forward) or not takes_any_keyword(forward):
                break
    return found


def unclaimed(model: Any) -> tuple[str, ...]:
    """Those that neither its own forward nor a loss function of the user's has as parameters."""
    loss = model.__dict__.get("_loss_function")
    claimed = () if loss is None else named_by(loss)
    return tuple(name for name in model._fastctc_keywords if name not in claimed)


class TakenKeywordError(ValueError, AttributeError):
    """It is an AttributeError too, so that libraries can probe a `Taken` with `hasattr`."""


class Taken:
    """Stands in a user's `**kwargs` for a keyword that fastctc applies. Passing it on is harmless.
    Using it means that the user's code wanted the keyword for itself, which is then an error."""

    def __init__(self, name: str) -> None:
        self._name = name

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise TakenKeywordError(
            f"fastctc applies {vars(self).get('_name')}, but your code reads it from **kwargs too: "
            "make it a named parameter, and fastctc will leave it to you"
        )

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        given = (*args, *(kwargs or {}).values())
        next((each for each in given if isinstance(each, cls)), cls("a keyword"))._refuse()

    __getattr__ = __getitem__ = __bool__ = __float__ = __neg__ = __pow__ = _refuse
    __add__ = __radd__ = __sub__ = __rsub__ = __mul__ = __rmul__ = _refuse
    __truediv__ = __rtruediv__ = __lt__ = __le__ = __gt__ = __ge__ = _refuse


TAKEN = {name: Taken(name) for name in KEYWORDS}


def is_given(value: object) -> bool:
    return value is not None and not isinstance(value, Taken)


class TakesKeywords(Swap):
    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        claimed = {name for each in forwards_reached(original) for name in named_by(each)}
        return {"_fastctc_keywords": tuple(name for name in KEYWORDS if name not in claimed)}

    def __setattr__(self, name: str, value: Any) -> None:
        super().__setattr__(name, value)
        if name == "forward" and trl_forward.find(self) is getattr(value, "__func__", value):
            trl_forward.install(self)


class Refusing(TakesKeywords):
    """For a model that is left, and would drop them without a word."""

    what = "its own code"
    passed_on: tuple[str, ...] = ()

    def __call__(self, *args: Any, **kwargs: Any) -> Any:
        # A patched trainer checks for itself whether anybody has used its weights.
        checked = COLUMNS if shared(Share) else ()
        for name in unclaimed(self):
            if is_given(kwargs.get(name)) and name not in (*self.passed_on, *checked):
                raise ValueError(f"{name} was given, but patch left this model: see its report")
        return super().__call__(*args, **kwargs)


class RefusingForLiger(Refusing):
    passed_on = ("label_smoothing",)
