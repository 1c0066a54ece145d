"""transformers' `Trainer` and its subclasses. Like a module, one gets a subclass of its class."""

import copy
import functools
import warnings
from collections.abc import Iterator, Mapping
from types import SimpleNamespace
from typing import Any

from torch import nn
from transformers.trainer_pt_utils import LabelSmoother

import fastctc
from fastctc._packing import packed_columns
from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.inspection import heads_of
from fastctc._patch.libraries.transformers.refusing import Refusing
from fastctc._patch.libraries.transformers.trainer import audit, smoothing, weighting
from fastctc._patch.libraries.transformers.trainer.collating import WeightCollator
from fastctc._patch.libraries.transformers.trainer.evaluation import WeightedMean, without_repeats
from fastctc._patch.libraries.transformers.trainer.smoothing import Smoother
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.watched import watched
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    TOKEN_WEIGHT,
    Weights,
    refusal,
    weights_in,
)
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.libraries.trl.library import choice_under
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.swapped import Swapped
from fastctc._patch.swap.usage import count_with, usage_of
from fastctc._pickles import key_of, restore_swap

_PACK_FIRST = (
    f"pack the tokenised rows yourself with trl.pack_dataset, which keeps a {TOKEN_WEIGHT} column, "
    "and set padding_free=True in place of packing"
)


def _with_weights(name: str) -> Any:
    """A method that builds a loader. The trainer has its own collator again afterwards."""

    def method(self: Any, *args: Any, **kwargs: Any) -> Any:
        refuse_packed_weights(self)
        own = self.data_collator
        users = set(COLUMNS) if weighting.has_users_loss(self) else weighting.claimed_by_model(self)
        self.data_collator = WeightCollator(
            own, _truncation(self), users, weighting.why_not(self), training="train" in name
        )
        try:
            return getattr(super(Served, self), name)(*args, **kwargs)
        finally:
            self.data_collator = own

    return method


def _is_sft(trainer: Any) -> bool:
    return "SFTTrainer" in weighting.trl_classes(trainer)


def _truncation(trainer: Any) -> slice:
    """SFTTrainer cuts its rows' tokens, and not their weights."""
    most = getattr(trainer.args, "max_length", None)
    if not most or not _is_sft(trainer) or trainer._skip_prepare_dataset:
        return slice(None)
    return slice(-most, None) if trainer.args.truncation_mode == "keep_end" else slice(most)


def refuse_packed_weights(trainer: Any) -> None:
    for column in COLUMNS:
        if column in (packed_columns(trainer) or ()):
            raise refusal(column, f"TRL's packing has dropped it: {_PACK_FIRST}")


def _with_watched_weights(inputs: Any, weights: Weights, share: Share) -> Any:
    inputs = copy.copy(inputs)
    for name, column in zip(COLUMNS, weights, strict=True):
        if column is not None:
            inputs[name] = watched(column, share.uses)
    return inputs


class Served:
    """The methods that come before a trainer's own."""

    _fastctc: Any  # `patch`'s `heads`, the trainer's `usage`, and its `step`'s shares

    get_train_dataloader = _with_weights("get_train_dataloader")
    get_eval_dataloader = _with_weights("get_eval_dataloader")
    get_test_dataloader = _with_weights("get_test_dataloader")

    @staticmethod
    @functools.cache
    def subclass_of(original: Any) -> Any:
        copied = ("__module__", "__qualname__", "__doc__")
        members = {name: getattr(original, name) for name in copied}
        return type(original)(original.__name__, (Served, original), members)

    def __reduce_ex__(self, protocol: Any) -> tuple[Any, ...]:
        return restore_swap, (key_of(Served), type(self).__bases__[-1]), vars(self)

    def _set_signature_columns_if_needed(self: Any) -> None:
        super()._set_signature_columns_if_needed()  # type: ignore[misc]
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *COLUMNS]))

    def get_batch_samples(self: Any, *args: Any, **kwargs: Any) -> Any:
        batches, items = super().get_batch_samples(*args, **kwargs)  # type: ignore[misc]
        self._fastctc.step = []
        if not any(weights_in(batch) for batch in batches if isinstance(batch, Mapping)):
            if batches:
                audit.refuse_lost_column(self)
        elif any(weighting.weights_of(self, b) for b in batches) and not weighting.why_not(self):
            plans = weighting.plans_of_step(self, batches, items)
            self._fastctc.step = [Share(plan, items) for plan in plans]
        return batches, items

    def training_step(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        """Takes the shares in turn, since a subclass may do anything to the batches."""
        step = vars(self._fastctc).get("step")
        share = step.pop(0) if step else None
        if share is not None and weighting.has_users(self, "training_step"):
            inputs = _with_watched_weights(inputs, share.plan.weights, share)
        with sharing([Share], share):
            loss = super().training_step(model, inputs, *args, **kwargs)  # type: ignore[misc]
        if share is not None:
            audit.check_used(share, "training_step")
            audit.check_step(self, share, loss)
        return loss

    def compute_loss(self: Any, model: Any, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        compute = functools.partial(super().compute_loss, model)  # type: ignore[misc]
        weights = weighting.weights_of(self, inputs)
        if weights is None:
            with smoothing.by_the_model_if_in_doubt(self, inputs) as given:
                return compute(given, *args, **kwargs)

        is_users = weighting.has_users_loss(self)
        if not is_users and (reason := weighting.why_not(self)):
            raise refusal(weights.name, f"{reason}: remove or rename the column")
        share = shared(Share) or Share(weighting.plan_alone(self, inputs, weights))
        share.items = kwargs.get("num_items_in_batch", share.items)
        if is_users:
            inputs = _with_watched_weights(inputs, weights, share)
        with smoothing.by_the_model_if_in_doubt(self, inputs) as given, sharing([Share], share):
            result = compute(given, *args, **kwargs)
        if is_users and weights.name not in inputs:  # it has taken them out
            share.uses.read = True
        audit.check_loss(self, share, result[0] if isinstance(result, tuple) else result)
        self._fastctc.usage.ran += bool(share.losses)
        return result

    def prediction_step(
        self: Any, model: Any, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        share = None
        if (weights := weighting.weights_of(self, inputs)) and not weighting.why_not(self):
            inputs = copy.copy(inputs)
            inputs.update(without_repeats(self, inputs, weights))
            plan = weighting.plan_alone(self, inputs, weighting.weights_of(self, inputs) or weights)
            share = Share(plan, is_evaluation=True)
            if weighting.has_users(self, "prediction_step"):
                inputs = _with_watched_weights(inputs, plan.weights, share)
        step = super().prediction_step  # type: ignore[misc]
        # When it generates, Seq2SeqTrainer calls the model and the smoother without `compute_loss`.
        with sharing([Share], share), sharing([heads.LOSS_ONLY], prediction_loss_only):
            results = step(model, inputs, prediction_loss_only, *args, **kwargs)
        if share is None or results[0] is None:
            return results
        audit.check_used(share, "prediction_step")
        if (total := share.total()) is not None and (mean := shared(WeightedMean)):
            mean.add(results[0], total)
        return results

    def evaluation_loop(self: Any, *args: Any, **kwargs: Any) -> Any:
        with sharing([WeightedMean], mean := WeightedMean()):
            output = super().evaluation_loop(*args, **kwargs)  # type: ignore[misc]
        if (loss := mean.over_ranks(self.accelerator)) is not None:
            prefix = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def call_model_init(self: Any, *args: Any, **kwargs: Any) -> Any:
        model = super().call_model_init(*args, **kwargs)  # type: ignore[misc]
        earlier = dict(self.model.named_modules())
        for name, module in model.named_modules():
            if isinstance(earlier.get(name), Swapped):
                count_with(usage_of(earlier[name]), module)
        fastctc.patch(model, heads=self._fastctc.heads)
        return model


def models_of(trainer: Any) -> dict[str, nn.Module]:
    """By what comes before their modules' names in the report."""
    found = {"": trainer.model, "ref_model": getattr(trainer, "ref_model", None)}
    return {prefix: model for prefix, model in found.items() if isinstance(model, nn.Module)}


def _why_unserved(trainer: Any) -> str | None:
    """Why one of TRL's trainers would run no loss of ours."""
    has_head = any(map(trl_forward.find, trainer.model.modules()))
    if has_head and (weighting.has_sft_loss(trainer) or not _is_sft(trainer)):
        return None
    name = weighting.trl_classes(trainer)[0]
    return f"TRL's {name} computes its loss without TRL's fused head, the part that fastctc runs"


def choices(trainer: Any, model: nn.Module) -> Iterator[Choice]:
    """TRL calls an output layer only for the losses that need its logits."""
    if not weighting.trl_classes(trainer):
        return
    if (reason := _why_unserved(trainer)) is not None:
        for module in model.modules():
            if hasattr(module, "get_output_embeddings") and (found := heads_of(module)):
                trl_forward.restore(module)
                yield Choice(module, reason, Refusing)
                layers = [layer for head in found for layer in heads.layers_of(head)]
                yield from (Choice(layer, reason) for layer in layers)
        return
    needs_logits = model is trainer.model and _is_sft(trainer)
    needs_logits &= trainer.label_smoother is not None or trainer.compute_loss_func is not None
    for module in filter(trl_forward.find, model.modules()):
        trl_forward.restore(module)
        yield choice_under(trainer, module)
        for head in heads_of(module):
            yield from (c if needs_logits else Choice(c.module, None) for c in heads.choices(head))


def apply(trainer: Any, names: list[str], report: Any) -> None:
    """After its models have been patched."""
    if not isinstance(trainer, Served):
        trainer.__class__ = Served.subclass_of(trainer.__class__)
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

    if weighting.trl_classes(trainer) and (reason := _why_unserved(trainer)):
        report.left["trainer"] = reason
    _report_weights(trainer, report)


def _report_weights(trainer: Any, report: Any) -> None:
    name = f"trainer.{TOKEN_WEIGHT}"
    reason = weighting.why_not(trainer)
    if not reason and _is_sft(trainer) and trainer.args.packing:
        if not trainer._skip_prepare_dataset:
            reason = f"packing drops every column of weights: to use one, {_PACK_FIRST}"
        if reason and packed_columns(trainer) is None:
            unseen = "fastctc was imported after the trainer was built, and did not see its data"
            warnings.warn(f"{unseen}. Its {reason}", stacklevel=5)
    if not reason:
        report.swapped[name] = "padding, and the weighted mean of each whole step"
        report.calls[name] = trainer._fastctc.usage
    elif _is_sft(trainer):
        report.left[name] = reason


def undo(trainer: Any) -> None:
    if type(smoother := trainer.label_smoother) is Smoother:
        trainer.label_smoother = LabelSmoother(smoother.epsilon, smoother.ignore_index)
    if isinstance(trainer, Served):
        trainer.__class__ = type(trainer).__bases__[-1]
        for name in ("_fastctc", "_eval_dataloaders"):
            vars(trainer).pop(name, None)
        vars(trainer)["_signature_columns"] = None
