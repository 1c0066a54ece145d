"""`Trainer`'s label smoothing, on `cross_entropy`. Logits that have no values yet keep none."""

from dataclasses import dataclass, field
from types import SimpleNamespace
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from transformers.trainer_pt_utils import LabelSmoother

import fastctc
from fastctc._patch.collating import refuse
from fastctc._patch.labels import Receipt
from fastctc._patch.sharing import shared
from fastctc._patch.swap import why_declined


@dataclass
class Smoother(LabelSmoother):  # type: ignore[misc]
    epsilon: float = 0.1
    ignore_index: int = -100
    usage: Any = field(default_factory=lambda: SimpleNamespace(ran=0, declined=None))

    def __call__(self, output: Any, labels: Any, shift_labels: bool = False, **more: Any) -> Any:
        logits = output["logits"] if isinstance(output, dict) else output[0]
        given = shared(self) or Receipt()  # it is called with the labels alone
        reason = why_declined(logits, labels)
        if labels.shape != logits.shape[:-1] or labels.dtype != torch.int64:
            reason = reason or "its labels were not one int64 class for each row of logits"
        if reason or not 0 <= self.epsilon <= 1:
            self.usage.declined = reason or "its factor was not between 0 and 1"
            return super().__call__(output, labels, shift_labels, **more)

        if given.shifts not in (None, shift_labels):
            refuse("Trainer smooths a compiled or wrapped causal model without shifting its labels")
        weight = None if given.weight is None else given.weight.to(logits.device)
        if shift_labels:
            labels = F.pad(labels[..., 1:], (0, 1), value=self.ignore_index)
            weight = None if weight is None else F.pad(weight[..., 1:], (0, 1))
        divisor = more.get("num_items_in_batch") if given.divisor is None else given.divisor
        if isinstance(divisor, Tensor):  # DataParallel has a copy for each GPU
            divisor = divisor.flatten()[0].to(logits.device)
        loss = fastctc.cross_entropy(
            logits,
            labels.to(logits.device),
            dim=-1,
            ignore_index=self.ignore_index,
            label_smoothing=self.epsilon,
            token_weight=weight,
            normalizer=divisor,
        )
        self.usage.ran, given.applied = self.usage.ran + 1, True
        return loss
