"""The conv primitive in plain PyTorch."""

import math

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc.backends.conv_interface import ConvGradients, ConvProblem, ConvResults
from fastctc.reference.dropout import draws
from fastctc.reference.rows import counts, widen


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
    scale = ((shifted - offset).square().mean(-1, keepdim=True) + eps).rsqrt()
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
    if p.lengths is not None:
        out.lengths.copy_(p.lengths)
    if p.x.numel() == 0:
        return
    live, factor = _live_and_factor(p)
    n, _ = _activate(p.x, p.activation)
    if p.norm_weight is not None and p.norm_bias is not None:
        standard, out.stats[:] = _standardise(n, p.eps)
        n = standard * p.norm_weight + p.norm_bias
    y = _convolve(p, n.where(live, 0))
    if p.gate is not None:
        y = y * _activate(p.gate, p.activation)[0]
    out.out.copy_((y * factor).where(live, 0))


def conv_backward(p: ConvProblem, stats: Tensor, upstream: Tensor, grads: ConvGradients) -> None:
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
