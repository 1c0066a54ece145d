"""`linear_cross_entropy`: cross-entropy's rows on an output layer's chunks."""

import math
from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core import checks
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.modules import describe
from fastctc._core.op import Arguments, Needs, Tensors
from fastctc._core.routes import Call, Routes, register
from fastctc._linear.arguments import (
    NO_GRADIENTS,
    Dtypes,
    GradientDtypes,
    Layer,
    check_layer,
    is_plain_linear,
)
from fastctc._linear.head import TrainsOneLayer
from fastctc._linear.loss_head import LossAndGradients, LossHead, gradient_scale_for
from fastctc._linear.products import Products
from fastctc._ops.tokens import head, sharded
from fastctc._ops.tokens.arguments import as_ignore_index, as_token_options, as_tokens
from fastctc._ops.tokens.cross_entropy import cross_entropy, plain_cross_entropy
from fastctc._ops.tokens.gradient_bound import largest_gradient
from fastctc._ops.tokens.head import Saved, TokenLayer, Upstream
from fastctc._ops.tokens.soft import head as soft_head
from fastctc._ops.tokens.soft.arguments import as_probabilities, as_soft_tokens, of_probabilities
from fastctc._ops.tokens.soft.plain import needs_gradient, plain_soft_cross_entropy
from fastctc._ops.tokens.soft.teacher import Teacher
from fastctc._ops.tokens.statistics import empty_stats, tensors_of
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenOptions, Tokens, TokenStats
from fastctc._torch.devices import to_device


@entry(Tensor, on_dtensors=sharded.run)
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
) -> Call | Tensor:
    """`cross_entropy(logit_scale * F.linear(input, linear_weight, linear_bias), target, dim=-1,
    ...)`, holding one chunk of logits at a time. Tokens that do not count cost no products, except
    in a small call on a GPU, which would lose more by waiting to learn which they are.

    Args:
        input: `(..., D)`.
        linear_weight: `(V, D)`.
        target: `(...)` class indices, or `(..., V)` probabilities. Labels are not shifted.
        linear_bias: `(V,)`.
        logit_scale: multiplies the logits, before the softcap.

    `cross_entropy` describes the other arguments and the result.
    """
    layer = Layer(input, linear_weight, linear_bias)
    dtypes = check_layer(layer)
    return_stats = checks.as_flag("return_stats", return_stats)
    options = _as_options(ignore_index, reduction, logit_scale, softcap, label_smoothing, z_loss)
    divisor = checks.as_normalizer(normalizer, reduction, input)
    classes = linear_weight.shape[0]
    shape = input.shape[:-1]

    if checks.require_tensor("target", target).shape != shape:
        if not (target.is_floating_point() and target.shape == (*shape, classes)):
            head.refuse_target(layer, target, f"or {(*shape, classes)} with probabilities")
        loss = of_probabilities(*options, return_stats)
        tokens = as_soft_tokens(None, weight, token_weight, mask, input, tuple(shape), classes)
        if needs_gradient(target):
            return plain_soft_cross_entropy(F.linear(*layer), target, tokens, divisor, loss)
        probabilities = as_probabilities(target, input)
        inputs = soft_head.Inputs(layer, Teacher(probabilities, None, None), tokens, divisor)
        soft_options = soft_head.Options(dtypes, probabilities.dtype, loss)
        return _ROUTES_OF_PROBABILITIES.call_with(inputs, soft_options)

    tokens = as_tokens(target, weight, token_weight, mask, input, classes)
    routes = _ROUTES_WITH_STATS if return_stats else _ROUTES
    return routes.call_with(Inputs(layer, tokens, divisor), Options(dtypes, *options))


class LinearCrossEntropyLoss(nn.Module):
    """An output layer, `linear`, with `fastctc.linear_cross_entropy`, which has the details.

    It takes the arguments and state dict of torch's module of this name; `options`, which tunes
    torch's chunks, has no effect. The full logits are formed only for what cannot be fused:
    `out_features`, and a `linear` that has been wrapped or hooked.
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
        as_token_options(logit_scale, softcap, label_smoothing, z_loss)
        if weight is not None and checks.require_tensor("weight", weight).shape != (num_classes,):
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
        shared: Arguments = dict(
            weight=self.weight,
            ignore_index=self.ignore_index,
            reduction=self.reduction,
            label_smoothing=self.label_smoothing,
            token_weight=token_weight,
            mask=mask,
            normalizer=normalizer,
            z_loss=self.z_loss,
            softcap=self.softcap,
            return_stats=return_stats,
        )
        linear = self.linear
        if self.out_features or not is_plain_linear(linear):
            logits = linear(input).unflatten(-1, (self.num_classes, *self.out_features))
            if self.logit_scale != 1:
                logits = logits * self.logit_scale
            return cross_entropy(logits, target, dim=input.dim() - 1, **shared)
        return linear_cross_entropy(
            input,
            linear.weight,
            target,
            linear_bias=linear.bias,
            logit_scale=self.logit_scale,
            **shared,
        )

    def extra_repr(self) -> str:
        of_torch = ["ignore_index", "reduction", "label_smoothing"]
        return describe(self, [*of_torch, "z_loss", "softcap", "logit_scale"])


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
    if logit_scale != 1:
        logits = logit_scale * logits
    return plain_cross_entropy(logits, target, dim=-1, **options)


class Inputs(NamedTuple):
    layer: Layer
    tokens: Tokens
    normalizer: Tensor | None


class Options(NamedTuple):
    dtypes: Dtypes
    logits: TokenOptions
    ignore_index: int
    reduction: str


class LinearCrossEntropyOp(TrainsOneLayer, LossHead[Inputs, Options, Saved]):
    function_name = "LinearCrossEntropyFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    shortcuts = head.SHORTCUTS
    differentiable = Layer._fields
    sizes = head.EXAMPLE_SIZES
    with_stats = False

    def example(self, make: Maker, *sizes: int) -> Arguments:
        return head.example_head(make, *sizes)

    def is_scalar(self, options: Options) -> bool:
        return options.reduction != "none"

    def compute_loss_and_gradients(
        self, products: Products, inputs: Inputs, options: Options, dtypes: GradientDtypes
    ) -> LossAndGradients:
        tokens, divisor = _tokens_and_divisor(products, inputs, options)
        if not self.with_stats:  # which a token has even where the divisor is zero
            tokens = _none_if_zero(divisor, tokens, options.ignore_index)

        gradient_scale = None
        if any(dtypes):
            gradient_scale = gradient_scale_for(
                products,
                inputs.layer.input,
                lambda: largest_gradient(
                    products.backend, inputs.layer, tokens, options.logits, divisor
                ),
            )
        layer = TokenLayer(
            products, inputs.layer, dtypes, tokens, options.ignore_index, options.logits
        )
        losses, stats = layer.run(Upstream(gradient_scale, divisor), self.with_stats)

        results = [products.backend.total(losses, divisor)]
        if self.with_stats:
            results += layer.by_token(tensors_of(stats), inputs.tokens.target.shape)
        return LossAndGradients(results, layer.gradients(), gradient_scale)

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        ignore_index = options.ignore_index
        tokens, _ = head.count_tokens(products.backend, inputs.layer, inputs.tokens, ignore_index)
        layer = TokenLayer(
            products, inputs.layer, NO_GRADIENTS, tokens, ignore_index, options.logits
        )
        losses, stats = layer.run(Upstream(), self.with_stats)
        results = layer.by_token([losses, *tensors_of(stats)], inputs.tokens.target.shape)
        return results, layer.keep(head.save_inputs(inputs.layer, inputs.tokens), needs)

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        by_token = Upstream(of_losses=upstream[0].reshape(-1))
        return head.gradients_from_inputs(
            products, saved, needs, options.ignore_index, options.logits, by_token
        )

    def unreduced_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        input = inputs.layer.input
        losses = input.new_empty(input.shape[:-1], dtype=result_dtype(input))
        results = (losses, *self.constant_shapes(inputs))
        return results, head.save_inputs(inputs.layer, inputs.tokens)


class LinearCrossEntropyWithStatsOp(LinearCrossEntropyOp):
    chosen_by = "return_stats"
    name_suffix = "_with_stats"
    with_stats = True
    constants = len(TokenStats._fields)

    def constant_shapes(self, inputs: Inputs) -> Tensors:
        return empty_stats(inputs.layer.input, *inputs.tokens.target.shape)

    def public_results(self, results: Tensors, options: Options) -> object:
        return results[0], TokenStats._make(results[1:])


class LinearCrossEntropyOfProbabilitiesOp(soft_head.SoftHead):
    function_name = LinearCrossEntropyOp.function_name
    chosen_by = "a target of probabilities"
    name_suffix = "_of_probabilities"


_ROUTES_OF_PROBABILITIES = Routes(
    LinearCrossEntropyOfProbabilitiesOp(linear_cross_entropy, plain_linear_cross_entropy)
)
_ROUTES = register(LinearCrossEntropyOp(linear_cross_entropy, plain_linear_cross_entropy))
_ROUTES_WITH_STATS = Routes(
    LinearCrossEntropyWithStatsOp(linear_cross_entropy, plain_linear_cross_entropy)
)


@checks.remembered
def _as_options(
    ignore_index: int | None,
    reduction: str,
    logit_scale: float,
    softcap: float | None,
    label_smoothing: float,
    z_loss: float,
) -> tuple[TokenOptions, int, str]:
    """The fields of `Options` after the dtypes."""
    logits = as_token_options(logit_scale, softcap, label_smoothing, z_loss)
    return logits, as_ignore_index(ignore_index), checks.as_reduction(reduction)


def _tokens_and_divisor(
    products: Products, inputs: Inputs, options: Options
) -> tuple[Tokens, Tensor | None]:
    layer, given, normalizer = inputs
    backend = products.backend
    if options.reduction == "mean" and normalizer is None:
        return head.count_tokens(backend, layer, given, options.ignore_index, products.sum_dtype)
    tokens, _ = head.count_tokens(backend, layer, given, options.ignore_index)
    return tokens, to_device("normalizer", normalizer, layer.input.device)


def _none_if_zero(divisor: Tensor | None, tokens: Tokens, ignore_index: int) -> Tokens:
    """Where the divisor is zero no token counts. On a GPU that is applied without looking."""
    if divisor is None or (divisor.is_cpu and divisor.item()):
        return tokens
    counts = tokens.counting(ignore_index) if tokens.mask is None else tokens.mask
    return tokens._replace(mask=counts.logical_and_(divisor))
