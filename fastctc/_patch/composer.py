"""Composer's `HuggingFaceModel`, which drops the columns that the model did not take when it was
wrapped. `patch` may be given only the inner model, so the wrapper has to be looked for."""

import gc
import inspect
import sys
from collections.abc import Iterable

from torch import nn


def update_columns(models: Iterable[nn.Module]) -> None:
    cls = getattr(sys.modules.get("composer.models.huggingface"), "HuggingFaceModel", None)
    if cls is None or not (changed := set(models)):
        return
    for wrapper in [each for each in gc.get_objects() if issubclass(type(each), cls)]:
        columns = getattr(wrapper, "model_forward_args", ())
        inside = changed.intersection(wrapper.modules()) if columns else ()
        for model in (model for model in inside if hasattr(model, "loss_function")):
            ours, taken = {"token_weight", "sample_weight"}, inspect.signature(model.forward)
            wrapper.model_forward_args = set(columns) - ours | ours & set(taken.parameters)
