"""ESPnet's loss for its attention decoders."""

import math
from collections.abc import Iterator
from typing import Any

import torch
from torch import Tensor, nn

import fastctc
from fastctc._core.internals import is_unhooked
from fastctc._patch.logits.losses import as_torch_returns
from fastctc._patch.swap.base import Choice, Swap, own_class, why_declined
from fastctc._patch.swap.proof import miniature, why_unproven
from fastctc._patch.swap.usage import note


def _why_not_fused(loss: Any) -> str | None:
    criterion = loss.criterion
    usual = type(criterion) is nn.KLDivLoss and is_unhooked(criterion)
    if not usual or criterion.reduction != "none" or criterion.log_target:
        return "its criterion is not the usual KLDivLoss"
    if not 0 <= loss.smoothing * loss.size <= loss.size - 1 or loss.size < 2:
        return "it gives the target less weight than the other classes"
    return None if loss.confidence == 1 - loss.smoothing else "its weights do not add up to one"


class LabelSmoothingLoss(Swap):
    what = "cross_entropy"

    def forward(self: Any, x: Tensor, target: Tensor) -> Any:
        reason = why_declined(x, target) or _why_not_fused(self)
        if reason is None and (x.dim() != 3 or x.shape != (*target.shape, self.size)):
            reason = "its arguments had unusual shapes"
        if not note(self, reason):
            return super().forward(x, target)
        # ESPnet spreads its smoothing over the other classes, and subtracts the targets' entropy.
        other = self.smoothing / (self.size - 1)
        entropy = -self.confidence * math.log(self.confidence)
        entropy -= self.smoothing * math.log(other) if other else 0
        options = dict(ignore_index=self.padding_idx, label_smoothing=min(other * self.size, 1))
        total = fastctc.cross_entropy(x, target, reduction="sum", dim=-1, **options)
        count = (target != self.padding_idx).sum().to(total.dtype)
        divisor = count.clamp(min=1) if self.normalize_length else len(x)
        return as_torch_returns((total - entropy * count) / divisor, x)


def _trial(loss: Any) -> Any:
    size = min(loss.size, 50)
    target = torch.randint(size, (2, 5))
    target[0, 3:] = loss.padding_idx
    return miniature(loss, size=size), (torch.randn(2, 5, size, dtype=torch.float64), target)


def choose(module: Any) -> Iterator[Choice]:
    cls = own_class(module)  # which moved from the package `espnet` to `espnet2`
    if cls.__name__ == "LabelSmoothingLoss" and cls.__module__.startswith("espnet"):
        reason = _why_not_fused(module) or why_unproven(LabelSmoothingLoss, lambda: _trial(module))
        yield Choice(module, reason or LabelSmoothingLoss)
