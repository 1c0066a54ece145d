"""Checks of an output layer's arguments."""

import torch
from torch import Tensor, nn

from fastctc._arguments import MAX_CLASSES, product_dtype, require_floats


def check_layer(
    name: str,
    hidden: object,
    linear_weight: object,
    linear_bias: object,
    **others: Tensor | None,
) -> torch.dtype:
    """Returns the dtype of the products, which also take `others`."""
    x, weight = require_floats(name, hidden), require_floats("linear_weight", linear_weight)
    if x.dim() == 0 or weight.dim() != 2 or weight.shape[1] != x.shape[-1]:
        raise ValueError(
            f"linear_weight must have shape (V, D) for {name} of shape (..., D), but they have "
            f"shapes {tuple(weight.shape)} and {tuple(x.shape)}"
        )
    if not 0 < weight.shape[0] <= MAX_CLASSES:
        raise ValueError(
            f"linear_weight must have between 1 and {MAX_CLASSES} classes, not {weight.shape[0]}"
        )
    bias = check_bias("linear_bias", linear_bias, weight)
    return product_dtype({name: x, "linear_weight": weight, "linear_bias": bias, **others})


def check_bias(name: str, value: object, weight: Tensor) -> Tensor | None:
    bias = None if value is None else require_floats(name, value)
    if bias is not None and bias.shape != weight.shape[:1]:
        raise ValueError(f"{name} must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    return bias


def is_unhooked(module: nn.Module) -> bool:
    """Whether calling it runs only its class's `forward`."""
    hooks = (
        module._forward_hooks,
        module._forward_pre_hooks,
        module._backward_hooks,
        module._backward_pre_hooks,
    )
    return "forward" not in module.__dict__ and not any(len(registered) for registered in hooks)


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `F.linear` with its parameters is all that calling it does. An adapter such as LoRA,
    or a hook such as FSDP's, would be lost if only its weight were used."""
    return type(layer).forward is nn.Linear.forward and is_unhooked(layer)
