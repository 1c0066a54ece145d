"""transformers' models with a cross-entropy over tokens: causal, masked and encoder-decoder."""

import inspect
from collections.abc import Callable
from typing import Any

import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

import fastctc
from fastctc._patch import heads
from fastctc._patch.heads import Head as Head  # where pickles look for it
from fastctc._patch.keywords import own_loss_function
from fastctc._patch.labels import Labels, plain
from fastctc._patch.pretrained import LossModel, heads_of
from fastctc._patch.sharing import shared
from fastctc._patch.stand_in import StandIn
from fastctc._patch.swap import names_in, why_declined


def has_stock_causal_loss(model: Any) -> bool:
    """Whether it shifts its labels and takes their mean loss, as transformers' function does."""
    return "loss_function" in names_in(model) and own_loss_function(model) is ForCausalLMLoss


class CausalLM(LossModel):
    what = "cross_entropy as its loss, with token_weight, label_smoothing and z_loss"
    keywords = ("token_weight", "label_smoothing", "z_loss")
    _calls_loss_function: bool

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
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
        target = labels if shift_labels is None else shift_labels
        if type(target) is Labels:
            request, weight, target = target.request, target.weight, plain(target)
        else:
            request = shared(self)
            weight = None if request is None else request.weight
        options = {name: kwargs[name] for name in CausalLM.keywords if kwargs.get(name) is not None}
        if request is not None:  # otherwise this has been called by itself
            options = dict(request.options)
            if request.divisor is not None:
                num_items_in_batch = request.divisor.to(logits.device)
        weight = options.pop("token_weight", weight)

        traced = isinstance(logits, StandIn)
        reason = None if traced else why_declined(logits, target)
        if reason and (options or weight is not None) and type(logits) is Tensor:
            reason = None  # only our op has these, and it can be traced and transformed
        if reason or logits.shape[-1] != vocab_size:
            rest = (vocab_size, num_items_in_batch, ignore_index, shift_labels)
            return ForCausalLMLoss(logits, labels, *rest, **kwargs)

        if shift_labels is None:
            target = F.pad(target[..., 1:], (0, 1), value=ignore_index)
            weight = None if weight is None else F.pad(weight[..., 1:], (0, 1))
        if target.numel() == logits.shape[:-1].numel():
            target = target.reshape(logits.shape[:-1])
            weight = None if weight is None else weight.reshape(target.shape)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.squeeze()
        options |= dict(ignore_index=ignore_index, token_weight=weight)
        options["normalizer"] = num_items_in_batch

        if traced and logits.real is None:
            x, matrix, bias = logits.layer
            options |= logits.curve.options()
            loss = fastctc.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options)
        else:
            logits = logits.compute() if traced else logits
            loss = fastctc.cross_entropy(logits, target, dim=-1, **options)
        if request is not None:
            request.note(logits)
        return loss
