"""The public function and module."""

import math
from typing import Any

import torch
from torch import Tensor, nn

from fastctc._arguments import require_tensor
from fastctc._ce.api import cross_entropy
from fastctc._ce.arguments import as_options
from fastctc._function import call
from fastctc._linear.arguments import is_plain_linear
from fastctc._linear_ce.function import LinearCrossEntropyFunction


def linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    weight: Tensor | None = None,
    ignore_index: int | None = -100,
    reduction: str = "mean",
    label_smoothing: float = 0.0,
    token_weight: Tensor | None = None,
    mask: Tensor | None = None,
    normalizer: Tensor | float | None = None,
    z_loss: float = 0.0,
    softcap: float | None = None,
    logit_scale: float = 1.0,
) -> Tensor:
    """`cross_entropy(logit_scale * F.linear(input, linear_weight, linear_bias), target, dim=-1,
    ...)`, holding one chunk of logits at a time. Tokens that do not count cost no products.

    Args:
        input: `(..., D)`.
        linear_weight: `(V, D)`.
        target: `(...)` class indices. Labels are not shifted.
        linear_bias: `(V,)`.
        logit_scale: multiplies the logits, before the softcap.

    `cross_entropy` describes the other arguments and the result.
    """
    loss: Tensor = call(
        LinearCrossEntropyFunction,
        input,
        linear_weight,
        target,
        linear_bias,
        weight,
        ignore_index,
        reduction,
        label_smoothing,
        token_weight,
        mask,
        normalizer,
        z_loss,
        softcap,
        logit_scale,
    )
    return loss


class LinearCrossEntropyLoss(nn.Module):
    """An output layer, `linear`, with `fastctc.linear_cross_entropy`, which has the details.

    It takes the arguments and state dict of torch's module of this name; `options`, which tunes
    torch's chunks, has no effect. The full logits are formed only for what cannot be fused:
    `out_features`, probabilities as targets, and a `linear` that has been wrapped or hooked.
    """

    weight: Tensor | None

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        out_features: tuple[int, ...] = (),
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        reduction: str = "mean",
        weight: Tensor | None = None,
        ignore_index: int | None = None,
        label_smoothing: float = 0.0,
        options: object = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
    ) -> None:
        super().__init__()
        as_options(logit_scale, softcap, label_smoothing, z_loss)
        if weight is not None and require_tensor("weight", weight).shape != (num_classes,):
            raise ValueError(f"weight must have shape ({num_classes},), not {tuple(weight.shape)}")
        self.register_buffer("weight", weight)
        outputs = num_classes * math.prod(out_features)
        self.linear = nn.Linear(in_features, outputs, bias, device, dtype)
        self.num_classes = num_classes
        self.out_features = tuple(out_features)
        self.reduction = reduction
        self.ignore_index = ignore_index
        self.label_smoothing = label_smoothing
        self.options = options
        self.z_loss = z_loss
        self.softcap = softcap
        self.logit_scale = logit_scale

    def forward(
        self,
        input: Tensor,
        target: Tensor,
        *,
        token_weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        shared: dict[str, Any] = dict(
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            token_weight=token_weight,
            mask=mask,
            normalizer=normalizer,
            z_loss=self.z_loss,
            softcap=self.softcap,
        )
        soft = isinstance(target, Tensor) and target.is_floating_point()
        if soft or self.out_features or not is_plain_linear(self.linear):
            logits = self.linear(input).unflatten(-1, (self.num_classes, *self.out_features))
            logits = logits if self.logit_scale == 1 else logits * self.logit_scale
            return cross_entropy(logits, target, dim=input.dim() - 1, **shared)
        return linear_cross_entropy(
            input,
            self.linear.weight,
            target,
            linear_bias=self.linear.bias,
            logit_scale=self.logit_scale,
            **shared,
        )

    def extra_repr(self) -> str:
        names = ("ignore_index", "reduction", "label_smoothing", "z_loss", "softcap", "logit_scale")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
