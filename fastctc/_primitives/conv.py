"""The conv primitive: what a backend is given and fills in. The public ops are cases of

    n   = x, or x * input_act(input_gate), or with a norm layer_norm(act(x))
    y   = bias + sum over k of weight[k] * n[t + k - left], plus x with `residual`
    out = dropout(output_act(y) * act(gate))

n is `initial_state` before frame 0, if there is one, and otherwise zero outside a sample's frames.
`out` is zero past them, unless `full_output`. With `seq_idx`, each run of equal indices is a sample
of its own, and a run of negative ones is padding. What does not count is never used: it may be NaN.

Only these combinations occur, each with a bias or not, and with `lengths` or not:

    conv_gate          the norm and `gate`; any of `activation` and dropout
    glu_conv1d         `input_gate`, `input_activation` and `full_output`
    depthwise_conv1d   any of `gate`, `residual`, `input_gate`, `output_activation`, `initial_state`
                       and `seq_idx`, but the last never with `lengths` or `initial_state`

`(B, T, C)` tensors and the state share one dtype. Inputs among them have any strides, and results
contiguous rows. But on a GPU, `causal_conv1d_fn` gives `out` and the gradient of x adjacent frames
if x has them. All other tensors are contiguous, and each parameter has a dtype of its own.

Every backend drops the same elements, since a checkpoint may be computed again on another.
dropout.py defines which.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._primitives import frame_mask, widen
from fastctc._primitives.dropout import DRAW_BITS, draws

ACTIVATIONS = (None, "gelu", "silu", "sigmoid")  # in the order of csrc/conv_params.h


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
    input_gate: Tensor | None
    initial_state: Tensor | None  # (B, left, C), with left > 0; unused in a sample with no frames
    seq_idx: Tensor | None  # int64 (B, T)
    left: int
    residual: bool  # with `input_gate` it is not 1 more in a tap, since it adds x and not n
    activation: str | None  # None, "gelu" or "silu"
    eps: float
    dropout_p: float
    input_activation: str | None  # None, "sigmoid" or "silu"
    output_activation: str | None  # None or "silu"
    full_output: bool  # `lengths` masks only n: all T frames have a result and an upstream gradient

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
    input_gate: Tensor | None
    initial_state: Tensor | None  # contiguous, and already zero for the samples with no frames


def has_adjacent_frames(x: Tensor) -> bool:
    """Whether a `(B, T, C)` tensor lies in memory as a contiguous `(B, C, T)` one does."""
    _, stride_t, stride_c = x.stride()
    return stride_t == 1 and stride_c > 1


def _activate(x: Tensor, activation: str | None) -> tuple[Tensor, Tensor | float]:
    """The value and the slope. GELU and SiLU are x times a distribution function."""
    x = widen(x)
    if activation is None:
        return x, 1.0
    if activation == "gelu":
        share = torch.erfc(-x / math.sqrt(2)) / 2
        density = torch.exp(-x * x / 2) / math.sqrt(2 * math.pi)
    else:
        share = x.sigmoid()
        density = share * (-x).sigmoid()
    return (share, density) if activation == "sigmoid" else (x * share, share + x * density)


def _live_and_factor(p: ConvProblem) -> tuple[Tensor, Tensor]:
    """Whether each frame counts, and what dropout and a bad length multiply the result by."""
    batch, time, _ = p.x.shape
    lengths = torch.full((batch,), time, device=p.x.device) if p.lengths is None else p.lengths
    bad = (lengths < 0) | (lengths > time)
    factor = widen(p.x.new_ones(batch, 1, 1)).masked_fill(bad[:, None, None], torch.nan)
    if p.seed is not None:
        threshold, scale = p.dropout()
        factor = factor * scale * (draws(p.seed, p.x.shape) >= threshold)
    live = frame_mask(lengths.masked_fill(bad, time), time) if p.seq_idx is None else p.seq_idx >= 0
    return live[..., None], factor


def _standardise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each frame with mean 0 and variance 1, and the stats that made it so."""
    shifted = x - x[..., :1]  # exactly zero in a constant frame
    offset = shifted.mean(-1, keepdim=True)
    variance = (shifted - offset).square().mean(-1, keepdim=True) + eps
    scale = variance.rsqrt().where(variance < torch.inf, torch.nan)
    return (shifted - offset) * scale, torch.cat([x[..., :1] + offset, scale], -1)


def _shifts(p: ConvProblem, x: Tensor, left: int, state: Tensor | None = None) -> Iterator[Tensor]:
    """Frame t of the k-th is frame t + k - left of `x`, or zero if that is not in t's document."""
    time, size = x.shape[1], p.weight.shape[2]
    padded = F.pad(x, (0, 0, left, size - 1 - left))
    if state is not None:
        padded[:, :left] = state
    if p.seq_idx is None:
        yield from (padded[:, k : k + time] for k in range(size))
        return
    runs = (p.seq_idx != p.seq_idx.roll(1, 1)).cumsum(1)[..., None]
    around = F.pad(runs, (0, 0, left, size - 1 - left), value=-1)
    for k in range(size):
        yield padded[:, k : k + time].where(around[:, k : k + time] == runs, 0)


def _correlate(shifts: Iterator[Tensor], weight: Tensor) -> Tensor:
    total = next(shifts) * widen(weight[:, 0, 0])
    for k, shifted in enumerate(shifts, 1):
        total.addcmul_(shifted, widen(weight[:, 0, k]))
    return total


def _input_shifts(p: ConvProblem, n: Tensor, live: Tensor) -> Iterator[Tensor]:
    state = None if p.initial_state is None else p.initial_state.where(live[:, :1], 0)
    if p.input_gate is not None:
        n = n * _activate(p.input_gate, p.input_activation)[0]
    return _shifts(p, n.where(live, 0), p.left, state)


def _convolve(p: ConvProblem, n: Tensor, live: Tensor) -> Tensor:
    """y, from n as it is before its gate and its mask."""
    y = _correlate(_input_shifts(p, n, live), p.weight)
    y = y + n if p.residual else y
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
    y, _ = _activate(_convolve(p, n, live), p.output_activation)
    if p.gate is not None:
        y = y * _activate(p.gate, p.activation)[0]
    out.out.copy_((y * factor).where(live | p.full_output, 0))


def conv_backward(p: ConvProblem, _: Tensor | None, upstream: Tensor, grads: ConvGradients) -> None:
    """Takes the stats afresh, since the saved ones may be rounded to float32."""
    if p.x.numel() == 0:
        for grad in filter(torch.is_tensor, grads):
            grad.zero_()
        return
    live, factor = _live_and_factor(p)
    n, slope = _activate(p.x, p.activation)
    if p.norm_weight is not None and p.norm_bias is not None:
        standard, stats = _standardise(n, p.eps)
        n = standard * p.norm_weight + p.norm_bias

    dy, y_slope = upstream * factor, None
    if grads.gate is not None or p.output_activation is not None:
        y, y_slope = _activate(_convolve(p, n, live), p.output_activation)
    if p.gate is not None:
        gate, gate_slope = _activate(p.gate, p.activation)
        if grads.gate is not None:
            grads.gate.copy_((dy * y * gate_slope).where(live, 0))
        dy = dy * gate
    dy = (dy if y_slope is None else dy * y_slope).where(live | p.full_output, 0)
    if grads.bias is not None:
        grads.bias.copy_(dy.sum((0, 1)))
    if grads.weight is not None:
        for k, shifted in enumerate(_input_shifts(p, n, live)):
            grads.weight[:, 0, k] = (dy * shifted).sum((0, 1))
    flipped, right = p.weight.flip(2), p.weight.shape[2] - 1 - p.left
    if grads.initial_state is not None:
        early = F.pad(dy[:, : p.left], (0, 0, p.left, 0))  # from frame -left on
        before = _correlate(_shifts(p, early, right), flipped)[:, : p.left]
        grads.initial_state.copy_(before.where(live[:, :1], 0))
    if grads.x is grads.input_gate is grads.norm_weight is grads.norm_bias is None:
        return

    dn = _correlate(_shifts(p, dy, right), flipped)
    if p.input_gate is not None:
        gate, gate_slope = _activate(p.input_gate, p.input_activation)
        if grads.input_gate is not None:
            grads.input_gate.copy_((dn * n * gate_slope).where(live, 0))
        dn = dn * gate
    dn = (dn + dy if p.residual else dn).where(live, 0)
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
