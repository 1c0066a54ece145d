"""Labels that take a call's keywords with them to its loss.

Each model shifts, masks and flattens its labels in its own way. The labels remember their places
through every such step, and the loss that gets them is the one that runs on our op.
"""

from collections.abc import Callable, Sequence
from typing import Any, TypeVar, cast

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._patch.libraries.transformers.weights.request import Request
from fastctc._patch.libraries.transformers.weights.weights import Places
from fastctc._patch.logits import losses
from fastctc._torch.compiler import never_compiled
from fastctc._torch.private import no_subclass_functions, tree_map_only

# What keeps each label in its place, and what moves labels as it would any other values.
_IN_PLACE = {"to", "cpu", "cuda", "long", "int", "clone", "contiguous", "detach", "masked_fill"}
_MOVES = {
    *("__getitem__", "view", "reshape", "flatten", "squeeze", "unsqueeze", "transpose"),
    *("permute", "masked_select", "roll", "narrow", "pad"),
}
_Value = TypeVar("_Value")


class Labels(losses.Targets):
    request: Request | None  # None once they have been changed in a way that cannot be followed
    places: Places | None  # only if the request has weights

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        name = getattr(func, "__name__", "")
        if name in ("__get__", "__set__"):
            with no_subclass_functions():
                return func(*args)
        plain_args, plain_kwargs = tree_map_only(cls, plain, (args, kwargs or {}))
        if func in losses.TORCHS and (request := request_of(args[1])):
            return _loss(request, args[1].places, func, plain_args, plain_kwargs)
        result = func(*plain_args, **plain_kwargs)
        if not args or (request := request_of(args[0])) is None:
            return result

        labels: Labels = args[0]
        if name == "__setitem__":
            _assign(labels, plain_args[1], args[2])
        elif result is plain_args[0] and name.endswith("_"):
            if name != "masked_fill_":
                labels.request = None
            return labels
        elif type(result) is Tensor and name in _IN_PLACE | _MOVES:
            places = labels.places
            if places is not None and name in _MOVES:
                places = _follow(places, request, func, plain_args[1:], plain_kwargs)
            return carrying(result, request, places)
        return result


def carrying(labels: Tensor, request: Request, places: Places | None) -> Tensor:
    result = labels.as_subclass(Labels)
    result.request = request
    if places is not None:
        places = places._replace(origins=places.origins.to(labels.device))
    result.places = places
    return result


def request_of(labels: object) -> Request | None:
    """A copy that a library has made of such labels, behind their back, has none."""
    return vars(labels).get("request") if type(labels) is Labels else None


def plain(labels: _Value) -> _Value:
    if type(labels) is not Labels:
        return labels
    return cast(_Value, cast(Labels, labels).as_subclass(Tensor))


def _follow(
    places: Places,
    request: Request,
    func: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: Arguments,
) -> Places:
    """Does to the places what `func` has done to the labels."""
    if func.__name__ == "pad":
        widths = args[0] if args else kwargs["pad"]
        return places._replace(origins=F.pad(places.origins, widths, value=request.labels.numel()))
    masks: list[Tensor] = []  # or indices
    tree_map_only(Tensor, masks.append, (args, kwargs))
    if masks:
        places = places._replace(settled_shift=places.shift())
    move = torch.Tensor.reshape if func.__name__ == "view" else func
    return places._replace(origins=move(places.origins, *args, **kwargs))


def _assign(labels: Labels, where: Any, value: Any) -> None:
    if labels.places is None:
        return
    if request_of(value) is labels.request:
        origins = labels.places.origins.clone()
        origins[where] = value.places.origins
        labels.places = labels.places._replace(origins=origins)
    elif isinstance(value, Tensor) and value.dim():  # labels from who knows where
        labels.request = None


def _loss(
    request: Request,
    places: Places | None,
    func: Callable[..., Tensor],
    args: Sequence[Any],
    kwargs: Arguments,
) -> Tensor:
    call = losses.translate(func, args, kwargs)
    if isinstance(call, str):
        request.declined = call
        return func(*args, **kwargs)
    return request.run(call, places)
