"""transformers' causal language models.

In training with labels, the head returns `LazyLogits`, and the model's own code goes on as ever. If
they reach the loss unused, the head is called again, and computes the fused loss inside that call:
the one place where its weight is whole under every layout of FSDP.
"""

import inspect
from collections.abc import Callable, Iterator
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn
from transformers import PreTrainedModel
from transformers.loss.loss_utils import ForCausalLMLoss

import fastctc
from fastctc._patch.lazy_logits import LazyLogits, Projection
from fastctc._patch.pretrained import (
    LossFunctionSwap,
    forward_like,
    names_in_forward,
    own_loss_function,
)
from fastctc._patch.swap import Choice, Swap, apply, sharing, why_not_stock
from fastctc._patch.torch_modules import is_ordinary


class _Call:
    """What a model and its head share during one forward pass."""

    def __init__(self, head: nn.Module, token_weight: Tensor | None) -> None:
        self.head, self.token_weight = head, token_weight
        self.projection: Projection | None = None
        self.loss_options: dict[str, Any] | None = None
        self.loss_was_called = False


class Head(Swap):
    what = "linear_cross_entropy, in training with labels, unless the model itself reads the logits"

    def __call__(self: Any, *args: Any, **kwargs: Any) -> Any:
        call = self._fastctc_call
        first = call is not None and call.projection is None and torch.is_grad_enabled()
        if not (first and len(args) == 1 and is_ordinary(args[0])):
            return super().__call__(*args, **kwargs)
        # Before FSDP's hooks gather anything. The next call is for the loss or the real logits.
        call.projection = Projection(call.head, self, args[0])
        return LazyLogits(call.projection)

    def forward(self: Any, input: Tensor) -> Any:
        call = self._fastctc_call
        if call is None or call.loss_options is None:
            return super().forward(input)
        return fastctc.linear_cross_entropy(
            input, self.weight, linear_bias=self.bias, **call.loss_options
        )


def _layers(head: Any) -> list[Any]:
    """The head, or in peft's `modules_to_save` the copies that it chooses from."""
    if type(head).__name__.endswith("ModulesToSaveWrapper"):
        return [head.original_module, *head.modules_to_save.values()]
    return [head]


def _is_unobserved(module: nn.Module) -> bool:
    """A hook may expect logits. FSDP's do not."""
    hooks = (module._forward_pre_hooks, module._forward_hooks)
    allowed = 1 if hasattr(module, "_get_fsdp_state") else 0
    backward = len(module._backward_hooks) + len(module._backward_pre_hooks)
    return not backward and all(len(registered) <= allowed for registered in hooks)


def _can_defer(head: nn.Module) -> bool:
    layers = _layers(head)
    ours = all(isinstance(layer, Head) and "forward" not in layer.__dict__ for layer in layers)
    return ours and all(_is_unobserved(module) for module in (head, *layers))


class CausalLM(LossFunctionSwap):
    what = "cross_entropy as its loss, with token_weight"
    _labels_position: int
    get_output_embeddings: Callable[[], nn.Module]

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        weight = inspect.Parameter("token_weight", inspect.Parameter.KEYWORD_ONLY, default=None)
        position = list(inspect.signature(original.forward).parameters).index("labels") - 1
        return forward_like(original, cls, weight) | {"_labels_position": position}

    def forward(self: Any, *args: Any, token_weight: Tensor | None = None, **kwargs: Any) -> Any:
        by_position = len(args) > self._labels_position
        if (args[self._labels_position] if by_position else kwargs.get("labels")) is None:
            if token_weight is not None and self.training:
                raise ValueError(
                    "token_weight needs labels. Trainer takes them out to compute the loss itself "
                    "for label_smoothing_factor or compute_loss_func, without the weights"
                )
            return super().forward(*args, **kwargs)
        call = _Call(self.get_output_embeddings(), token_weight)
        if type(call.head) is nn.Linear and not torch.compiler.is_compiling():
            apply(call.head, Head)  # it has been replaced, as by `resize_token_embeddings`
        # DataParallel could not gather lazy logits.
        defer = self.training and not getattr(self, "_is_replica", False) and _can_defer(call.head)
        with sharing([self, *(_layers(call.head) if defer else [])], call):
            outputs = super().forward(*args, **kwargs)
        if call.projection is not None:
            call.projection.overdue = True
        if token_weight is not None and not call.loss_was_called:
            raise ValueError("token_weight was given, but the model did not use its stock loss")
        return outputs

    def wrap_loss(self, loss_function: Callable[..., Any]) -> Callable[..., Any]:
        return self._loss if loss_function is ForCausalLMLoss else loss_function

    def _loss(
        self,
        logits: Any,
        labels: Tensor,
        vocab_size: int,
        num_items_in_batch: Any = None,
        ignore_index: int = -100,
        shift_labels: Tensor | None = None,
        **kwargs: Any,
    ) -> Any:
        call = getattr(self, "_fastctc_call", None)  # somebody may have kept this past `unpatch`
        weight = kwargs.get("token_weight") if call is None else call.token_weight
        lazy = isinstance(logits, LazyLogits)
        if not (lazy or is_ordinary(logits)) or logits.shape[-1] != vocab_size:
            rest = (vocab_size, num_items_in_batch, ignore_index, shift_labels)
            return ForCausalLMLoss(logits, labels, *rest, **kwargs)

        target = labels if shift_labels is None else shift_labels
        if weight is not None and getattr(weight, "shape", None) != target.shape:
            found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
            raise ValueError(
                f"token_weight must have the labels' shape {tuple(target.shape)}, not {found} "
                "(prompt tuning puts its virtual tokens before the labels, so pad it likewise)"
            )
        if shift_labels is None:
            target = F.pad(labels[..., 1:], (0, 1), value=ignore_index)
            weight = None if weight is None else F.pad(weight[..., 1:], (0, 1))
        if target.numel() == logits.shape[:-1].numel():
            target = target.reshape(logits.shape[:-1])
            weight = None if weight is None else weight.reshape(target.shape)
        if isinstance(num_items_in_batch, Tensor):
            num_items_in_batch = num_items_in_batch.squeeze()
        options: dict[str, Any] = dict(
            target=target,
            ignore_index=ignore_index,
            token_weight=weight,
            normalizer=num_items_in_batch,
        )

        if call is not None:
            call.loss_was_called = True
        form = logits.scale_and_softcap() if lazy and logits.real is None else None
        if call is None or form is None:
            return fastctc.cross_entropy(logits.compute() if lazy else logits, dim=-1, **options)
        call.loss_options = options | dict(logit_scale=form[0], softcap=form[1])
        loss = logits.projection.module(logits.projection.hidden)
        call.loss_options = None
        return loss


def choose(module: Any) -> Iterator[Choice]:
    if not isinstance(module, PreTrainedModel) or not module.can_generate():
        return
    head = module.get_output_embeddings()
    if head is None or "labels" not in inspect.signature(type(module).forward).parameters:
        return
    if "forward" in module.__dict__ and not isinstance(module, CausalLM):
        yield Choice(module, "its forward has been wrapped: patch the model before that")
    elif "loss_function" not in names_in_forward(module):
        yield Choice(module, "its forward does not call loss_function")
    elif own_loss_function(module) is not ForCausalLMLoss:
        yield Choice(module, "its loss_function is not transformers' ForCausalLMLoss")
    else:
        yield Choice(module, CausalLM)
        for layer in _layers(head):
            plain = isinstance(layer, nn.Linear) and not why_not_stock(layer, nn.Linear)
            reason = "it is not a plain Linear, so the loss takes its full logits"
            yield Choice(layer, Head if plain else reason)
