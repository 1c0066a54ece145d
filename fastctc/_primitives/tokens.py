"""Cross-entropy on the rows primitive. N is the number of tokens, B * T."""

from math import nan
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_runs, widen


class Tokens(NamedTuple):
    """A backend gets the first three with shape (N,)."""

    target: Tensor  # int64
    mask: Tensor | None  # bool
    token_weight: Tensor | None  # real
    weight: Tensor | None  # real (V,): of the classes

    def counting(self, ignore_index: int) -> Tensor:
        counts = self.target != ignore_index
        if self.mask is not None:
            counts = counts & self.mask
        if self.token_weight is not None:
            counts = counts & (self.token_weight != 0)
        return counts

    def total_weight(self, counts: Tensor, dtype: torch.dtype) -> Tensor:
        """Token weights add their sizes. A label out of range weighs as its nearest class."""
        weights = None if self.token_weight is None else self.token_weight.abs()
        if self.weight is not None:
            by_class = self.weight.take(self.target.clamp(0, len(self.weight) - 1))
            weights = by_class if weights is None else weights * by_class
        if weights is None:
            return counts.sum().to(dtype)
        return add_weights(weights.where(counts, 0))


def add_weights(shares: Tensor) -> Tensor:
    """An infinite divisor would turn the loss and the gradients into zeros, so it becomes NaN."""
    return shares.sum().nan_to_num(nan, nan, nan)


class TokenOptions(NamedTuple):
    """Logits become `z = scale * x`, then `softcap * tanh(z / softcap)` unless softcap is zero."""

    scale: float
    softcap: float
    smoothing: float
    z_loss: float


class TokenStats(NamedTuple):
    """What the logits say about each token. Every field is shaped like the target.

    A token that does not count has zeros, and an `argmax` of -1.

    Attributes:
        log_probs: the log-probability of the target.
        entropy: that of the distribution over the classes, in nats; None if it was not asked for.
        argmax: the most likely class, and of several the lowest.
        logsumexp: that of the logits.
        mean_logit: their mean.
    """

    log_probs: Tensor
    entropy: Tensor | None
    argmax: Tensor
    logsumexp: Tensor
    mean_logit: Tensor


class TokenProblem(NamedTuple):
    """Shapes have been checked, values not: a token whose label is out of range gets NaN."""

    x: Tensor
    tokens: Tokens
    ignore_index: int
    options: TokenOptions
    stats: TokenStats | None = None  # five tensors of shape (N,), to be filled
    # Real (N, 3): upstream gradients of log_probs, logsumexp and entropy. They go with no weights,
    # smoothing or z-loss. With them, the terms describe the gradient of those statistics, and not
    # that of the loss.
    stats_upstream: Tensor | None = None


class TokenResults(NamedTuple):
    """A token that does not count has zero loss and weight, label -1 and undefined terms."""

    loss: Tensor  # real (N,), with the token's weight
    weight: Tensor  # real (N,): its share of the total weight
    labels: Tensor  # int32 (N,)
    # Real (N, 4): top, dense, smooth and label. The loss's derivative by x is
    # `dz/dx * (dense * exp(z - top) - smooth * class_weight)`, but `label` in the label's column.
    # With `stats_upstream`, the other columns have
    # `dz/dx * exp(z - top) * (dense + smooth * (z - top))` instead.
    terms: Tensor


class TokenTotal(NamedTuple):
    """The reduced loss, and what `TokenGradient` needs."""

    loss: Tensor  # real (), or (N,) without a reduction
    divisor: Tensor | None  # real (): what the loss was divided by, if anything
    labels: Tensor  # as in TokenResults
    terms: Tensor  # as in TokenResults
    all_valid: bool  # whether the backend has seen that all labels are in range


class TokenCount(NamedTuple):
    live: Tensor | None  # bool (N,): which tokens count; None if the backend has seen that all do
    total_weight: Tensor | None  # real (), if it was asked for
    all_valid: bool  # as in TokenTotal


class TokenGradient(NamedTuple):
    """`grad = upstream / divisor` times that derivative; zero where either of the two is."""

    x: Tensor
    grad: Tensor  # shaped like x, or x itself
    labels: Tensor
    terms: Tensor
    class_weight: Tensor | None  # may be None without smoothing
    upstream: Tensor | None  # real (), or (N,) with any stride; None is 1
    divisor: Tensor | None  # real ()
    options: TokenOptions
    of_stats: bool = False  # whether the terms come from a problem with `stats_upstream`


class TokenChunk(NamedTuple):
    """Some tokens' logits, of shape `(n, V)`, which may be rewritten in place. Their rows are
    aligned and padded to 16 elements, and the padding may become zeros."""

    problem: TokenProblem
    losses: Tensor  # (n,), to be filled
    with_gradient: bool  # whether the logits then become their gradient
    upstream: Tensor | None = None  # as in `TokenGradient`
    divisor: Tensor | None = None  # as in `TokenGradient`


def transform(x: Tensor, options: TokenOptions) -> tuple[Tensor, Tensor]:
    """The scaled and capped logits z, and dz/dx."""
    z = x * options.scale
    if not options.softcap:
        return z, torch.full_like(z, options.scale)
    tanh = (z / options.softcap).tanh()
    return options.softcap * tanh, options.scale * (1 - tanh * tanh)


def _floored(gap: Tensor) -> Tensor:
    """Where there is no probability, `-inf` would make its product with the gap NaN."""
    return gap.clamp(min=-1e4)


def stats_of(z: Tensor, labels: Tensor) -> TokenStats:
    """Of `(..., V)` logits, under autograd too."""
    log_p = z.log_softmax(-1)
    entropy = -(log_p.exp() * _floored(log_p)).sum(-1)
    log_probs = log_p.gather(-1, labels[..., None])[..., 0]
    mean_logit = (z.detach() / z.shape[-1]).sum(-1)
    return TokenStats(log_probs, entropy, z.argmax(-1), z.logsumexp(-1), mean_logit)


class RowSummary(NamedTuple):
    """What a token's loss and terms need of its transformed logits z, with p their softmax."""

    top: Tensor  # the largest z, rounded as backward will see it
    log_sum: Tensor  # of exp(z - top)
    nll: Tensor  # -log p at the label
    label_gap: Tensor  # z - top there
    label_slope: Tensor  # dz/dx there
    label_weight: Tensor
    weights: Tensor  # the sum of the class weights w
    spread: Tensor  # that of -w * log p
    depth: Tensor  # that of p * (top - z)


def _summary(
    z: Tensor, slope: Tensor, label: Tensor, class_weight: Tensor, dtype: torch.dtype
) -> RowSummary:
    top = z.amax(-1).to(dtype).clamp(min=torch.finfo(dtype).min)
    gaps = z - top[..., None]
    log_sum = gaps.logsumexp(-1)
    log_p = gaps - log_sum[..., None]
    label_gap = gaps.gather(-1, label[..., None])[..., 0]
    return RowSummary(
        top=top,
        log_sum=log_sum,
        nll=log_sum - label_gap,
        label_gap=label_gap,
        label_slope=slope.gather(-1, label[..., None])[..., 0],
        label_weight=class_weight[label],
        weights=class_weight.sum(),
        spread=-(class_weight * log_p).sum(-1),
        depth=-(log_p.exp() * _floored(gaps)).sum(-1),
    )


def loss_and_terms(
    row: RowSummary, factor: Tensor, classes: int, options: TokenOptions
) -> tuple[Tensor, Tensor]:
    """`factor` is each token's weight."""
    hard = (1 - options.smoothing) * row.label_weight
    smooth = options.smoothing / classes
    loss = hard * row.nll
    soft = smooth * row.weights  # with `hard`, the factor of the softmax in the gradient
    if options.smoothing:
        loss = loss + smooth * row.spread
    if options.z_loss:
        logsumexp = row.top + row.log_sum
        loss = loss + options.z_loss * logsumexp * logsumexp
        soft = soft + 2 * options.z_loss * logsumexp

    at_label = hard * (-row.nll).expm1() + soft * (-row.nll).exp() - smooth * row.label_weight
    terms = (
        row.top,
        factor * (hard + soft) / row.log_sum.exp(),
        factor * smooth,
        factor * at_label * row.label_slope,
    )
    return factor * loss, torch.stack(terms, -1)


def terms_of_stats(row: RowSummary, factor: Tensor, upstream: Tensor) -> Tensor:
    of_label, of_logsumexp, of_entropy = widen(upstream).unbind(-1)
    share = factor / row.log_sum.exp()
    level = of_logsumexp - of_entropy * row.depth
    at_label = (-row.nll).exp() * (level - of_entropy * _floored(row.label_gap))
    at_label = (at_label - of_label * (-row.nll).expm1()) * row.label_slope
    terms = (row.top, (level - of_label) * share, -of_entropy * share, factor * at_label)
    return torch.stack(terms, -1)


def by_logit(
    z: Tensor,
    top: Tensor,
    dense: Tensor,
    smooth: Tensor,
    class_weight: Tensor | None,
    of_stats: bool,
) -> Tensor:
    """The derivative by z outside the label's column, from the first three terms."""
    if of_stats:
        return (dense + smooth * _floored(z - top)) * (z - top).exp()
    return dense * (z - top).exp() - (smooth if class_weight is None else smooth * class_weight)


def mask_stats(stats: TokenStats, counts: Tensor, is_valid: Tensor) -> None:
    for statistic in stats:
        if statistic is None:
            continue
        if statistic.is_floating_point():
            statistic.masked_fill_(~is_valid, nan).masked_fill_(~counts, 0)
        else:
            statistic.masked_fill_(~(counts & is_valid), -1)


def token_loss(problem: TokenProblem, out: TokenResults) -> None:
    batch, time, classes = problem.x.shape
    tokens = problem.tokens
    class_weight = widen(problem.x.new_ones(classes) if tokens.weight is None else tokens.weight)
    if tokens.token_weight is None:
        token_weight = class_weight.new_ones(batch * time)
    else:
        token_weight = widen(tokens.token_weight)
    counts = tokens.counting(problem.ignore_index)
    valid = (tokens.target >= 0) & (tokens.target < classes)
    labels = tokens.target.where(valid, 0)
    out.labels.copy_(labels.where(counts, -1))
    out.weight.copy_((token_weight.abs() * class_weight[labels].where(valid, 1)).where(counts, 0))

    for run in frame_runs(problem.x):
        label = labels.view(batch, time)[:, run]
        factor = token_weight.where(valid, nan).view(batch, time)[:, run]
        z, slope = transform(widen(problem.x[:, run]), problem.options)
        row = _summary(z, slope, label, class_weight, out.terms.dtype)
        loss, terms = loss_and_terms(row, factor, classes, problem.options)
        if problem.stats_upstream is not None:
            terms = terms_of_stats(row, factor, problem.stats_upstream.view(batch, time, 3)[:, run])
        if problem.stats is not None:
            for sink, found in zip(problem.stats, stats_of(z, label), strict=True):
                sink.view(batch, time)[:, run] = found  # type: ignore[union-attr, assignment]
        out.loss.view(batch, time)[:, run] = loss
        out.terms.view(batch, time, 4)[:, run] = terms

    out.loss.masked_fill_(~counts, 0)
    if problem.stats is not None:
        mask_stats(problem.stats, counts, valid)


def token_gradient(problem: TokenGradient) -> None:
    batch, time, _ = problem.x.shape
    upstream = problem.terms.new_ones(()) if problem.upstream is None else problem.upstream
    divisor = problem.terms.new_ones(()) if problem.divisor is None else problem.divisor
    live = ((problem.labels >= 0) & (upstream != 0) & (divisor != 0)).view(batch, time, 1)
    factor = (widen(upstream) / divisor).expand(batch * time).reshape(batch, time, 1)
    labels = problem.labels.view(batch, time, 1).clamp(min=0).long()
    terms = problem.terms.view(batch, time, 4)
    for run in frame_runs(problem.x):
        top, dense, smooth, at_label = widen(terms[:, run]).split(1, -1)
        z, slope = transform(widen(problem.x[:, run]), problem.options)
        by_z = by_logit(z, top, dense, smooth, problem.class_weight, problem.of_stats)
        grad = (slope * by_z).scatter_(2, labels[:, run], at_label)
        problem.grad[:, run] = (factor[:, run] * grad).where(live[:, run], 0)
