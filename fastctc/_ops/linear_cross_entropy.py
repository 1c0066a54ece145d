"""`linear_cross_entropy`: cross-entropy's rows on an output layer's chunks."""

import math
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_normalizer, require_tensor
from fastctc._core.devices import to_device
from fastctc._core.modules import describe, settings
from fastctc._core.op import Backend, Maker, Needs, entry
from fastctc._linear.arguments import Dtypes, Layer, check_layer, is_plain_linear
from fastctc._linear.head import Early, Head, chunk_unit, largest_size, own_dtypes
from fastctc._linear.layer import NO_GRADIENTS, OutputLayer, Wanted, rows_where
from fastctc._linear.products import WHOLE, Products
from fastctc._ops.cross_entropy import cross_entropy, plain_cross_entropy
from fastctc._ops.tokens import as_options, as_settings, as_tokens, check_labels, flat_on
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenOptions, TokenProblem, Tokens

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
) -> Any:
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
    layer = Layer(input, linear_weight, linear_bias)
    dtypes = check_layer("input", layer)
    if require_tensor("target", target).shape != input.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(input.shape[:-1])}, for input of shape "
            f"{tuple(input.shape)}, not {tuple(target.shape)}"
        )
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
    ) -> Tensor:
        shared = settings(self, f"weight {_SETTINGS}")
        shared.update(token_weight=token_weight, mask=mask, normalizer=normalizer)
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
) -> Tensor:
    logits = F.linear(input, linear_weight, linear_bias)
    logits = logits if logit_scale == 1 else logit_scale * logits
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


class Saved(NamedTuple):
    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    unit: Tensor | None
    target: Tensor | None = None
    mask: Tensor | None = None
    token_weight: Tensor | None = None
    weight: Tensor | None = None


def _counted(backend: Backend, t: Inputs, o: Options, total_as: Any) -> tuple[Tokens, Any]:
    """The checked tokens, flat and with a mask of those that count, and their total weight."""
    tokens, classes = flat_on(t.layer.input.device, t.tokens), t.layer.linear_weight.shape[0]
    live, total, valid = backend.count_tokens(tokens, o.ignore_index, classes, total_as)
    if not valid:
        check_labels(t.tokens, o.ignore_index, classes, "linear_weight")
    return tokens if live is tokens.mask else tokens._replace(mask=live), total


def _pick(rows: Any, values: Any) -> list[Any]:
    return [v[rows] if isinstance(v, Tensor) and v.dim() else v for v in values]


def _run(
    layer: OutputLayer, tokens: Tokens, o: Options, upstream: Tensor | bool, divisor: Tensor | None
) -> Tensor:
    """The losses of the layer's rows. Unless `upstream` is False, it backpropagates them too."""
    # A graph capture needs the mask. Without it, a warm-up would compile another Triton kernel.
    by_row: Any = (tokens.target, tokens.mask, tokens.token_weight, upstream)
    by_row = by_row if layer.picked is None else _pick(layer.picked, by_row)
    losses = tokens.target.new_empty(layer.size, dtype=layer.products.real)
    for chunk in layer.chunks():
        ours = (*by_row, losses) if chunk.span is WHOLE else _pick(chunk.span, (*by_row, losses))
        target, mask, token_weight, factor, out = ours
        chosen = Tokens(target, mask, token_weight, tokens.weight)
        problem = TokenProblem(chunk.logits, chosen, o.ignore_index, o.logits)
        layer.products.backend.token_chunk(problem, out, factor, divisor)
        layer.backpropagate(chunk)
    return losses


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
    Head, of=linear_cross_entropy, plain=plain_linear_cross_entropy, named="LinearCrossEntropy"
):
    types, differentiable = (Inputs, Options, Saved), Layer._fields
    sizes = (dict(N=8, D=4, V=100), dict(N=1024, D=128, V=16_000))

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        count, width, classes = sizes
        x, weight = make.normal(count, width), make.normal(classes, width, scale=width**-0.5)
        target, bias = make.target(classes, count), make.normal(classes)
        return dict(input=x, linear_weight=weight, target=target, linear_bias=bias)

    def early(self, products: Products, t: Inputs, o: Options, dtypes: Wanted) -> Early:
        x, divides = t.layer.input, o.reduction == "mean" and t.normalizer is None
        tokens, divisor = _counted(products.backend, t, o, products.real if divides else None)
        divisor = divisor if divides else to_device("normalizer", t.normalizer, x.device)
        if divisor is not None and not (divisor.is_cpu and divisor.item()):  # nothing may count
            live = tokens.counting(o.ignore_index) if tokens.mask is None else tokens.mask
            tokens = tokens._replace(mask=live.logical_and_(divisor))
        trains, bound = any(dtypes), (t.layer, tokens, o.logits, divisor)
        unit = chunk_unit(products, x, _largest_gradient, *bound) if trains else None
        layer = OutputLayer(products, t.layer, dtypes, rows_where(tokens.mask))
        losses = _run(layer, tokens, o, trains if unit is None else unit, divisor)
        return products.backend.total(losses, divisor), unit, layer.gradients()

    def late(self, products: Products, t: Inputs, o: Options, needs: Needs) -> Any:
        tokens, _ = _counted(products.backend, t, o, None)
        layer = OutputLayer(products, t.layer, NO_GRADIENTS, rows_where(tokens.mask))
        losses = _run(layer, tokens, o, False, None)
        if layer.picked is not None:
            losses = losses.new_zeros(tokens.target.shape).index_copy_(0, layer.picked, losses)
        # Not a view, so that callers may change it.
        return (losses.resize_(t.tokens.target.shape),), Saved(*t.layer, None, *t.tokens)

    def late_shapes(self, t: Inputs, o: Options, needs: Needs) -> Any:
        x = t.layer.input
        return (x.new_empty(x.shape[:-1], dtype=result_dtype(x)),), Saved(*t.layer, None, *t.tokens)

    def recompute(self, products: Products, s: Any, o: Options, needs: Needs, upstream: Any) -> Any:
        tokens = flat_on(s.input.device, Tokens(s.target, s.mask, s.token_weight, s.weight))
        factor = upstream[0].reshape(-1)
        live = tokens.counting(o.ignore_index).logical_and_(factor)
        given = Layer(s.input, s.linear_weight, s.linear_bias)
        layer = OutputLayer(products, given, own_dtypes(o.dtypes, needs), rows_where(live))
        _run(layer, tokens._replace(mask=live), o, factor, None)
        return layer.gradients()
