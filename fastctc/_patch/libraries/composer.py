"""Composer's `HuggingFaceModel`, which passes on only the columns that its model took when it was
wrapped. `patch` may be given only that inner model, from which nothing leads to the wrapper. So the
wrappers' list of columns is made to follow their models. For an unpatched model it stays as it is.
"""

import sys
from collections.abc import Iterator
from typing import Protocol

from torch import nn

from fastctc._patch.libraries.transformers.weights.weights import COLUMNS
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.report import PatchReport

_ATTRIBUTE = "model_forward_args"


class Composer(Library):
    def finish(self, report: PatchReport) -> None:
        cls = getattr(sys.modules["composer.models.huggingface"], "HuggingFaceModel", None)
        if cls is not None:
            setattr(cls, _ATTRIBUTE, property(_get_columns, _set_columns))


class _Wrapper(Protocol):
    model: nn.Module

    def modules(self) -> Iterator[nn.Module]: ...


def _get_columns(wrapper: _Wrapper) -> set[str]:
    columns = set(vars(wrapper)[_ATTRIBUTE])
    # A model that refuses the weights must get them too, or it could not say so.
    return columns | _our_columns(_without_adapter(wrapper.model))


def _set_columns(wrapper: _Wrapper, columns: set[str]) -> None:
    theirs = set(columns)
    for module in wrapper.modules():
        theirs -= _our_columns(module)
    vars(wrapper)[_ATTRIBUTE] = theirs


def _without_adapter(model: nn.Module) -> nn.Module:
    get_base_model = getattr(model, "get_base_model", None)
    return model if get_base_model is None else get_base_model()


def _our_columns(model: nn.Module) -> set[str]:
    """Those that it takes only since it is swapped."""
    return set(COLUMNS).intersection(getattr(type(model), "_fastctc_keywords", ()))
