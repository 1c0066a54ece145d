"""`linear_log_probs`: each token's statistics, from an output layer's chunks."""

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
from fastctc._linear.arguments import NO_GRADIENTS, Dtypes, Layer, check_layer, is_plain_linear
from fastctc._linear.head import Head, TrainsOneLayer
from fastctc._linear.products import Products
from fastctc._ops.tokens import head, several_targets, sharded
from fastctc._ops.tokens.arguments import (
    as_ignore_index,
    as_temperature,
    as_token_options,
    as_tokens,
    as_weights,
    tempered,
)
from fastctc._ops.tokens.head import Saved, TokenLayer, Upstream
from fastctc._ops.tokens.statistics import empty_stats, plain_stats
from fastctc._primitives import result_dtype
from fastctc._primitives.tokens import TokenOptions, Tokens, TokenStats, transform


@entry(TokenStats, on_dtensors=sharded.run)
def linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> Call:
    """`(F.linear(input, linear_weight, linear_bias) / temperature).log_softmax(-1)` at `target`,
    holding one chunk of logits at a time. Tokens that do not count cost no products, except in a
    small call on a GPU.

    Args:
        input: `(..., D)`.
        linear_weight: `(V, D)`.
        target: `(...)` class indices, or `(..., K)` for K of them a token, whose
            `log_probs` then have that shape too. Labels are not shifted.
        linear_bias: `(V,)`.
        ignore_index: the target of a token that does not count. Among several, its
            log-probability is zero.
        mask: false, or zero, for a token that does not count.
        logit_scale: multiplies the logits first.
        softcap: then caps them as `softcap * tanh(logits / softcap)`.
        temperature: then divides them.
        entropy: whether to return the entropy.

    Returns:
        `TokenStats` in float32, or in float64 for float64 input. Its `log_probs`, `logsumexp` and
        `entropy` have gradients.
    """
    layer = Layer(input, linear_weight, linear_bias)
    dtypes = check_layer(layer)
    shape = input.shape[:-1]
    has_one_target = checks.require_tensor("target", target).shape == shape
    if not has_one_target and not _has_several(target, shape):
        head.refuse_target(layer, target, "or one more dimension for several targets a token")
    tokens = _as_tokens(target, mask, input, shape)
    options = _as_options(ignore_index, logit_scale, softcap, temperature, entropy)
    routes = _ROUTES if has_one_target else _ROUTES_OF_SEVERAL
    return routes.call_with(Inputs(layer, tokens), Options(dtypes, *options))


class LinearLogProbs(nn.Module):
    """An output layer, `linear`, with `fastctc.linear_log_probs`, which has the details.

    The full logits are formed only if `linear` has been wrapped or hooked.
    """

    def __init__(
        self,
        in_features: int,
        num_classes: int,
        *,
        bias: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
        ignore_index: int | None = -100,
        logit_scale: float = 1.0,
        softcap: float | None = None,
        temperature: float = 1.0,
        entropy: bool = False,
    ) -> None:
        super().__init__()
        _as_options(ignore_index, logit_scale, softcap, temperature, entropy)
        self.linear = nn.Linear(in_features, num_classes, bias, device, dtype)
        self.ignore_index = ignore_index
        self.logit_scale = logit_scale
        self.softcap = softcap
        self.temperature = temperature
        self.entropy = entropy

    def forward(self, input: Tensor, target: Tensor, *, mask: Tensor | None = None) -> TokenStats:
        shared: Arguments = dict(
            ignore_index=self.ignore_index,
            mask=mask,
            logit_scale=self.logit_scale,
            softcap=self.softcap,
            temperature=self.temperature,
            entropy=self.entropy,
        )
        linear = self.linear
        if not is_plain_linear(linear):
            return _stats_of_logits(linear(input), target, **shared)
        return linear_log_probs(input, linear.weight, target, linear_bias=linear.bias, **shared)

    def extra_repr(self) -> str:
        return describe(self, ["ignore_index", "logit_scale", "softcap", "temperature", "entropy"])


def plain_linear_log_probs(
    input: Tensor,
    linear_weight: Tensor,
    target: Tensor,
    *,
    linear_bias: Tensor | None = None,
    **options: Any,
) -> TokenStats:
    return _stats_of_logits(F.linear(input, linear_weight, linear_bias), target, **options)


class Inputs(NamedTuple):
    layer: Layer
    tokens: Tokens


class Options(NamedTuple):
    dtypes: Dtypes
    logits: TokenOptions
    ignore_index: int
    entropy: bool


class LinearLogProbsOp(TrainsOneLayer, Head[Inputs, Options, Saved]):
    """Its results are the statistics, with the three that have gradients first."""

    function_name = "LinearLogProbsFunction"
    inputs_type = Inputs
    options_type = Options
    saved_type = Saved
    shortcuts = head.SHORTCUTS
    differentiable = Layer._fields
    results = 3
    constants = 2
    sizes = head.EXAMPLE_SIZES

    def example(self, make: Maker, *sizes: int) -> Arguments:
        return head.example_head(make, *sizes) | dict(entropy=True)

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        ignore_index = options.ignore_index
        tokens, _ = head.count_tokens(products.backend, inputs.layer, inputs.tokens, ignore_index)
        layer = TokenLayer(
            products, inputs.layer, NO_GRADIENTS, tokens, ignore_index, options.logits
        )
        _, stats = layer.run(Upstream(), with_stats=True)
        results = layer.by_token(_as_results(stats), inputs.tokens.target.shape)
        return results, layer.keep(head.save_inputs(inputs.layer, inputs.tokens), needs)

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        return head.gradients_from_inputs(
            products, saved, needs, options.ignore_index, options.logits, _as_upstream(upstream)
        )

    def forward_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        stats = empty_stats(inputs.layer.input, *inputs.tokens.target.shape)
        return _as_results(stats), head.save_inputs(inputs.layer, inputs.tokens)

    def public_results(self, results: Tensors, options: Options) -> TokenStats:
        log_probs, logsumexp, entropy, argmax, mean_logit = results
        if not options.entropy:
            entropy = None
        return TokenStats._make([log_probs, entropy, argmax, logsumexp, mean_logit])


class LinearLogProbsOfSeveralOp(LinearLogProbsOp):
    chosen_by = "a target of several classes"
    name_suffix = "_of_several"

    def compute_results(
        self, products: Products, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        results = several_targets.compute_results(
            products, *inputs, options.ignore_index, options.logits
        )
        return results, head.save_inputs(*inputs)

    def compute_gradients(
        self,
        products: Products,
        saved: Saved,
        options: Options,
        needs: Needs,
        upstream: Sequence[Tensor],
    ) -> Tensors:
        return several_targets.compute_gradients(
            products, saved, needs, options.ignore_index, options.logits, upstream
        )

    def forward_shapes(
        self, inputs: Inputs, options: Options, needs: Needs
    ) -> tuple[Tensors, Saved]:
        shape = inputs.tokens.target.shape
        stats = empty_stats(inputs.layer.input, *shape[:-1])
        stats = stats._replace(log_probs=stats.log_probs.new_empty(shape))
        return _as_results(stats), head.save_inputs(*inputs)


_ROUTES = register(LinearLogProbsOp(linear_log_probs, plain_linear_log_probs))
_ROUTES_OF_SEVERAL = Routes(LinearLogProbsOfSeveralOp(linear_log_probs, plain_linear_log_probs))


def _has_several(target: Tensor, shape: torch.Size) -> bool:
    """`shape` is that of the tokens, here and in the next function."""
    return target.dim() == len(shape) + 1 and target.shape[:-1] == shape and target.shape[-1] > 0


def _as_tokens(target: Tensor, mask: Tensor | None, like: Tensor, shape: torch.Size) -> Tokens:
    tokens = as_tokens(target, None, None, None, like, None)
    if mask is None:
        return tokens
    return Tokens(tokens.target, *as_weights(None, None, mask, shape, like, None))


@checks.remembered
def _as_options(
    ignore_index: int | None,
    logit_scale: float,
    softcap: float | None,
    temperature: float,
    entropy: bool,
) -> tuple[TokenOptions, int, bool]:
    """The fields of `Options` after the dtypes."""
    given = as_token_options(logit_scale, softcap, 0.0, 0.0)
    logits = tempered(given, as_temperature(temperature, given))
    return logits, as_ignore_index(ignore_index), checks.as_flag("entropy", entropy)


def _as_results(stats: TokenStats | None) -> list[Tensor]:
    assert stats is not None
    assert stats.entropy is not None
    return [stats.log_probs, stats.logsumexp, stats.entropy, stats.argmax, stats.mean_logit]


def _as_upstream(by_result: Tensors) -> Upstream:
    """A result that was not used has None."""
    of_log_probs, of_logsumexp, of_entropy = by_result
    if of_log_probs is not None and of_logsumexp is None and of_entropy is None:
        # A token's loss is minus its log-probability.
        return Upstream(of_losses=-of_log_probs.reshape(-1))
    zeros = torch.zeros_like(next(gradient for gradient in by_result if gradient is not None))
    columns = [(zeros if gradient is None else gradient).reshape(-1) for gradient in by_result]
    return Upstream(of_stats=torch.stack(columns, 1))


def _stats_of_logits(
    logits: Tensor,
    target: Tensor,
    ignore_index: int | None = -100,
    mask: Tensor | None = None,
    logit_scale: float = 1.0,
    softcap: float | None = None,
    temperature: float = 1.0,
    entropy: bool = False,
) -> TokenStats:
    """The op's results from whole logits, in plain PyTorch."""
    options, ignore_index, _ = _as_options(ignore_index, logit_scale, softcap, temperature, entropy)
    shape = logits.shape[:-1]
    if checks.require_tensor("target", target).shape != shape and not _has_several(target, shape):
        raise ValueError(f"target must have shape {tuple(shape)}, not {tuple(target.shape)}")
    given = _as_tokens(target, mask, logits, shape)
    tokens = Tokens._make(
        [None if tensor is None else tensor.to(logits.device) for tensor in given]
    )
    logits = logits.to(result_dtype(logits))
    if options.scale != 1 or options.softcap:
        logits, _ = transform(logits, options)
    if target.shape == shape:
        stats = plain_stats(logits, tokens.target, tokens.counting(ignore_index))
    else:
        stats = several_targets.plain_results(logits, tokens, ignore_index)
    return stats if entropy else stats._replace(entropy=None)
