"""A backend for rows whose classes are split over ranks.

Each rank's own backend scans its part of a row. The ranks then gather a few numbers for each token,
from which all of them work out the whole row's, in float64 and in one order. The gradient of a part
needs nothing more.

Such a backend's name is that of the rank's own, followed by a `suffix`. So it reaches an op's
backward pass by every route, as any other name does.
"""

import weakref
from collections.abc import Sequence
from math import inf, nan
from typing import NamedTuple

import torch
import torch.distributed as dist
from torch import Tensor

from fastctc._primitives import divergence, result_dtype, widen
from fastctc._primitives.divergence import DivergenceProblem
from fastctc._primitives.tokens import (
    RowSummary,
    TokenProblem,
    TokenResults,
    Tokens,
    TokenStats,
    by_logit,
    loss_and_terms,
    mask_stats,
    terms_of_stats,
    transform,
)
from fastctc.backends.base import Backend, ClassRange

SEPARATOR = " on classes "
_NO_CLASS = -1
_groups: "weakref.WeakValueDictionary[str, dist.ProcessGroup]" = weakref.WeakValueDictionary()


def suffix(classes: ClassRange, groups: "Sequence[dist.ProcessGroup]") -> str:
    """`groups` has the ranks that share a row, with one group for each dimension of a mesh."""
    names = [group.group_name for group in groups]
    _groups.update(zip(names, groups, strict=True))
    return SEPARATOR + " ".join([*map(str, classes), *names])


class _Part(NamedTuple):
    """What a rank knows of each row. Once gathered, each field has the shape (shards, N)."""

    top: Tensor
    log_sum: Tensor
    # These two are zero unless it has the label.
    nll: Tensor
    label_weight: Tensor
    has_label: Tensor
    # With smoothing:
    weights: Tensor  # the sum of its class weights w
    spread: Tensor  # that of -w * log p, for p its own softmax
    # With the statistics:
    entropy: Tensor
    depth: Tensor  # as in `RowSummary`
    argmax: Tensor
    logit_sum: Tensor


class ShardedRows(Backend):
    """It has only the token losses' kernels. Labels name the whole row's classes, but class weights
    are those of its own part."""

    def __init__(self, own: Backend, description: str) -> None:
        first, total, widest, *self._group_names = description.split()
        self._own = own
        self._classes = ClassRange(int(first), int(total), int(widest))

    def __getattr__(self, kernel: str) -> object:
        """These work on a part as they do on a whole row."""
        if kernel not in ("token_gradient", "divergence_gradient", "rescale"):
            raise AttributeError(kernel)
        return getattr(self._own, kernel)

    def class_range(self, classes: int) -> ClassRange:
        return self._classes

    def sum_of_shards(self, values: Tensor) -> Tensor:
        return self._gather(values).sum(0)

    def largest_of_shards(self, values: Tensor) -> Tensor:
        return self._gather(values).amax(0)

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        return self._own.total(losses, divisor)

    def divergence(self, problem: DivergenceProblem) -> None:
        summary = problem.summary
        self._own.divergence(problem._replace(with_sums=False))
        parts = widen(self._gather(summary[:, : divergence.LOSS]))
        fields = [(divergence.TOP, divergence.LOG_SUM)]
        if problem.rows.options.kind != "probabilities":
            fields.append((divergence.TEACHER_TOP, divergence.TEACHER_LOG_SUM))
        for top, log_sum in fields:
            summary[:, top], summary[:, log_sum], _ = _merged(parts[..., top], parts[..., log_sum])
        if problem.rows.live is not None:
            summary.masked_fill_(~problem.rows.live[:, None], 0)

        self._own.divergence(problem._replace(with_scan=False))
        sums = widen(self._gather(summary[:, divergence.LOSS :]))
        summary[:, divergence.LOSS :] = sums.sum(0)

    def token_loss(self, problem: TokenProblem, out: TokenResults) -> None:
        tokens = problem.tokens
        counts = tokens.counting(problem.ignore_index)
        is_valid = (tokens.target >= 0) & (tokens.target < self._classes.total)
        # A part that lacks the label has to name a column too, whose gradient is an ordinary one.
        column = (tokens.target - self._classes.first).clamp(0, problem.x.shape[2] - 1)
        has_label = column + self._classes.first == tokens.target

        z, slope = transform(_logits_at(problem.x, column), problem.options)
        part = self._scan(problem, Tokens(column, counts, None, None), has_label)
        # The kernel gives NaN for a part that is all -inf, such as a vocabulary's padding.
        is_empty = (part.top == torch.finfo(z.dtype).min) & (z == -inf)
        part.log_sum.masked_fill_(is_empty, -inf)

        parts = _Part._make(self._gather(torch.stack(part)).unbind(1))
        top, log_sum, log_share = _merged(parts.top, parts.log_sum)
        nll_by_part = (parts.nll - log_share).where(log_share != -inf, inf)
        row = RowSummary(
            top=top,
            log_sum=log_sum,
            nll=nll_by_part.where(parts.has_label != 0, 0).sum(0),
            label_gap=z - top,
            label_slope=slope,
            label_weight=parts.label_weight.sum(0),
            weights=parts.weights.sum(0),
            spread=(parts.spread - parts.weights * log_share).sum(0),
            depth=_expected(parts.depth + top - parts.top, log_share),
        )

        token_weight = torch.ones_like(top) if tokens.token_weight is None else tokens.token_weight
        factor = widen(token_weight).where(is_valid, nan)
        loss, terms = loss_and_terms(row, factor, self._classes.total, problem.options)
        if problem.stats_upstream is not None:
            terms = terms_of_stats(row, factor, problem.stats_upstream)
        class_weight = None if tokens.weight is None else tokens.weight[column]
        of_stats = problem.stats_upstream is not None
        _, dense, smooth, at_label = terms.unbind(1)
        ordinary = slope * by_logit(z, top, dense, smooth, class_weight, of_stats)
        terms[:, 3] = at_label.where(has_label, ordinary)

        out.loss.copy_(loss.where(counts, 0))
        out.weight.copy_((token_weight.abs() * row.label_weight).where(counts, 0))
        out.labels.copy_(column.where(counts, -1))
        out.terms.copy_(terms)
        if problem.stats is not None:
            found = self._stats(parts, row, log_share)
            for sink, statistic in zip(problem.stats, found, strict=True):
                sink.copy_(statistic)  # type: ignore[union-attr, arg-type]
            mask_stats(problem.stats, counts, is_valid)

    def _scan(self, problem: TokenProblem, tokens: Tokens, has_label: Tensor) -> _Part:
        """The kernel does not give a row's sums, but they follow from its results."""
        x = problem.x
        count = len(has_label)
        classes = x.shape[2]
        class_weight = problem.tokens.weight
        options = problem.options._replace(smoothing=0.0, z_loss=0.0)
        zeros = widen(x.new_zeros(count))

        stats = None
        of_entropy = None
        if problem.stats is not None:
            stats = TokenStats._make(map(_like, problem.stats))
        if problem.stats_upstream is not None:
            of_entropy = torch.zeros_like(problem.stats_upstream)
            of_entropy[:, 2] = 1
        found = self._own.by_token(TokenProblem(x, tokens, _NO_CLASS, options, stats, of_entropy))
        top, dense, smooth, _ = widen(found.terms).unbind(1)
        log_sum = -(dense if of_entropy is None else -smooth).log()

        weights = zeros
        spread = zeros
        if problem.options.smoothing:
            uniform = options._replace(smoothing=1.0)
            weighted = tokens._replace(weight=class_weight)
            smoothed = self._own.by_token(TokenProblem(x, weighted, _NO_CLASS, uniform))
            weights = zeros + (classes if class_weight is None else widen(class_weight).sum())
            spread = widen(smoothed.loss) * classes

        label_weight = zeros + (1 if class_weight is None else class_weight[tokens.target])
        return _Part(
            top=top,
            log_sum=log_sum,
            nll=widen(found.loss).where(has_label, 0),
            label_weight=label_weight.where(has_label, 0),
            has_label=widen(has_label),
            weights=weights,
            spread=spread,
            entropy=zeros if stats is None or stats.entropy is None else widen(stats.entropy),
            depth=zeros if of_entropy is None else dense / smooth,
            argmax=zeros if stats is None else widen(stats.argmax + self._classes.first),
            logit_sum=zeros if stats is None else widen(stats.mean_logit) * classes,
        )

    def _stats(self, parts: _Part, row: RowSummary, log_share: Tensor) -> TokenStats:
        candidates = parts.argmax.where(parts.top == row.top, self._classes.total - 1)
        return TokenStats(
            log_probs=-row.nll,
            entropy=_expected(parts.entropy - log_share, log_share),
            argmax=candidates.amin(0),
            logsumexp=row.top + row.log_sum,
            mean_logit=parts.logit_sum.sum(0) / self._classes.total,
        )

    def _gather(self, values: Tensor) -> Tensor:
        """Those of all shards, in a new first dimension."""
        gathered = values[None].contiguous()
        for name in self._group_names:
            group = _groups[name]
            own = gathered
            gathered = own.new_empty(group.size() * len(own), *values.shape)
            dist.all_gather(list(gathered.chunk(group.size())), own, group)
        return gathered


def _merged(tops: Tensor, log_sums: Tensor) -> tuple[Tensor, Tensor, Tensor]:
    """The row's top and log-sum, and the logarithm of each part's share of its probability."""
    top = tops.amax(0)
    log_parts = tops - top + log_sums
    largest, place = log_parts.max(0, keepdim=True)
    # The largest part's term of 1 would swallow the others of a confident row.
    rest = (log_parts - largest).exp().scatter_(0, place, 0).sum(0).log1p()
    return top, largest[0] + rest, log_parts - largest - rest


def _expected(by_part: Tensor, log_share: Tensor) -> Tensor:
    """A part whose logits are all -inf has no share, and NaN for its own softmax."""
    return (log_share.exp() * by_part).where(log_share != -inf, 0).sum(0)


def _logits_at(x: Tensor, column: Tensor) -> Tensor:
    batch, time, _ = x.shape
    return x.gather(2, column.view(batch, time, 1)).flatten().to(result_dtype(x))


def _like(statistic: Tensor | None) -> Tensor | None:
    return None if statistic is None else torch.empty_like(statistic)
