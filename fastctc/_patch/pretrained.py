"""transformers' models that compute a loss.

Their own code runs. Their heads return logits that have no values yet (heads.py), and their labels
take the call's options to the loss (labels.py), so no model needs a `forward` of its own here.
"""

import functools
import inspect
from typing import Any, ClassVar

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

from fastctc._core import watching
from fastctc._patch import heads
from fastctc._patch.keywords import TakesKeywords, unclaimed
from fastctc._patch.labels import RECEIPT, Labels, Request, carrying
from fastctc._patch.sharing import sharing
from fastctc._patch.stand_in import StandIn
from fastctc._patch.swap import forward_like
from fastctc._patch.transformers_exceptions import UNFUSED, reason_in
from fastctc._patch.usage import NO_LABELS, note, review_after, usage


def heads_of(model: Any) -> list[nn.Module]:
    found = [model.get_output_embeddings()]
    if found[0] is None:
        found = [getattr(model, name, None) for name in heads.NAMES]
    return [head for head in found if isinstance(head, nn.Module)]


class LossModel(TakesKeywords):
    keywords: ClassVar[tuple[str, ...]]  # those that it honours; the first is a column of data
    _labels_position: int
    _fuses: bool

    @classmethod
    def members_for(cls, original: type[Any]) -> dict[str, Any]:
        forward = forward_like(original, cls)["forward"]
        del forward.__wrapped__  # or whoever unwraps it would pass us by
        # Trainers read the signature for the columns to keep. It cannot have `label_smoothing`,
        # since Trainer takes every name with "label" in it for that of labels.
        signature = inspect.signature(original.forward)
        given = dict(signature.parameters)
        column = inspect.Parameter(cls.keywords[0], inspect.Parameter.KEYWORD_ONLY, default=None)
        parameters = sorted((given | {column.name: column} | given).values(), key=lambda p: p.kind)
        vars(forward)["__signature__"] = signature.replace(parameters=parameters)
        members = dict(forward=forward, _labels_position=list(given).index("labels"))
        return (
            super().members_for(original) | members | {"_fuses": not reason_in(UNFUSED, original)}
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

    def _fastctc_patched(self) -> None:
        for head in heads_of(self) if self._fuses else ():
            heads.adopt(self, head)

    def _traced_heads(self) -> list[nn.Module]:
        """Those that may return a stand-in where they cannot return `Logits`."""
        return []


def _begin(model: Any, args: Any, kwargs: dict[str, Any], way: str) -> tuple[Any, Request | None]:
    """Takes our keywords out of `kwargs`, and lets the labels carry them where they can."""
    given = {name: kwargs.pop(name, None) for name in unclaimed(model)}
    receipt = kwargs.pop(RECEIPT, None)
    options = {name: value for name, value in given.items() if value is not None}
    for name in options:
        if name not in model.keywords:
            raise ValueError(f"{name} does not apply to this model, which has {model.what}")
    if model.training and way != "whole":
        model._fastctc_patched()

    position = model._labels_position - 1
    by_position = len(args) > position
    if (labels := args[position] if by_position else kwargs.get("labels")) is None:
        if options and model.training:
            raise ValueError(
                f"{next(iter(options))} needs labels. Trainer takes them out to compute the loss "
                "itself for compute_loss_func, and for label_smoothing_factor unless you call "
                "fastctc.patch(trainer)"
            )
        if model.training and way != "whole" and not usage(model).ran:
            note(model, NO_LABELS)
        return args, None

    shifted = kwargs.get("shift_labels") is not None and "token_weight" in model.keywords
    target = kwargs["shift_labels"] if shifted else labels
    request = Request(model, options)
    if receipt is not None and request.weight is not None:  # `_end` raises if it is not honoured
        receipt.applied, request.divisor = True, receipt.divisor
    _check_weight(request.weight, target)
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


def _check_weight(weight: Any, target: Any) -> None:
    if weight is not None and getattr(weight, "shape", None) != getattr(target, "shape", ()):
        found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(
            f"token_weight must have the labels' shape {tuple(target.shape)}, not {found} "
            "(prompt tuning puts its virtual tokens before the labels, so pad it likewise)"
        )


def _carrier(target: Any, request: Request) -> Any:
    if type(target) is Labels and target.request and not request.names:
        target.request.inner.append(request)  # this model is part of another
        return target
    if type(target) not in (Tensor, Labels) or target.is_floating_point():
        request.declined = "its labels were not a plain tensor of integers"
        return target
    return carrying(target, request, request.weight)
