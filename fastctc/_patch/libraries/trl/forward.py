"""The `forward` that TRL's trainers put on a model, and how another takes its place there.

TRL makes that function anew for each model, and so do the wrappers that accelerate puts around it.
Changing them changes no other model.
"""

import functools
import warnings
from collections.abc import Iterator
from types import MethodType
from typing import Any

from torch.compiler import is_dynamo_compiling

from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS, weights_in
from fastctc._patch.swap import usage
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.sharing import shared

ADVICE = "TRL's trainer runs a head of its own: call fastctc.patch(trainer), once you have built it"
_NEVER_TAKEN = ("label_smoothing", "z_loss")


def _layers(model: Any) -> Iterator[Any]:
    """Its own `forward`, and each function that this wraps."""
    function = vars(model).get("forward")
    while function is not None:
        yield (function := getattr(function, "__func__", function))
        function = getattr(function, "__wrapped__", None)


def find(model: Any) -> Any:
    """TRL's function, or None."""
    for function in _layers(model):
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.startswith("trl.") and "fused_lm_head" in (function.__kwdefaults__ or ()):
            return function
    return None


def _ours(model: Any) -> Any:
    found = (f for f in _layers(model) if getattr(f, "__globals__", None) is globals())
    return next(found, None)


def is_served(model: Any) -> bool:
    return isinstance(model, Swap) and getattr(_ours(model), "serves", False)


def _exchange(model: Any, old: Any, new: Any) -> None:
    for wrapper in [f for f in _layers(model) if getattr(f, "__wrapped__", None) is old]:
        for cell in getattr(wrapper, "__closure__", None) or ():
            if cell.cell_contents is old:
                cell.cell_contents = wrapper.__wrapped__ = new
    for name, value in list(vars(model).items()):
        if isinstance(value, MethodType) and value.__func__ is old:
            vars(model)[name] = MethodType(new, model)


def restore(model: Any) -> None:
    if ours := _ours(model):
        _exchange(model, ours, ours.__wrapped__)


def can_install(model: Any) -> bool:
    """Whether the wrappers around TRL's function, if there are any, let it be replaced."""
    install(model)
    found = _ours(model) is not None
    restore(model)
    return found


def install(model: Any, head: Any = None) -> None:
    """Lets `head` take the calls for TRL's head. Without one, the first such call gives advice."""
    restore(model)
    theirs, advised = find(model), False

    @functools.wraps(theirs)
    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        nonlocal advised
        fused = kwargs.get("fused_lm_head")
        if not isinstance(self, Swap) or not (fused or head):
            return theirs(self, *args, **kwargs)
        is_ours = bool(head and fused)
        wants_logits = not fused and kwargs.get("labels") is None  # to smooth, or for a metric
        if wants_logits and (share := shared(Share)):
            share.offered = weights_in({name: kwargs.pop(name, None) for name in COLUMNS})
        for name in _NEVER_TAKEN if is_ours else (*COLUMNS, *_NEVER_TAKEN):
            if kwargs.get(name) is not None:
                why = "a model with TRL's head does not take it in this call" if head else ADVICE
                raise ValueError(f"{name} was given, but {why}")
        if not (head or advised or is_dynamo_compiling()):
            advised = True
            _advise(self)
        return (head if is_ours else theirs)(self, *args, **kwargs)

    vars(forward)["serves"] = head is not None
    _exchange(model, theirs, forward)


def _advise(model: Any) -> None:
    for module in (model, *model.get_output_embeddings().modules()):
        usage.usage(module).declined = ADVICE
        usage.end_review(module)
    more = "Until then fastctc's losses do not run, and a column of weights is ignored."
    warnings.warn(f"{ADVICE}. {more}", stacklevel=1)
