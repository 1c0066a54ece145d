"""One microbatch's share of a trainer's step, whose loss is the weighted mean over all of them.

The step's total weight is needed by its first loss, but only that loss shows which labels count.
So the trainer adds up the weights in every way that a model may count them. The loss picks the
total that matches the labels it really gets, and the trainer checks that choice afterwards.
"""

from typing import NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._patch.libraries.transformers.weights.watched import Uses, Watched
from fastctc._patch.libraries.transformers.weights.weights import IGNORED, Places, Weights

# Total s leaves out the first s labels of each row. The last total counts rows, as CTC does.
_SHIFTS = 8
_BY_ROWS = _SHIFTS
TOTALS = _SHIFTS + 1


def totals_of(weights: Weights, labels: Tensor) -> Tensor:
    """The sum of the weights' sizes, for each way to count them. `labels` is (batch, time)."""
    sizes = weights.of_labels(labels.shape).to(labels.device, torch.float32).abs()
    by_column = sizes.where(labels != IGNORED, 0).sum(0)
    from_each_column = F.pad(by_column, (0, _SHIFTS)).flip(0).cumsum(0).flip(0)
    by_row = by_column.new_zeros(1) if weights.sample is None else weights.sample.to(by_column)
    return torch.cat([from_each_column[:_SHIFTS], by_row.abs().sum()[None]])


class Seen(NamedTuple):
    """What one loss was given."""

    total: Tensor
    counting: Tensor  # an index into `totals_of`


class Prediction(NamedTuple):
    """Both tensors have an entry for each way to count."""

    own: Tensor  # this microbatch's totals
    divisors: Tensor  # which make its loss its part of the step's mean
    replicas: int  # into how many parts DataParallel cuts it


class Plan(NamedTuple):
    """What a trainer knows of a microbatch before the model sees it."""

    weights: Weights
    target: Tensor | None  # the labels that the weights line up with
    follows_shift_labels: bool  # whether those are `shift_labels`
    ranks: int  # a trainer multiplies a loss by this, if it has given it its number of tokens
    prediction: Prediction | None  # without one, the batch is a whole step


class Share:
    """A trainer shares one with the losses of a microbatch, which note here what they do."""

    def __init__(self, plan: Plan, items: object = None, is_evaluation: bool = False) -> None:
        self.plan = plan
        self.items = items  # the trainer's number of tokens, if it has counted them
        self.is_evaluation = is_evaluation
        self.uses = Uses()  # by a user's own `compute_loss`
        self.offered: Weights | None = None  # what a model got without labels, for the smoother
        self.seen: list[Seen] = []
        self.losses: list[Tensor] = []  # to which fastctc has applied the weights

    def is_for(self, weights: Weights | None) -> bool:
        """A user's `compute_loss` may pass on weights of its own making, which are not averaged."""
        if weights is None or not self.uses.read:
            return True
        given = [each for each in weights if each is not None]
        return not self.uses.edited and all(type(each) is Watched for each in given)

    def shift_at(self, places: Places) -> Tensor:
        """How many of the batch's own labels are skipped. Prompt tuning puts more before them."""
        target = self.plan.target
        added = 0 if target is None else max(places.width - target.shape[-1], 0)
        return (places.shift() - added).clamp(min=0)

    def divisor(self, total: Tensor, shift: Tensor | None, items: object) -> Tensor:
        """For a loss whose weights' sizes add up to `total`.

        Args:
            shift: how many labels of each row the loss has skipped, or None if it counts rows.
            items: the trainer's number of tokens, or None if the loss was not given that.
        """
        if shift is None:
            counting = torch.full((), _BY_ROWS, device=total.device)
        else:
            counting = shift.clamp(max=_SHIFTS - 1).to(total.device)
        self.seen.append(Seen(total, counting))
        divisor = total
        if (prediction := self.plan.prediction) is not None:
            divisor = prediction.divisors.to(total.device).take(counting)
        divisor = divisor.where(divisor != 0, 1)
        return divisor if items is None else divisor * self.plan.ranks

    def total(self) -> Tensor | None:
        """The weight of this batch's loss in a mean over batches, if that loss is a mean."""
        if not self.seen:
            return None
        if (prediction := self.plan.prediction) is None:
            return self.seen[0].total
        return prediction.own.take(self.seen[0].counting.to(prediction.own.device))

    def applied(self, loss: Tensor) -> Tensor:
        """Notes a weighted loss. Trainer multiplies the one that it gets in place."""
        self.losses.append(loss)
        return loss.clone()
