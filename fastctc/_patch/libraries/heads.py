"""Output layers, in any model. In training they return logits that have no values yet."""

import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._linear.arguments import Layer
from fastctc._patch.libraries.torch.convolution import is_pointwise
from fastctc._patch.logits.evaluation import Evaluation
from fastctc._patch.logits.logits import deferred
from fastctc._patch.logits.pausing import Pause
from fastctc._patch.logits.projection import Projection
from fastctc._patch.logits.stand_in import StandIn
from fastctc._patch.swap.base import Choice, Swap
from fastctc._patch.swap.checks import why_not_plain_call, why_not_plain_weights, why_not_stock
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.review import review_after
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.swapped import Swapped
from fastctc._patch.swap.usage import NO_LOSS, Usage, count_with, note, note_in_graph, usage_of
from fastctc._torch.compiler import must_be_one_graph, never_compiled
from fastctc._torch.hooks import has_only_fsdp_hooks, is_under_fsdp, is_wrapped_for_dtensors

OutputLayer = nn.Linear | nn.Conv1d
_Layer = TypeVar("_Layer", bound=nn.Module)

NAMES = ("lm_head", "ctc_head", "ctc_lin")  # the last is that of SpeechBrain's recipes
LOSS_ONLY = object()  # shared by a trainer while it evaluates, and will not read the logits
FULL_LOGITS = "so the loss takes its full logits"
ONE_GRAPH = "it was compiled with fullgraph=True"
_HOOKS = "it has hooks, which may need its logits"

# For each head, the usage of every model that it belongs to, by that usage's id.
_owners: weakref.WeakKeyDictionary[nn.Module, dict[int, Usage]] = weakref.WeakKeyDictionary()
# For each model, the usage of its first head, which may since have been replaced.
_first_heads: weakref.WeakKeyDictionary[nn.Module, Usage] = weakref.WeakKeyDictionary()
_pauses: weakref.WeakKeyDictionary[nn.Module, Pause] = weakref.WeakKeyDictionary()


class NamedHeads(Library):
    """Those in `patch(model, heads=...)`."""

    def choose_first(self, name: str, model: nn.Module) -> Iterator[Choice]:
        if name:  # the user's names are those in the main model
            return
        for path in self.heads:
            try:
                head = model.get_submodule(path)
            except AttributeError as error:
                raise ValueError(f"heads names {path!r}, which the model lacks: {error}") from None
            yield from choices(head)


class UsualHeads(Library):
    """In a model of any library, a head is known by its name."""

    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if hasattr(module, "get_output_embeddings"):  # such a model says itself which it is
            return
        for name, child in module.named_children():
            if name in NAMES:
                yield from choices(child)


def choices(head: nn.Module) -> Iterator[Choice]:
    layers = layers_of(head)
    if not layers:
        yield Choice(head, f"it has no Linear or Conv1d, {FULL_LOGITS}")
    for layer in layers:
        yield _swap_for(layer).choice(layer)


def layers_of(head: nn.Module) -> list[OutputLayer]:
    """Those of its layers that make logits. An adapter's wrapper has several."""
    layers = [part for part in head.modules() if isinstance(part, (nn.Linear, nn.Conv1d))]
    return [layer for layer in layers if _outputs(layer) == _outputs(layers[-1])]


def _outputs(layer: OutputLayer) -> int:
    return layer.out_channels if isinstance(layer, nn.Conv1d) else layer.out_features


def _swap_for(layer: OutputLayer) -> type[Swap[Any]]:
    if isinstance(layer, nn.Conv1d):
        return PointwiseHead
    if not is_wrapped_for_dtensors(layer):
        return LinearHead
    from fastctc._patch.libraries.torch.tensor_parallel import ShardedHead  # slow to import

    return ShardedHead


def adopt(model: nn.Module, head: nn.Module) -> None:
    """A model's head may have been replaced or wrapped, as by `resize_token_embeddings` or LoRA."""
    for layer in layers_of(head):
        if not isinstance(layer, Swapped):
            swap = _swap_for(layer)
            if swap.why_not_applicable(layer):
                continue
            swap.apply(layer)
        if model not in _first_heads:
            _first_heads[model] = usage_of(layer)
        count_with(_first_heads[model], layer)
        owner = usage_of(model)
        _owners.setdefault(layer, {})[id(owner)] = owner


class Head(Swap[_Layer]):
    counts_calls = False  # the op runs only when the logits reach a loss

    def decline(self, head: _Layer, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling():
            note_in_graph(id(head), reason)
        return super().decline(head, reason, *args, **kwargs)


class LinearHead(Head[nn.Linear]):
    description = (
        "linear_cross_entropy or linear_ctc_loss, in training, if its logits go to such a loss"
    )

    @classmethod
    def why_not_applicable(cls, head: nn.Linear) -> str | None:
        if reason := why_not_stock(head, nn.Linear) or why_not_plain_weights(head):
            return f"{reason}, {FULL_LOGITS}"
        return why_hooked(head)

    def run(self, head: nn.Linear, /, input: Tensor) -> Any:
        # The check is here so that the weight is read once, since a parametrization may have state.
        layer = Layer(input, head.weight, head.bias)
        if reason := _why_not_put_off(head, layer):
            return self.decline(head, reason, input)
        return _logits(head, layer)


class PointwiseHead(Head[nn.Conv1d]):
    description = LinearHead.description
    replaces = "_conv_forward"

    @classmethod
    def why_not_applicable(cls, head: nn.Conv1d) -> str | None:
        reason = (
            _why_not_pointwise(head)
            or why_not_stock(head, nn.Conv1d, "_conv_forward")
            or why_not_plain_weights(head)
        )
        if reason:
            return f"{reason}, {FULL_LOGITS}"
        return why_hooked(head)

    def why_declined(
        self, head: nn.Conv1d, /, input: Tensor, weight: Tensor, bias: Tensor | None
    ) -> str | None:
        if reason := _why_not_pointwise(head) or why_not_plain_call(input, weight, bias):
            return reason
        if input.dim() < 2:
            return "its input had one dimension"
        if weight.shape[1] == 1:  # torch then chooses other strides for the result
            return "it has one input channel"
        return None

    def run(self, head: nn.Conv1d, /, input: Tensor, weight: Tensor, bias: Tensor | None) -> Any:
        layer = Layer(input.mT, weight[..., 0], bias)
        if reason := _why_not_put_off(head, layer):
            return self.decline(head, reason, input, weight, bias)
        logits = _logits(head, layer)
        return logits.mT.clone(memory_format=torch.contiguous_format)  # torch's is never a view


def _why_not_pointwise(conv: nn.Conv1d) -> str | None:
    return None if is_pointwise(conv) else "it is a convolution, but not a pointwise one"


def why_hooked(head: nn.Module) -> str | None:
    if has_only_fsdp_hooks(head) or isinstance(head, Swapped):
        return None
    return "it has hooks, which may need its logits: remove them, and patch again"


def _why_not_put_off(head: nn.Module, layer: Layer) -> str | None:
    """Why the head has to compute its logits now."""
    if reason := why_not_for_a_loss(head, layer):
        return reason
    if "forward" in head.__dict__:
        return _HOOKS
    if reason := why_logits_are_watched(head):
        return reason
    if is_dynamo_compiling() and must_be_one_graph() and not _may_return_stand_in(head):
        return ONE_GRAPH
    return None


def why_not_for_a_loss(head: nn.Module, layer: Layer) -> str | None:
    """Why no fused loss could take this call."""
    x, weight, bias = layer
    if reason := why_not_plain_call(x, weight, bias):
        return reason
    given = [tensor for tensor in layer if tensor is not None]
    needs_gradient = torch.is_grad_enabled() and any(tensor.requires_grad for tensor in given)
    if not (head.training and needs_gradient) and not _may_go_unread():
        return "it was in eval mode, or needed no gradient"
    has_rows = x.dim() > 1 and x.numel() > 0
    if not (can_be_multiplied(given) and has_rows and x.shape[-1] == weight.shape[1]):
        return "its input was empty, had one dimension or did not match its weight"
    return "it has one class" if len(weight) <= 1 else None


def why_logits_are_watched(module: nn.Module) -> str | None:
    if not has_only_fsdp_hooks(module):
        return _HOOKS
    if getattr(module, "_is_replica", False):
        return "DataParallel gathers its logits"
    return None


def _may_go_unread() -> bool:
    """Whether a trainer evaluates only the loss, or may want only the best classes besides."""
    if is_dynamo_compiling() or torch.is_inference_mode_enabled():
        return False
    evaluation = shared(Evaluation)
    return bool(shared(LOSS_ONLY)) or (evaluation is not None and not evaluation.needs_values)


def can_be_multiplied(tensors: list[Tensor]) -> bool:
    first = tensors[0]
    if any(tensor.device != first.device for tensor in tensors):
        return False
    if torch.is_autocast_enabled(first.device.type) and all(each.itemsize < 8 for each in tensors):
        return True
    return all(tensor.dtype == first.dtype for tensor in tensors)


def _may_return_stand_in(head: nn.Module) -> bool:
    """Under torch.compile. A model whose loss takes a stand-in shares its call with its head."""
    if shared(head) is None:
        return False
    return must_be_one_graph() or not is_under_fsdp(head)


def _logits(head: nn.Module, layer: Layer) -> Tensor | StandIn:
    if is_dynamo_compiling() and _may_return_stand_in(head):
        note(head, None)
        note_in_graph(id(head), None)
        return StandIn.of(layer, id(head))
    return _put_off(head, layer, between_graphs=is_dynamo_compiling())


@never_compiled
def _put_off(head: nn.Module, layer: Layer, between_graphs: bool) -> Tensor:
    projection = Projection(*layer, borrowed=is_under_fsdp(head))
    review_after(head, layer.input)
    return logits_for(head, projection, between_graphs, NO_LOSS)


def logits_for(
    head: nn.Module, projection: Projection, between_graphs: bool, until_fused: str
) -> Tensor:
    """What a head or a joiner returns. The report says `until_fused` before its first loss."""
    # Or a rank that reads its logits would take another path than the others.
    if not is_under_fsdp(head) and projection.shards is None:
        projection.source.pause = _pauses.get(head) or _pauses.setdefault(head, Pause())
    projection.between_graphs = between_graphs
    if not projection.with_grad and (evaluation := shared(Evaluation)) is not None:
        evaluation.add(projection)
    usage = usage_of(head)
    projection.usages = [usage, *_owners.get(head, {}).values()]
    if not usage.ran and not usage.declined:
        usage.declined = until_fused
    return deferred(projection)
