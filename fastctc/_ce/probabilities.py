"""Cross-entropy with class probabilities as targets, in plain PyTorch under autograd."""

import torch
from torch import Tensor

from fastctc._arguments import as_flag, as_integer, as_normalizer, as_reduction, require_floats
from fastctc._ce.arguments import as_options, as_weights, class_dimension, token_shape
from fastctc.backends.interface import result_dtype


def are_probabilities(input: object, target: object) -> bool:
    if not (isinstance(input, Tensor) and isinstance(target, Tensor)):
        return False
    return target.is_floating_point() and target.shape == input.shape


def soft_cross_entropy(
    input: Tensor,
    target: Tensor,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    dim: int = 1,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    inplace_backward: bool = False,
) -> Tensor:
    dim = class_dimension(require_floats("input", input), dim)
    require_floats("target", target)
    shape, classes, real = token_shape(input, dim), input.shape[dim], result_dtype(input)
    mask, token_weight, weight = as_weights(weight, token_weight, mask, shape, input, classes)
    options, reduction = as_options(1.0, softcap, label_smoothing, z_loss), as_reduction(reduction)
    divisor = as_normalizer(normalizer, reduction, input)
    as_flag("inplace_backward", inplace_backward)
    if ignore_index is not None and as_integer("ignore_index", ignore_index) >= 0:
        raise ValueError(
            f"ignore_index is {ignore_index}, but target holds probabilities: pass a mask instead"
        )

    factor = input.new_ones(shape, dtype=real) if token_weight is None else token_weight
    factor = factor.to(input.device)
    if mask is not None:
        factor = factor.where(mask.to(input.device), 0)
    if divisor is None:
        divisor = factor.sum() if reduction == "mean" else factor.new_ones(())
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
