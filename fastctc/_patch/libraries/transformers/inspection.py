"""What can be told of a model of transformers, or of a user's subclass, without running it."""

import inspect
import sys
from collections.abc import Callable
from typing import Any, TypeGuard, cast

from torch import nn
from transformers import PreTrainedModel

from fastctc._patch.libraries import heads

BY_NAME_ONLY = sys.maxsize  # the position of labels that cannot be given by position


class Model(nn.Module):
    """What we use of `PreTrainedModel`. This class only describes it."""

    config: Any
    base_model: nn.Module
    get_output_embeddings: Callable[[], nn.Module | None]


def is_model(module: nn.Module) -> TypeGuard[Model]:
    return isinstance(module, PreTrainedModel)


def heads_of(model: nn.Module) -> list[nn.Module]:
    """For any model that has `get_output_embeddings`, as an adapter's wrapper does too."""
    output_embeddings = cast(Model, model).get_output_embeddings()
    found: list[object] = [output_embeddings]
    if output_embeddings is None:
        found = [getattr(model, name, None) for name in heads.NAMES]
    return [head for head in found if isinstance(head, nn.Module)]


def is_librarys(code: object) -> bool:
    """Whether transformers or TRL defines this class or function."""
    return (getattr(code, "__module__", None) or "").startswith(("transformers.", "trl."))


def library_names(cls: type) -> list[str]:
    """Those of the library's own classes that it derives from. A user's names mean nothing."""
    return [base.__name__ for base in cls.__mro__ if is_librarys(base)]


def takes_any_keyword(function: Callable[..., object]) -> bool:
    parameters = inspect.signature(function).parameters.values()
    return any(each.kind is each.VAR_KEYWORD for each in parameters)


def forwards_reached(cls: type) -> list[Callable[..., object]]:
    """Its forward, and then those of its bases, to which a user's may pass on its `**kwargs`."""
    found = []
    for base in cls.__mro__:
        forward = vars(base).get("forward")
        if base is nn.Module or forward is None:
            continue
        found.append(forward)
        if is_librarys(forward) or not takes_any_keyword(forward):
            break
    return found


def labels_position(cls: type) -> int | None:
    """Among its forward's positional arguments, or None if it takes no labels. A subclass may
    pass `*args` and `**kwargs` on to the forward of its base."""
    passes_positions = True
    for forward in forwards_reached(cls):
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        for position, parameter in enumerate(parameters):
            if parameter.name == "labels":
                is_positional = passes_positions and parameter.kind is not parameter.KEYWORD_ONLY
                return position if is_positional else BY_NAME_ONLY
        passes_positions &= any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return None
