"""What `patch` does when it is given a trainer."""

import warnings
from collections.abc import Iterable, Iterator
from types import SimpleNamespace

from torch import nn
from transformers.trainer import Trainer
from transformers.trainer_pt_utils import LabelSmoother

from fastctc._packing import packed_columns
from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.inspection import heads_of
from fastctc._patch.libraries.transformers.refusing import Refusing
from fastctc._patch.libraries.transformers.trainer import traits
from fastctc._patch.libraries.transformers.trainer.smoothing import Smoother
from fastctc._patch.libraries.transformers.trainer.trainer import (
    PACK_FIRST,
    Served,
    refuse_packed_weights,
)
from fastctc._patch.libraries.transformers.weights.weights import TOKEN_WEIGHT
from fastctc._patch.libraries.trl import distillation
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.libraries.trl.library import choice_under
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.report import PatchReport
from fastctc._patch.swap.usage import new_usage


class Trainers(Library):
    target: Trainer

    def models(self) -> dict[str, nn.Module]:
        if not isinstance(self.target, Trainer):
            return {}
        found = {"": self.target.model, "ref_model": getattr(self.target, "ref_model", None)}
        return {prefix: model for prefix, model in found.items() if isinstance(model, nn.Module)}

    def choose_first(self, name: str, model: nn.Module) -> Iterable[Choice]:
        trainer = self.target
        refuse_packed_weights(trainer)  # before anything has changed
        if not traits.trl_classes(trainer):
            return ()
        if loss := _distillation_loss(trainer):
            return _choices_for_distillation(model, loss)
        reason = _why_trl_is_not_served(trainer)
        return _choices_under_trl(trainer, model) if reason is None else _leave(model, reason)

    def finish(self, report: PatchReport) -> None:
        trainer = self.target
        if not isinstance(trainer, Served):
            trainer.__class__ = Served.subclass_of(trainer.__class__)
            trainer._fastctc = SimpleNamespace(usage=new_usage())
            vars(trainer).pop("_eval_dataloaders", None)  # they have the collator as it was
        trainer._fastctc.heads = self.heads
        _swap_smoother(trainer, report)
        if loss := _distillation_loss(trainer):
            report.swapped["trainer"] = loss.description
            report.calls["trainer"] = trainer._fastctc.usage
        elif traits.trl_classes(trainer) and (reason := _why_trl_is_not_served(trainer)):
            report.left["trainer"] = reason
        _report_weights(trainer, report)

    def undo(self, models: Iterable[nn.Module]) -> None:
        trainer = self.target
        smoother = trainer.label_smoother
        if type(smoother) is Smoother:
            trainer.label_smoother = LabelSmoother(smoother.epsilon, smoother.ignore_index)
        if isinstance(trainer, Served):
            trainer.__class__ = _own_class(trainer)
            attributes = trainer.__dict__
            attributes.pop("_fastctc", None)
            attributes.pop("_eval_dataloaders", None)
            attributes["_signature_columns"] = None


def _own_class(trainer: Trainer) -> type:
    return type(trainer).__bases__[-1] if isinstance(trainer, Served) else type(trainer)


def _distillation_loss(trainer: Trainer) -> distillation.TrainersLoss | None:
    """If it has one that is replaced."""
    original = _own_class(trainer)
    loss = distillation.loss_of(original)
    is_replaced = loss is not None and loss.name in vars(Served.subclass_of(original))
    return loss if is_replaced else None


def _choices_for_distillation(
    model: nn.Module, loss: distillation.TrainersLoss
) -> Iterator[Choice]:
    """The models compute no loss of their own."""
    for module in model.modules():
        if not hasattr(module, "get_output_embeddings"):
            continue
        yield Choice(module, None)
        for head in heads_of(module):
            for choice in heads.choices(head):
                yield choice if loss.takes_logits else Choice(choice.module, None)


def _why_trl_is_not_served(trainer: Trainer) -> str | None:
    """Why one of TRL's trainers would run no loss of ours."""
    if loss := distillation.loss_of(_own_class(trainer)):
        return f"TRL's own loss runs, since {loss.why_unproven()}"
    has_head = any(map(trl_forward.find, trainer.model.modules()))
    if has_head and (traits.has_sft_loss(trainer) or not traits.is_sft(trainer)):
        return None
    name = traits.trl_classes(trainer)[0]
    return f"TRL's {name} computes its loss without TRL's fused head, the part that fastctc runs"


def _choices_under_trl(trainer: Trainer, model: nn.Module) -> Iterator[Choice]:
    """TRL calls an output layer only for the losses that need its logits."""
    needs_logits = False
    if model is trainer.model and traits.is_sft(trainer):
        needs_logits = trainer.label_smoother is not None or trainer.compute_loss_func is not None
    for module in filter(trl_forward.find, model.modules()):
        trl_forward.restore(module)
        yield choice_under(trainer, module)
        for head in heads_of(module):
            for choice in heads.choices(head):
                yield choice if needs_logits else Choice(choice.module, None)


def _leave(model: nn.Module, reason: str) -> Iterator[Choice]:
    """Leaves each model with a head in it, and those heads."""
    for module in model.modules():
        found = heads_of(module) if hasattr(module, "get_output_embeddings") else []
        if not found:
            continue
        trl_forward.restore(module)
        yield Choice(module, reason, guard=Refusing)
        for head in found:
            for layer in heads.layers_of(head):
                yield Choice(layer, reason)


def _swap_smoother(trainer: Trainer, report: PatchReport) -> None:
    name = "trainer.label_smoother"
    smoother = trainer.label_smoother
    if type(smoother) is LabelSmoother:
        smoother = Smoother(smoother.epsilon, smoother.ignore_index)
        trainer.label_smoother = smoother
    if type(smoother) is Smoother:
        report.swapped[name] = "cross_entropy with label_smoothing"
        report.calls[name] = smoother.usage
    elif smoother is not None:
        report.left[name] = "it is not transformers' own LabelSmoother"


def _report_weights(trainer: Trainer, report: PatchReport) -> None:
    name = f"trainer.{TOKEN_WEIGHT}"
    reason = traits.why_no_weights(trainer)
    if reason is None and _packs_its_rows(trainer):
        reason = f"packing drops every column of weights: to use one, {PACK_FIRST}"
        if packed_columns(trainer) is None:
            unseen = "fastctc was imported after the trainer was built, and did not see its data"
            warnings.warn(f"{unseen}. Its {reason}", stacklevel=4)
    if reason is None:
        report.swapped[name] = "padding, and the weighted mean of each whole step"
        report.calls[name] = trainer._fastctc.usage
    elif traits.is_sft(trainer):
        report.left[name] = reason


def _packs_its_rows(trainer: Trainer) -> bool:
    if not traits.is_sft(trainer):
        return False
    return bool(trainer.args.packing and not trainer._skip_prepare_dataset)
