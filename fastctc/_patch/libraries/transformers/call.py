"""transformers' models that compute a loss.

Their own code runs. Their heads return logits that have no values yet (heads.py), and their labels
take the call's keywords to the loss (labels.py), so no model needs a `forward` of its own here.
"""

import functools
import inspect
import sys
from typing import Any

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._core import watching
from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.exceptions import UNFUSED, reason_in
from fastctc._patch.libraries.transformers.keywords import (
    TAKEN,
    TakesKeywords,
    forwards_reached,
    is_given,
    is_librarys,
    takes_any_keyword,
    unclaimed,
)
from fastctc._patch.libraries.transformers.weights.labels import Labels, carrying, plain, request_of
from fastctc._patch.libraries.transformers.weights.request import Request
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS, Places, weights_in
from fastctc._patch.logits.stand_in import StandIn
from fastctc._patch.swap.base import forward_like
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.usage import NO_LABELS, note, review_after, usage

_NEVER = sys.maxsize  # the position of labels that can only be given by name
_REPLICAS_SHARE = "_fastctc_share"


def heads_of(model: Any) -> list[nn.Module]:
    found = [model.get_output_embeddings()]
    if found[0] is None:
        found = [getattr(model, name, None) for name in heads.NAMES]
    return [head for head in found if isinstance(head, nn.Module)]


def labels_position(cls: type[Any]) -> int | None:
    """Among its forward's positional arguments, or None if it takes no labels. A subclass may
    pass `*args` and `**kwargs` on to the forward of its base."""
    passes_arguments = True
    for forward in forwards_reached(cls):
        parameters = list(inspect.signature(forward).parameters.values())[1:]
        for position, parameter in enumerate(parameters):
            if parameter.name == "labels":
                by_position = passes_arguments and parameter.kind is not parameter.KEYWORD_ONLY
                return position if by_position else _NEVER
        passes_arguments &= any(each.kind is each.VAR_POSITIONAL for each in parameters)
    return None


def _with_columns(signature: inspect.Signature) -> inspect.Signature:
    """Trainers read the signature for the columns to keep. It cannot have `label_smoothing`, since
    Trainer takes every name with "label" in it for that of labels."""
    parameters = list(signature.parameters.values())
    for name in COLUMNS:
        if name not in signature.parameters:
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    return signature.replace(parameters=sorted(parameters, key=lambda each: each.kind))


class LossModel(TakesKeywords):
    _labels_position: int
    _takes_any_keyword: bool
    _has_users_forward: bool
    _fuses: bool

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        forward = forward_like(original, cls)["forward"]
        del forward.__wrapped__  # or whoever unwraps it would pass us by
        vars(forward)["__signature__"] = _with_columns(inspect.signature(original.forward))
        position = labels_position(original)
        return super().members_for(original) | dict(
            forward=forward,
            _labels_position=_NEVER if position is None else position,
            _takes_any_keyword=all(map(takes_any_keyword, forwards_reached(original))),
            _has_users_forward=not is_librarys(original.forward),
            _fuses=not reason_in(UNFUSED, original),
        )

    def forward(self: Any, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and not watching.must_be_one_graph():
            return _around_graph(self, args, kwargs)
        traced = is_dynamo_compiling() or watching.transform() is not None
        args, request = _begin(self, args, kwargs, "whole" if traced else "eager")
        if request is None:
            return super().forward(*args, **kwargs)
        with sharing(request.parts, request):
            return _end(request, super().forward(*args, **kwargs))

    def _replicate_for_data_parallel(self) -> Any:
        """A replica lives for one call, in a thread that cannot see what this one shares."""
        replica = super()._replicate_for_data_parallel()
        vars(replica)[_REPLICAS_SHARE] = shared(Share)
        return replica

    def _fastctc_patched(self) -> None:
        for head in heads_of(self) if self._fuses else ():
            heads.adopt(self, head)

    def _traced_heads(self) -> list[nn.Module]:
        """Those that may return a stand-in where they cannot return `Logits`."""
        return []


def _take_keywords(model: Any, kwargs: dict[str, Any]) -> dict[str, Any]:
    given = {name: kwargs.pop(name, None) for name in unclaimed(model)}
    keywords = {name: value for name, value in given.items() if is_given(value)}
    has_users_code = model._has_users_forward or "_loss_function" in model.__dict__
    if has_users_code and model._takes_any_keyword:
        kwargs.update({name: TAKEN[name] for name in keywords})
    return keywords


def _without_labels(model: Any, keywords: dict[str, Any], share: Share | None) -> None:
    """The trainer may have kept the labels, to smooth them."""
    if share is not None:
        share.offered = weights_in(keywords)
    elif keywords and model.training:
        raise ValueError(
            f"{next(iter(keywords))} needs labels. Trainer takes them out to compute the loss "
            "itself for compute_loss_func, and for label_smoothing_factor unless you call "
            "fastctc.patch(trainer)"
        )


def _begin(model: Any, args: Any, kwargs: dict[str, Any], way: str) -> tuple[Any, Request | None]:
    """Takes our keywords out of `kwargs`, and lets the labels carry them where they can."""
    keywords = _take_keywords(model, kwargs)
    share = vars(model).get(_REPLICAS_SHARE) or shared(Share)
    if share is not None and not share.is_for(weights_in(keywords)):
        share = None
    if model.training and way != "whole":
        model._fastctc_patched()

    position = model._labels_position
    by_position = len(args) > position
    if (labels := args[position] if by_position else kwargs.get("labels")) is None:
        if keywords:
            _without_labels(model, keywords, share)
        if model.training and way != "whole" and not usage(model).ran:
            note(model, NO_LABELS)
        return args, None

    shifted = kwargs.get("shift_labels") is not None
    target = kwargs["shift_labels"] if shifted else labels
    request = Request(model, keywords, plain(target))
    if request.weights is not None:
        request.weights.check(target)
        request.share = share
        request.items = kwargs.get("num_items_in_batch")
    traced_heads = [] if way == "eager" else model._traced_heads()
    if traced_heads or way == "whole":
        request.parts = [model, *traced_heads]
        request.declined = "the call is being traced or transformed as a whole"
    elif shifted or not by_position:
        kwargs["shift_labels" if shifted else "labels"] = _carrier(target, request)
    else:
        args = (*args[:position], _carrier(target, request), *args[position + 1 :])
    return args, request


def _end(request: Request, outputs: Any) -> Any:
    if not request.honoured:
        note(request.model, request.declined)
        if request.names:
            raise ValueError(f"{request.names[0]} was given, but {request.declined}")
    review_after(request.model, getattr(outputs, "loss", None))
    return outputs


@watching.never_compiled
def _with_tensors(request: Request, outputs: Any) -> Any:
    if isinstance(outputs, dict) and isinstance(outputs.get("logits"), StandIn):
        outputs["loss"], outputs["logits"] = outputs["logits"].as_tensor(outputs["loss"])
    elif isinstance(outputs, tuple):
        loss, *others = outputs
        for i, other in enumerate(others):
            if isinstance(other, StandIn):
                loss, others[i] = other.as_tensor(loss)
        outputs = (loss, *others)
    return _end(request, outputs)


_begin_eagerly = watching.never_compiled(_begin)


@functools.partial(watching.never_compiled, recursive=False)
def _around_graph(model: Any, args: Any, kwargs: dict[str, Any]) -> Any:
    """Under torch.compile: the model's own forward is compiled, and nothing before or after it."""
    args, request = _begin_eagerly(model, args, kwargs, "compiled")
    forward = super(LossModel, model).forward
    if request is None:
        return forward(*args, **kwargs)
    with sharing(request.parts, request):
        return _with_tensors(request, forward(*args, **kwargs))


def _carrier(target: Any, request: Request) -> Any:
    if (outer := request_of(target)) and not request.names:
        outer.inner.append(request)  # this model is part of another
        return target
    if type(target) not in (Tensor, Labels) or target.is_floating_point():
        request.declined = "its labels were not a plain tensor of integers"
        return target
    places = None if request.weights is None else Places.of(request.labels)
    return carrying(target, request, places)
