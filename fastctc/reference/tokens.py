"""Cross-entropy's kernels in plain PyTorch."""

from math import nan

import torch
from torch import Tensor

from fastctc.backends.heads import TokenGradient, TokenOptions, TokenProblem, TokenResults
from fastctc.reference.rows import frame_runs, widen


def transform(x: Tensor, options: TokenOptions) -> tuple[Tensor, Tensor]:
    """The scaled and capped logits z, and dz/dx."""
    z = x * options.scale
    if not options.softcap:
        return z, torch.full_like(z, options.scale)
    t = (z / options.softcap).tanh()
    return options.softcap * t, options.scale * (1 - t * t)


def counted(
    target: Tensor, mask: Tensor | None, token_weight: Tensor | None, ignore_index: int
) -> Tensor:
    counts = target != ignore_index
    if mask is not None:
        counts = counts & mask
    return counts if token_weight is None else counts & (token_weight != 0)


def token_loss(p: TokenProblem, out: TokenResults) -> bool:
    batch, time, width = p.x.shape
    _, _, smoothing, z_loss = p.options
    w = widen(p.x.new_ones(width) if p.class_weight is None else p.class_weight)
    counts = counted(p.target, p.mask, p.token_weight, p.ignore_index)
    valid = (p.target >= 0) & (p.target < width)
    labels = p.target.where(valid, 0)
    weight = w.new_ones(batch * time) if p.token_weight is None else widen(p.token_weight)
    out.labels.copy_(labels.where(counts, -1))
    out.weight.copy_((weight * w[labels].where(valid, 1)).where(counts, 0))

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
        out.loss.view(batch, time, 1)[:, t] = factor * loss
        out.terms.view(batch, time, 4)[:, t] = torch.cat(terms, -1)
    out.loss.masked_fill_(~counts, 0)
    return False


def token_gradient(p: TokenGradient) -> None:
    batch, time, _ = p.x.shape
    divisor = p.terms.new_ones(()) if p.divisor is None else p.divisor
    live = ((p.labels >= 0) & (p.upstream != 0) & (divisor != 0)).view(batch, time, 1)
    factor = (widen(p.upstream) / divisor).expand(batch * time).reshape(batch, time, 1)
    labels = p.labels.view(batch, time, 1).clamp(min=0).long()
    for t in frame_runs(p.x):
        top, dense, smooth, at_label = widen(p.terms.view(batch, time, 4)[:, t]).split(1, -1)
        z, slope = transform(widen(p.x[:, t]), p.options)
        smooth = smooth if p.class_weight is None else smooth * p.class_weight
        grad = (slope * (dense * (z - top).exp() - smooth)).scatter_(2, labels[:, t], at_label)
        p.grad[:, t] = (factor[:, t] * grad).where(live[:, t], 0)
