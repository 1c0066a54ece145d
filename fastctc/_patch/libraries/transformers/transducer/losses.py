"""transformers' two transducer losses on our ops. They have its names and its defaults."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._patch.libraries.transducer.loss import REDUCTIONS, Batch


def rnnt_loss(
    logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    reduction: str = "mean_volume",
    **kwargs: Any,
) -> Tensor:
    batch = Batch(logits, labels, logit_lengths, label_lengths)
    return _reduced(batch, reduction, blank=blank_token_id)


def tdt_loss(
    token_logits: Tensor,
    duration_logits: Tensor,
    labels: Tensor,
    logit_lengths: Tensor,
    label_lengths: Tensor,
    blank_token_id: int,
    durations: Sequence[int],
    sigma: float = 0.0,
    reduction: str = "mean",
    **kwargs: Any,
) -> Tensor:
    if duration_logits.shape[-1] != len(durations):
        raise ValueError(
            f"there are {len(durations)} durations, but logits for {duration_logits.shape[-1]}"
        )
    # The model has cut these from one tensor. If that has no values yet, neither has the result.
    logits = torch.cat([token_logits, duration_logits], -1)
    batch = Batch(logits, labels, logit_lengths, label_lengths)
    return _reduced(batch, reduction, blank=blank_token_id, durations=durations, sigma=sigma)


def _reduced(batch: Batch, reduction: str, **options: Any) -> Tensor:
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be one of {list(REDUCTIONS)}, not {reduction!r}")
    logits, labels, frames, lengths = batch
    if logits.dim() == 4 and logits.shape[2] != labels.shape[-1] + 1:
        raise ValueError(
            f"the logits are those of {logits.shape[2]} decoder inputs, but there are "
            f"{labels.shape[-1]} labels: decoder_input_ids must be a blank and then the labels"
        )
    device = logits.device
    # transformers takes them from any device, and in any dtype.
    labels, frames, lengths = [each.to(device, torch.int64) for each in (labels, frames, lengths)]
    losses = Batch(logits, labels, frames, lengths).losses(**options)
    return REDUCTIONS[reduction](losses.float(), lengths)
