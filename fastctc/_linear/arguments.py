"""An output layer's arguments, and their checks."""

from typing import NamedTuple

import torch
from torch import Tensor, nn

from fastctc._core.checks import MAX_CLASSES, product_dtype, require_floats
from fastctc._core.internals import is_unhooked


class Layer(NamedTuple):
    input: Tensor  # (..., D)
    linear_weight: Tensor  # (V, D)
    linear_bias: Tensor | None  # (V,)


class PartlyFrozen(Layer):
    frozen: int  # the weight's gradient leaves out this many of its first columns


class Dtypes(NamedTuple):
    """Of the products' operands, and of a `Layer`'s tensors, which differ under autocast."""

    operand_dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype


def check_layer(name: str, layer: Layer, **others: Tensor | None) -> Dtypes:
    """`name` is that of the input. The products also take `others`."""
    x = require_floats(name, layer.input)
    weight = require_floats("linear_weight", layer.linear_weight)
    given, shape = x.shape, weight.shape
    if not given or len(shape) != 2 or shape[1] != given[-1]:
        raise ValueError(
            f"linear_weight must have shape (V, D) for {name} of shape (..., D), but they have "
            f"shapes {tuple(shape)} and {tuple(given)}"
        )
    if not 0 < shape[0] <= MAX_CLASSES:
        raise ValueError(
            f"linear_weight must have between 1 and {MAX_CLASSES} classes, not {shape[0]}"
        )
    bias = check_bias("linear_bias", layer.linear_bias, weight)
    dtype = product_dtype(name, x, linear_weight=weight, linear_bias=bias, **others)
    return Dtypes(dtype, x.dtype, weight.dtype, dtype if bias is None else bias.dtype)


def check_bias(name: str, value: object, weight: Tensor) -> Tensor | None:
    bias = None if value is None else require_floats(name, value)
    if bias is not None and bias.shape != (weight.shape[0],):
        raise ValueError(f"{name} must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    return bias


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `F.linear` with its parameters is all that calling it does. An adapter such as LoRA,
    or a hook such as FSDP's, would be lost if only its weight were used."""
    return type(layer).forward is nn.Linear.forward and is_unhooked(layer)
