"""An output layer's arguments, and their checks."""

from collections.abc import Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor, nn

from fastctc._core.checks import MAX_CLASSES, product_dtype, require_floats
from fastctc._torch.hooks import is_unhooked

# For each differentiable tensor, the dtype of its gradient, or None if that is not needed.
GradientDtypes: TypeAlias = Sequence[torch.dtype | None]
NO_GRADIENTS = (None, None, None)  # of a `Layer`


class Layer(NamedTuple):
    input: Tensor  # (..., D)
    linear_weight: Tensor  # (V, D)
    linear_bias: Tensor | None  # (V,)


class PartlyFrozen(Layer):
    frozen_columns: int  # the weight's gradient leaves out this many of its first columns


class Dtypes(NamedTuple):
    """Of the products' operands, and of a `Layer`'s tensors, which differ under autocast."""

    operand_dtype: torch.dtype
    input_dtype: torch.dtype
    weight_dtype: torch.dtype
    bias_dtype: torch.dtype


class LayerNames(NamedTuple):
    """What errors call a `Layer`'s tensors."""

    input: str = "input"
    weight: str = "linear_weight"
    bias: str = "linear_bias"


USUAL_NAMES = LayerNames()


def check_layer(layer: Layer, names: LayerNames = USUAL_NAMES, **others: Tensor | None) -> Dtypes:
    """The products also take `others`."""
    input_name, weight_name, bias_name = names
    input = require_floats(input_name, layer.input)
    weight = require_floats(weight_name, layer.linear_weight)
    input_shape = input.shape
    weight_shape = weight.shape
    if not input_shape or len(weight_shape) != 2 or weight_shape[1] != input_shape[-1]:
        raise ValueError(
            f"{weight_name} must have shape (V, D) for {input_name} of shape (..., D), but they "
            f"have shapes {tuple(weight_shape)} and {tuple(input_shape)}"
        )
    classes = weight_shape[0]
    if not 0 < classes <= MAX_CLASSES:
        raise ValueError(
            f"{weight_name} must have between 1 and {MAX_CLASSES} classes, not {classes}"
        )
    bias = check_bias(bias_name, layer.linear_bias, weight)
    operands = {weight_name: weight, bias_name: bias, **others}
    operand_dtype = product_dtype(input_name, input, **operands)
    bias_dtype = operand_dtype if bias is None else bias.dtype
    return Dtypes(operand_dtype, input.dtype, weight.dtype, bias_dtype)


def check_bias(name: str, value: object, weight: Tensor) -> Tensor | None:
    bias = None if value is None else require_floats(name, value)
    if bias is not None and bias.shape != (weight.shape[0],):
        raise ValueError(f"{name} must have shape ({weight.shape[0]},), not {tuple(bias.shape)}")
    return bias


def is_plain_linear(layer: nn.Module) -> bool:
    """Whether `F.linear` with its parameters is all that calling it does. An adapter such as LoRA,
    or a hook such as FSDP's, would be lost if only its weight were used."""
    return type(layer).forward is nn.Linear.forward and is_unhooked(layer)
