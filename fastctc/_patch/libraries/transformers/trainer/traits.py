"""What a trainer is, and what it does with a batch."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any

from fastctc._patch.libraries.transformers.inspection import is_librarys
from fastctc._patch.libraries.transformers.keywords import named_by, unclaimed
from fastctc._patch.libraries.transformers.model import ModelWithLoss
from fastctc._patch.libraries.transformers.transducer.model import NO_WEIGHTS, TransducerModel
from fastctc._patch.libraries.transformers.weights.weights import COLUMNS, Weights, weights_in
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap.swapped import class_method

if TYPE_CHECKING:
    from transformers import Trainer


def inner_model(trainer: "Trainer") -> Any:
    """Without the wrappers of torch.compile and PEFT."""
    model = getattr(trainer.model, "_orig_mod", trainer.model)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def trl_classes(trainer: "Trainer") -> list[str]:
    """The names of those among its class and bases."""
    return [cls.__name__ for cls in type(trainer).__mro__ if cls.__module__.startswith("trl.")]


def _methods(trainer: "Trainer", name: str) -> list[Callable[..., object]]:
    """That method of each of its own classes, the one that runs first at the front."""
    classes = [cls for cls in type(trainer).__mro__ if not cls.__module__.startswith("fastctc.")]
    return [vars(cls)[name] for cls in classes if name in vars(cls)]


def is_overridden(trainer: "Trainer", method: str) -> bool:
    """Whether a user's subclass has this method."""
    return not all(map(is_librarys, _methods(trainer, method)))


def has_users_loss(trainer: "Trainer") -> bool:
    return is_overridden(trainer, "compute_loss")


def is_sft(trainer: "Trainer") -> bool:
    return "SFTTrainer" in trl_classes(trainer)


def has_sft_loss(trainer: "Trainer") -> bool:
    """Some of TRL's trainers derive from SFTTrainer, and have a loss of their own."""
    first = next(filter(is_librarys, _methods(trainer, "compute_loss")))
    return bool(first.__module__ == "trl.trainer.sft_trainer")


def claimed_by_model(trainer: "Trainer") -> set[str]:
    """The columns that the model's own forward or loss function has as parameters."""
    model = inner_model(trainer)
    if ModelWithLoss.is_on(model):
        return set(COLUMNS) - set(unclaimed(model))
    functions = [class_method(model, "forward"), vars(model).get("_loss_function")]
    named = {name for each in functions if each is not None for name in named_by(each)}
    return named.intersection(COLUMNS)


def why_no_weights(trainer: "Trainer") -> str | None:
    """Why fastctc cannot apply weights in this trainer."""
    model = inner_model(trainer)
    of_trl = trl_classes(trainer)
    if of_trl and not has_sft_loss(trainer):
        return f"TRL's {of_trl[0]} has no loss that it could weight"
    if TransducerModel.is_on(model):
        return NO_WEIGHTS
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


def weights_of(trainer: "Trainer", batch: object) -> Weights | None:
    """Those that are not the model's own."""
    if not isinstance(batch, Mapping) or not weights_in(batch):
        return None
    claimed = claimed_by_model(trainer)
    return weights_in({name: batch.get(name) for name in COLUMNS if name not in claimed})


def data_ranks(trainer: "Trainer") -> int:
    """Under tensor parallelism, several ranks have the same batch."""
    return int(trainer.accelerator.num_processes // trainer.get_tp_size())


def divides_by_microbatches(trainer: "Trainer", items: object) -> bool:
    """Whether it divides each loss by their number. `items` is its number of tokens, or None."""
    stated = getattr(trainer, "loss_is_scaled_for_ga", None)
    if stated is not None:
        return not stated
    return not trainer.model_accepts_loss_kwargs or items is None
