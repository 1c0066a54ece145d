"""The `forward` that TRL's trainers put on a model, and how another takes its place there.

TRL makes that function anew for each model, and so do the wrappers that accelerate puts around it.
Changing them changes no other model.
"""

import functools
import warnings
from collections.abc import Callable, Iterator
from types import FunctionType, MethodType
from typing import Any

from torch import nn
from torch.compiler import is_dynamo_compiling

from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS, weights_in
from fastctc._patch.swap.review import end_review
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.swapped import Swapped
from fastctc._patch.swap.usage import usage_of

ADVICE = "TRL's trainer runs a head of its own: call fastctc.patch(trainer), once you have built it"
_NOT_IN_THIS_CALL = "a model with TRL's head does not take it in this call"
_ASKS_FOR_HEAD = "fused_lm_head"  # the keyword of TRL's forward
_NEVER_TAKEN = ("label_smoothing", "z_loss")

_Forward = Callable[..., Any]


def find(model: nn.Module) -> FunctionType | None:
    """TRL's function, if the model has it."""
    for function in _chain(model):
        home = getattr(function, "__globals__", {}).get("__name__", "")
        if home.startswith("trl.") and _ASKS_FOR_HEAD in (function.__kwdefaults__ or ()):
            theirs: FunctionType = function
            return theirs
    return None


def is_served(model: nn.Module) -> bool:
    """Whether our head takes the calls for TRL's."""
    return isinstance(model, Swapped) and getattr(_installed(model), "has_head", False)


def install(model: nn.Module, head: _Forward | None = None) -> None:
    """Lets `head` take the calls for TRL's head. Without one, the first such call gives advice."""
    restore(model)
    theirs = find(model)
    if theirs is None:
        return
    ours = _advising(theirs) if head is None else _serving(theirs, head)
    vars(ours)["has_head"] = head is not None
    _exchange(model, theirs, ours)


def restore(model: nn.Module) -> None:
    ours = _installed(model)
    if ours is not None:
        _exchange(model, ours, vars(ours)["__wrapped__"])


def can_install(model: nn.Module) -> bool:
    """Whether the wrappers around TRL's function, if there are any, let it be replaced."""
    install(model)
    is_installed = _installed(model) is not None
    restore(model)
    return is_installed


def _serving(theirs: _Forward, head: _Forward) -> _Forward:
    @functools.wraps(theirs)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        if not isinstance(self, Swapped):
            return theirs(self, *args, **kwargs)
        if kwargs.get(_ASKS_FOR_HEAD):
            _refuse(_NEVER_TAKEN, kwargs, _NOT_IN_THIS_CALL)
            return head(self, *args, **kwargs)
        if kwargs.get("labels") is None:  # the trainer wants logits, to smooth or for a metric
            share: Share | None = shared(Share)
            if share is not None:
                share.offered = weights_in({name: kwargs.pop(name, None) for name in COLUMNS})
        _refuse((*COLUMNS, *_NEVER_TAKEN), kwargs, _NOT_IN_THIS_CALL)
        return theirs(self, *args, **kwargs)

    return forward


def _advising(theirs: _Forward) -> _Forward:
    has_advised = False

    @functools.wraps(theirs)
    def forward(self: nn.Module, *args: Any, **kwargs: Any) -> Any:
        nonlocal has_advised
        if isinstance(self, Swapped) and kwargs.get(_ASKS_FOR_HEAD):
            _refuse((*COLUMNS, *_NEVER_TAKEN), kwargs, ADVICE)
            if not has_advised and not is_dynamo_compiling():
                has_advised = True
                _advise(self)
        return theirs(self, *args, **kwargs)

    return forward


def _refuse(names: tuple[str, ...], kwargs: dict[str, Any], reason: str) -> None:
    for name in names:
        if kwargs.get(name) is not None:
            raise ValueError(f"{name} was given, but {reason}")


def _advise(model: Any) -> None:
    for module in (model, *model.get_output_embeddings().modules()):
        usage_of(module).declined = ADVICE
        end_review(module)
    meanwhile = "Until then fastctc's losses do not run, and a column of weights is ignored."
    warnings.warn(f"{ADVICE}. {meanwhile}", stacklevel=1)


def _chain(model: nn.Module) -> Iterator[Any]:
    """The `forward` that has been set on the model, and each function that this wraps."""
    function = vars(model).get("forward")
    while function is not None:
        function = getattr(function, "__func__", function)
        yield function
        function = getattr(function, "__wrapped__", None)


def _installed(model: nn.Module) -> _Forward | None:
    """The function from this file that is in the model's chain."""
    for function in _chain(model):
        if getattr(function, "__globals__", None) is globals():
            ours: _Forward = function
            return ours
    return None


def _exchange(model: nn.Module, old: _Forward, new: _Forward) -> None:
    """Puts `new` wherever the model or one of its wrappers holds `old`."""
    wrappers = [each for each in _chain(model) if getattr(each, "__wrapped__", None) is old]
    for wrapper in wrappers:
        for cell in getattr(wrapper, "__closure__", None) or ():
            if cell.cell_contents is old:
                cell.cell_contents = new
                wrapper.__wrapped__ = new
    for name, value in list(vars(model).items()):
        if isinstance(value, MethodType) and value.__func__ is old:
            vars(model)[name] = MethodType(new, model)
