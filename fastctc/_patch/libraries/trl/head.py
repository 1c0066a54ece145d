"""TRL's head on `linear_log_probs`.

TRL's own `forward` still runs, with its scales, its gathering of shards and its auxiliary losses.
The model gets a copy of that function in which two global names mean something else.
"""

from collections.abc import Callable
from types import FunctionType
from typing import Any, Protocol

import torch
from torch import Tensor, nn

from fastctc._patch.libraries.transformers.inspection import Model
from fastctc._patch.libraries.transformers.refusing import Refusing
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.unreduced import awaiting_mean, part_of
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    Places,
    Weights,
    weights_in,
)
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.libraries.trl.log_probs import OurFunction
from fastctc._patch.swap.checks import why_not_plain_weights
from fastctc._patch.swap.functions import copy_of
from fastctc._patch.swap.proof import why_failed
from fastctc._patch.swap.review import review_after
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._torch.compiler import never_compiled

# The two global names.
_FUNCTION = "_ChunkedLogProbFunction"
_DROPS_IGNORED_TOKENS = "_use_triton"


class _Outputs(Protocol):
    """What TRL's forward returns. It is a dict too, which has to be kept in step."""

    loss: Tensor
    log_probs: Tensor
    label_mask: Tensor

    def __setitem__(self, name: str, value: Tensor) -> None: ...


class TrlModel(Refusing):
    description = "linear_log_probs in place of TRL's head"
    passed_on = COLUMNS

    @classmethod
    def why_not_applicable(cls, model: Model) -> str | None:
        def compare() -> None:
            OurFunction(_trls_forward(model).__globals__[_FUNCTION]).compare()

        if failure := why_failed(compare):
            return f"TRL's own head runs, since {failure}"
        if not trl_forward.can_install(model):
            return "its forward has been wrapped since TRL set it: patch the trainer before that"
        layer = model.get_output_embeddings()
        assert layer is not None
        return why_not_plain_weights(layer)

    def after_patch(self, model: Model) -> None:
        trl_forward.install(model, _our_head(_trls_forward(model)))


def _trls_forward(model: nn.Module) -> FunctionType:
    forward = trl_forward.find(model)
    assert forward is not None
    return forward


def _our_head(theirs: FunctionType) -> Callable[..., _Outputs]:
    function = OurFunction(theirs.__globals__[_FUNCTION])
    names = {_FUNCTION: function, _DROPS_IGNORED_TOKENS: lambda device: True}
    forward = copy_of(theirs, new_globals=names)

    def head(model: nn.Module, *args: Any, **kwargs: Any) -> _Outputs:
        weights = weights_in({name: kwargs.pop(name, None) for name in COLUMNS})
        with sharing([function], model):
            outputs: _Outputs = forward(model, *args, **kwargs)
        review_after(model, outputs.log_probs)
        if weights is not None:
            _apply_weights(outputs, weights, kwargs)
        return outputs

    return head


def _apply_weights(outputs: _Outputs, weights: Weights, kwargs: dict[str, Any]) -> None:
    """Weights each log-probability, and the head's own loss."""
    labels = kwargs.get("shift_labels")
    if labels is None:
        labels = kwargs["labels"]
    weights.check(labels)
    unweighted = outputs.log_probs
    count = outputs.label_mask.sum()
    shift = labels.shape[1] - unweighted.shape[1]
    weight = weights.plain().of_labels(labels.shape)[:, shift:]
    weight = weight.to(unweighted).where(outputs.label_mask, 0)
    weighted = unweighted * weight
    total = weight.abs().sum()

    # The loss keeps its auxiliary terms: only its cross-entropy is exchanged.
    items = kwargs.get("num_items_in_batch")
    their_divisor = count.clamp(min=1) if items is None else items
    our_divisor = total if items is None else torch.as_tensor(items)
    their_mean = unweighted.sum() / their_divisor
    our_mean = weighted.sum() / our_divisor.where(our_divisor != 0, 1)
    outputs["loss"] = outputs.loss + their_mean - our_mean

    places = Places.of(labels)
    if shift:
        places = places.shifted()
    outputs["log_probs"] = _for_the_trainer(weighted, weights, count, total, places)


@never_compiled
def _for_the_trainer(
    log_probs: Tensor, weights: Weights, count: Tensor, total: Tensor, places: Places
) -> Tensor:
    """SFTTrainer takes the mean of the log-probabilities itself."""
    share: Share | None = shared(Share)
    if share is None or not share.is_for(weights):
        return log_probs
    part = part_of(-log_probs, count, total, share.shift_at(places))
    return awaiting_mean(log_probs, part, share, share.items, always_scaled=False)
