"""A stand-in for a user's module, on which a trial can run without changing anything."""

from typing import TypeVar

import torch
from torch import Tensor, nn

from fastctc._patch.swap.swapped import own_class

_Module = TypeVar("_Module", bound=nn.Module)

# Where accelerate and torch.compile keep what would call the real module.
_WRAPPERS = ("forward", "_old_forward", "_hf_hook", "_compiled_call_impl")


def miniature(module: _Module, **changes: object) -> _Module:
    """A module of its class, with its settings but for `changes`. It has no hooks, and new weights
    and statistics on the default device, whatever has become of the module's own."""
    small = _empty_like(module)
    for name, value in vars(module).items():
        if name in vars(small) or name in _WRAPPERS:
            continue
        # Its forward may keep a log in one of these.
        is_container = type(value) in (list, dict, set)
        vars(small)[name] = value.copy() if is_container else value

    for name, weight in module._parameters.items():
        if name not in changes:
            small.register_parameter(name, None if weight is None else _random_like(weight))
    for name, buffer in module._buffers.items():
        ones = None if buffer is None else torch.ones(buffer.shape, dtype=buffer.dtype)
        small.register_buffer(name, ones)
    for name, child in module._modules.items():
        if name not in changes:
            small.add_module(name, None if child is None else miniature(child))

    for name, value in changes.items():
        setattr(small, name, value)
    return small


def _empty_like(module: _Module) -> _Module:
    """It is of a class that needs no other process."""
    cls = own_class(module)
    if hasattr(cls, "_get_fsdp_state"):
        cls = cls.__bases__[-1]
    if cls is nn.SyncBatchNorm:
        cls = nn.BatchNorm1d
    empty: _Module = object.__new__(cls)
    nn.Module.__init__(empty)
    return empty


def _random_like(weight: Tensor) -> nn.Parameter:
    inputs = weight.shape[1:].numel()
    return nn.Parameter(torch.randn(weight.shape) * inputs**-0.5)
