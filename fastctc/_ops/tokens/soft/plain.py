"""Cross-entropy in plain PyTorch, for probabilities that need a gradient of their own."""

import torch
from torch import Tensor

from fastctc._ops.tokens.soft.arguments import SoftLoss
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import Tokens, add_weights, transform


def needs_gradient(target: Tensor) -> bool:
    """The kernels take it for a constant."""
    return target.requires_grad and torch.is_grad_enabled()


def plain_soft_cross_entropy(
    logits: Tensor, target: Tensor, tokens: Tokens, normalizer: Tensor | None, loss: SoftLoss
) -> Tensor:
    """The classes come last in both, and everything has been checked."""
    options = loss.logits
    device = logits.device
    dtype = result_dtype(logits)
    factor = _factors(logits, tokens, normalizer, loss.reduction)
    counts = (factor != 0)[..., None]
    logits = logits.to(dtype).where(counts, 0)
    if options.softcap or options.scale != 1:
        logits, _ = transform(logits, options)

    target = target.to(device, dtype).where(counts, 0)
    target = (1 - options.smoothing) * target + options.smoothing / logits.shape[-1]
    if tokens.weight is not None:
        target = target * tokens.weight.to(device)

    is_left_out = (target == 0) & logits.isneginf()
    losses = -(target * logits.log_softmax(-1).masked_fill(is_left_out, 0)).sum(-1)
    if options.z_loss:
        losses = losses + options.z_loss * logits.logsumexp(-1) ** 2
    losses = factor * losses
    return losses if loss.reduction == "none" else losses.sum()


def _factors(logits: Tensor, tokens: Tokens, normalizer: Tensor | None, reduction: str) -> Tensor:
    """Each token's weight over the divisor. It is zero for a token that does not count."""
    device = logits.device
    if tokens.token_weight is None:
        factor = logits.new_ones(logits.shape[:-1], dtype=result_dtype(logits))
    else:
        factor = tokens.token_weight.to(device)
    if tokens.mask is not None:
        factor = factor.where(tokens.mask.to(device), 0)

    if normalizer is not None:
        divisor = normalizer.to(device)
    elif reduction == "mean":
        divisor = add_weights(factor.abs())
    else:
        divisor = factor.new_ones(())
    return (factor / divisor).where(divisor != 0, 0)
