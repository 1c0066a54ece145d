"""Cross-entropy with class probabilities as targets, in plain PyTorch under autograd."""

from typing import Any

import torch
from torch import Tensor

from fastctc._core.checks import require_floats
from fastctc._ops.tokens.arguments import as_weights, token_shape
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import add_weights


def soft_cross_entropy(
    input: Tensor, target: Tensor, weight: Any, token_weight: Any, mask: Any, divisor: Any, o: Any
) -> Any:
    """`o` is `cross_entropy`'s checked options."""
    require_floats("target", target)
    dim, reduction, options = o.dim, o.reduction, o.logits
    shape, classes, real = token_shape(input.shape, dim), input.shape[dim], result_dtype(input)
    mask, token_weight, weight = as_weights(weight, token_weight, mask, shape, input, classes)
    if o.ignore_index >= 0:
        raise ValueError(
            f"ignore_index is {o.ignore_index}, but target holds probabilities: pass a mask instead"
        )

    factor = input.new_ones(shape, dtype=real) if token_weight is None else token_weight
    factor = factor.to(input.device)
    if mask is not None:
        factor = factor.where(mask.to(input.device), 0)
    if divisor is None:
        divisor = add_weights(factor.abs()) if reduction == "mean" else factor.new_ones(())
    divisor = divisor.to(input.device)
    factor = (factor / divisor).where(divisor != 0, 0)
    counts = (factor != 0)[..., None]
    z = input.movedim(dim, -1).to(real).where(counts, 0)
    q = target.movedim(dim, -1).to(input.device, real).where(counts, 0)
    if options.softcap:
        z = options.softcap * torch.tanh(z / options.softcap)
    q = (1 - options.smoothing) * q + options.smoothing / classes
    losses = -((q if weight is None else q * weight.to(input.device)) * z.log_softmax(-1)).sum(-1)
    if options.z_loss:
        losses = losses + options.z_loss * z.logsumexp(-1) ** 2
    return factor * losses if reduction == "none" else (factor * losses).sum()
