"""What the swaps of all transducer losses share."""

from collections.abc import Callable
from typing import Any, ClassVar, NamedTuple, TypeVar

import torch
from torch import Tensor, nn

from fastctc._patch.libraries.transducer.trial import CLASSES, trial_labels, trial_logits
from fastctc._patch.logits.logits import Logits, run_loss
from fastctc._patch.logits.plans import Loss
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.signature import Signature
from fastctc._torch.private import tree_map_only

DESCRIPTION = "rnnt_loss, or linear_rnnt_loss on the logits of a swapped joiner"
# NeMo's, which transformers has too. Each takes the samples' losses and their numbers of labels.
REDUCTIONS: dict[str, Callable[[Tensor, Tensor], Tensor]] = {
    "mean_volume": lambda losses, lengths: losses.sum() / lengths.sum(),
    "mean_batch": lambda losses, lengths: losses.mean(),
    "mean": lambda losses, lengths: (losses / lengths).mean(),
    "sum": lambda losses, lengths: losses.sum(),
    "none": lambda losses, lengths: losses,
}


class Batch(NamedTuple):
    """What every library gives its loss, in this order."""

    logits: Tensor
    targets: Tensor
    logit_lengths: Tensor
    target_lengths: Tensor

    def losses(self, classes: slice | None = None, **options: object) -> Tensor:
        """Each sample's, on only these `classes` if they are given. `options` are `rnnt_loss`'s."""
        arguments = dict(
            targets=self.targets,
            logit_lengths=self.logit_lengths,
            target_lengths=self.target_lengths,
            reduction="none",
            **options,
        )
        return run_loss(Loss("rnnt_loss", arguments, classes), self.logits)

    def why_not_plain(self) -> str | None:
        if not all(isinstance(each, Tensor) for each in self):
            return "it was given something other than a tensor"
        if any(each.is_floating_point() for each in self[1:]):
            return "its labels or lengths were not integers"
        return why_not_plain_call(*self)

    def why_padded(self) -> str | None:
        """Some losses raise unless the longest sample fills the logits. That catches wrong lengths,
        of which our op would not complain. It makes the host wait for a GPU, as they do."""
        if self.logits.dim() != 4 or self.targets.dim() != 2 or not self.logits.numel():
            return "its arguments had unusual shapes"
        _, time, states, _ = self.logits.shape
        fills_frames = int(self.logit_lengths.max()) == time
        fills_states = int(self.target_lengths.max()) == self.targets.shape[1] == states - 1
        if not (fills_frames and fills_states):
            return "its longest sample did not have the size of its logits"
        return None


class LossModule(nn.Module):
    """What all of the libraries' modules have. This class only describes them."""

    blank: int
    reduction: str | None


_Loss = TypeVar("_Loss", bound=LossModule)


class LossSwap(Swap[_Loss]):
    """For a module whose `forward` takes a `Batch`, under any names."""

    description = DESCRIPTION
    known: ClassVar[Known[Any]]
    label_dtype: ClassVar[torch.dtype] = torch.int64  # which the module's own code takes
    refuses_padding: ClassVar[bool] = True  # as in `Batch.why_padded`

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.signature = Signature(self.stock)

    def compute(self, loss: _Loss, batch: Batch) -> Tensor:
        """What the module returns."""
        raise NotImplementedError

    @classmethod
    def why_unusual(cls, loss: _Loss) -> str | None:
        """Why `compute` does not cover the module's settings."""
        return None

    @classmethod
    def why_needs_logits(cls, loss: _Loss) -> str | None:
        """Why it cannot be fused with a joiner."""
        if getattr(loss, "clamp", 0) > 0:
            return "its loss clamps the gradient by the logits, which needs them all"
        return None

    @classmethod
    def why_not_applicable(cls, loss: _Loss) -> str | None:
        reason = cls.known.why_not_stock(loss) or cls.why_unusual(loss) or cls.why_unproven(loss)
        return reason and f"{reason}: call fastctc.rnnt_loss in its place"

    @classmethod
    def why_unproven(cls, loss: _Loss) -> str | None:
        def trial() -> Trial:
            blank = min(loss.blank, CLASSES - 1)
            labels = trial_labels(blank, cls.label_dtype)
            return Trial(miniature(loss, blank=blank), trial_logits(), labels, dtype=torch.float32)

        return why_unproven(cls, trial)

    def why_declined(self, loss: _Loss, /, *args: Any, **kwargs: Any) -> str | None:
        batch = self._batch(args, kwargs)
        if batch is None:
            return "its arguments did not fit its forward"
        if reason := batch.why_not_plain() or self.why_unusual(loss):
            return reason
        return batch.why_padded() if self.refuses_padding else None

    def run(self, loss: _Loss, /, *args: Any, **kwargs: Any) -> Tensor:
        batch = self._batch(args, kwargs)
        assert batch is not None
        return self.compute(loss, batch)

    def decline(self, loss: _Loss, reason: str, /, *args: Any, **kwargs: Any) -> Any:
        """The module's own code may hand the logits' address to an extension."""
        args, kwargs = tree_map_only(Logits, _with_memory, (args, kwargs))
        return super().decline(loss, reason, *args, **kwargs)

    def _batch(self, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Batch | None:
        given = self.signature.by_name(args, kwargs)
        names = self.signature.names[: len(Batch._fields)]
        if len(args) + len(kwargs) != len(Batch._fields) or set(given) != set(names):
            return None
        return Batch(*[given[name] for name in names])


def reduce_as_warp(losses: Tensor, reduction: str | None) -> Tensor:
    """warp-transducer and its ports give a sum or a mean one dimension."""
    if reduction == "sum":
        return losses.sum(0, keepdim=True)
    if reduction == "mean":
        return losses.mean(0, keepdim=True)
    return losses


def _with_memory(logits: Logits) -> Tensor:
    return logits.as_subclass(Tensor)
