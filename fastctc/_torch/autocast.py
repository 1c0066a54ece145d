"""Leaves autocast cheaply, and ties a value's life to an autocast region."""

import contextlib
from contextlib import AbstractContextManager

import torch
from torch import Tensor

from fastctc._torch.autograd import has_version_check
from fastctc._torch.private import disable_autocast, is_any_autocast_on

_NOTHING = contextlib.nullcontext()


def no_autocast(like: Tensor) -> AbstractContextManager[object]:
    is_off = (like.is_cpu or like.is_cuda) and not is_any_autocast_on()
    return _NOTHING if is_off else disable_autocast()


def keep_through_autocast(value: object) -> None:
    """Holds `value` for as long as autocast keeps its own copies of weights, which is until the
    outermost region ends. It hangs on a tiny weight, which the graph of such a copy refers to."""
    unseen_by_hooks: AbstractContextManager[object] = _NOTHING
    if not has_version_check():
        unseen_by_hooks = torch.autograd.graph.saved_tensors_hooks(Tensor.detach, Tensor.detach)
    with torch.enable_grad(), torch.autocast("cpu"), unseen_by_hooks:
        weight = torch.zeros(1, 1, dtype=torch.float32, device="cpu", requires_grad=True)
        vars(weight)["kept"] = value
        torch.mm(weight, weight)
