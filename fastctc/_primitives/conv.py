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
from fastctc._primitives.dropout import draws, dropout_rule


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
    if activation == "sigmoid":
        return share, density
    return x * share, share + x * density


def _live_and_factor(problem: ConvProblem) -> tuple[Tensor, Tensor]:
    """Whether each frame counts, and what dropout and a bad length multiply the result by."""
    batch, time, _ = problem.x.shape
    lengths = problem.lengths
    if lengths is None:
        lengths = torch.full((batch,), time, device=problem.x.device)
    is_bad = (lengths < 0) | (lengths > time)
    factor = widen(problem.x.new_ones(batch, 1, 1)).masked_fill(is_bad[:, None, None], torch.nan)
    if problem.seed is not None:
        rule = dropout_rule(problem.dropout_p)
        is_kept = draws(problem.seed, problem.x.shape) >= rule.threshold
        factor = factor * rule.kept_scale * is_kept
    if problem.seq_idx is None:
        live = frame_mask(lengths.masked_fill(is_bad, time), time)
    else:
        live = problem.seq_idx >= 0
    return live[..., None], factor


def _standardise(x: Tensor, eps: float) -> tuple[Tensor, Tensor]:
    """Each frame with mean 0 and variance 1, and the stats that made it so."""
    shifted = x - x[..., :1]  # exactly zero in a constant frame
    offset = shifted.mean(-1, keepdim=True)
    variance = (shifted - offset).square().mean(-1, keepdim=True) + eps
    scale = variance.rsqrt().where(variance < torch.inf, torch.nan)
    return (shifted - offset) * scale, torch.cat([x[..., :1] + offset, scale], -1)


def _shifts(
    problem: ConvProblem, x: Tensor, left: int, state: Tensor | None = None
) -> Iterator[Tensor]:
    """Frame t of the k-th is frame t + k - left of `x`, or zero if that is not in t's document."""
    time = x.shape[1]
    taps = problem.weight.shape[2]
    padding = (0, 0, left, taps - 1 - left)
    padded = F.pad(x, padding)
    if state is not None:
        padded[:, :left] = state
    if problem.seq_idx is None:
        yield from (padded[:, k : k + time] for k in range(taps))
        return
    documents = (problem.seq_idx != problem.seq_idx.roll(1, 1)).cumsum(1)[..., None]
    padded_documents = F.pad(documents, padding, value=-1)
    for k in range(taps):
        yield padded[:, k : k + time].where(padded_documents[:, k : k + time] == documents, 0)


def _correlate(shifts: Iterator[Tensor], weight: Tensor) -> Tensor:
    total = next(shifts) * widen(weight[:, 0, 0])
    for k, shifted in enumerate(shifts, 1):
        total.addcmul_(shifted, widen(weight[:, 0, k]))
    return total


def _input_shifts(problem: ConvProblem, n: Tensor, live: Tensor) -> Iterator[Tensor]:
    state = problem.initial_state
    if state is not None:
        state = state.where(live[:, :1], 0)
    if problem.input_gate is not None:
        gate, _ = _activate(problem.input_gate, problem.input_activation)
        n = n * gate
    return _shifts(problem, n.where(live, 0), problem.left, state)


def _convolve(problem: ConvProblem, n: Tensor, live: Tensor) -> Tensor:
    """y, from n as it is before its gate and its mask."""
    y = _correlate(_input_shifts(problem, n, live), problem.weight)
    if problem.residual:
        y = y + n
    if problem.bias is not None:
        y = y + problem.bias
    return y


def conv_forward(problem: ConvProblem, out: ConvResults) -> None:
    if problem.lengths is not None and out.lengths is not None:
        out.lengths.copy_(problem.lengths)
    if problem.x.numel() == 0:
        return
    live, factor = _live_and_factor(problem)
    n, _ = _activate(problem.x, problem.activation)
    if problem.norm_weight is not None and problem.norm_bias is not None and out.stats is not None:
        standard, stats = _standardise(n, problem.eps)
        out.stats[:] = stats
        n = standard * problem.norm_weight + problem.norm_bias
    y, _ = _activate(_convolve(problem, n, live), problem.output_activation)
    if problem.gate is not None:
        gate, _ = _activate(problem.gate, problem.activation)
        y = y * gate
    out.out.copy_((y * factor).where(live | problem.full_output, 0))


def conv_backward(
    problem: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
) -> None:
    """Takes the stats afresh, since the saved ones may be rounded to float32."""
    if problem.x.numel() == 0:
        for grad in grads:
            if grad is not None:
                grad.zero_()
        return
    live, factor = _live_and_factor(problem)
    n, slope = _activate(problem.x, problem.activation)
    if problem.norm_weight is not None and problem.norm_bias is not None:
        standard, exact_stats = _standardise(n, problem.eps)
        n = standard * problem.norm_weight + problem.norm_bias

    dy = _backward_to_y(problem, n, live, upstream * factor, grads)
    _parameter_and_state_gradients(problem, n, live, dy, grads)
    through_n = (grads.x, grads.input_gate, grads.norm_weight, grads.norm_bias)
    if all(grad is None for grad in through_n):
        return

    dn = _backward_to_n(problem, n, live, dy, grads)
    if grads.norm_bias is not None:
        grads.norm_bias.copy_(dn.sum((0, 1)))
    if grads.norm_weight is not None:
        grads.norm_weight.copy_((dn * standard).where(live, 0).sum((0, 1)))
    if grads.x is None:
        return
    dx = dn
    if problem.norm_weight is not None:
        by_standard = dn * problem.norm_weight
        along = standard * (by_standard * standard).mean(-1, keepdim=True)
        centred = by_standard - by_standard.mean(-1, keepdim=True)
        dx = (centred - along) * exact_stats[..., -1:] * slope
    grads.x.copy_(dx.where(live, 0))


def _backward_to_y(
    problem: ConvProblem, n: Tensor, live: Tensor, upstream: Tensor, grads: ConvGradients
) -> Tensor:
    """Fills the gate's gradient, and returns y's. `upstream` has been through the dropout."""
    dy = upstream
    y_slope = None
    if grads.gate is not None or problem.output_activation is not None:
        y, y_slope = _activate(_convolve(problem, n, live), problem.output_activation)
    if problem.gate is not None:
        gate, gate_slope = _activate(problem.gate, problem.activation)
        if grads.gate is not None:
            grads.gate.copy_((dy * y * gate_slope).where(live, 0))
        dy = dy * gate
    if y_slope is not None:
        dy = dy * y_slope
    return dy.where(live | problem.full_output, 0)


def _parameter_and_state_gradients(
    problem: ConvProblem, n: Tensor, live: Tensor, dy: Tensor, grads: ConvGradients
) -> None:
    if grads.bias is not None:
        grads.bias.copy_(dy.sum((0, 1)))
    if grads.weight is not None:
        for k, shifted in enumerate(_input_shifts(problem, n, live)):
            grads.weight[:, 0, k] = (dy * shifted).sum((0, 1))
    if grads.initial_state is not None:
        left = problem.left
        from_state_on = F.pad(dy[:, :left], (0, 0, left, 0))  # dy from frame -left on
        by_state = _transposed_convolution(problem, from_state_on)[:, :left]
        grads.initial_state.copy_(by_state.where(live[:, :1], 0))


def _backward_to_n(
    problem: ConvProblem, n: Tensor, live: Tensor, dy: Tensor, grads: ConvGradients
) -> Tensor:
    """Fills the input gate's gradient, and returns that of n as it is before that gate."""
    dn = _transposed_convolution(problem, dy)
    if problem.input_gate is not None:
        gate, gate_slope = _activate(problem.input_gate, problem.input_activation)
        if grads.input_gate is not None:
            grads.input_gate.copy_((dn * n * gate_slope).where(live, 0))
        dn = dn * gate
    if problem.residual:
        dn = dn + dy
    return dn.where(live, 0)


def _transposed_convolution(problem: ConvProblem, dy: Tensor) -> Tensor:
    right = problem.weight.shape[2] - 1 - problem.left
    return _correlate(_shifts(problem, dy, right), problem.weight.flip(2))
