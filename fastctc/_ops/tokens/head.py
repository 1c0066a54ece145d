"""What the heads over tokens share: cross-entropy's kernel on each chunk of an output layer."""

from collections.abc import Sequence
from typing import NamedTuple, TypeVar

import torch
from torch import Tensor

from fastctc._core.checks import require_tensor
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments, Needs, Tensors
from fastctc._linear.arguments import Dtypes, GradientDtypes, Layer, check_layer
from fastctc._linear.head import gradient_dtypes
from fastctc._linear.layer import output_layer
from fastctc._linear.memory import WHOLE
from fastctc._linear.products import Products
from fastctc._linear.selection import ALL_ROWS, is_worth_a_wait, select_rows
from fastctc._ops.tokens.arguments import check_labels, flat_on
from fastctc._ops.tokens.statistics import empty_stats, value_if_masked
from fastctc._primitives.tokens import TokenChunk, TokenOptions, TokenProblem, Tokens, TokenStats
from fastctc.backends.base import Backend

EXAMPLE_SIZES = (dict(N=8, D=4, V=100), dict(N=1024, D=128, V=16_000))
_ByToken = TypeVar("_ByToken", Tensor, Tensor | None)


class Saved(NamedTuple):
    """A `Layer` and its `Tokens`. But a scalar loss saves only its three gradients, in the layer's
    place, and their scale: see `LossHead`."""

    input: Tensor
    linear_weight: Tensor
    linear_bias: Tensor | None
    gradient_scale: Tensor | None
    target: Tensor | None = None
    mask: Tensor | None = None
    token_weight: Tensor | None = None
    weight: Tensor | None = None


class Upstream(NamedTuple):
    """The gradient by the tokens' results. By default it is 1 for each loss."""

    of_losses: Tensor | None = None  # () or (N,)
    divisor: Tensor | None = None  # ()
    of_stats: Tensor | None = None  # (N, 3), as `TokenProblem.stats_upstream`


class TokenLayer:
    """An output layer on the tokens that count. Its other rows are skipped or zeroed.

    Args:
        dtypes: those of the gradients that `run` is to form.
        tokens: flat and on the layer's device. Their mask says which count; None means all.
    """

    def __init__(
        self,
        products: Products,
        layer: Layer,
        dtypes: GradientDtypes,
        tokens: Tokens,
        ignore_index: int,
        options: TokenOptions,
    ) -> None:
        selection = ALL_ROWS
        if tokens.mask is not None:
            selection = select_rows(tokens.mask, is_worth_a_wait(products, layer, dtypes))
        self._layer = output_layer(products, layer, dtypes, selection)
        self._picked = selection.picked
        self._tokens = tokens
        self._ignore_index = ignore_index
        self._options = options
        self._trains = any(dtypes)

    def run(self, upstream: Upstream, with_stats: bool) -> tuple[Tensor, TokenStats | None]:
        """The chunk loop. It gives the losses and statistics of the rows that are not skipped."""
        layer = self._layer
        tokens = self._tokens
        if self._picked is not None:
            # The mask stays, since a graph capture needs it. Without it here, the capture's warm-up
            # would compile another Triton kernel.
            tokens = _tokens_at(tokens, self._picked)
            upstream = _upstream_at(upstream, self._picked)
        losses = tokens.target.new_empty(layer.plan.rows, dtype=layer.products.sum_dtype)
        stats = empty_stats(losses, layer.plan.rows) if with_stats else None

        for chunk in layer.chunks():
            span = chunk.span
            of_losses, divisor, of_stats = _upstream_at(upstream, span)
            problem = TokenProblem(
                chunk.logits,
                _tokens_at(tokens, span),
                self._ignore_index,
                self._options,
                _stats_at(stats, span),
                of_stats,
            )
            layer.products.backend.token_chunk(
                TokenChunk(problem, _at(losses, span), self._trains, of_losses, divisor)
            )
            layer.backpropagate(chunk)
        return losses, stats

    def by_token(self, by_row: Sequence[Tensor], shape: torch.Size) -> list[Tensor]:
        """Results of `run`, for all tokens. They are no views, so callers may change them."""
        results = []
        for values in by_row:
            if self._picked is not None:
                masked = values.new_full([shape.numel()], value_if_masked(values))
                values = masked.index_copy_(0, self._picked, values)
            results.append(values.resize_(shape))
        return results

    def gradients(self) -> Tensors:
        """After `run`: those of the input, the weight and the bias."""
        return self._layer.gradients()


def check_head(layer: Layer, target: Tensor) -> Dtypes:
    dtypes = check_layer(layer)
    if require_tensor("target", target).shape != layer.input.shape[:-1]:
        raise ValueError(
            f"target must have shape {tuple(layer.input.shape[:-1])}, for input of shape "
            f"{tuple(layer.input.shape)}, not {tuple(target.shape)}"
        )
    return dtypes


def example_head(make: Maker, count: int, width: int, classes: int) -> Arguments:
    return dict(
        input=make.normal(count, width),
        linear_weight=make.normal(classes, width, scale=width**-0.5),
        target=make.target(classes, count),
        linear_bias=make.normal(classes),
    )


def count_tokens(
    backend: Backend,
    layer: Layer,
    given: Tokens,
    ignore_index: int,
    total_dtype: torch.dtype | None = None,
) -> tuple[Tokens, Tensor | None]:
    """The checked tokens as `TokenLayer` takes them, and with `total_dtype` their total weight."""
    tokens = flat_on(layer.input.device, given)
    classes = layer.linear_weight.shape[0]
    counts, total, all_valid = backend.count_tokens(tokens, ignore_index, classes, total_dtype)
    if not all_valid:
        check_labels(given, ignore_index, classes, "linear_weight")
    if counts is not tokens.mask:
        tokens = tokens._replace(mask=counts)
    return tokens, total


def save_inputs(layer: Layer, tokens: Tokens) -> Saved:
    return Saved(*layer, None, *tokens)


def gradients_from_inputs(
    products: Products,
    saved: Saved,
    needs: Needs,
    ignore_index: int,
    options: TokenOptions,
    upstream: Upstream,
) -> Tensors:
    """The backward pass after `save_inputs`. It leaves out tokens whose upstream is zero."""
    assert saved.target is not None
    tokens = Tokens(saved.target, saved.mask, saved.token_weight, saved.weight)
    tokens = flat_on(saved.input.device, tokens)
    counts = tokens.counting(ignore_index)
    if upstream.of_losses is not None:
        counts.logical_and_(upstream.of_losses)
    if upstream.of_stats is not None:
        counts.logical_and_(upstream.of_stats.any(1))
    layer = TokenLayer(
        products,
        Layer(saved.input, saved.linear_weight, saved.linear_bias),
        gradient_dtypes(saved, needs),
        tokens._replace(mask=counts),
        ignore_index,
        options,
    )
    layer.run(upstream, with_stats=False)
    return layer.gradients()


def _at(values: _ByToken, rows: slice | Tensor) -> _ByToken:
    """Some tokens' entries. A tensor with no dimensions holds for all of them."""
    if rows is WHOLE or values is None or values.dim() == 0:
        return values
    return values[rows]


def _tokens_at(tokens: Tokens, rows: slice | Tensor) -> Tokens:
    if rows is WHOLE:
        return tokens
    target, mask, token_weight, class_weight = tokens
    return Tokens(_at(target, rows), _at(mask, rows), _at(token_weight, rows), class_weight)


def _upstream_at(upstream: Upstream, rows: slice | Tensor) -> Upstream:
    if rows is WHOLE:
        return upstream
    return Upstream._make(_at(tensor, rows) for tensor in upstream)


def _stats_at(stats: TokenStats | None, rows: slice) -> TokenStats | None:
    if rows is WHOLE or stats is None:
        return stats
    return TokenStats._make(_at(tensor, rows) for tensor in stats)
