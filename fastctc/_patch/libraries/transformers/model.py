"""transformers' models whose labels go to a cross-entropy or a CTC loss.

Their own code runs. Their heads return logits that have no values yet (heads.py), and their labels
take the call's keywords to the loss (weights/labels.py), so no model needs a `forward` of its own
here.
"""

import functools
import inspect
from typing import Any

from torch.compiler import is_dynamo_compiling

from fastctc._patch.libraries.transformers import call
from fastctc._patch.libraries.transformers.call import Mode
from fastctc._patch.libraries.transformers.causal_loss import WithOurCausalLoss
from fastctc._patch.libraries.transformers.exceptions import why_no_keywords
from fastctc._patch.libraries.transformers.inspection import Model
from fastctc._patch.libraries.transformers.keywords import TakesKeywords
from fastctc._patch.libraries.transformers.weights.request import Request
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.logits.stand_in import StandIn
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._torch.compiler import must_be_one_graph, never_compiled
from fastctc._torch.watchers import transforming_tool


class _SharesWithReplicas(WithOurCausalLoss):
    def _replicate_for_data_parallel(self) -> Any:
        """A replica lives for one call, in a thread that cannot see what this one shares."""
        replica = super()._replicate_for_data_parallel()
        vars(replica)[call.REPLICAS_SHARE] = shared(Share)
        return replica


class ModelWithLoss(TakesKeywords):
    description = (
        "cross_entropy or ctc_loss as its loss, with weights and the other keywords for it"
    )
    mixin = _SharesWithReplicas

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.traits = call.traits_of(original)

    @classmethod
    def why_not_applicable(cls, model: Model) -> str | None:
        if "forward" in model.__dict__ and not cls.is_on(model):
            if trl_forward.find(model):
                return trl_forward.ADVICE
            return "its forward has been wrapped, so it has no token_weight: patch it before that"
        return why_no_keywords(type(model))

    def run(self, model: Model, /, *args: Any, **kwargs: Any) -> Any:
        if is_dynamo_compiling() and not must_be_one_graph():
            return _around_graph(self, model, args, kwargs)
        is_traced = is_dynamo_compiling() or transforming_tool() is not None
        mode = Mode.ALL_TRACED if is_traced else Mode.EAGER
        args, request = call.begin(model, self.traits, mode, args, kwargs)
        if request is None:
            return self.stock(model, *args, **kwargs)
        with sharing(request.parts, request):
            outputs = self.stock(model, *args, **kwargs)
        call.end(request, outputs)
        return outputs

    def after_patch(self, model: Model) -> None:
        call.adopt_heads(model, self.traits)

    def members(self) -> dict[str, Any]:
        members = super().members()
        forward = members["forward"]
        del forward.__wrapped__  # or whoever unwraps it would pass us by
        forward.__signature__ = _with_columns(inspect.signature(self.stock))
        return members


def _with_columns(signature: inspect.Signature) -> inspect.Signature:
    """Trainers read the signature for the columns to keep. It cannot have `label_smoothing`, since
    Trainer takes every name with "label" in it for that of labels."""
    parameters = list(signature.parameters.values())
    for name in COLUMNS:
        if name not in signature.parameters:
            parameters.append(inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None))
    return signature.replace(parameters=sorted(parameters, key=lambda each: each.kind))


_begin_eagerly = never_compiled(call.begin)


@functools.partial(never_compiled, recursive=False)
def _around_graph(
    swap: ModelWithLoss, model: Model, args: tuple[Any, ...], kwargs: dict[str, Any]
) -> Any:
    """Under torch.compile: the model's own forward is compiled, and nothing before or after it."""
    args, request = _begin_eagerly(model, swap.traits, Mode.FORWARD_COMPILED, args, kwargs)
    forward = swap.original.forward  # `stock` is a function, which the compiler would take on
    if request is None:
        return forward(model, *args, **kwargs)
    with sharing(request.parts, request):
        return _end_eagerly(request, forward(model, *args, **kwargs))


@never_compiled
def _end_eagerly(request: Request, outputs: Any) -> Any:
    """Gives the outputs a tensor in place of a stand-in for the logits."""
    if isinstance(outputs, dict) and isinstance(outputs.get("logits"), StandIn):
        loss, logits = outputs["logits"].as_tensor(outputs["loss"])
        outputs["loss"] = loss
        outputs["logits"] = logits
    elif isinstance(outputs, tuple):
        loss, *others = outputs
        for index, other in enumerate(others):
            if isinstance(other, StandIn):
                loss, others[index] = other.as_tensor(loss)
        outputs = (loss, *others)
    call.end(request, outputs)
    return outputs
