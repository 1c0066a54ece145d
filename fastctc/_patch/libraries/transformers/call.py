"""What comes before and after the own `forward` of a model that computes a loss."""

import enum
import inspect
from typing import Any, NamedTuple

from torch import Tensor, nn

from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.causal_loss import has_stock_causal_loss
from fastctc._patch.libraries.transformers.exceptions import why_head_is_not_fused
from fastctc._patch.libraries.transformers.inspection import (
    BY_NAME_ONLY,
    Model,
    forwards_reached,
    heads_of,
    is_librarys,
    labels_position,
    takes_any_keyword,
)
from fastctc._patch.libraries.transformers.keywords import TAKEN, is_given, unclaimed
from fastctc._patch.libraries.transformers.weights.labels import Labels, carrying, plain, request_of
from fastctc._patch.libraries.transformers.weights.request import Request
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import Places, weights_in
from fastctc._patch.swap.review import review_after
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.usage import NO_LABELS, note, usage_of

REPLICAS_SHARE = "_fastctc_share"  # the attribute in which DataParallel's replicas have it


class Mode(enum.Enum):
    """How much of a call a tool records."""

    EAGER = enum.auto()
    FORWARD_COMPILED = enum.auto()  # the model's own forward, and nothing before or after it
    ALL_TRACED = enum.auto()  # as with fullgraph=True, export and torch.func


class Traits(NamedTuple):
    """What follows from a model's class."""

    labels_position: int
    takes_any_keyword: bool
    has_users_forward: bool
    fuses_head: bool
    # The compiler's first call cannot wait to see this. It chooses only whether the loss is
    # compiled with the model or runs after it, and both give the same result.
    calls_loss_function: bool


def traits_of(cls: type[nn.Module]) -> Traits:
    position = labels_position(cls)
    code = getattr(inspect.unwrap(cls.forward), "__code__", None)
    return Traits(
        labels_position=BY_NAME_ONLY if position is None else position,
        takes_any_keyword=all(map(takes_any_keyword, forwards_reached(cls))),
        has_users_forward=not is_librarys(cls.forward),
        fuses_head=why_head_is_not_fused(cls) is None,
        calls_loss_function="loss_function" in getattr(code, "co_names", ()),
    )


def adopt_heads(model: Model, traits: Traits) -> None:
    if traits.fuses_head:
        for head in heads_of(model):
            heads.adopt(model, head)


def begin(
    model: Model, traits: Traits, mode: Mode, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> tuple[tuple[Any, ...], Request | None]:
    """Takes our keywords out of `kwargs`, and lets the labels carry them where they can. Returns
    the new `args`, and the request if the call has labels."""
    keywords = _take_keywords(model, traits, kwargs)
    share = _share_for(model, keywords)
    keeps_records = model.training and mode is not Mode.ALL_TRACED
    if keeps_records:
        adopt_heads(model, traits)

    position = traits.labels_position
    is_positional = len(args) > position
    labels = args[position] if is_positional else kwargs.get("labels")
    if labels is None:
        if keywords:
            _without_labels(model, keywords, share)
        if keeps_records and not usage_of(model).ran:
            note(model, NO_LABELS)
        return args, None

    is_shifted = kwargs.get("shift_labels") is not None
    target = kwargs["shift_labels"] if is_shifted else labels
    request = Request(model, keywords, plain(target))
    if request.weights is not None:
        request.weights.check(target)
        request.share = share
        request.items = kwargs.get("num_items_in_batch")

    traced_heads = [] if mode is Mode.EAGER else _heads_with_stand_ins(model, traits)
    if traced_heads or mode is Mode.ALL_TRACED:
        request.parts = [model, *traced_heads]
        request.declined = "the call is being traced or transformed as a whole"
    elif is_shifted:
        kwargs["shift_labels"] = _carrier(target, request)
    elif is_positional:
        args = (*args[:position], _carrier(target, request), *args[position + 1 :])
    else:
        kwargs["labels"] = _carrier(target, request)
    return args, request


def end(request: Request, outputs: object) -> None:
    if not request.honoured:
        note(request.model, request.declined)
        if request.names:
            raise ValueError(f"{request.names[0]} was given, but {request.declined}")
    review_after(request.model, getattr(outputs, "loss", None))


def _take_keywords(model: Model, traits: Traits, kwargs: dict[str, Any]) -> dict[str, Any]:
    removed = {name: kwargs.pop(name, None) for name in unclaimed(model)}
    keywords = {name: value for name, value in removed.items() if is_given(value)}
    has_users_code = traits.has_users_forward or "_loss_function" in model.__dict__
    if has_users_code and traits.takes_any_keyword:
        kwargs.update({name: TAKEN[name] for name in keywords})
    return keywords


def _share_for(model: Model, keywords: dict[str, Any]) -> Share | None:
    share: Share | None = vars(model).get(REPLICAS_SHARE) or shared(Share)
    if share is not None and share.is_for(weights_in(keywords)):
        return share
    return None


def _without_labels(model: Model, keywords: dict[str, Any], share: Share | None) -> None:
    """The trainer may have kept the labels, to smooth them."""
    if share is not None:
        share.offered = weights_in(keywords)
    elif model.training:
        raise ValueError(
            f"{next(iter(keywords))} needs labels. Trainer takes them out to compute the loss "
            "itself for compute_loss_func, and for label_smoothing_factor unless you call "
            "fastctc.patch(trainer)"
        )


def _heads_with_stand_ins(model: Model, traits: Traits) -> list[nn.Module]:
    """Those that may return a stand-in where they cannot return `Logits`."""
    if not (traits.calls_loss_function and has_stock_causal_loss(model)):
        return []
    return [layer for head in heads_of(model) for layer in heads.layers_of(head)]


def _carrier(target: Tensor, request: Request) -> Tensor:
    outer = request_of(target)
    if outer is not None and not request.names:
        outer.inner.append(request)  # this model is part of another
        return target
    if type(target) not in (Tensor, Labels) or target.is_floating_point():
        request.declined = "its labels were not a plain tensor of integers"
        return target
    places = None if request.weights is None else Places.of(request.labels)
    return carrying(target, request, places)
