"""Composer's `HuggingFaceModel`, which passes on only the columns that its model took when it was
wrapped. `patch` may be given only that inner model, from which nothing leads to the wrapper. So the
wrappers' list of columns is made to follow their models. For an unpatched model it stays as it is.
"""

import sys
from typing import Any

from torch import nn

from fastctc._patch.libraries.transformers.weights.weights import COLUMNS

_ATTRIBUTE = "model_forward_args"


def _get_columns(wrapper: Any) -> set[str]:
    columns = set(vars(wrapper)[_ATTRIBUTE])
    model = wrapper.model
    model = model.get_base_model() if hasattr(model, "get_base_model") else model
    # A model that refuses the weights must get them too, or it could not say so.
    return columns | set(COLUMNS).intersection(_keywords_of(model))


def _set_columns(wrapper: Any, columns: set[str]) -> None:
    ours = {name for module in wrapper.modules() for name in _keywords_of(module)}
    vars(wrapper)[_ATTRIBUTE] = set(columns) - ours.intersection(COLUMNS)


def _keywords_of(model: nn.Module) -> tuple[str, ...]:
    return getattr(type(model), "_fastctc_keywords", ())


def follow_columns() -> None:
    cls = getattr(sys.modules.get("composer.models.huggingface"), "HuggingFaceModel", None)
    if cls is not None:
        setattr(cls, _ATTRIBUTE, property(_get_columns, _set_columns))
