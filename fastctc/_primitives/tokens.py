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
        counts = counts if self.mask is None else counts & self.mask
        return counts if self.token_weight is None else counts & (self.token_weight != 0)

    def total_weight(self, counts: Tensor, dtype: torch.dtype) -> Tensor:
        """Token weights add their sizes. A label out of range weighs as its nearest class."""
        weights = None if self.token_weight is None else self.token_weight.abs()
        if self.weight is not None:
            by_class = self.weight.take(self.target.clamp(0, len(self.weight) - 1))
            weights = by_class if weights is None else weights * by_class
        return counts.sum().to(dtype) if weights is None else add_weights(weights.where(counts, 0))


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
    # smoothing or z-loss, and make the terms of_stats ones of those statistics.
    stats_upstream: Tensor | None = None


class TokenResults(NamedTuple):
    """A token that does not count has zero loss and weight, label -1 and undefined terms."""

    loss: Tensor  # real (N,), with the token's weight
    weight: Tensor  # real (N,): its share of the total weight
    labels: Tensor  # int32 (N,)
    # Real (N, 4): top, dense, smooth and label. The loss's derivative by x is
    # `dz/dx * (dense * exp(z - top) - smooth * class_weight)`, but `label` in the label's column.
    # Tilted terms have `dz/dx * exp(z - top) * (dense + smooth * (z - top))` in the other columns.
    terms: Tensor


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
    of_stats: bool = False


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
    t = (z / options.softcap).tanh()
    return options.softcap * t, options.scale * (1 - t * t)


def _floored(gap: Tensor) -> Tensor:
    """Where there is no probability, `-inf` would make its product with the gap NaN."""
    return gap.clamp(min=-1e4)


def stats_of(z: Tensor, labels: Tensor) -> TokenStats:
    """Of `(..., V)` logits, under autograd too."""
    log_p = z.log_softmax(-1)
    entropy = -(log_p.exp() * _floored(log_p)).sum(-1)
    picked, mean = log_p.gather(-1, labels[..., None])[..., 0], (z.detach() / z.shape[-1]).sum(-1)
    return TokenStats(picked, entropy, z.argmax(-1), z.logsumexp(-1), mean)


def token_loss(p: TokenProblem, out: TokenResults) -> None:
    (batch, time, width), (target, _, token_weight, class_weight) = p.x.shape, p.tokens
    _, _, smoothing, z_loss = p.options
    w = widen(p.x.new_ones(width) if class_weight is None else class_weight)
    counts, valid = p.tokens.counting(p.ignore_index), (target >= 0) & (target < width)
    labels = target.where(valid, 0)
    weight = w.new_ones(batch * time) if token_weight is None else widen(token_weight)
    out.labels.copy_(labels.where(counts, -1))
    out.weight.copy_((weight.abs() * w[labels].where(valid, 1)).where(counts, 0))

    for t in frame_runs(p.x):
        label = labels.view(batch, time, 1)[:, t]
        factor = weight.where(valid, nan).view(batch, time, 1)[:, t]
        z, slope = transform(widen(p.x[:, t]), p.options)
        top = z.amax(-1, keepdim=True).to(out.terms.dtype)  # rounded as backward will see it
        log_sum = (z - top).logsumexp(-1, keepdim=True)
        log_p, lse = z - top - log_sum, top + log_sum
        nll = -log_p.gather(2, label)

        hard, each = (1 - smoothing) * w[label], smoothing / width
        loss = hard * nll + z_loss * lse * lse
        if smoothing:
            loss -= each * (w * log_p).sum(-1, keepdim=True)
        dense = hard + each * w.sum() + 2 * z_loss * lse  # the factor of the softmax
        at_label = (dense * (-nll).exp() - hard - each * w[label]) * slope.gather(2, label)
        terms = (top, factor * dense / log_sum.exp(), factor * each, factor * at_label)
        if p.stats_upstream is not None:
            of_label, of_lse, of_entropy = widen(p.stats_upstream.view(batch, time, 3)[:, t]).split(
                1, -1
            )
            gaps, share = _floored(z - top), factor / log_sum.exp()
            level = of_lse + of_entropy * (log_p.exp() * gaps).sum(-1, keepdim=True)
            at_label = (-nll).exp() * (level - of_entropy * gaps.gather(2, label))
            at_label = (at_label - of_label * (-nll).expm1()) * slope.gather(2, label)
            terms = (top, (level - of_label) * share, -of_entropy * share, factor * at_label)
        if p.stats is not None:
            for sink, found in zip(p.stats, stats_of(z, label[..., 0]), strict=True):
                sink.view(batch, time)[:, t] = found  # type: ignore[union-attr, assignment]
        out.loss.view(batch, time, 1)[:, t] = factor * loss
        out.terms.view(batch, time, 4)[:, t] = torch.cat(terms, -1)
    out.loss.masked_fill_(~counts, 0)
    for found in p.stats or ():
        if found is not None and found.is_floating_point():
            found.masked_fill_(~valid, nan).masked_fill_(~counts, 0)
        elif found is not None:
            found.masked_fill_(~(counts & valid), -1)


def token_gradient(p: TokenGradient) -> None:
    batch, time, _ = p.x.shape
    upstream, divisor = (p.terms.new_ones(()) if v is None else v for v in (p.upstream, p.divisor))
    live = ((p.labels >= 0) & (upstream != 0) & (divisor != 0)).view(batch, time, 1)
    factor = (widen(upstream) / divisor).expand(batch * time).reshape(batch, time, 1)
    labels = p.labels.view(batch, time, 1).clamp(min=0).long()
    for t in frame_runs(p.x):
        top, dense, smooth, at_label = widen(p.terms.view(batch, time, 4)[:, t]).split(1, -1)
        z, slope = transform(widen(p.x[:, t]), p.options)
        smooth = smooth if p.class_weight is None else smooth * p.class_weight
        if p.of_stats:
            dense, smooth = dense + smooth * _floored(z - top), 0
        grad = (slope * (dense * (z - top).exp() - smooth)).scatter_(2, labels[:, t], at_label)
        p.grad[:, t] = (factor[:, t] * grad).where(live[:, t], 0)
