"""The public functions and module."""

from typing import Any

import torch
from torch import Tensor, nn

from fastctc._ctc.api import ctc_loss
from fastctc._ctc.arguments import Lengths
from fastctc._function import call
from fastctc._linear.arguments import is_plain_linear
from fastctc._linear_ctc.function import LinearCTCLossFunction, SelfConditionedCTCFunction


def linear_ctc_loss(
    hidden: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    input_lengths: Lengths,
    target_lengths: Lengths,
    *,
    linear_bias: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Tensor:
    """`ctc_loss(F.linear(hidden, linear_weight, linear_bias), ..., from_logits=True,
    batch_first=True)`, holding one chunk of logits at a time.

    Args:
        hidden: `(B, T, D)`. Padding frames cost no vocabulary-wide products.
        linear_weight: `(V, D)`.
        linear_bias: `(V,)`.

    `ctc_loss` describes the other arguments and the result.
    """
    loss: Tensor = call(
        LinearCTCLossFunction,
        hidden,
        linear_weight,
        targets,
        input_lengths,
        target_lengths,
        linear_bias,
        blank,
        reduction,
        zero_infinity,
        sample_weight,
        normalizer,
    )
    return loss


def self_conditioned_ctc(
    hidden: Tensor,
    linear_weight: Tensor,
    cond_weight: Tensor,
    targets: Tensor | None,
    input_lengths: Lengths | None,
    target_lengths: Lengths | None,
    *,
    linear_bias: Tensor | None = None,
    cond_bias: Tensor | None = None,
    blank: int = 0,
    reduction: str = "mean",
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> tuple[Tensor | None, Tensor]:
    """`linear_ctc_loss(...), F.linear(logits.softmax(-1), cond_weight, cond_bias)` for
    `logits = F.linear(hidden, linear_weight, linear_bias)`, which are not kept for backward.

    Args:
        cond_weight: `(D_out, V)`.
        targets: None for inference: the loss is then None, and the lengths are not used.
        cond_bias: `(D_out,)`.

    `linear_ctc_loss` describes the other arguments.

    Returns:
        The loss, and the `(B, T, D_out)` conditioning, which covers padding frames too.
    """
    results: tuple[Tensor | None, Tensor] = call(
        SelfConditionedCTCFunction,
        hidden,
        linear_weight,
        cond_weight,
        targets,
        input_lengths,
        target_lengths,
        linear_bias,
        cond_bias,
        blank,
        reduction,
        zero_infinity,
        sample_weight,
        normalizer,
    )
    return results


class LinearCTCLoss(nn.Module):
    """An output layer, `linear`, with `fastctc.linear_ctc_loss`, which describes the arguments.

    If `linear` has been wrapped or hooked, it is called, and the full logits are formed.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = True,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.blank = blank
        self.reduction = reduction
        self.zero_infinity = zero_infinity

    def forward(
        self,
        hidden: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        *,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        labels = (targets, input_lengths, target_lengths)
        shared: dict[str, Any] = dict(
            blank=self.blank,
            reduction=self.reduction,
            zero_infinity=self.zero_infinity,
            sample_weight=sample_weight,
            normalizer=normalizer,
        )
        layer = self.linear
        if not is_plain_linear(layer):
            return ctc_loss(layer(hidden), *labels, from_logits=True, batch_first=True, **shared)
        return linear_ctc_loss(hidden, layer.weight, *labels, linear_bias=layer.bias, **shared)

    def extra_repr(self) -> str:
        names = ("blank", "reduction", "zero_infinity")
        return ", ".join(f"{name}={getattr(self, name)!r}" for name in names)
