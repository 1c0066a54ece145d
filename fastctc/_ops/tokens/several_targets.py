"""`linear_log_probs` for K targets a token.

The kernels take one label, which here is the token's likeliest target. Each other target's
log-probability differs from that one's by as much as their logits do. In backward, the kernel
writes the whole row's gradient, and the K targets' entries are then replaced.
"""

from collections.abc import Iterator, Sequence
from math import inf, nan
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import Needs, Tensors
from fastctc._linear.arguments import NO_GRADIENTS, GradientDtypes, Layer
from fastctc._linear.head import gradient_dtypes
from fastctc._linear.layer import Chunk, output_layer
from fastctc._linear.products import Products
from fastctc._linear.selection import is_worth_a_wait, select_rows
from fastctc._ops.tokens.arguments import check_labels
from fastctc._ops.tokens.head import Saved
from fastctc._ops.tokens.picking import at, by_token, stats_at
from fastctc._ops.tokens.statistics import empty_stats, plain_stats
from fastctc._primitives import result_dtype, widen
from fastctc._primitives.tokens import (
    TokenChunk,
    TokenOptions,
    TokenProblem,
    Tokens,
    TokenStats,
    transform,
)
from fastctc._torch.devices import to_device
from fastctc.backends.base import ClassRange


class _Targets(NamedTuple):
    """Those of a chunk's tokens. The first five have shape `(n, K)`."""

    counts: Tensor
    is_here: Tensor  # whether it counts, and its class is among this chunk's
    columns: Tensor  # in the chunk, and 0 if it is not here
    below_best: Tensor  # its logit, less that of the likeliest target; NaN if it is no class
    slope: Tensor  # dz/dx
    best: Tokens  # as the kernel takes them


class SeveralTargets:
    """An output layer on the tokens that have a target which counts.

    Args:
        tokens: with a target of shape `(..., K)`, and a mask of shape `(...)`.
        dtypes: those of the gradients that `gradients` is to form.
        wanted: `(N,)`, false for further tokens to leave out.
    """

    def __init__(
        self,
        products: Products,
        layer: Layer,
        tokens: Tokens,
        ignore_index: int,
        options: TokenOptions,
        dtypes: GradientDtypes = NO_GRADIENTS,
        wanted: Tensor | None = None,
    ) -> None:
        device = layer.input.device
        self._shape = tokens.target.shape[:-1]
        self._backend = products.backend
        self._classes: ClassRange = products.backend.class_range(layer.linear_weight.shape[0])
        self._options = options

        target = to_device("target", tokens.target, device).view(-1, tokens.target.shape[-1])
        counts = target != ignore_index
        if tokens.mask is not None:
            counts &= to_device("mask", tokens.mask, device).view(-1, 1)
        live = counts.any(1) if wanted is None else counts.any(1) & wanted
        selection = select_rows(live, is_worth_a_wait(products, layer, dtypes))
        self._layer = output_layer(products, layer, dtypes, selection)
        self._picked = selection.picked
        self._target = at(target, self._picked)
        self._counts = at(counts & live[:, None], self._picked)

    def results(self) -> list[Tensor]:
        """In the order of `linear_log_probs`' op."""
        log_probs = torch.empty_like(self._target, dtype=self._layer.products.sum_dtype)
        stats = empty_stats(log_probs, log_probs.shape[0])
        for chunk, targets in self._chunks():
            of_best = self._run_kernel(chunk, targets, stats_at(stats, chunk.span), upstream=None)
            found = targets.below_best + of_best.log_probs[:, None]
            at(log_probs, chunk.span).copy_(found.where(targets.counts, 0))
        assert stats.entropy is not None
        by_row = [log_probs, stats.logsumexp, stats.entropy, stats.argmax, stats.mean_logit]
        return by_token(by_row, self._picked, self._shape)

    def gradients(self, of_log_probs: Tensor, of_logsumexp: Tensor, of_entropy: Tensor) -> Tensors:
        """From the upstream gradients, of shapes `(N, K)`, `(N,)` and `(N,)`."""
        of_log_probs = at(of_log_probs, self._picked).where(self._counts, 0)
        by_stats = [
            of_log_probs.sum(1),
            at(of_logsumexp, self._picked),
            at(of_entropy, self._picked),
        ]
        of_stats = torch.stack(by_stats, 1)
        for chunk, targets in self._chunks():
            upstream = at(of_stats, chunk.span)
            stats = self._run_kernel(chunk, targets, empty_stats(upstream, len(upstream)), upstream)
            by_target = _by_target(
                at(self._target, chunk.span), targets, stats, at(of_log_probs, chunk.span), upstream
            )
            _write_targets(chunk.logits, targets, by_target)
            self._layer.backpropagate(chunk)
        return self._layer.gradients()

    def _chunks(self) -> Iterator[tuple[Chunk, _Targets]]:
        for chunk in self._layer.chunks():
            target = at(self._target, chunk.span)
            counts = at(self._counts, chunk.span)
            columns = target - self._classes.first
            is_here = counts & (columns >= 0) & (columns < chunk.logits.shape[1])
            columns = columns.where(is_here, 0)
            x = chunk.logits.gather(1, columns).to(result_dtype(chunk.logits))
            z, slope = transform(self._backend.sum_of_shards(x.where(is_here, 0)), self._options)

            # A target that is no class is taken for the best, so that its token gets NaN.
            is_class = (target >= 0) & (target < self._classes.total)
            lowest = torch.finfo(z.dtype).min
            order = z.clamp(min=lowest).where(is_class, inf).where(counts, -inf)
            place = order.argmax(1, keepdim=True)
            of_best = z.gather(1, place)
            below_best = (z - of_best).where(z != of_best, 0).where(is_class, nan)
            label = target.gather(1, place)[:, 0].where(is_class.gather(1, place)[:, 0], -2)
            best = Tokens(label, mask=counts.any(1), token_weight=None, weight=None)
            yield chunk, _Targets(counts, is_here, columns, below_best, slope, best)

    def _run_kernel(
        self, chunk: Chunk, targets: _Targets, stats: TokenStats | None, upstream: Tensor | None
    ) -> TokenStats:
        """With `upstream`, the logits become their gradient."""
        assert stats is not None
        problem = TokenProblem(chunk.logits, targets.best, -1, self._options, stats, upstream)
        losses = torch.empty_like(stats.log_probs)
        self._backend.token_chunk(TokenChunk(problem, losses, with_gradient=upstream is not None))
        return stats


def compute_results(
    products: Products, layer: Layer, tokens: Tokens, ignore_index: int, options: TokenOptions
) -> list[Tensor]:
    classes = products.backend.class_range(layer.linear_weight.shape[0]).total
    if not layer.input.is_meta:
        check_labels(_for_each_target(tokens), ignore_index, classes, "linear_weight")
    return SeveralTargets(products, layer, tokens, ignore_index, options).results()


def compute_gradients(
    products: Products,
    saved: Saved,
    needs: Needs,
    ignore_index: int,
    options: TokenOptions,
    upstream: Sequence[Tensor | None],
) -> Tensors:
    """`upstream` has None for a result that was not used."""
    assert saved.target is not None
    count = saved.target.shape[:-1].numel()
    zeros = saved.input.new_zeros(count, dtype=products.sum_dtype)
    of_log_probs, of_logsumexp, of_entropy = upstream
    if of_log_probs is None:
        of_log_probs = zeros[:, None]
    else:
        of_log_probs = of_log_probs.reshape(count, saved.target.shape[-1])
    of_logsumexp = zeros if of_logsumexp is None else of_logsumexp.reshape(count)
    of_entropy = zeros if of_entropy is None else of_entropy.reshape(count)

    layer = SeveralTargets(
        products,
        Layer(saved.input, saved.linear_weight, saved.linear_bias),
        Tokens(saved.target, saved.mask, token_weight=None, weight=None),
        ignore_index,
        options,
        gradient_dtypes(saved, needs),
        wanted=of_log_probs.any(1) | (of_logsumexp != 0) | (of_entropy != 0),
    )
    return layer.gradients(of_log_probs, of_logsumexp, of_entropy)


def plain_results(logits: Tensor, tokens: Tokens, ignore_index: int) -> TokenStats:
    """From whole logits, in plain PyTorch."""
    counts = _for_each_target(tokens).counting(ignore_index)
    target = tokens.target.where(counts, 0)
    stats = plain_stats(logits, target[..., 0], counts.any(-1))
    log_p = logits.where(counts.any(-1, keepdim=True), 0).log_softmax(-1)
    return stats._replace(log_probs=log_p.gather(-1, target).where(counts, 0))


def _for_each_target(tokens: Tokens) -> Tokens:
    return tokens._replace(mask=None if tokens.mask is None else tokens.mask[..., None])


def _by_target(
    target: Tensor, targets: _Targets, stats: TokenStats, of_log_probs: Tensor, of_stats: Tensor
) -> Tensor:
    """`(n, K)`: the whole gradient by each target's logit, with that of any repeats of it."""
    assert stats.entropy is not None
    of_log_probs = widen(of_log_probs)
    first_of_its_class = torch.searchsorted(target.sort(1).values, target.contiguous())
    by_class = torch.zeros_like(of_log_probs).scatter_add_(1, first_of_its_class, of_log_probs)
    own = by_class.gather(1, first_of_its_class)
    others = of_log_probs.sum(1, keepdim=True) - own

    _, of_logsumexp, of_entropy = of_stats.split(1, 1)
    log_p = targets.below_best + stats.log_probs[:, None]
    surprise = (log_p + stats.entropy[:, None]).clamp(min=-1e4)
    level = of_logsumexp - others - of_entropy * surprise
    by_z: Tensor = log_p.exp() * level - own * log_p.expm1()
    return targets.slope * by_z


def _write_targets(gradient: Tensor, targets: _Targets, by_target: Tensor) -> None:
    """Those that are not here go to column 0 too, so they must write what belongs there."""
    by_target = by_target.to(gradient.dtype)
    is_first_column = targets.is_here & (targets.columns == 0)
    is_targeted, place = is_first_column.max(1, keepdim=True)
    in_first_column = by_target.gather(1, place).where(is_targeted, gradient[:, :1])
    gradient.scatter_(1, targets.columns, by_target.where(targets.is_here, in_first_column))
