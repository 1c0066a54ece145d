"""`--ops torch`: the model's calls of fastctc, as one would write them in plain PyTorch."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor


def depthwise_conv1d(
    x: Tensor, weight: Tensor, bias: Tensor, *, lengths: Tensor | None, residual: bool = False
) -> Tensor:
    if lengths is not None:
        padding = torch.arange(x.size(1), device=x.device) >= lengths[:, None]
        x = x.masked_fill(padding[..., None], 0)
    y = F.conv1d(x.mT, weight, bias, padding=weight.size(2) // 2, groups=len(weight)).mT
    y = y + x if residual else y
    return y if lengths is None else y.masked_fill(padding[..., None], 0)


def conv_gate(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weight: Tensor,
    bias: Tensor,
    *,
    eps: float,
    lengths: Tensor | None,
    activation: str,
    dropout_p: float,
) -> Tensor:
    value, gate = getattr(F, activation)(x).chunk(2, -1)
    gate = F.layer_norm(gate, gate.shape[-1:], norm_weight, norm_bias, eps)
    return F.dropout(value * depthwise_conv1d(gate, weight, bias, lengths=lengths), dropout_p)


def _ctc_loss(
    logits: Tensor, *labels: Any, reduction: str, sample_weight: Tensor, normalizer: float
) -> Tensor:
    assert reduction == "sum"
    log_probs = logits.log_softmax(-1, torch.promote_types(logits.dtype, torch.float32))
    losses = F.ctc_loss(log_probs.transpose(0, 1), *labels, reduction="none")  # type: ignore[misc]
    return (losses * sample_weight).sum() / (normalizer or 1)


def linear_ctc_loss(
    hidden: Tensor, weight: Tensor, *labels: Tensor, linear_bias: Tensor, **options: Any
) -> Tensor:
    return _ctc_loss(F.linear(hidden, weight, linear_bias), *labels, **options)


def self_conditioned_ctc(
    hidden: Tensor,
    weight: Tensor,
    cond_weight: Tensor,
    *labels: Tensor,
    linear_bias: Tensor,
    cond_bias: Tensor,
    **options: Any,
) -> tuple[Tensor, Tensor]:
    logits = F.linear(hidden, weight, linear_bias)  # once, where ESPnet projects twice
    conditioning = F.linear(logits.softmax(-1), cond_weight, cond_bias)
    return _ctc_loss(logits, *labels, **options), conditioning
