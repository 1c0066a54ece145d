"""transformers' `Trainer` and its subclasses. Like a module, one gets a subclass of its class."""

import functools
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

import fastctc
from fastctc._patch import heads, trl_forward, trl_head, weighting
from fastctc._patch.collating import COLUMN, WeightCollator, refuse
from fastctc._patch.labels import RECEIPT, Receipt
from fastctc._patch.pretrained import heads_of
from fastctc._patch.sharing import sharing
from fastctc._patch.smoothing import Smoother
from fastctc._patch.swap import Choice, Swap
from fastctc._patch.usage import count_with, usage


def _with_weights(name: str) -> Any:
    """A method that builds a loader. The trainer has its own collator again afterwards."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        own, cut, most = self.data_collator, slice(None), getattr(self.args, "max_length", None)
        if most and "SFTTrainer" in weighting.trl_classes(self) and not self._skip_prepare_dataset:
            cut = slice(-most, None) if self.args.truncation_mode == "keep_end" else slice(most)
        uses = weighting.is_claimed(self), weighting.why_not(self)
        self.data_collator = WeightCollator(own, cut, *uses, training="train" in name)
        try:
            return getattr(super(Served, self), name)(*args, **kwargs)
        finally:
            self.data_collator = own

    return method


class Served:
    """The methods that come before a trainer's own."""

    _fastctc: Any  # the `heads` that `patch` was given, and the trainer's `usage`

    get_train_dataloader = _with_weights("get_train_dataloader")
    get_eval_dataloader = _with_weights("get_eval_dataloader")
    get_test_dataloader = _with_weights("get_test_dataloader")

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return _blank, (type(self).__bases__[-1],), vars(self)

    def _set_signature_columns_if_needed(self: Any) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[misc]
        if COLUMN not in self._signature_columns:
            self._signature_columns = [*self._signature_columns, COLUMN]

    def _get_num_items_in_batch(self: Any, batch_samples: list[Any], device: Any) -> Any:
        items = super()._get_num_items_in_batch(batch_samples, device)  # type: ignore[misc]
        if any(_is_weighted(self, batch) for batch in batch_samples):
            weighting.normalise(self, batch_samples, items, device)
            self._fastctc.usage.ran += 1
        return items

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(super().compute_loss, model)  # type: ignore[misc]
        if not _is_weighted(self, inputs):
            return compute(inputs, *args, **kwargs)
        inputs = dict(inputs)
        receipt = inputs.setdefault(RECEIPT, Receipt())
        if self.label_smoother is not None:
            receipt.weight, _ = inputs.pop(COLUMN), inputs.pop(RECEIPT)
        elif weighting.trl_classes(self) and kwargs.get("num_items_in_batch") is None:
            inputs[COLUMN] = weighting.for_own_count(inputs, receipt.divisor)
        with sharing([self.label_smoother], receipt):
            result = compute(inputs, *args, **kwargs)
        if not receipt.applied:
            refuse("compute_loss did not give the whole batch to a loss of fastctc's")
        return result

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        # Seq2SeqTrainer calls its smoother itself when it generates.
        receipt = Receipt(weight=inputs[COLUMN] if _is_weighted(self, inputs) else None)
        step = super().prediction_step  # type: ignore[misc]
        with (
            sharing([self.label_smoother], receipt),
            sharing([heads.LOSS_ONLY], prediction_loss_only),
        ):
            return step(model, inputs, prediction_loss_only, *args, **kwargs)

    def call_model_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)  # type: ignore[misc]
        earlier = dict(self.model.named_modules())
        for name, module in model.named_modules():
            if isinstance(earlier.get(name), Swap):
                count_with(usage(earlier[name]), module)
        fastctc.patch(model, heads=self._fastctc.heads)
        return model


@functools.cache
def _subclass(original: Any) -> Any:
    names = {name: getattr(original, name) for name in ("__module__", "__qualname__", "__doc__")}
    return type(original)(original.__name__, (Served, original), names)


def _blank(original: Any) -> Any:
    return object.__new__(_subclass(original))


def _is_weighted(trainer: Any, batch: Any) -> bool:
    """Whether it has weights for fastctc to apply. It is an error if that cannot be done."""
    if not isinstance(batch, Mapping) or batch.get(COLUMN) is None or batch.get("labels") is None:
        return False
    if weighting.is_claimed(trainer):
        return False
    refuse(weighting.why_not(trainer))
    return True


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """By what comes before their modules' names in the report."""
    found = {"": trainer.model, "ref_model": getattr(trainer, "ref_model", None)}
    return {prefix: model for prefix, model in found.items() if isinstance(model, nn.Module)}


def choices(trainer: Any, model: nn.Module) -> Iterator[Choice]:
    """TRL calls an output layer only for the losses that need its logits."""
    needs_logits = model is trainer.model and "SFTTrainer" in weighting.trl_classes(trainer)
    needs_logits &= trainer.label_smoother is not None or trainer.compute_loss_func is not None
    for module in filter(
        trl_forward.find, model.modules() if weighting.trl_classes(trainer) else ()
    ):
        trl_forward.restore(module)
        yield trl_head.choice(module, trainer)
        for head in heads_of(module):
            yield from (c if needs_logits else Choice(c.module, None) for c in heads.choices(head))


def apply(trainer: Any, names: list[str], report: Any) -> None:
    """After its models have been patched."""
    if not isinstance(trainer, Served):
        trainer.__class__ = _subclass(trainer.__class__)
        trainer._fastctc = SimpleNamespace(usage=SimpleNamespace(ran=0, declined=None))
        vars(trainer).pop("_eval_dataloaders", None)  # they have the collator as it was
    trainer._fastctc.heads, smoother = names, trainer.label_smoother
    if type(smoother) is LabelSmoother:
        smoother = trainer.label_smoother = Smoother(smoother.epsilon, smoother.ignore_index)
    if type(smoother) is Smoother:
        report.swapped["trainer.label_smoother"] = "cross_entropy with label_smoothing"
        report.calls["trainer.label_smoother"] = smoother.usage
    elif smoother is not None:
        report.left["trainer.label_smoother"] = "it is not transformers' own LabelSmoother"

    of_trl, reason = weighting.trl_classes(trainer), weighting.why_not(trainer)
    if of_trl and not any(map(trl_forward.find, trainer.model.modules())):
        report.left["trainer"] = (
            f"{of_trl[0]} has not given the model the head of TRL 1.20, so it may compute the "
            "full logits: install that release, or call fastctc.linear_log_probs in compute_loss"
        )
    if of_trl and not reason and trainer.args.packing and not trainer._skip_prepare_dataset:
        reason = "packing has dropped any such column: to use one, set padding_free in its place"
    if not reason:
        report.swapped[f"trainer.{COLUMN}"] = "padding, and the weighted mean of each whole step"
        report.calls[f"trainer.{COLUMN}"] = trainer._fastctc.usage
    elif "SFTTrainer" in of_trl:
        report.left[f"trainer.{COLUMN}"] = reason


def undo(trainer: Any) -> None:
    if type(smoother := trainer.label_smoother) is Smoother:
        trainer.label_smoother = LabelSmoother(smoother.epsilon, smoother.ignore_index)
    if isinstance(trainer, Served):
        trainer.__class__ = type(trainer).__bases__[-1]
        for name in ("_fastctc", "_eval_dataloaders"):
            vars(trainer).pop(name, None)
        vars(trainer)["_signature_columns"] = None
