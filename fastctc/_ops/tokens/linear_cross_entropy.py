"""`linear_cross_entropy`: cross-entropy's rows on an output layer's chunks."""

import math
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_flag, as_normalizer, require_tensor
from fastctc._core.modules import describe, settings
from fastctc._core.op import entry
from fastctc._linear.arguments import Layer, is_plain_linear
from fastctc._linear.head import Early, chunk_unit, largest_size
from fastctc._linear.layer import Wanted
from fastctc._linear.products import Products
from fastctc._ops.tokens.arguments import as_options, as_settings, as_tokens
from fastctc._ops.tokens.cross_entropy import cross_entropy, plain_cross_entropy
from fastctc._ops.tokens.head import (
    Inputs,
    Options,
    TokenHead,
    as_layer,
    counted,
    live_layer,
    spread,
)
from fastctc._primitives.tokens import TokenOptions, Tokens, TokenStats
from fastctc._torch.devices import to_device

_SETTINGS = "ignore_index reduction label_smoothing z_loss softcap"


@entry(Tensor)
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
    return_stats: bool = False,
) -> Any:
    """`cross_entropy(logit_scale * F.linear(input, linear_weight, linear_bias), target, dim=-1,
    ...)`, holding one chunk of logits at a time. Tokens that do not count cost no products, except
    in a small call on a GPU, which would lose more by waiting to learn which they are.

    Args:
        input: `(..., D)`.
        linear_weight: `(V, D)`.
        target: `(...)` class indices. Labels are not shifted.
        linear_bias: `(V,)`.
        logit_scale: multiplies the logits, before the softcap.

    `cross_entropy` describes the other arguments and the result.
    """
    layer, dtypes = as_layer(input, linear_weight, linear_bias, target)
    if return_stats is not False:
        as_flag("return_stats", return_stats)
    tokens = as_tokens(target, weight, token_weight, mask, input, linear_weight.shape[0])
    options = as_settings(ignore_index, reduction, logit_scale, softcap, label_smoothing, z_loss)
    divisor = None if normalizer is None else as_normalizer(normalizer, reduction, input)
    return Inputs(layer, tokens, divisor), Options(dtypes, *options)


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
        return_stats: bool = False,
    ) -> Any:
        shared = settings(self, f"weight {_SETTINGS}")
        shared.update(token_weight=token_weight, mask=mask, normalizer=normalizer)
        shared.update(return_stats=return_stats)
        soft = isinstance(target, Tensor) and target.is_floating_point()
        if soft or self.out_features or not is_plain_linear(self.linear):
            logits = self.linear(input).unflatten(-1, (self.num_classes, *self.out_features))
            logits = logits if self.logit_scale == 1 else logits * self.logit_scale
            return cross_entropy(logits, target, dim=input.dim() - 1, **shared)
        shared.update(linear_bias=self.linear.bias, logit_scale=self.logit_scale)
        return linear_cross_entropy(input, self.linear.weight, target, **shared)

    def extra_repr(self) -> str:
        return describe(self, f"{_SETTINGS} logit_scale")


def plain_linear_cross_entropy(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    logit_scale: float = 1.0,
    **options: Any,
) -> Any:
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits if logit_scale == 1 else logit_scale * logits
    return plain_cross_entropy(logits, target, dim=-1, **options)


def _largest_gradient(layer: Layer, tokens: Tokens, options: TokenOptions, divisor: Any) -> Tensor:
    """A bound on the derivative of a token's loss by a logit; csrc/token.h has the formula."""

    def largest_live(values: Tensor) -> Tensor:
        return largest_size(values if tokens.mask is None else values.where(tokens.mask, 0))

    x, weight, bias = layer
    bound = largest_size(x.new_ones(1).float() if tokens.weight is None else tokens.weight)
    if options.z_loss:
        logit: Tensor | float = options.softcap
        if not options.softcap:  # Cauchy-Schwarz
            norms = [torch.linalg.vector_norm(t, dim=-1, dtype=torch.float32) for t in (x, weight)]
            logit = largest_live(norms[0].flatten()) * largest_size(norms[1])
            logit = abs(options.scale) * (logit if bias is None else logit + largest_size(bias))
        bound = bound + 2 * options.z_loss * (logit + math.log(len(weight)))
    if tokens.token_weight is not None:
        bound = bound * largest_live(tokens.token_weight)
    return bound * abs(options.scale) / (1 if divisor is None else divisor)


class _Op(
    TokenHead, of=linear_cross_entropy, plain=plain_linear_cross_entropy, named="LinearCrossEntropy"
):
    def early(self, products: Products, t: Inputs, o: Options, dtypes: Wanted) -> Early:
        x, divides = t.layer.input, o.reduction == "mean" and t.normalizer is None
        tokens, divisor = counted(products.backend, t, o, products.real if divides else None)
        divisor = divisor if divides else to_device("normalizer", t.normalizer, x.device)
        # Where the divisor is zero, a token counts only for the statistics.
        if divisor is not None and not (self.constants or (divisor.is_cpu and divisor.item())):
            live = tokens.counting(o.ignore_index) if tokens.mask is None else tokens.mask
            tokens = tokens._replace(mask=live.logical_and_(divisor))
        trains, bound = any(dtypes), (t.layer, tokens, o.logits, divisor)
        unit = chunk_unit(products, x, _largest_gradient, *bound) if trains else None
        layer = live_layer(products, t.layer, dtypes, tokens.mask)
        losses, stats = self.run(layer, tokens, o, trains if unit is None else unit, divisor)
        loss = products.backend.total(losses, divisor)
        return (
            (loss, *(stats and spread(layer, stats, t.tokens.target.shape))),
            unit,
            layer.gradients(),
        )


class _WithStats(_Op, of=linear_cross_entropy):
    constants = len(TokenStats._fields)

    def public(self, results: Any, o: Options) -> Any:
        return results[0], TokenStats(*results[1:])
