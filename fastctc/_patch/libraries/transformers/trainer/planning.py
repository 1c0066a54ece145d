"""Tells each microbatch of a trainer's step what to divide by, to get the step's weighted mean."""

from collections.abc import Mapping, Sequence
from typing import TYPE_CHECKING, Any, TypeAlias

import torch
from torch import Tensor

from fastctc._patch.libraries.transformers.trainer.traits import (
    data_ranks,
    divides_by_microbatches,
    weights_of,
)
from fastctc._patch.libraries.transformers.weights.share import TOTALS, Plan, Prediction, totals_of
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS, Weights

if TYPE_CHECKING:
    from transformers import Trainer

Batch: TypeAlias = Mapping[str, Any]


def _target_of(batch: Batch) -> object:
    return batch.get("labels") if batch.get("shift_labels") is None else batch["shift_labels"]


def _own_totals(weights: Weights, batch: Batch, device: torch.device) -> Tensor:
    """Zeros for a batch that has none. That is an error only if its weights reach our loss."""
    target = _target_of(batch)
    if not isinstance(target, Tensor) or target.dim() != 2 or weights.why_unfit(target):
        return torch.zeros(TOTALS, device=device)
    return totals_of(weights, target).to(device)


def _replicas(trainer: "Trainer", batch: Batch) -> int:
    """DataParallel deals out the rows, and the trainer takes the mean of the parts' losses."""
    if trainer.args.n_gpu <= 1 or trainer.label_smoother is not None:
        return 1
    rows = len(next(batch[name] for name in ("labels", *COLUMNS) if batch.get(name) is not None))
    return len(torch.empty(rows, 0).chunk(trainer.args.n_gpu))


def _plan(
    trainer: "Trainer", batch: Batch, weights: Weights, prediction: Prediction | None
) -> Plan:
    args = trainer.args
    ranks = args.n_gpu if args.n_gpu > 1 else data_ranks(trainer)
    target = _target_of(batch)
    return Plan(
        weights=weights.plain(),
        target=target if isinstance(target, Tensor) and target.dim() else None,
        follows_shift_labels=batch.get("shift_labels") is not None,
        ranks=ranks if args.average_tokens_across_devices else 1,
        prediction=prediction,
    )


def plan_alone(trainer: "Trainer", batch: Batch, weights: Weights) -> Plan:
    """For a batch whose loss is its own weighted mean."""
    replicas = _replicas(trainer, batch)
    if replicas == 1:
        return _plan(trainer, batch, weights, None)
    own = _own_totals(weights, batch, trainer.args.device)
    return _plan(trainer, batch, weights, Prediction(own, own / replicas, replicas))


def plans_of_step(trainer: "Trainer", batches: Sequence[Batch], items: object) -> list[Plan]:
    """`items` is the trainer's number of tokens, or None. Every rank must call this."""
    args = trainer.args
    weights = [found for batch in batches if (found := weights_of(trainer, batch))]
    if len(weights) != len(batches):
        raise ValueError(f"{weights[0].name} must be in every batch or in none")
    across_ranks = args.average_tokens_across_devices and args.world_size > 1
    if len(batches) == 1 and not across_ranks:
        return [plan_alone(trainer, batches[0], weights[0])]

    pairs = list(zip(weights, batches, strict=True))
    totals = [_own_totals(found, batch, args.device) for found, batch in pairs]
    step = torch.stack(totals).sum(0)
    if across_ranks:  # whose gradients are averaged
        step = trainer.accelerator.gather(step[None]).mean(0)
    if divides_by_microbatches(trainer, items):
        step = step / len(batches)
    plans = []
    for own, (found, batch) in zip(totals, pairs, strict=True):
        replicas = _replicas(trainer, batch)
        plans.append(_plan(trainer, batch, found, Prediction(own, step / replicas, replicas)))
    return plans
