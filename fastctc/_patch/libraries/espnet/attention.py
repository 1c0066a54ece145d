"""ESPnet's loss for its attention decoders."""

import math

import torch
from torch import Tensor, nn

import fastctc
from fastctc._patch.libraries.espnet.classes import SmoothedLoss
from fastctc._patch.logits.losses import as_torch_returns
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._torch.hooks import is_unhooked


class LabelSmoothingLoss(Swap[SmoothedLoss]):
    description = "cross_entropy"

    @classmethod
    def why_not_applicable(cls, loss: SmoothedLoss) -> str | None:
        return _why_not_fused(loss) or why_unproven(cls, lambda: _trial(loss))

    def why_declined(self, loss: SmoothedLoss, /, x: Tensor, target: Tensor) -> str | None:
        if reason := why_not_plain_call(x, target) or _why_not_fused(loss):
            return reason
        if x.dim() != 3 or x.shape != (*target.shape, loss.size):
            return "its arguments had unusual shapes"
        return None

    def run(self, loss: SmoothedLoss, /, x: Tensor, target: Tensor) -> Tensor:
        # ESPnet spreads its smoothing over the other classes, and subtracts the targets' entropy.
        each_other = loss.smoothing / (loss.size - 1)
        entropy = -loss.confidence * math.log(loss.confidence)
        if each_other:
            entropy -= loss.smoothing * math.log(each_other)
        total = fastctc.cross_entropy(
            x,
            target,
            dim=-1,
            reduction="sum",
            ignore_index=loss.padding_idx,
            label_smoothing=min(each_other * loss.size, 1),
        )
        count = (target != loss.padding_idx).sum().to(total.dtype)
        divisor = count.clamp(min=1) if loss.normalize_length else len(x)
        return as_torch_returns((total - entropy * count) / divisor, x)


def _why_not_fused(loss: SmoothedLoss) -> str | None:
    criterion = loss.criterion
    is_stock = type(criterion) is nn.KLDivLoss and is_unhooked(criterion)
    if not is_stock or criterion.reduction != "none" or criterion.log_target:
        return "its criterion is not the usual KLDivLoss"
    if not 0 <= loss.smoothing * loss.size <= loss.size - 1 or loss.size < 2:
        return "it gives the target less weight than the other classes"
    if loss.confidence != 1 - loss.smoothing:
        return "its weights do not add up to one"
    return None


def _trial(loss: SmoothedLoss) -> Trial:
    classes = min(loss.size, 50)
    target = torch.randint(classes, (2, 5))
    target[0, 3:] = loss.padding_idx
    logits = torch.randn(2, 5, classes, dtype=torch.float64)
    return Trial(miniature(loss, size=classes), logits, (target,))
