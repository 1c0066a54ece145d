"""ESPnet's CTC module, which has the output layer and the loss."""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._linear.arguments import is_plain_linear
from fastctc._patch.libraries.espnet.call import Call, Softmax
from fastctc._patch.libraries.espnet.classes import CTC, CtcModule
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.sharing import shared
from fastctc._patch.swap.swapped import Swapped
from fastctc._torch.hooks import is_unhooked


class _LeavesSoftmax(Swapped):
    def softmax(self, hs_pad: Tensor) -> Any:
        """In a self-conditioned model, the conditioning layer computes it."""
        call: Call | None = shared(self)
        if call is not None and call.has_same_modes() and not why_not_plain_call(hs_pad):
            return Softmax(hs_pad)
        return super().softmax(hs_pad)  # type: ignore[misc]


class Ctc(Swap[CtcModule]):
    """The arguments have ESPnet's names for the states, their lengths, the text and its lengths."""

    description = "linear_ctc_loss"
    mixin = _LeavesSoftmax

    @classmethod
    def why_not_applicable(cls, ctc: CtcModule) -> str | None:
        if not CTC.includes(ctc):
            return "it is not ESPnet's CTC"
        return (
            why_not_builtin(ctc)
            or CTC.why_not_stock(ctc, "forward", "loss_fn", "softmax")
            or why_unproven(cls, lambda: _trial(ctc))
        )

    def why_declined(
        self, ctc: CtcModule, /, hs_pad: Tensor, hlens: Tensor, ys_pad: Tensor, ys_lens: Tensor
    ) -> str | None:
        return why_not_plain_call(hs_pad, ys_pad) or why_not_builtin(ctc)

    def run(
        self, ctc: CtcModule, /, hs_pad: Tensor, hlens: Tensor, ys_pad: Tensor, ys_lens: Tensor
    ) -> Tensor:
        states = F.dropout(hs_pad, ctc.dropout_rate)  # in evaluation too, as ESPnet has it
        head = ctc.ctc_lo
        labels = (ys_pad, hlens, ys_lens)
        options: dict[str, Any] = dict(
            blank=ctc.ctc_loss.blank,
            zero_infinity=ctc.ctc_loss.zero_infinity,
            reduction="sum" if ctc.reduce else "none",
        )
        if is_plain_head(head):
            loss = fastctc.linear_ctc_loss(
                states, head.weight, *labels, linear_bias=head.bias, **options
            )
        else:
            loss = fastctc.ctc_loss(
                head(states), *labels, from_logits=True, batch_first=True, **options
            )
        return (loss / len(hs_pad)).to(hs_pad.dtype)


def is_plain_head(layer: nn.Linear) -> bool:
    return is_plain_linear(layer) and not why_not_plain_call(layer.weight, layer.bias)


def why_not_builtin(ctc: CtcModule) -> str | None:
    if ctc.ctc_type != "builtin":
        return f"its type is {ctc.ctc_type!r}, not 'builtin'"
    loss = ctc.ctc_loss
    is_stock = type(loss).forward is nn.CTCLoss.forward and is_unhooked(loss)
    if not is_stock or loss.reduction != "none":
        return "its ctc_loss has been changed"
    return None


def _trial(ctc: CtcModule) -> Trial:
    classes = 6
    blank = min(ctc.ctc_loss.blank, classes - 1)
    loss = nn.CTCLoss(blank, "none", ctc.ctc_loss.zero_infinity)
    small = miniature(ctc, ctc_lo=nn.Linear(4, classes), ctc_loss=loss)
    after_blank = torch.tensor([[1, 2, 2], [3, -1, -1]])
    text = (blank + after_blank).remainder(classes).where(after_blank > 0, -1)
    states = torch.randn(2, 9, 4, dtype=torch.float64)
    return Trial(small, states, (torch.tensor([9, 6]), text, torch.tensor([3, 1])))
