"""Tells each microbatch of a trainer's step what to divide by, to get the step's weighted mean."""

from collections.abc import Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._patch.libraries.transformers.inspection import is_librarys
from fastctc._patch.libraries.transformers.keywords import named_by, unclaimed
from fastctc._patch.libraries.transformers.model import ModelWithLoss
from fastctc._patch.libraries.transformers.weights.share import TOTALS, Plan, Prediction, totals_of
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS, Weights, weights_in
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap.swapped import class_method


def inner_model(trainer: Any) -> Any:
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def trl_classes(trainer: Any) -> list[str]:
    return [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]


def _methods(trainer: Any, name: str) -> list[Any]:
    """That method of each of its own classes, the one that runs first at the front."""
    classes = [cls for cls in type(trainer).__mro__ if not cls.__module__.startswith("fastctc.")]
    return [vars(cls)[name] for cls in classes if name in vars(cls)]


def has_users(trainer: Any, method: str) -> bool:
    return not all(map(is_librarys, _methods(trainer, method)))


def has_users_loss(trainer: Any) -> bool:
    return has_users(trainer, "compute_loss")


def has_sft_loss(trainer: Any) -> bool:
    """Some of TRL's trainers derive from SFTTrainer, and have a loss of their own."""
    first = next(filter(is_librarys, _methods(trainer, "compute_loss")))
    return bool(first.__module__ == "trl.trainer.sft_trainer")


def claimed_by_model(trainer: Any) -> set[str]:
    """The columns that the model's own forward or loss function has as parameters."""
    model = inner_model(trainer)
    if ModelWithLoss.is_on(model):
        return set(COLUMNS) - set(unclaimed(model))
    functions = [class_method(model, "forward"), vars(model).get("_loss_function")]
    named = {name for each in functions if each is not None for name in named_by(each)}
    return named.intersection(COLUMNS)


def why_not(trainer: Any) -> str | None:
    """Why fastctc cannot apply weights in this trainer."""
    model = inner_model(trainer)
    of_trl = trl_classes(trainer)
    if of_trl and not has_sft_loss(trainer):
        return f"TRL's {of_trl[0]} has no loss that it could weight"
    if not (trl_forward.is_served(model) if of_trl else ModelWithLoss.is_on(model)):
        return "fastctc has not swapped this model's loss, as the report of patch says"
    if trainer.compute_loss_func is not None:
        return "compute_loss_func is not given it"
    if of_trl and trainer.args.loss_type != "nll":
        return f"loss_type is {trainer.args.loss_type!r}, not 'nll'"
    layout = getattr(trainer.accelerator, "parallelism_config", None)
    if getattr(layout, "cp_enabled", False) or getattr(layout, "sp_enabled", False):
        return "context and sequence parallelism cut up the labels, and not their weights"
    return None


def weights_of(trainer: Any, batch: object) -> Weights | None:
    """Those that are not the model's own."""
    if not isinstance(batch, Mapping) or not weights_in(batch):
        return None
    claimed = claimed_by_model(trainer)
    return weights_in({name: batch.get(name) for name in COLUMNS if name not in claimed})


def data_ranks(trainer: Any) -> int:
    """Under tensor parallelism, several ranks have the same batch."""
    return int(trainer.accelerator.num_processes // trainer.get_tp_size())


def _target_of(batch: Mapping[str, Any]) -> Any:
    return batch.get("labels") if batch.get("shift_labels") is None else batch["shift_labels"]


def _own_totals(weights: Weights, batch: Mapping[str, Any], device: torch.device) -> Tensor:
    """Zeros for a batch that has none. That is an error only if its weights reach our loss."""
    target = _target_of(batch)
    if not isinstance(target, Tensor) or target.dim() != 2 or weights.why_unfit(target):
        return torch.zeros(TOTALS, device=device)
    return totals_of(weights, target).to(device)


def _replicas(trainer: Any, batch: Mapping[str, Any]) -> int:
    """DataParallel deals out the rows, and the trainer takes the mean of the parts' losses."""
    if trainer.args.n_gpu <= 1 or trainer.label_smoother is not None:
        return 1
    rows = len(next(batch[name] for name in ("labels", *COLUMNS) if batch.get(name) is not None))
    return len(torch.empty(rows, 0).chunk(trainer.args.n_gpu))


def _plan(trainer: Any, batch: Any, weights: Weights, prediction: Prediction | None) -> Plan:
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


def plan_alone(trainer: Any, batch: Any, weights: Weights) -> Plan:
    """For a batch whose loss is its own weighted mean."""
    if (replicas := _replicas(trainer, batch)) == 1:
        return _plan(trainer, batch, weights, None)
    own = _own_totals(weights, batch, trainer.args.device)
    return _plan(trainer, batch, weights, Prediction(own, own / replicas, replicas))


def plans_of_step(trainer: Any, batches: Sequence[Any], items: object) -> list[Plan]:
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


def divides_by_microbatches(trainer: Any, items: object) -> bool:
    stated = getattr(trainer, "loss_is_scaled_for_ga", None)
    if stated is not None:
        return not stated
    return not trainer.model_accepts_loss_kwargs or items is None
