"""What the heads over tokens share: cross-entropy's kernel on each chunk of an output layer."""

from collections.abc import Sequence
from typing import NamedTuple, NoReturn

import torch
from torch import Tensor

from fastctc._core.examples import Maker
from fastctc._core.op import Arguments, Needs, Tensors
from fastctc._linear.arguments import GradientDtypes, Layer
from fastctc._linear.head import gradient_dtypes
from fastctc._linear.layer import output_layer
from fastctc._linear.memory import WHOLE, with_padding
from fastctc._linear.plan import ChunkPlan
from fastctc._linear.products import Products
from fastctc._linear.selection import ALL_ROWS, Selection, select_for_kernel, zeros_stay_zero
from fastctc._ops.tokens.arguments import check_labels, flat_on
from fastctc._ops.tokens.picking import at, by_token, stats_at, tokens_at
from fastctc._ops.tokens.statistics import empty_stats
from fastctc._primitives.tokens import TokenChunk, TokenOptions, TokenProblem, Tokens, TokenStats
from fastctc.backends.base import Backend

EXAMPLE_SIZES = (dict(N=8, D=4, V=100), dict(N=1024, D=128, V=16_000))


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
    kept_logits: Tensor | None = None  # a lone chunk's, with the padding of its rows
    kept_rows: Tensor | None = None  # its `Selection.picked`


SHORTCUTS = ("kept_logits", "kept_rows")
# Kept logits leave two products of all their rows. Computing some of them again takes three.
_WORTH_KEEPING = 2 / 3


class Upstream(NamedTuple):
    """The gradient by the tokens' results. By default it is 1 for each loss."""

    of_losses: Tensor | None = None  # () or (N,)
    divisor: Tensor | None = None  # ()
    of_stats: Tensor | None = None  # (N, 3), as `TokenProblem.stats_upstream`


class TokenLayer:
    """An output layer on the tokens that count. Its other rows add nothing to any gradient.

    Args:
        dtypes: those of the gradients that `run` is to form.
        tokens: flat and on the layer's device. Their mask says which count; None means all.
        saved: what an earlier layer on the same tokens, or on more, has kept.
    """

    def __init__(
        self,
        products: Products,
        layer: Layer,
        dtypes: GradientDtypes,
        tokens: Tokens,
        ignore_index: int,
        options: TokenOptions,
        saved: Saved | None = None,
    ) -> None:
        selection = ALL_ROWS
        plan = None
        self._kept = None
        self._lone_logits: Tensor | None = None
        if saved is not None and (kept := _usable_logits(saved, tokens)) is not None:
            self._kept, selection = kept
            plan = ChunkPlan.lone(len(self._kept))
            zeroes_on_cpu = selection.zeroed is not None and selection.zeroed.is_cpu
            if zeroes_on_cpu and zeros_stay_zero(products, layer, dtypes):
                selection = Selection(selection.picked)
        elif tokens.mask is not None:
            selection = select_for_kernel(products, layer, dtypes, tokens.mask)
        self._layer = output_layer(products, layer, dtypes, selection, plan)
        self._picked = selection.picked
        self._tokens = tokens
        self._ignore_index = ignore_index
        self._options = options
        self._trains = any(dtypes)

    def run(self, upstream: Upstream, with_stats: bool) -> tuple[Tensor, TokenStats | None]:
        """The chunk loop. It gives the losses and statistics of the rows that are not skipped."""
        layer = self._layer
        tokens = tokens_at(self._tokens, self._picked)
        upstream = _upstream_at(upstream, self._picked)
        losses = tokens.target.new_empty(layer.plan.rows, dtype=layer.products.sum_dtype)
        stats = empty_stats(losses, layer.plan.rows) if with_stats else None

        chunks = layer.chunks() if self._kept is None else [layer.lone_chunk(self._kept)]
        for chunk in chunks:
            span = chunk.span
            of_losses, divisor, of_stats = _upstream_at(upstream, span)
            problem = TokenProblem(
                chunk.logits,
                tokens_at(tokens, span),
                self._ignore_index,
                self._options,
                stats_at(stats, span),
                of_stats,
            )
            layer.products.backend.token_chunk(
                TokenChunk(problem, at(losses, span), self._trains, of_losses, divisor)
            )
            layer.backpropagate(chunk)
            if span is WHOLE and not self._trains:
                self._lone_logits = chunk.logits
        return losses, stats

    def by_token(self, by_row: Sequence[Tensor], shape: torch.Size) -> list[Tensor]:
        """Results of `run`, for all tokens."""
        return by_token(by_row, self._picked, shape)

    def keep(self, saved: Saved, needs: Needs) -> Saved:
        """After `run`: logits of one chunk are kept, so that backward need not compute them."""
        if self._lone_logits is None or not any(needs):
            return saved
        return saved._replace(kept_logits=with_padding(self._lone_logits), kept_rows=self._picked)

    def gradients(self) -> Tensors:
        """After `run`: those of the input, the weight and the bias."""
        return self._layer.gradients()


def refuse_target(layer: Layer, target: Tensor, other_shape: str) -> NoReturn:
    raise ValueError(
        f"target must have shape {tuple(layer.input.shape[:-1])}, for input of shape "
        f"{tuple(layer.input.shape)}, {other_shape}, not {tuple(target.shape)}"
    )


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
    classes = backend.class_range(layer.linear_weight.shape[0]).total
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
        saved,
    )
    layer.run(upstream, with_stats=False)
    return layer.gradients()


def _usable_logits(saved: Saved, tokens: Tokens) -> tuple[Tensor, Selection] | None:
    """The kept logits and their rows, of which those that no longer count are zeroed."""
    if saved.kept_logits is None:
        return None
    assert tokens.mask is not None
    logits = saved.kept_logits.contiguous()[:, : len(saved.linear_weight)]
    picked = saved.kept_rows
    counts = tokens.mask if picked is None else tokens.mask.index_select(0, picked)
    if counts.is_cpu:
        share = int(counts.sum()) / len(counts)
        if share < _WORTH_KEEPING:
            return None
        if share == 1:
            return logits, Selection(picked)
    return logits, Selection(picked, zeroed=~counts[:, None])


def _upstream_at(upstream: Upstream, rows: slice | Tensor | None) -> Upstream:
    if rows is WHOLE or rows is None:
        return upstream
    return Upstream._make(at(tensor, rows) for tensor in upstream)
