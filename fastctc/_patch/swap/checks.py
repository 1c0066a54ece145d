"""The reasons to leave a module, or to decline a call, that many swaps share."""

import torch
from torch import Tensor, nn
from torch.nn.utils import parametrize

from fastctc._core.deferred import Deferred
from fastctc._patch.swap.swapped import Swapped, own_method
from fastctc._torch.hooks import is_under_fsdp
from fastctc._torch.watchers import transforming_tool

_PLAIN = (Tensor, nn.Parameter)


def why_not_stock(module: nn.Module, cls: type, *methods: str) -> str | None:
    """None if the module runs these methods, or else `forward`, just as `cls` defines them."""
    if parametrize.is_parametrized(module) and not isinstance(module, Swapped):
        return "it is parametrized, and torch needs its class to undo that"
    for method in methods or ("forward",):
        if own_method(module, method) is not getattr(cls, method):
            return f"its {method} is not that of {cls.__name__}"
    return None


def why_not_plain_weights(module: nn.Module) -> str | None:
    for weight in module.parameters():
        # FSDP's shards are plain tensors again by the time that they are used.
        is_shard = is_under_fsdp(module) and hasattr(weight, "device_mesh")
        if type(weight) not in _PLAIN and not is_shard:
            return f"its weight is a {type(weight).__name__}, which has products of its own"
    return None


def why_not_plain_call(first: Tensor, *others: Tensor | None) -> str | None:
    """Why our ops cannot take these tensors now. The first must have floating-point values."""
    if tool := transforming_tool():
        return f"it ran under {tool}"
    for tensor in (first, *others):
        if tensor is None:
            continue
        if type(tensor) not in _PLAIN and not isinstance(tensor, Deferred):
            return f"it was given a {type(tensor).__name__}, not a plain tensor"
        if tensor.layout != torch.strided or tensor.is_nested or tensor.is_meta:
            return "it was given a sparse, nested or meta tensor"
    if not first.is_floating_point():
        return f"its input was {first.dtype}"
    return None
