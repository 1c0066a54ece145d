"""The keywords that a patched transformers model takes for its loss."""

import inspect
from typing import Any

from transformers import PreTrainedModel

from fastctc._core.watching import while_compiling
from fastctc._patch import trl_forward
from fastctc._patch.swap import Swap

KEYWORDS = ("token_weight", "sample_weight", "label_smoothing", "z_loss")
own_loss_function = PreTrainedModel.loss_function.fget  # torch.compile cannot look this up itself


@while_compiling
def named_by(function: Any) -> tuple[str, ...]:
    """Those that it has as a parameter or looks up in its `kwargs`, and which are so its own."""
    function = getattr(function, "func", None) or getattr(function, "forward", function)
    function = inspect.unwrap(function)
    code = getattr(function, "__code__", None) or getattr(function.__call__, "__code__", None)
    count = 0 if code is None else code.co_argcount + code.co_kwonlyargcount
    names = () if code is None else (*code.co_varnames[:count], *code.co_consts)
    return tuple(name for name in KEYWORDS if name in names)


def unclaimed(model: Any) -> tuple[str, ...]:
    """Those that neither its own forward nor a loss function of the user's has a use for."""
    loss = model.__dict__.get("_loss_function")
    claimed = () if loss is None else named_by(loss)
    return tuple(name for name in model._fastctc_keywords if name not in claimed)


class TakesKeywords(Swap):
    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        claimed = named_by(original.forward)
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
        for name in unclaimed(self):
            if kwargs.get(name) is not None and name not in self.passed_on:
                raise ValueError(f"{name} was given, but patch left this model: see its report")
        return super().__call__(*args, **kwargs)


class RefusingForLiger(Refusing):
    passed_on = ("label_smoothing",)
