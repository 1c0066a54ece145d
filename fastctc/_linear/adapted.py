"""A fused head whose weight comes in parts, as a frozen one with a low-rank adapter does.

`x @ W.T + a @ B.T` is `cat([x, a]) @ cat([W, B]).T`. Only the columns that are trained get a
gradient, so a frozen `W` costs neither its product nor its accumulator.
"""

import inspect
import itertools
from typing import Any

import torch
from torch import Tensor

from fastctc._core.checks import product_dtype
from fastctc._core.op import TABLE
from fastctc._linear.arguments import PartlyFrozen
from fastctc._linear.loss_head import LossHead
from fastctc._torch.watchers import is_plain


def adapted(name: str, input: Tensor, weights: list[Tensor], **arguments: Any) -> Any:
    """The op `name`, with `cat(weights, 1)` as its `linear_weight`."""
    function = TABLE[name].function
    if len(weights) == 1:
        return function(input, weights[0], **arguments)
    dtype = product_dtype("input", input)
    frozen = list(itertools.takewhile(lambda weight: not weight.requires_grad, weights))
    trained = weights[len(frozen) :]
    if not (frozen and trained and _forms_gradients_directly(name, input, arguments)):
        return function(input, _joined(weights, dtype), **arguments)

    whole = input.new_empty(len(weights[0]), input.shape[-1], dtype=dtype)
    widths = [weight.shape[1] for weight in weights]
    for columns, weight in zip(whole.split(widths, 1), weights, strict=True):
        columns.copy_(weight.detach())
    routes, inputs, options = inspect.unwrap(function)(input, whole, **arguments)
    layer = PartlyFrozen(*inputs.layer)
    layer.frozen_columns = sum(widths[: len(frozen)])
    # The op computes with the whole weight, and its narrower gradient goes to the trained parts.
    tensors = (layer.input, _joined(trained, dtype), layer.linear_bias)
    return routes.run_directly(inputs._replace(layer=layer), options, tensors)


def _joined(weights: list[Tensor], dtype: torch.dtype) -> Tensor:
    return torch.cat([weight.to(dtype) for weight in weights], 1)


def _forms_gradients_directly(name: str, input: Tensor, arguments: dict[str, Any]) -> bool:
    """Only an eager forward pass sees that a layer is `PartlyFrozen`, and only that of a scalar
    loss computes gradients."""
    is_scalar = isinstance(TABLE[name], LossHead) and arguments.get("reduction") != "none"
    is_eager = is_plain((input, *arguments.values()))
    return is_scalar and is_eager and torch.is_grad_enabled()
