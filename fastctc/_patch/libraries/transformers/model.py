"""transformers' models whose labels go to a cross-entropy or a CTC loss."""

import functools
import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

import fastctc
from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.call import LossModel, heads_of
from fastctc._patch.libraries.transformers.keywords import KEYWORDS, is_given, own_loss_function
from fastctc._patch.libraries.transformers.weights.labels import plain, request_of
from fastctc._patch.libraries.transformers.weights.request import Request
from fastctc._patch.libraries.transformers.weights.weights import Places
from fastctc._patch.logits.stand_in import StandIn
from fastctc._patch.swap.base import why_declined
from fastctc._patch.swap.sharing import shared

_OTHER_CLASSES = "the logits do not have the size of the vocabulary"


class CausalLM(LossModel):
    what = "cross_entropy or ctc_loss as its loss, with weights and the other keywords for it"
    _calls_loss_function: bool

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        # The compiler's first call cannot wait to see this. It chooses only whether the loss is
        # compiled with the model or runs after it, and both give the same result.
        code = getattr(inspect.unwrap(original.forward), "__code__", None)
        calls = "loss_function" in getattr(code, "co_names", ())
        return super().members_for(original) | {"_calls_loss_function": calls}

    def _traced_heads(self) -> list[nn.Module]:
        if not (self._calls_loss_function and own_loss_function(self) is ForCausalLMLoss):
            return []
        return [layer for head in heads_of(self) for layer in heads.layers_of(head)]

    @property
    def loss_function(self) -> Any:
        own = own_loss_function(self)
        return self._loss if own is ForCausalLMLoss else own

    @loss_function.setter
    def loss_function(self, value: Callable[..., Any]) -> None:
        ours = getattr(value, "__func__", None) is CausalLM._loss
        PreTrainedModel.loss_function.fset(self, ForCausalLMLoss if ours else value)

    def _loss(
        self,
        logits: Any,
        labels: Any,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Any = None,
        **kwargs: Any,
    ) -> Any:
        """The stock function would copy real logits to float32, and make NaN of no tokens."""
        given = labels if shift_labels is None else shift_labels
        target = plain(given)
        request, places = _request_for(self, given, kwargs)

        traced = isinstance(logits, StandIn)
        reason = None if traced else why_declined(logits, target)
        if reason and request.names and type(logits) is Tensor:
            reason = None  # only our op has these, and it can be traced and transformed
        if reason or logits.shape[-1] != vocab_size:
            rest = (vocab_size, num_items_in_batch, ignore_index, shift_labels)
            if request.names and request_of(given) is not request:
                raise ValueError(f"{request.names[0]} was given, but {reason or _OTHER_CLASSES}")
            return ForCausalLMLoss(logits, labels, *rest, **kwargs)

        if shift_labels is None:
            target = F.pad(target[..., 1:], (0, 1), value=ignore_index)
            places = places and places.shifted()
        if target.numel() == logits.shape[:-1].numel():
            target = target.reshape(logits.shape[:-1])
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.squeeze()
        options = dict(ignore_index=ignore_index, normalizer=num_items_in_batch)

        if traced and logits.real is None:
            x, matrix, bias = logits.layer
            options |= logits.curve.options() | dict(linear_bias=bias)
            op = functools.partial(fastctc.linear_cross_entropy, x, matrix, target, **options)
        else:
            logits = logits.compute() if traced else logits
            op = functools.partial(fastctc.cross_entropy, logits, target, dim=-1, **options)
        loss = request.mean(op, target, places, ignore_index)
        request.note(logits)
        return loss


def _request_for(
    model: CausalLM, labels: Any, kwargs: dict[str, Any]
) -> tuple[Request, Places | None]:
    """What is asked of the loss that has these labels and keywords, and the labels' places."""
    carried = request_of(labels)
    request = carried or shared(model)
    keywords = {name: kwargs[name] for name in KEYWORDS if is_given(kwargs.get(name))}
    if request is None or keywords:  # the user's code has called the loss, or passed them to it
        request = _with_keywords(model, request, plain(labels), keywords)
    elif carried is not None:
        return carried, labels.places
    elif request.weights is not None and labels is not request.labels:
        raise ValueError(
            f"{request.weights.name} was given, but the model changes its labels before the loss, "
            "which cannot be followed in a compiled or traced call"
        )
    return request, None if request.weights is None else Places.of(request.labels)


def _with_keywords(
    model: CausalLM, outer: Request | None, labels: Tensor, keywords: dict[str, Any]
) -> Request:
    if outer is not None and outer.weights is not None:
        raise ValueError(
            f"{outer.weights.name} was given, but the model passes {next(iter(keywords))} to its "
            "loss_function itself: pass both in the same way"
        )
    request = Request(model, keywords if outer is None else outer.options | keywords, labels)
    if request.weights is not None:
        request.weights.check(labels)
    if outer is not None:
        request.model = outer.model
        request.inner = outer.inner
        outer.honoured = True
    return request
