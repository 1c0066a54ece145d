"""Makes the loss of a trainer's step the weighted mean over all its microbatches and ranks.

Trainers divide by the number of tokens, each in its own way. So the weights are scaled to a mean of
1, which makes that number their total. A model that takes a mean of its own is told the divisor.
"""

import inspect
from typing import Any

import torch
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

from fastctc._patch import trl_forward
from fastctc._patch.causal_lm import CausalLM, has_stock_causal_loss
from fastctc._patch.collating import COLUMN, refuse
from fastctc._patch.keywords import named_by
from fastctc._patch.labels import RECEIPT, Receipt
from fastctc._patch.swap import class_method, names_in


def inner_model(trainer: Any) -> Any:
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def trl_classes(trainer: Any) -> list[str]:
    return [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]


def is_claimed(trainer: Any) -> bool:
    """Whether a user's own code takes the weights, which then gets them as they are."""
    model = inner_model(trainer)
    users = [class_method(model, "forward"), vars(model).get("_loss_function")]
    users += [vars(cls).get("compute_loss") for cls in type(trainer).__bases__[-1].__mro__]
    return any(COLUMN in named_by(function) for function in users if function is not None)


def why_not(trainer: Any) -> str | None:
    model, of_trl = inner_model(trainer), trl_classes(trainer)
    if of_trl and "SFTTrainer" not in of_trl:
        return f"TRL's {of_trl[0]} has no loss that it could weight"
    if not (trl_forward.is_served(model) if of_trl else isinstance(model, CausalLM)):
        return "fastctc has not swapped this model's cross-entropy, as the report of patch says"
    if trainer.compute_loss_func is not None:
        return "compute_loss_func is not given it"
    if of_trl and trainer.args.loss_type != "nll":
        return f"loss_type is {trainer.args.loss_type!r}, not 'nll'"
    return None


def _shifts(trainer: Any) -> bool:
    """Whether the loss leaves out each row's first label. The release tests' sweep checks this."""
    model = inner_model(trainer)
    if trl_classes(trainer):
        return True
    if trainer.label_smoother is not None:
        return type(model).__name__ in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values()
    if {"CrossEntropyLoss", "cross_entropy"} & {*names_in(model)}:  # Trainer only goes by its name
        local = inspect.unwrap(class_method(model, "forward")).__code__.co_varnames
        return any(name.startswith("shift") for name in local)
    causal = getattr(trainer, "_loss_shifts_labels", False) or has_stock_causal_loss(model)
    return causal and not model.config.is_encoder_decoder


def _counting(batch: Any, shifts: bool) -> Tensor:
    labels: Tensor = batch["labels" if batch.get("shift_labels") is None else "shift_labels"]
    if labels.dim() != 2:  # a model with several codebooks takes a mean for each
        refuse(f"the labels have shape {tuple(labels.shape)}, not (batch, time)")
    counts = labels != -100
    if shifts and batch.get("shift_labels") is None:
        counts[..., 0] = False
    return counts


def _total(batch: Any, counts: Tensor) -> Tensor:
    weight = batch.get(COLUMN)
    if not isinstance(weight, Tensor) or weight.shape != counts.shape:
        found = tuple(weight.shape) if isinstance(weight, Tensor) else type(weight).__name__
        raise ValueError(f"{COLUMN} must have the labels' shape {tuple(counts.shape)}, not {found}")
    return weight.float().where(counts, 0).sum()


def _ratio(count: Tensor, total: Tensor) -> Tensor:
    return (count / total).where(total != 0, 0)


def normalise(trainer: Any, batches: list[Any], items: Any, device: torch.device) -> None:
    """`items` is the trainer's number of tokens, or None if it takes the mean of the means."""
    args, shifts = trainer.args, _shifts(trainer)
    total = sum(_total(batch, _counting(batch, shifts)) for batch in batches)
    as_trainer = shifts if items is None else getattr(trainer, "_loss_shifts_labels", False)
    count = sum(_counting(batch, as_trainer).sum() for batch in batches)
    sums = torch.stack([torch.as_tensor(x).to(device, torch.float32) for x in (count, total)])
    if args.average_tokens_across_devices and args.world_size > 1:
        sums = trainer.accelerator.gather(sums[None]).mean(0)
    if items is None:
        items = sums[0] / len(batches)
        if args.n_gpu > 1 and trainer.label_smoother is None:  # DataParallel deals out its rows
            items = items / args.n_gpu
    for batch in batches:
        batch[COLUMN] = batch[COLUMN].to(device, torch.float32) * _ratio(*sums)
        batch[RECEIPT] = Receipt(torch.as_tensor(items).flatten()[0])
        batch[RECEIPT].shifts = shifts


def for_own_count(batch: Any, divisor: Tensor | None) -> Tensor:
    """The weights for a causal loss that will be divided by this one batch's number of tokens."""
    counts = _counting(batch, True)
    divisor = _total(batch, counts) if divisor is None else divisor
    weight: Tensor = batch[COLUMN] * _ratio(counts.sum(), divisor)
    return weight
