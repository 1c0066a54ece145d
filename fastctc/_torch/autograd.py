"""Autograd's state, and shorter ways into and out of an `autograd.Function`."""

import contextlib
from collections.abc import Callable, Iterator
from typing import Any

import torch

from fastctc._torch import private


def bare_apply(function: type[torch.autograd.Function]) -> Callable[..., Any]:
    """A Function's `apply`, without the Python that torch puts before it for torch.func."""
    beneath: Any = super(torch.autograd.Function, function)
    return beneath.apply  # type: ignore[no-any-return]


def use_bare_backward(function: Any) -> None:
    """Lets autograd call a Function's `backward` without the Python that looks for it each time."""
    if private.HAS_BACKWARD_CLASS:
        function._backward_cls.apply = function.backward


def keep_through_backward(value: object) -> None:
    """Holds `value` until the running backward pass ends, or fails."""
    private.after_backward(lambda: value)


def saved_tensor_hooks() -> object:
    """The one that packs, as activation checkpointing has, or None."""
    hooks = private.top_hooks(True)
    return hooks and hooks[0]


def has_version_check() -> bool:
    """Whether backward notices that a tensor was changed after it was saved. Under saved-tensor
    hooks it does not."""
    return private.top_hooks(True) is None


@contextlib.contextmanager
def not_for_inference() -> Iterator[None]:
    """Tensors made here can be changed later, even if this is inference mode."""
    is_inference = torch.is_inference_mode_enabled()
    with torch.inference_mode(False) if is_inference else contextlib.nullcontext(), torch.no_grad():
        yield
