"""The guard of a model that `patch` has left, and which would drop our keywords without a word."""

from typing import Any, ClassVar

from fastctc._patch.libraries.transformers.inspection import Model
from fastctc._patch.libraries.transformers.keywords import TakesKeywords, is_given, unclaimed
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS
from fastctc._patch.swap.sharing import shared


class Refusing(TakesKeywords):
    description = "its own code"
    replaces = "__call__"  # since a `forward` may have been set on the model itself
    passed_on: ClassVar[tuple[str, ...]] = ()

    def run(self, model: Model, /, *args: Any, **kwargs: Any) -> Any:
        allowed = self.passed_on
        if shared(Share):  # a patched trainer checks for itself whether its weights were used
            allowed += COLUMNS
        for name in unclaimed(model):
            if is_given(kwargs.get(name)) and name not in allowed:
                raise ValueError(f"{name} was given, but patch left this model: see its report")
        return self.stock(model, *args, **kwargs)


class RefusingForLiger(Refusing):
    passed_on = ("label_smoothing",)
