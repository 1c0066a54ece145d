"""One microbatch's share of a trainer's step, whose loss is the weighted mean over all of them.

The step's total weight is needed by its first loss, but only that loss shows which labels count.
So the trainer adds up the weights in every way that a model may count them. The loss picks the
total that matches the labels it really gets, and the trainer checks that choice afterwards.
"""

from collections.abc import Mapping
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._patch.weights import COLUMNS, IGNORED, Weights, refusal

KEYWORD = "_fastctc_share"  # under which it travels with its batch

# Total s leaves out the first s labels of each row. The last total counts rows, as CTC does.
_SHIFTS = 8
_BY_ROWS = _SHIFTS
TOTALS = _SHIFTS + 1


def totals_of(weights: Weights, labels: Tensor) -> Tensor:
    """The sum of the weights' sizes, for each way to count them. `labels` is (batch, time)."""
    sizes = weights.of_labels(labels.shape).to(labels.device, torch.float32).abs()
    columns = sizes.where(labels != IGNORED, 0).sum(0)
    tails = F.pad(columns, (0, _SHIFTS)).flip(0).cumsum(0).flip(0)
    rows = columns.new_zeros(1) if weights.sample is None else weights.sample.to(columns)
    return torch.cat([tails[:_SHIFTS], rows.abs().sum()[None]])


class _Seen(NamedTuple):
    """What one loss was given."""

    total: Tensor
    way: Tensor  # an index into `totals_of`


class Prediction(NamedTuple):
    """Both tensors have an entry for each way to count."""

    own: Tensor  # this microbatch's totals
    divisors: Tensor  # which make its loss its part of the step's mean
    replicas: int  # into how many parts DataParallel cuts it


def _may_be_the_same(given: Tensor | None, own: Tensor | None) -> bool:
    if not isinstance(given, Tensor) or not isinstance(own, Tensor):
        return given is own
    # DataParallel gives each GPU some of the rows.
    return given is own or given.shape != own.shape or torch.equal(given, own.to(given))


class Share:
    """Goes with a batch from a patched trainer to the loss. It is no dataclass, since FSDP would
    copy one. Without a prediction, the batch is a whole step, and its loss divides by what it sees.
    """

    def __init__(self, weights: Weights, prediction: Prediction | None, ranks: int) -> None:
        self.weights = weights
        self.prediction = prediction
        # Trainers multiply a loss by this, if they have given it their number of tokens.
        self.ranks = ranks
        self.trainers_items: object = None  # that number, as `compute_loss` was given it
        self.is_evaluation = False
        self.follows_shift_labels = False  # whether the weights line up with those
        self.offered: Weights | None = None  # what a model got without labels, for the smoother
        self.read: set[str] = set()  # the columns that a user's `compute_loss` has looked up
        self.applied = False
        self._seen: list[_Seen] = []

    def is_for(self, weights: Weights | None) -> bool:
        """A user's `compute_loss` may pass on weights of its own making, which are not averaged."""
        if weights is None or not self.read.intersection(COLUMNS):
            return True
        return all(map(_may_be_the_same, weights, self.weights))

    def divisor(self, total: Tensor, shift: Tensor | None, items: object) -> Tensor:
        """For a loss whose weights' sizes add up to `total`.

        Args:
            shift: how many labels of each row the loss has skipped, or None if it counts rows.
            items: the trainer's number of tokens, or None if the loss was not given that.
        """
        if shift is None:
            way = torch.full((), _BY_ROWS, device=total.device)
        else:
            way = shift.clamp(max=_SHIFTS - 1).to(total.device)
        self._seen.append(_Seen(total, way))
        divisor = total
        if self.prediction is not None:
            divisor = self.prediction.divisors.to(total.device).take(way)
        divisor = divisor.where(divisor != 0, 1)
        return divisor if items is None else divisor * self.ranks

    def is_taken_by_user(self) -> bool:
        """Code that has looked up even our own entry has only looped over the batch."""
        return self.weights.name in self.read and KEYWORD not in self.read

    def total(self) -> Tensor | None:
        """The weight of this batch's loss in a mean over batches, if that loss is a mean."""
        if not self._seen:
            return None
        if self.prediction is None:
            return self._seen[0].total
        return self.prediction.own.take(self._seen[0].way.to(self.prediction.own.device))

    def check_prediction(self) -> None:
        if self.prediction is None or not self._seen:
            return
        own, _, replicas = self.prediction
        found = torch.stack([seen.total.to(own) for seen in self._seen]).sum()
        ways = torch.stack([seen.way.to(own.device) for seen in self._seen])
        expected = own.take(ways).sum() / replicas
        if not torch.allclose(found, expected, rtol=1e-4, atol=0, equal_nan=True):
            raise refusal(
                self.weights.name,
                f"the labels that reach the loss weigh {found:.6g} in all, and the batch's weigh "
                f"{expected:.6g}, so the total of a whole step is unknown. Mask labels in the "
                f"collator, with {IGNORED}, and put any class weights into the column",
            )


class WatchedBatch(dict[str, Any]):
    """Notes which columns a user's `compute_loss` takes for itself."""

    def __init__(self, columns: Mapping[str, Any], read: set[str] | None = None) -> None:
        super().__init__(columns)
        self._read = set() if read is None else read

    def __getitem__(self, name: str) -> Any:
        self._read.add(name)
        return super().__getitem__(name)

    def get(self, name: str, default: Any = None) -> Any:
        self._read.add(name)
        return super().get(name, default)

    def pop(self, name: str, *default: Any) -> Any:
        self._read.add(name)
        return super().pop(name, *default)
