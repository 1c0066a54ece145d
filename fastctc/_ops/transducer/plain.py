"""The transducer losses in plain PyTorch, differentiated by autograd."""

from math import inf
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._ops.transducer.arguments import Durations
from fastctc._primitives import frame_mask, result_dtype
from fastctc._primitives.joiner import ACTIVATIONS

_NEVER = -1e30  # a log-probability of -inf would make autograd's gradients NaN


def plain_rnnt_loss(
    logits: Tensor,
    targets: Tensor,
    logit_lengths: Tensor,
    target_lengths: Tensor,
    blank: int = -1,
    reduction: str = "mean",
    fused_log_softmax: bool = True,
    *,
    durations: Durations = None,
    sigma: float = 0.0,
    fastemit_lambda: float = 0.0,
    delay_penalty: float = 0.0,
    zero_infinity: bool = False,
    sample_weight: Tensor | None = None,
    normalizer: Tensor | float | None = None,
) -> Tensor:
    durations = durations or ()
    _, time, states, classes = logits.shape
    frames = torch.as_tensor(logit_lengths).to(logits.device)
    sizes = torch.as_tensor(target_lengths).to(logits.device)
    sizes_of_softmaxes = [classes - len(durations), len(durations)]
    of_tokens, of_durations = logits.to(result_dtype(logits)).split(sizes_of_softmaxes, -1)
    if fused_log_softmax:
        of_tokens = of_tokens.log_softmax(-1)
        of_durations = of_durations.log_softmax(-1)

    labels = F.pad(targets.to(logits.device).long(), (0, states))[:, :states]
    labels = labels.where(frame_mask(sizes, states), 0)
    of_label = of_tokens.gather(3, labels[:, None, :, None].expand(-1, time, -1, -1))[..., 0]
    of_label = of_label + fastemit_lambda * (of_label - of_label.detach())
    frame = torch.arange(time, device=logits.device)
    earliness = (frames[:, None].to(of_label.dtype) - 1) / 2 - frame
    of_label = of_label - sigma + delay_penalty * earliness[..., None]
    of_blank = of_tokens[..., blank] - sigma

    arcs = [] if durations else [(1, 0, of_blank), (0, 1, of_label)]
    for index, duration in enumerate(durations):
        arcs.append((duration, 1, of_label + of_durations[..., index]))
        if duration > 0:
            arcs.append((duration, 0, of_blank + of_durations[..., index]))
    total = _log_total(arcs, frames, sizes)
    losses = (-total).where(total > _NEVER / 2, 0 if zero_infinity else inf)

    weight = torch.ones_like(losses) if sample_weight is None else sample_weight.to(losses)
    if reduction == "none":
        return weight * losses
    if normalizer is None:
        normalizer = weight.abs().sum() if reduction == "mean" else 1
    return (weight * losses).sum() / normalizer


def plain_joiner(
    encoder: Tensor, predictor: Tensor, activation: str | None, dropout: float
) -> Tensor:
    """`(B, T, U + 1, H)`."""
    hidden = ACTIVATIONS[activation](encoder[:, :, None] + predictor[:, None])
    return F.dropout(hidden, dropout)


def plain_linear_rnnt_loss(
    encoder: Tensor,
    predictor: Tensor,
    linear_weight: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    *,
    linear_bias: Tensor | None = None,
    activation: str | None = "relu",
    dropout: float = 0.0,
    **options: Any,
) -> Tensor:
    hidden = plain_joiner(encoder, predictor, activation, dropout)
    logits = F.linear(hidden, linear_weight, linear_bias)
    return plain_rnnt_loss(logits, targets, input_lengths, target_lengths, **options)


def _log_total(arcs: list[tuple[int, int, Tensor]], frames: Tensor, sizes: Tensor) -> Tensor:
    """An arc is the frames and the labels that it takes, and its `(B, T, U + 1)` scores."""
    scores = arcs[0][2]
    batch, time, states = scores.shape
    state = torch.arange(states, device=scores.device)
    frame = torch.arange(time + states, device=scores.device)[:, None] - state

    # The cells with the same t + u are a diagonal, which depends only on earlier ones.
    by_diagonal = []
    for duration, emitted, score in arcs:
        is_allowed = (frame >= 0) & (frame + duration + emitted <= frames[:, None, None])
        skewed = score[:, frame.clamp(0, time - 1), state].where(is_allowed, _NEVER)
        by_diagonal.append(skewed.unbind(1))

    never = scores.new_full((batch, states), _NEVER)
    alphas = [never.masked_fill(state == 0, 0)]
    for steps in range(1, time + states):
        arriving = [never]
        for (duration, emitted, _), diagonals in zip(arcs, by_diagonal, strict=True):
            source = steps - duration - emitted
            if source >= 0:
                leaving = alphas[source] + diagonals[source]
                arriving.append(F.pad(leaving, (emitted, -emitted), value=_NEVER))
        alphas.append(torch.stack(arriving).logsumexp(0))
    return torch.stack(alphas)[frames + sizes, torch.arange(batch, device=scores.device), sizes]
