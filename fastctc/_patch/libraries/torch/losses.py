"""torch's loss modules, and subclasses that call their `forward`, as NeMo's CTC loss does.

Labels of the class `Targets` bring their call's options, and run our op themselves when torch's
function is given them.
"""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor, nn

from fastctc._patch.logits import losses
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.proof import why_not_reached

_Lengths = Tensor | Sequence[int]


class CTCLoss(Swap[nn.CTCLoss]):
    description = "ctc_loss"
    beneath = nn.CTCLoss

    @classmethod
    def why_not_applicable(cls, module: nn.CTCLoss) -> str | None:
        def example() -> tuple[Tensor, ...]:
            log_probs = torch.empty(1, 1, module.blank + 2)
            targets = torch.empty(1, 1, dtype=torch.int64)
            lengths = torch.ones(1, dtype=torch.int64, device="cpu")
            return log_probs, targets, lengths, lengths

        if reason := why_not_reached(cls, module, nn.CTCLoss, example):
            return f"{reason}: call fastctc.ctc_loss in it"
        return None

    def why_declined(
        self,
        module: nn.CTCLoss,
        /,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: _Lengths,
        target_lengths: _Lengths,
    ) -> str | None:
        if isinstance(targets, losses.Targets):
            return None
        return why_not_plain_call(log_probs, targets)

    def run(
        self,
        module: nn.CTCLoss,
        /,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: _Lengths,
        target_lengths: _Lengths,
    ) -> Any:
        arguments = (log_probs, targets, input_lengths, target_lengths)
        if isinstance(targets, losses.Targets):
            return self.stock(module, *arguments)
        call = losses.ctc_loss_call(arguments, module.blank, module.reduction, module.zero_infinity)
        return call.run()


class CrossEntropyLoss(Swap[nn.CrossEntropyLoss]):
    description = "cross_entropy"
    beneath = nn.CrossEntropyLoss

    @classmethod
    def why_not_applicable(cls, module: nn.CrossEntropyLoss) -> str | None:
        def example() -> tuple[Tensor, ...]:
            classes = 2 if module.weight is None else len(module.weight)
            return torch.empty(1, classes), torch.empty(1, dtype=torch.int64)

        if reason := why_not_reached(cls, module, nn.CrossEntropyLoss, example):
            return f"{reason}: call fastctc.cross_entropy in it"
        return None

    def why_declined(
        self, module: nn.CrossEntropyLoss, /, input: Tensor, target: Tensor
    ) -> str | None:
        if isinstance(target, losses.Targets):
            return None
        return losses.why_not_cross_entropy(input, target, module.weight)

    def run(self, module: nn.CrossEntropyLoss, /, input: Tensor, target: Tensor) -> Any:
        if isinstance(target, losses.Targets):
            return self.stock(module, input, target)
        call = losses.cross_entropy_call(
            input,
            target,
            weight=module.weight,
            ignore_index=module.ignore_index,
            reduction=module.reduction,
            label_smoothing=module.label_smoothing,
        )
        return call.run()
