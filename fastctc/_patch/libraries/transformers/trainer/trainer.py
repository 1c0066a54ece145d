"""The methods that a patched trainer gets. Like a module, it has a subclass of its own class."""

import contextlib
import copy
import functools
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, Protocol

from torch import Tensor, nn
from torch.utils.data import DataLoader

import fastctc
from fastctc._packing import packed_columns
from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.trainer import audit, planning, smoothing, traits
from fastctc._patch.libraries.transformers.trainer.collating import WeightCollator
from fastctc._patch.libraries.transformers.trainer.evaluation import WeightedMean, without_repeats
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.watched import watched
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    TOKEN_WEIGHT,
    Weights,
    refusal,
    weights_in,
)
from fastctc._patch.libraries.trl import distillation
from fastctc._patch.logits.evaluation import evaluating
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.swapped import Swapped
from fastctc._patch.swap.usage import Usage, count_with, usage_of
from fastctc._pickles import key_of, restore_swap

if TYPE_CHECKING:
    from transformers import Trainer
else:
    Trainer = object  # `subclass_of` puts the trainer's own class after `Served`

PACK_FIRST = (
    f"pack the tokenised rows yourself with trl.pack_dataset, which keeps a {TOKEN_WEIGHT} column, "
    "and set padding_free=True in place of packing"
)


class State(Protocol):
    """What a patched trainer keeps. It is a plain namespace, so a pickle names no private class."""

    heads: list[str]  # as `patch` was given them
    usage: Usage  # of its weights, or in a distillation trainer of its loss
    step: list[Share]  # for the microbatches that are still to come; absent before the first step


class Served(Trainer):  # type: ignore[misc]
    """The methods that come before a trainer's own."""

    _fastctc: State
    data_collator: Callable[[Any], Any]
    _signature_columns: list[str]

    @staticmethod
    @functools.cache
    def subclass_of(original: type[Any]) -> type[Any]:
        members: dict[str, object] = {
            "__module__": original.__module__,
            "__qualname__": original.__qualname__,
            "__doc__": original.__doc__,
        }
        metaclass: type[type] = type(original)
        members |= distillation.members(original)
        return metaclass(original.__name__, (Served, original), members)

    def __reduce_ex__(self, protocol: object) -> tuple[Any, ...]:
        return restore_swap, (key_of(Served), type(self).__bases__[-1]), vars(self)

    def call_model_init(self, *args: Any, **kwargs: Any) -> nn.Module:
        model: nn.Module = super().call_model_init(*args, **kwargs)
        earlier = dict(self.model.named_modules())
        for name, module in model.named_modules():
            if isinstance(earlier.get(name), Swapped):
                count_with(usage_of(earlier[name]), module)
        fastctc.patch(model, heads=self._fastctc.heads)
        return model

    # The weights reach the batches.

    def _set_signature_columns_if_needed(self) -> None:
        super()._set_signature_columns_if_needed()
        self._signature_columns = list(dict.fromkeys([*self._signature_columns, *COLUMNS]))

    def get_train_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        build = functools.partial(super().get_train_dataloader, *args, **kwargs)
        return _loader_with_weights(self, build, training=True)

    def get_eval_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        build = functools.partial(super().get_eval_dataloader, *args, **kwargs)
        return _loader_with_weights(self, build, training=False)

    def get_test_dataloader(self, *args: Any, **kwargs: Any) -> DataLoader[Any]:
        build = functools.partial(super().get_test_dataloader, *args, **kwargs)
        return _loader_with_weights(self, build, training=False)

    # A training step.

    def get_batch_samples(self, *args: Any, **kwargs: Any) -> tuple[list[Any], object]:
        """Gives a step's microbatches, and the trainer's number of tokens. Each gets a share."""
        batches, items = super().get_batch_samples(*args, **kwargs)
        self._fastctc.step = []
        if not any(weights_in(batch) for batch in batches if isinstance(batch, Mapping)):
            if batches:
                audit.refuse_lost_column(self)
            return batches, items
        are_ours = any(traits.weights_of(self, batch) for batch in batches)
        if are_ours and not traits.why_no_weights(self):
            plans = planning.plans_of_step(self, batches, items)
            self._fastctc.step = [Share(plan, items) for plan in plans]
        return batches, items

    def training_step(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Tensor:
        """Takes the shares in turn, since a subclass may do anything to the batches."""
        step = getattr(self._fastctc, "step", None)
        share = step.pop(0) if step else None
        if share is not None and traits.is_overridden(self, "training_step"):
            inputs = _with_watched_weights(inputs, share.plan.weights, share)
        with sharing([Share], share):
            loss: Tensor = super().training_step(model, inputs, *args, **kwargs)
        if share is not None:
            audit.check_used(share, "training_step")
            audit.check_step(self, share, loss)
        return loss

    def compute_loss(self, model: nn.Module, inputs: Any, *args: Any, **kwargs: Any) -> Any:
        weights = traits.weights_of(self, inputs)
        if weights is None:
            with smoothing.by_the_model_if_in_doubt(self, inputs) as given:
                return super().compute_loss(model, given, *args, **kwargs)

        is_users = traits.has_users_loss(self)
        if not is_users and (reason := traits.why_no_weights(self)):
            raise refusal(weights.name, f"{reason}: remove or rename the column")
        share = shared(Share) or Share(planning.plan_alone(self, inputs, weights))
        share.items = kwargs.get("num_items_in_batch", share.items)
        if is_users:
            inputs = _with_watched_weights(inputs, weights, share)

        with smoothing.by_the_model_if_in_doubt(self, inputs) as given, sharing([Share], share):
            result = super().compute_loss(model, given, *args, **kwargs)

        if is_users and weights.name not in inputs:  # it has taken them out
            share.uses.read = True
        audit.check_loss(self, share, result[0] if isinstance(result, tuple) else result)
        if share.losses:
            self._fastctc.usage.ran += 1
        return result

    # An evaluation.

    def evaluation_loop(self, *args: Any, **kwargs: Any) -> Any:
        mean = WeightedMean()
        reduces_logits = self.preprocess_logits_for_metrics is not None
        generates = getattr(self.args, "predict_with_generate", False)
        putting_off = evaluating if reduces_logits and not generates else contextlib.nullcontext
        with sharing([WeightedMean], mean), putting_off():
            output = super().evaluation_loop(*args, **kwargs)
        loss = mean.over_ranks(self)
        if loss is not None:
            prefix = args[4] if len(args) > 4 else kwargs.get("metric_key_prefix", "eval")
            output.metrics[f"{prefix}_loss"] = loss
        return output

    def prediction_step(
        self, model: nn.Module, inputs: Any, prediction_loss_only: bool, *args: Any, **kwargs: Any
    ) -> Any:
        share = None
        weights = traits.weights_of(self, inputs)
        if weights is not None and not traits.why_no_weights(self):
            inputs = copy.copy(inputs)
            inputs.update(without_repeats(self, inputs, weights))
            weights = traits.weights_of(self, inputs) or weights
            share = Share(planning.plan_alone(self, inputs, weights), is_evaluation=True)
            if traits.is_overridden(self, "prediction_step"):
                inputs = _with_watched_weights(inputs, share.plan.weights, share)

        # When it generates, Seq2SeqTrainer calls the model and the smoother without `compute_loss`.
        with sharing([Share], share), sharing([heads.LOSS_ONLY], prediction_loss_only):
            results = super().prediction_step(model, inputs, prediction_loss_only, *args, **kwargs)

        if share is None or results[0] is None:
            return results
        audit.check_used(share, "prediction_step")
        total = share.total()
        mean = shared(WeightedMean)
        if total is not None and mean is not None:
            mean.add(results[0], total)
        return results


def refuse_packed_weights(trainer: Trainer) -> None:
    for column in COLUMNS:
        if column in (packed_columns(trainer) or ()):
            raise refusal(column, f"TRL's packing has dropped it: {PACK_FIRST}")


def _loader_with_weights(
    trainer: Served, build: Callable[[], DataLoader[Any]], training: bool
) -> DataLoader[Any]:
    """The trainer has its own collator again afterwards."""
    refuse_packed_weights(trainer)
    own_collator = trainer.data_collator
    users = set(COLUMNS) if traits.has_users_loss(trainer) else traits.claimed_by_model(trainer)
    trainer.data_collator = WeightCollator(
        own_collator, _truncation(trainer), users, traits.why_no_weights(trainer), training
    )
    try:
        return build()
    finally:
        trainer.data_collator = own_collator


def _truncation(trainer: Trainer) -> slice:
    """SFTTrainer cuts its rows' tokens, and not their weights."""
    most = getattr(trainer.args, "max_length", None)
    if not most or not traits.is_sft(trainer) or trainer._skip_prepare_dataset:
        return slice(None)
    return slice(-most, None) if trainer.args.truncation_mode == "keep_end" else slice(most)


def _with_watched_weights(inputs: Any, weights: Weights, share: Share) -> Any:
    """A copy of a batch, for a user's own method."""
    inputs = copy.copy(inputs)
    for name, column in zip(COLUMNS, weights, strict=True):
        if column is not None:
            inputs[name] = watched(column, share.uses)
    return inputs
