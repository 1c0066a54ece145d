"""`Trainer`'s label smoothing, on `cross_entropy`. Logits that have no values yet keep none."""

import contextlib
import functools
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
from transformers.trainer_pt_utils import LabelSmoother

import fastctc
from fastctc._patch.libraries.transformers.inspection import is_librarys, library_names
from fastctc._patch.libraries.transformers.keywords import unclaimed
from fastctc._patch.libraries.transformers.model import ModelWithLoss
from fastctc._patch.libraries.transformers.trainer import traits
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.weights import Places, refusal
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.swapped import own_class
from fastctc._patch.swap.usage import Usage, new_usage
from fastctc._pickles import PickledByKey

if TYPE_CHECKING:
    from transformers import Trainer


@dataclass
class Smoother(PickledByKey, LabelSmoother):  # type: ignore[misc]
    epsilon: float = 0.1
    ignore_index: int = -100
    usage: Usage = field(default_factory=new_usage)

    def __call__(self, output: Any, labels: Tensor, shift_labels: bool = False, **more: Any) -> Any:
        logits = output["logits"] if isinstance(output, dict) else output[0]
        if reason := self._why_declined(logits, labels):
            self.usage.declined = reason
            return super().__call__(output, labels, shift_labels, **more)

        items = more.get("num_items_in_batch")
        labels = labels.to(logits.device)
        target = labels
        if shift_labels:
            target = F.pad(labels[..., 1:], (0, 1), value=self.ignore_index)
        if isinstance(items, Tensor):  # DataParallel has a copy for each GPU
            items = items.flatten()[0].to(logits.device)
        smoothed = functools.partial(
            fastctc.cross_entropy,
            logits,
            target,
            dim=-1,
            ignore_index=self.ignore_index,
            label_smoothing=self.epsilon,
        )
        self.usage.ran += 1
        share = shared(Share)  # the smoother is called with the labels alone
        if share is None or (share.offered is None and not share.losses):
            return smoothed(normalizer=items)
        weight, shift = _weight_and_shift(share, target, shift_labels)
        total = fastctc.total_weight(target, ignore_index=self.ignore_index, token_weight=weight)
        divisor = share.divisor(total, shift, items)
        return share.applied(smoothed(token_weight=weight, normalizer=divisor))

    def _why_declined(self, logits: Tensor, labels: Tensor) -> str | None:
        if reason := why_not_plain_call(logits, labels):
            return reason
        if labels.shape != logits.shape[:-1] or labels.dtype != torch.int64:
            return "its labels were not one int64 class for each row of logits"
        if not 0 <= self.epsilon <= 1:
            return "its factor was not between 0 and 1"
        return None


def _weight_and_shift(share: Share, target: Tensor, shifted: bool) -> tuple[Tensor, Tensor]:
    weights = share.offered
    if weights is None or weights.why_unfit(target):  # DataParallel offers each GPU a part
        weights = share.plan.weights
    weights.check(target)
    places = Places.of(target)
    if share.plan.follows_shift_labels and not shifted:
        raise refusal(weights.name, "it follows shift_labels, which the smoother does not use")
    if shifted and not share.plan.follows_shift_labels:
        places = places.shifted()
    return weights.plain().at(places, target.shape).to(target.device), places.shift()


def _is_shift_in_doubt(trainer: "Trainer") -> bool:
    """Trainer shifts the labels for its smoother only if the model's name is in a list. Neither a
    compiled causal model nor a user's subclass of one has such a name."""
    model = traits.inner_model(trainer)
    if not ModelWithLoss.is_on(model) or "label_smoothing" not in unclaimed(model):
        return False
    cls = own_class(model)
    is_compiled = trainer.args.torch_compile or hasattr(trainer.model, "_orig_mod")
    if is_librarys(cls) and not is_compiled:
        return False
    return not set(library_names(cls)).isdisjoint(MODEL_FOR_CAUSAL_LM_MAPPING_NAMES.values())


def _has_other_loss(trainer: "Trainer") -> bool:
    if trainer.compute_loss_func is not None or traits.trl_classes(trainer):
        return True
    return traits.has_users_loss(trainer)


@contextlib.contextmanager
def by_the_model_if_in_doubt(trainer: "Trainer", inputs: Any) -> Iterator[Any]:
    """Gives the inputs for `compute_loss`. The model's own loss knows whether to shift."""
    smoother = trainer.label_smoother
    smooths = type(smoother) is Smoother and isinstance(inputs, Mapping) and "labels" in inputs
    if not smooths or _has_other_loss(trainer) or not _is_shift_in_doubt(trainer):
        yield inputs
        return
    smoother.usage.declined = "the model's own loss smooths the labels, since it may shift them"
    trainer.label_smoother = None
    try:
        yield {**inputs, "label_smoothing": smoother.epsilon}
    finally:
        trainer.label_smoother = smoother
