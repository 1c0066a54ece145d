"""What one call of a patched model asks of its loss, and how a loss applies that."""

from collections.abc import Callable

import torch
from torch import Tensor, nn

import fastctc
from fastctc._core.op import Arguments
from fastctc._patch.libraries.transformers.weights.share import Share
from fastctc._patch.libraries.transformers.weights.unreduced import awaiting_mean, part_of
from fastctc._patch.libraries.transformers.weights.weights import (
    COLUMNS,
    SAMPLE_WEIGHT,
    Places,
    weights_in,
)
from fastctc._patch.logits.logits import usages_counted_for
from fastctc._patch.logits.losses import Call
from fastctc._patch.swap.usage import note, usage_of


class Request:
    def __init__(self, model: nn.Module, keywords: Arguments, labels: Tensor) -> None:
        self.model = model
        self.labels = labels  # as the call gave them
        self.names = list(keywords)
        given = weights_in(keywords)
        self.weights = None if given is None else given.plain()
        self.options = {name: value for name, value in keywords.items() if name not in COLUMNS}
        self.share: Share | None = None  # from a patched trainer
        self.items: object = None  # the trainer's number of tokens, if the call has it
        self.parts: list[nn.Module] = []  # which look it up, where labels cannot carry it
        self.inner: list[Request] = []  # of the models that this one passes its labels to
        self.honoured = False
        self.declined = "the model did not give its labels to cross_entropy or ctc_loss"

    def note(self, logits: object) -> None:
        """Our op has run on these. A fused head has counted that for its models already."""
        counted = usages_counted_for(logits)
        for request in (self, *self.inner):
            request.honoured = True
            if not any(usage is usage_of(request.model) for usage in counted):
                note(request.model, None)

    def options_at(self, target: Tensor, places: Places | None) -> Arguments:
        """For a cross-entropy over `target`."""
        if self.weights is None or places is None:
            return dict(self.options)
        weight = self.weights.at(places, self.labels.shape).reshape(target.shape)
        return self.options | dict(token_weight=weight.to(target.device))

    def mean(
        self,
        loss: Callable[..., Tensor],
        target: Tensor,
        places: Places | None,
        ignore_index: int,
        class_weight: Tensor | None = None,
    ) -> Tensor:
        """Runs a mean cross-entropy, `loss`, with the options for it."""
        options = self.options_at(target, places)
        if self.share is None or places is None:
            return loss(**options)
        total = fastctc.total_weight(
            target,
            weight=class_weight,
            ignore_index=ignore_index,
            token_weight=options["token_weight"],
        )
        divisor = self.share.divisor(total, self.share.shift_at(places), self.items)
        return self.share.applied(loss(**options, normalizer=divisor))

    def run(self, call: Call, places: Places | None) -> Tensor:
        """The loss that the model has asked torch for, with these keywords."""
        if call.op is fastctc.ctc_loss:
            others = [name for name in self.names if name != SAMPLE_WEIGHT]
            if others:
                raise ValueError(f"{others[0]} does not apply to this model, whose loss is CTC")
            loss = self._ctc_loss(call)
        else:
            loss = self._cross_entropy(call, places)
        self.note(call.arguments[0])
        return loss

    def _cross_entropy(self, call: Call, places: Places | None) -> Tensor:
        target = call.arguments[1]
        ignore_index = call.options["ignore_index"]
        if call.options["reduction"] == "mean":
            return self.mean(call.run, target, places, ignore_index, call.options["weight"])
        options = self.options_at(target, places)
        losses = call.run(**options)
        if self.share is None or places is None:
            return losses
        counts = target != ignore_index
        total = options["token_weight"].abs().where(counts, 0).sum()
        part = part_of(losses, counts.sum(), total, self.share.shift_at(places))
        return awaiting_mean(losses, part, self.share, self.items, always_scaled=True)

    def _ctc_loss(self, call: Call) -> Tensor:
        if self.weights is None or self.weights.sample is None:
            return call.run()
        weight = self.weights.sample.to(call.arguments[0].device)
        if self.share is None:
            return call.run(sample_weight=weight)
        reduction = call.options["reduction"]
        # In training a sum stays a sum. An evaluation's would grow with the size of the batches.
        if reduction == "none" or (reduction == "sum" and not self.share.is_evaluation):
            return self.share.applied(call.run(sample_weight=weight))
        total = weight.abs().sum(dtype=torch.float32)
        divisor = self.share.divisor(total, None, self.items)
        return self.share.applied(call.run(sample_weight=weight, normalizer=divisor))
