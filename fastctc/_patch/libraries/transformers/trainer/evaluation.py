"""The weighted mean of a whole evaluation, whatever the size of its batches."""

from collections.abc import Mapping
from typing import TYPE_CHECKING, Any

import torch
from torch import Tensor

from fastctc._patch.libraries.transformers.trainer.traits import data_ranks
from fastctc._patch.libraries.transformers.weights.weights import (
    SAMPLE_WEIGHT,
    TOKEN_WEIGHT,
    Weights,
)

if TYPE_CHECKING:
    from transformers import Trainer


class WeightedMean:
    def __init__(self) -> None:
        self._terms: list[Tensor] = []

    def add(self, loss: Tensor, total: Tensor) -> None:
        total = total.to(loss.device, torch.float32)
        self._terms.append(torch.stack([loss.detach().float().mean() * total, total]))

    def over_ranks(self, trainer: "Trainer") -> float | None:
        """None if no batch had weights. Every rank must call this."""
        if not self._terms:
            return None
        sums = trainer.accelerator.gather(torch.stack(self._terms).sum(0)[None])
        loss, total = sums.sum(0).tolist()
        return float(loss / total) if total else 0.0


def without_repeats(
    trainer: "Trainer", batch: Mapping[str, Any], weights: Weights
) -> dict[str, Tensor]:
    """accelerate fills the ranks' last batches with rows from the start, which must not count
    twice. Returns the columns that change."""
    state = trainer.accelerator.gradient_state
    ranks = data_ranks(trainer)
    if ranks == 1 or not state.end_of_dataloader or state.remainder <= 0:
        return {}
    labels = batch.get("labels")
    if not isinstance(labels, Tensor) or labels.dim() != 2 or weights.why_unfit(labels):
        return {}
    rank = trainer.accelerator.process_index // trainer.get_tp_size()
    size = trainer.args.eval_batch_size // (ranks if trainer.accelerator.split_batches else 1)
    rows = torch.arange(len(labels), device=labels.device)[:, None]
    joined = len(labels) == 1 and size > 1 and "position_ids" in batch
    if joined:  # each row's positions start at 0
        rows = (batch["position_ids"] == 0).cumsum(-1) - 1
    is_new = rank * size + rows < state.remainder
    if weights.token is None and not joined:
        return {SAMPLE_WEIGHT: batch[SAMPLE_WEIGHT] * is_new[:, 0]}
    return {TOKEN_WEIGHT: is_new if weights.token is None else weights.token * is_new}
