"""Cross-entropy with class probabilities as targets, in plain PyTorch under autograd."""

import torch
from torch import Tensor

from fastctc._ops.tokens.arguments import Weights
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenOptions, add_weights


def soft_cross_entropy(
    logits: Tensor,
    target: Tensor,
    weights: Weights,
    normalizer: Tensor | None,
    options: TokenOptions,
    reduction: str,
) -> Tensor:
    """The classes come last in both, and everything has been checked."""
    device = logits.device
    dtype = result_dtype(logits)
    factor = _factors(logits, weights, normalizer, reduction)
    counts = (factor != 0)[..., None]
    logits = logits.to(dtype).where(counts, 0)
    if options.softcap:
        logits = options.softcap * torch.tanh(logits / options.softcap)

    target = target.to(device, dtype).where(counts, 0)
    target = (1 - options.smoothing) * target + options.smoothing / logits.shape[-1]
    if weights.weight is not None:
        target = target * weights.weight.to(device)

    losses = -(target * logits.log_softmax(-1)).sum(-1)
    if options.z_loss:
        losses = losses + options.z_loss * logits.logsumexp(-1) ** 2
    losses = factor * losses
    return losses if reduction == "none" else losses.sum()


def _factors(logits: Tensor, weights: Weights, normalizer: Tensor | None, reduction: str) -> Tensor:
    """Each token's weight over the divisor. It is zero for a token that does not count."""
    device = logits.device
    if weights.token_weight is None:
        factor = logits.new_ones(logits.shape[:-1], dtype=result_dtype(logits))
    else:
        factor = weights.token_weight.to(device)
    if weights.mask is not None:
        factor = factor.where(weights.mask.to(device), 0)

    if normalizer is not None:
        divisor = normalizer.to(device)
    elif reduction == "mean":
        divisor = add_weights(factor.abs())
    else:
        divisor = factor.new_ones(())
    return (factor / divisor).where(divisor != 0, 0)
