"""Output layers, in any model. In training they return logits that have no values yet."""

import weakref
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._core import watching
from fastctc._linear.arguments import Layer
from fastctc._patch.libraries.torch.modules import is_pointwise
from fastctc._patch.logits.logits import deferred
from fastctc._patch.logits.pausing import Pause
from fastctc._patch.logits.projection import Projection
from fastctc._patch.logits.stand_in import StandIn
from fastctc._patch.swap import base as swap
from fastctc._patch.swap.base import Choice, Swap
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.usage import NO_LOSS, count_with, note, note_in_graph, review_after, usage

NAMES = ("lm_head", "ctc_head", "ctc_lin")  # the last is that of SpeechBrain's recipes
LOSS_ONLY = object()  # shared by a trainer while it evaluates, and will not read the logits
# The usage of each model that a head belongs to.
_owners: weakref.WeakKeyDictionary[nn.Module, dict[int, Any]] = weakref.WeakKeyDictionary()
# The usage of each model's head, which may be replaced.
_first_heads: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
_pauses: weakref.WeakKeyDictionary[nn.Module, Pause] = weakref.WeakKeyDictionary()


def _wants_only_loss() -> bool:
    return not is_dynamo_compiling() and shared(LOSS_ONLY) and not torch.is_inference_mode_enabled()


def _why_eager(head: Any, x: Any, weight: Tensor, bias: Tensor | None) -> str | None:
    if reason := swap.why_declined(x, weight, bias):
        return reason
    given = [t for t in (x, weight, bias) if t is not None]
    trains = head.training and torch.is_grad_enabled() and any(t.requires_grad for t in given)
    if not (trains or _wants_only_loss()):
        return "it was in eval mode, or needed no gradient"
    if "forward" in head.__dict__ or not watching.has_only_fsdp_hooks(head):
        return "it has hooks, which may need its logits"
    if getattr(head, "_is_replica", False):
        return "DataParallel gathers its logits"
    autocast = torch.is_autocast_enabled(x.device.type) and all(t.itemsize < 8 for t in given)
    alike = all(t.device == x.device and (autocast or t.dtype == x.dtype) for t in given)
    if not (alike and x.dim() > 1 and x.numel() and x.shape[-1] == weight.shape[1]):
        return "its input was empty, had one dimension or did not match its weight"
    return None if len(weight) > 1 else "it has one class"


@watching.never_compiled
def _put_off(head: Any, layer: Layer, compiling: bool) -> Tensor:
    sharded = watching.is_under_fsdp(head)
    projection = Projection(*layer, borrowed=sharded)
    if not sharded:  # or a rank that reads its logits would take another path than the others
        projection.source.pause = _pauses.get(head) or _pauses.setdefault(head, Pause())
    projection.between_graphs = compiling
    projection.usages = [usage(head), *_owners.get(head, {}).values()]
    used = usage(head)
    used.declined = used.declined or (None if used.ran else NO_LOSS)
    review_after(head, layer.input)
    return deferred(projection)


def _project(head: Any, layer: Layer) -> Any:
    """None if the head has to run now."""
    reason = _why_eager(head, *layer)
    if reason is None and is_dynamo_compiling():
        whole = watching.must_be_one_graph()
        if shared(head) and (whole or not watching.is_under_fsdp(head)):
            note(head, None)
            note_in_graph(id(head), None)
            return StandIn.of(layer, id(head))
        reason = "it was compiled with fullgraph=True" if whole else None
    if reason is None:
        return _put_off(head, layer, is_dynamo_compiling())
    note(head, reason)
    if is_dynamo_compiling():
        note_in_graph(id(head), reason)
    return None


class Head(Swap):
    what = "linear_cross_entropy or linear_ctc_loss, in training, if its logits go to such a loss"

    def forward(self: Any, input: Tensor) -> Any:
        logits = _project(self, Layer(input, self.weight, self.bias))
        return super().forward(input) if logits is None else logits


class PointwiseHead(Swap):
    what = Head.what

    def _conv_forward(self: Any, input: Any, weight: Tensor, bias: Tensor | None) -> Any:
        reason = _why_not_pointwise(self) or swap.why_declined(input, weight, bias)
        if reason or input.dim() < 2:
            note(self, reason or "its input had one dimension")
        elif weight.shape[1] == 1:  # torch then chooses other strides for the result
            note(self, "it has one input channel")
        elif (logits := _project(self, Layer(input.mT, weight[..., 0], bias))) is not None:
            return logits.mT.clone(memory_format=torch.contiguous_format)  # never a view
        return super()._conv_forward(input, weight, bias)  # type: ignore[misc]


def _why_not_pointwise(conv: Any) -> str | None:
    return None if is_pointwise(conv) else "it is a convolution, but not a pointwise one"


def layers_of(head: nn.Module) -> list[nn.Module]:
    """Those of its layers that make logits. An adapter's wrapper has several."""
    kinds = (nn.Linear, nn.Conv1d)
    found = [part for part in head.modules() if isinstance(part, kinds)]
    sizes = [getattr(part, "out_features", None) or part.out_channels for part in found]
    return [part for part, size in zip(found, sizes, strict=True) if size == sizes[-1]]


def _outcome(layer: nn.Module) -> type[Swap] | str:
    advice = ", so the loss takes its full logits"
    if isinstance(layer, nn.Conv1d):
        reason = _why_not_pointwise(layer) or swap.why_not_stock(layer, nn.Conv1d, "_conv_forward")
    else:
        reason = swap.why_not_stock(layer, nn.Linear)
    if reason := reason or swap.why_not_plain_weights(layer):
        return reason + advice
    if not watching.has_only_fsdp_hooks(layer) and not isinstance(layer, Swap):
        return "it has hooks, which may need its logits: remove them, and patch again"
    return PointwiseHead if isinstance(layer, nn.Conv1d) else Head


def adopt(model: nn.Module, head: nn.Module) -> None:
    """A model's head may have been replaced or wrapped, as by `resize_token_embeddings` or LoRA."""
    for layer in layers_of(head):
        if not isinstance(layer, Swap) and not isinstance(outcome := _outcome(layer), str):
            swap.apply(layer, outcome)
        if isinstance(layer, Swap):
            count_with(
                _first_heads.get(model) or _first_heads.setdefault(model, usage(layer)), layer
            )
            _owners.setdefault(layer, {})[id(usage(model))] = usage(model)


def choices(head: nn.Module) -> Iterator[Choice]:
    layers = layers_of(head)
    yield from (Choice(layer, _outcome(layer)) for layer in layers)
    if not layers:
        yield Choice(head, "it has no Linear or Conv1d, so the loss takes its full logits")


def choose(module: nn.Module) -> Iterator[Choice]:
    """In a model of any library, a head is known by its name."""
    if not hasattr(module, "get_output_embeddings"):
        for name, child in module.named_children():
            if name in NAMES:
                yield from choices(child)
