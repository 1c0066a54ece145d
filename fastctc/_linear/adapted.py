"""A fused head whose weight comes in parts, as a frozen one with a low-rank adapter does.

`x @ W.T + a @ B.T` is `cat([x, a]) @ cat([W, B]).T`. Only the columns that are trained get a
gradient, so a frozen `W` costs neither its product nor its accumulator.
"""

import itertools
from typing import Any

import torch
from torch import Tensor

from fastctc._core import internals
from fastctc._core.checks import product_dtype
from fastctc._core.op import TABLE
from fastctc._linear.arguments import PartlyFrozen
from fastctc.backends import current


def adapted(name: str, x: Tensor, weights: list[Tensor], **arguments: Any) -> Any:
    """The op `name`, with `cat(weights, 1)` as its `linear_weight`."""
    op: Any = TABLE[name]
    if len(weights) == 1:
        return op.function(x, weights[0], **arguments)
    dtype = product_dtype("input", x)
    frozen = list(itertools.takewhile(lambda weight: not weight.requires_grad, weights))
    trained = [weight.to(dtype) for weight in weights[len(frozen) :]]
    early = arguments.get("reduction") != "none" and torch.is_grad_enabled()
    if not (frozen and trained and early and internals.is_plain((x, *arguments.values()))):
        return op.function(x, torch.cat([w.to(dtype) for w in weights], 1), **arguments)

    whole = x.new_empty(len(weights[0]), x.shape[-1], dtype=dtype)
    for part, weight in zip(whole.split([w.shape[1] for w in weights], 1), weights, strict=True):
        part.copy_(weight.detach())
    inputs, options = op.check(x, whole, **arguments)
    layer = PartlyFrozen(*inputs.layer)
    layer.frozen = sum(weight.shape[1] for weight in frozen)
    call = (*current(op.name, x), inputs._replace(layer=layer), options)
    op = op.with_stats if arguments.get("return_stats") else op
    results = op.apply(call, layer.input, torch.cat(trained, 1), layer.linear_bias)
    return op.public(results, options) if op.constants else results
