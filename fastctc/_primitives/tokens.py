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


class _Softmax(NamedTuple):
    """Some tokens' transformed logits, and what follows from them. Shapes end in V or in 1."""

    z: Tensor
    top: Tensor  # the largest z, rounded as backward will see it
    log_sum: Tensor  # of exp(z - top)
    log_p: Tensor
    label: Tensor
    nll: Tensor  # -log_p at the label
    label_slope: Tensor  # dz/dx at the label


def _softmax(x: Tensor, label: Tensor, options: TokenOptions, dtype: torch.dtype) -> _Softmax:
    z, slope = transform(widen(x), options)
    top = z.amax(-1, keepdim=True).to(dtype)
    log_sum = (z - top).logsumexp(-1, keepdim=True)
    log_p = z - top - log_sum
    nll = -log_p.gather(2, label)
    return _Softmax(z, top, log_sum, log_p, label, nll, slope.gather(2, label))


def _loss_and_terms(
    softmax: _Softmax, factor: Tensor, class_weight: Tensor, options: TokenOptions
) -> tuple[Tensor, Tensor]:
    """`factor` is each token's weight."""
    logsumexp = softmax.top + softmax.log_sum
    label_weight = class_weight[softmax.label]
    hard = (1 - options.smoothing) * label_weight
    smooth = options.smoothing / len(class_weight)
    loss = hard * softmax.nll + options.z_loss * logsumexp * logsumexp
    if options.smoothing:
        loss -= smooth * (class_weight * softmax.log_p).sum(-1, keepdim=True)

    # The factor of the softmax in the gradient.
    dense = hard + smooth * class_weight.sum() + 2 * options.z_loss * logsumexp
    at_label = (dense * (-softmax.nll).exp() - hard - smooth * label_weight) * softmax.label_slope
    terms = (
        softmax.top,
        factor * dense / softmax.log_sum.exp(),
        factor * smooth,
        factor * at_label,
    )
    return factor * loss, torch.cat(terms, -1)


def _terms_of_stats(softmax: _Softmax, factor: Tensor, upstream: Tensor) -> Tensor:
    of_label, of_logsumexp, of_entropy = widen(upstream).split(1, -1)
    gaps = _floored(softmax.z - softmax.top)
    share = factor / softmax.log_sum.exp()
    level = of_logsumexp + of_entropy * (softmax.log_p.exp() * gaps).sum(-1, keepdim=True)
    at_label = (-softmax.nll).exp() * (level - of_entropy * gaps.gather(2, softmax.label))
    at_label = (at_label - of_label * (-softmax.nll).expm1()) * softmax.label_slope
    terms = (softmax.top, (level - of_label) * share, -of_entropy * share, factor * at_label)
    return torch.cat(terms, -1)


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
        label = labels.view(batch, time, 1)[:, run]
        factor = token_weight.where(valid, nan).view(batch, time, 1)[:, run]
        softmax = _softmax(problem.x[:, run], label, problem.options, out.terms.dtype)
        loss, terms = _loss_and_terms(softmax, factor, class_weight, problem.options)
        if problem.stats_upstream is not None:
            upstream = problem.stats_upstream.view(batch, time, 3)[:, run]
            terms = _terms_of_stats(softmax, factor, upstream)
        if problem.stats is not None:
            for sink, found in zip(problem.stats, stats_of(softmax.z, label[..., 0]), strict=True):
                sink.view(batch, time)[:, run] = found  # type: ignore[union-attr, assignment]
        out.loss.view(batch, time, 1)[:, run] = loss
        out.terms.view(batch, time, 4)[:, run] = terms

    out.loss.masked_fill_(~counts, 0)
    for statistic in problem.stats or ():
        if statistic is None:
            continue
        if statistic.is_floating_point():
            statistic.masked_fill_(~valid, nan).masked_fill_(~counts, 0)
        else:
            statistic.masked_fill_(~(counts & valid), -1)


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
        if problem.class_weight is not None:
            smooth = smooth * problem.class_weight
        if problem.of_stats:
            by_z = (dense + smooth * _floored(z - top)) * (z - top).exp()
        else:
            by_z = dense * (z - top).exp() - smooth
        grad = (slope * by_z).scatter_(2, labels[:, run], at_label)
        problem.grad[:, run] = (factor[:, run] * grad).where(live[:, run], 0)
