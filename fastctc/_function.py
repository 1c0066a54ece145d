"""Ways around autograd's traps, for all the ops' Functions."""

from typing import Any

import torch
from torch import Tensor


def detach_without_grad(value: Any) -> Any:
    """Keeps `needs_input_grad` honest: by itself it stays true under `no_grad`.

    Both a Function's `apply` and its public op call this, since torch.compile does not trace an
    overridden `apply`.
    """
    if not torch.is_grad_enabled() and isinstance(value, Tensor) and value.requires_grad:
        return value.detach()
    return value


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
