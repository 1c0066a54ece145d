"""Ways around autograd's traps, for all the ops' Functions."""

from typing import Any

import torch
from torch import Tensor


def detach_without_grad(value: Any) -> Any:
    """Keeps `needs_input_grad` honest: by itself it stays true under `no_grad`."""
    if not torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad:
        return value.detach()
    return value


def call(function: Any, *args: Any) -> Any:
    """`function.apply(*args)`, in a form that torch.compile can trace.

    It skips an overridden `apply`, and refuses a tensor that is given twice. It also fails if a
    changing float is first looked at inside one Function and then used in another, so all
    arguments are looked at here.
    """
    if not torch.compiler.is_compiling():
        return function.apply(*args)
    prepared: list[Any] = []
    for value in args:
        if isinstance(value, Tensor) and any(value is earlier for earlier in prepared):
            value = value.view_as(value)
        prepared.append(float(value) if isinstance(value, float) else detach_without_grad(value))
    return function.apply(*prepared)


def refuse_second_derivative(op: str) -> None:
    """For the start of backward. `once_differentiable` would not raise for a loss."""
    if torch.is_grad_enabled():
        raise RuntimeError(
            f"fastctc.{op} has no second derivative: run backward without create_graph=True"
        )


def padded_to_inputs(ctx: Any, *grads: Tensor | None) -> tuple[Tensor | None, ...]:
    """The gradients of the first inputs, and None for the others that `apply` was given."""
    count = len(ctx.needs_input_grad)
    return (grads + (None,) * count)[:count]
