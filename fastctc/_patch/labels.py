"""Labels that take a call's options with them to its loss.

Each model shifts, masks and flattens its labels in its own way. The token weights follow every such
step, and the loss that gets these labels is the one that runs on our op.
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import watching
from fastctc._core.watching import never_compiled, tree_map_only
from fastctc._patch import losses
from fastctc._patch.usage import note, usage

# What keeps each label in its place, and what moves labels as it would any other values.
_IN_PLACE = {"to", "cpu", "cuda", "long", "int", "clone", "contiguous", "detach", "masked_fill"}
_MOVES = {"__getitem__", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"}
_MOVES |= {"permute", "masked_select", "roll", "narrow", "pad"}

RECEIPT = "_fastctc_receipt"  # the keyword for one


class Receipt:
    """Goes with a batch's weights from a patched trainer to the loss, which says that it has used
    them. It is no dataclass, since FSDP would copy one."""

    def __init__(self, divisor: Tensor | None = None, weight: Tensor | None = None) -> None:
        self.divisor, self.weight, self.applied = divisor, weight, False
        self.shifts: bool | None = None  # whether the divisor leaves out each row's first label


class Request:
    """What one call of a model asks of its loss."""

    def __init__(self, model: Any, options: dict[str, Any]) -> None:
        self.model, self.names, self.options = model, list(options), options
        self.weight: Tensor | None = options.pop("token_weight", None)
        self.divisor: Tensor | None = None
        self.parts: list[Any] = []  # the modules that look it up, where labels cannot carry it
        self.inner: list[Request] = []  # of the models that this one passes its labels to
        self.honoured = False
        self.declined = "the model did not give its labels to cross_entropy or ctc_loss"

    def note(self, logits: Any) -> None:
        """Our op has run on these. A fused head has counted that for its models already."""
        fused = [p for p in logits._projections() if p.fused] if hasattr(logits, "_value") else []
        for request in (self, *self.inner):
            request.honoured = True
            if not any(used is usage(request.model) for p in fused for used in p.usages):
                note(request.model, None)


class Labels(Tensor):
    request: Request | None
    weight: Tensor | None  # shaped like it

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        name, first = getattr(func, "__name__", ""), args[0] if args else None
        if name in ("__get__", "__set__"):
            with watching.no_subclass_functions():
                return func(*args)
        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        if func in losses.TORCHS and type(args[1]) is cls and args[1].request is not None:
            return _loss(func, args[1], plain_args, plain_kwargs)
        result = func(*plain_args, **plain_kwargs)
        if type(first) is not cls or first.request is None:
            return result
        if name == "__setitem__":
            _assign(first, plain_args[1], args[2])
        elif result is plain_args[0] and name.endswith("_"):
            first.request = first.request if name == "masked_fill_" else None
            return first
        elif type(result) is Tensor and name in _IN_PLACE | _MOVES:
            weight = _follow(name, func, first.weight, plain_args[1:], plain_kwargs)
            return carrying(result, first.request, weight)
        return result


def carrying(labels: Tensor, request: Request, weight: Tensor | None) -> Tensor:
    result = labels.as_subclass(Labels)
    result.request, result.weight = request, None if weight is None else weight.to(labels.device)
    return result


def plain(labels: Any) -> Any:
    return labels.as_subclass(Tensor) if type(labels) is Labels else labels


def _follow(name: str, func: Any, weight: Any, args: Any, kwargs: Any) -> Any:
    if weight is None or name in _IN_PLACE:
        return weight
    if name == "pad":  # which may be filled in later
        return F.pad(weight, args[0] if args else kwargs["pad"], value=1.0)
    return (torch.Tensor.reshape if name == "view" else func)(weight, *args, **kwargs)


def _assign(labels: Labels, index: Any, value: Any) -> None:
    if labels.weight is not None and type(value) is Labels and value.weight is not None:
        labels.weight = labels.weight.clone()
        labels.weight[index] = value.weight


def _loss(func: Any, labels: Any, args: Any, kwargs: Any) -> Any:
    request, weight = labels.request, labels.weight
    options = request.options | ({} if weight is None else dict(token_weight=weight))
    loss: Any = f"its loss is {func.__name__}"
    if not options or ("sample_weight" in options) == (func is F.ctc_loss):
        loss = losses.attempt(func, args, kwargs, request.divisor, **options)
    if isinstance(loss, str):
        request.declined = loss
        return func(*args, **kwargs)
    request.note(args[0])
    return loss
