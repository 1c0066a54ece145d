"""The `loss_function` of a causal language model.

The stock one would copy real logits to float32, and make NaN of a batch without tokens.
"""

import functools
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers.loss.loss_utils import ForCausalLMLoss

import fastctc
from fastctc._patch.libraries.transformers.keywords import KEYWORDS, is_given
from fastctc._patch.libraries.transformers.loss_function import WithOurLoss, own_loss_function
from fastctc._patch.libraries.transformers.weights.labels import plain, request_of
from fastctc._patch.libraries.transformers.weights.request import Request
from fastctc._patch.libraries.transformers.weights.weights import Places
from fastctc._patch.logits.stand_in import StandIn
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.sharing import shared


def has_stock_causal_loss(model: nn.Module) -> bool:
    return own_loss_function(model) is ForCausalLMLoss


class WithOurCausalLoss(WithOurLoss):
    def _stock_loss(self) -> Any:
        return ForCausalLMLoss

    def _loss(
        self,
        logits: Tensor | StandIn,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Tensor | int | None = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        given = labels if shift_labels is None else shift_labels
        target = plain(given)
        request, places = _request_for(self, given, kwargs)

        if reason := _why_stock(logits, target, vocab_size, request):
            if request.names and request_of(given) is not request:
                raise ValueError(f"{request.names[0]} was given, but {reason}")
            return ForCausalLMLoss(
                logits, labels, vocab_size, num_items_in_batch, ignore_index, shift_labels, **kwargs
            )

        if shift_labels is None:
            target = F.pad(target[..., 1:], (0, 1), value=ignore_index)
            if places is not None:
                places = places.shifted()
        if target.numel() == logits.shape[:-1].numel():
            target = target.reshape(logits.shape[:-1])
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.squeeze()

        if isinstance(logits, StandIn) and logits.real is not None:
            logits = logits.real
        op = _op_for(logits, target, ignore_index=ignore_index, normalizer=num_items_in_batch)
        loss = request.mean(op, target, places, ignore_index)
        request.note(logits)
        return loss


def _why_stock(
    logits: Tensor | StandIn, target: Tensor, vocab_size: int, request: Request
) -> str | None:
    """Why transformers' own function has to run."""
    if not isinstance(logits, StandIn):
        reason = why_not_plain_call(logits, target)
        # Only our op has the keywords, and it can be traced and transformed.
        is_ours_anyway = bool(request.names) and type(logits) is Tensor
        if reason and not is_ours_anyway:
            return reason
    if logits.shape[-1] != vocab_size:
        return "the logits do not have the size of the vocabulary"
    return None


def _op_for(logits: Tensor | StandIn, target: Tensor, **options: Any) -> Callable[..., Tensor]:
    if not isinstance(logits, StandIn):
        return functools.partial(fastctc.cross_entropy, logits, target, dim=-1, **options)
    x, weight, bias = logits.layer
    options |= logits.curve.options()
    return functools.partial(
        fastctc.linear_cross_entropy, x, weight, target, linear_bias=bias, **options
    )


def _request_for(
    model: nn.Module, labels: Any, kwargs: dict[str, Any]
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
    if request.weights is None:
        return request, None
    return request, Places.of(request.labels)


def _with_keywords(
    model: nn.Module, outer: Request | None, labels: Tensor, keywords: dict[str, Any]
) -> Request:
    """`outer` is the request of the model's call, inside which the loss was given `keywords`."""
    if outer is not None:
        if outer.weights is not None:
            raise ValueError(
                f"{outer.weights.name} was given, but the model passes {next(iter(keywords))} to "
                "its loss_function itself: pass both in the same way"
            )
        keywords = outer.options | keywords
    request = Request(model, keywords, labels)
    if request.weights is not None:
        request.weights.check(labels)
    if outer is not None:
        request.model = outer.model
        request.inner = outer.inner
        outer.honoured = True
    return request
