"""The conv primitive: what a backend is given and fills in. Both public ops are cases of

    n   = x, or with a norm layer_norm(act(x)); zero outside a sample's frames
    y   = bias + sum over k of weight[k] * n[t + k - left], plus n with `residual`
    out = dropout(y * act(gate)); zero past a sample's frames

`(B, T, C)` tensors share one dtype. Inputs among them have any strides, and results contiguous
rows. All other tensors are contiguous, and each parameter has a floating dtype of its own.

Every backend drops the same elements, since a checkpoint may be computed again on another.
dropout.py defines which.
"""

import math
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._primitives import counts, widen
from fastctc._primitives.dropout import DRAW_BITS, draws

ACTIVATIONS = (None, "gelu", "silu")  # in the order of csrc/conv_params.h


class ConvProblem(NamedTuple):
    """Shapes have been checked, values not: a sample with a bad length is NaN in all T frames."""

    x: Tensor
    gate: Tensor | None
    norm_weight: Tensor | None  # (C,)
    norm_bias: Tensor | None  # (C,); given if and only if norm_weight is
    weight: Tensor  # (C, 1, K)
    bias: Tensor | None  # (C,)
    lengths: Tensor | None  # int64 (B,)
    seed: Tensor | None  # int64 (); None for no dropout
    left: int
    residual: bool
    activation: str | None  # only with a norm
    eps: float
    dropout_p: float

    def dropout(self) -> tuple[int, float]:
        """The lowest draw that keeps an element, and the factor of those that are kept."""
        p = self.dropout_p
        return round(p * (1 << DRAW_BITS)), 1 / (1 - p) if p < 1 else 0.0


class ConvResults(NamedTuple):
    out: Tensor
    # Real (B, T, 2), with a norm: the mean and 1 / sqrt(variance + eps) of act(x) in each frame
    # that counts. The second is NaN if the variance overflows.
    stats: Tensor | None
    lengths: Tensor | None  # a copy for backward, which the caller cannot change


class ConvGradients(NamedTuple):
    """Each is shaped and typed like its input, or is None if nobody needs it."""

    x: Tensor | None
    gate: Tensor | None
    norm_weight: Tensor | None
    norm_bias: Tensor | None
    weight: Tensor | None
    bias: Tensor | None


def _activate(x: Tensor, activation: str | None) -> tuple[Tensor, Tensor | float]:
    """The value and the slope. Both activations are x times a distribution function."""
    x = widen(x)
    if activation is None:
        return x, 1.0
    if activation == "gelu":
        share = torch.erfc(-x / math.sqrt(2)) / 2
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    else:
        share = x.sigmoid()
        density = share * (1 - share)
    return x * share, share + x * density


def _live_and_factor(p: ConvProblem) -> tuple[Tensor, Tensor]:
    """Whether each frame counts, and what dropout and a bad length multiply the result by."""
    batch, time, _ = p.x.shape
    lengths = torch.full((batch,), time, device=p.x.device) if p.lengths is None else p.lengths
    bad = (lengths < 0) | (lengths > time)
    factor = widen(p.x.new_ones(batch, 1, 1)).masked_fill(bad[:, None, None], torch.nan)
    if p.seed is not None:
        threshold, scale = p.dropout()
        factor = factor * scale * (draws(p.seed, p.x.shape) >= threshold)
    return counts(lengths.masked_fill(bad, time), time)[..., None], factor


def _standardise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each frame with mean 0 and variance 1, and the stats that made it so."""
    shifted = x - x[..., :1]  # exactly zero in a constant frame
    offset = shifted.mean(-1, keepdim=True)
    variance = (shifted - offset).square().mean(-1, keepdim=True) + eps
    scale = variance.rsqrt().where(variance < torch.inf, torch.nan)
    return (shifted - offset) * scale, torch.cat([x[..., :1] + offset, scale], -1)


def _shifts(x: Tensor, left: int, size: int) -> list[Tensor]:
    """Frame t of the k-th view is frame t + k - left of `x`, or zero."""
    padded = F.pad(x, (0, 0, left, size - 1 - left))
    return [padded[:, k : k + x.shape[1]] for k in range(size)]


def _correlate(x: Tensor, weight: Tensor, left: int, residual: bool) -> Tensor:
    total = x.clone() if residual else torch.zeros_like(x)
    for k, shifted in enumerate(_shifts(x, left, weight.shape[2])):
        total.addcmul_(shifted, widen(weight[:, 0, k]))
    return total


def _convolve(p: ConvProblem, n: Tensor) -> Tensor:
    y = _correlate(n, p.weight, p.left, p.residual)
    return y if p.bias is None else y + p.bias


def conv_forward(p: ConvProblem, out: ConvResults) -> None:
    if p.lengths is not None and out.lengths is not None:
        out.lengths.copy_(p.lengths)
    if p.x.numel() == 0:
        return
    live, factor = _live_and_factor(p)
    n, _ = _activate(p.x, p.activation)
    if p.norm_weight is not None and p.norm_bias is not None and out.stats is not None:
        standard, out.stats[:] = _standardise(n, p.eps)
        n = standard * p.norm_weight + p.norm_bias
    y = _convolve(p, n.where(live, 0))
    if p.gate is not None:
        y = y * _activate(p.gate, p.activation)[0]
    out.out.copy_((y * factor).where(live, 0))


def conv_backward(p: ConvProblem, _: Tensor | None, upstream: Tensor, grads: ConvGradients) -> None:
    """Takes the stats afresh, since the saved ones may be rounded to float32."""
    live, factor = _live_and_factor(p)
    size = p.weight.shape[2]
    n, slope = _activate(p.x, p.activation)
    if p.norm_weight is not None and p.norm_bias is not None:
        standard, stats = _standardise(n, p.eps)
        n = standard * p.norm_weight + p.norm_bias
    n = n.where(live, 0)

    dy = upstream * factor
    if p.gate is not None:
        gate, gate_slope = _activate(p.gate, p.activation)
        if grads.gate is not None:
            grads.gate.copy_((dy * _convolve(p, n) * gate_slope).where(live, 0))
        dy = dy * gate
    dy = dy.where(live, 0)
    if grads.bias is not None:
        grads.bias.copy_(dy.sum((0, 1)))
    if grads.weight is not None:
        for k, shifted in enumerate(_shifts(n, p.left, size)):
            grads.weight[:, 0, k] = (dy * shifted).sum((0, 1))
    if grads.x is None and grads.norm_weight is None and grads.norm_bias is None:
        return

    dn = _correlate(dy, p.weight.flip(2), size - 1 - p.left, p.residual).where(live, 0)
    if grads.norm_bias is not None:
        grads.norm_bias.copy_(dn.sum((0, 1)))
    if grads.norm_weight is not None:
        grads.norm_weight.copy_((dn * standard).where(live, 0).sum((0, 1)))
    if grads.x is not None:
        if p.norm_weight is not None:
            h = dn * p.norm_weight
            along = standard * (h * standard).mean(-1, keepdim=True)
            dn = (h - h.mean(-1, keepdim=True) - along) * stats[..., -1:] * slope
        grads.x.copy_(dn.where(live, 0))
