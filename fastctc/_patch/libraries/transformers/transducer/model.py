"""The swaps that give a transducer our `loss_function`. Its own `forward` runs."""

import functools
import inspect
from collections.abc import Callable
from typing import Any, ClassVar

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling
from transformers.loss.loss_utils import LOSS_MAPPING

from fastctc._patch.libraries.transducer.loss import DESCRIPTION, REDUCTIONS
from fastctc._patch.libraries.transducer.trial import CLASSES, trial_labels, trial_logits
from fastctc._patch.libraries.transformers.inspection import Model, labels_position
from fastctc._patch.libraries.transformers.keywords import KEYWORDS, is_given
from fastctc._patch.libraries.transformers.loss_function import WithOurLoss
from fastctc._patch.libraries.transformers.transducer import losses
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._patch.swap.proof import why_failed
from fastctc._patch.swap.usage import NO_LABELS, note, usage_of

LossFunction = Callable[..., Tensor]

NO_WEIGHTS = (
    'a transducer\'s loss does not take it: pass reduction="none", and weigh the losses yourself'
)
_TRIAL_DURATIONS = (0, 1, 2)


class _WithTransducerLoss(WithOurLoss):
    def _stock_loss(self) -> Any:
        return self._fastctc_swap.stock_loss

    def _loss(self, *args: Any, **kwargs: Any) -> Any:
        for name in KEYWORDS:
            if is_given(kwargs.get(name)):
                raise ValueError(f"{name} was given, but {NO_WEIGHTS}")
        swap: TransducerModel = self._fastctc_swap
        names = swap.parameters
        given = dict(zip(names, args, strict=False), **kwargs)
        tensors = [given[name] for name in names if isinstance(given.get(name), Tensor)]
        reason = why_not_plain_call(*tensors) if tensors else "it was given no logits"
        note(self, reason)
        if reason:
            return swap.stock_loss(*args, **kwargs)
        return swap.our_loss(*args, **kwargs)


class TransducerModel(Swap[Model]):
    description = DESCRIPTION
    mixin = _WithTransducerLoss
    counts_calls = False  # a call counts when its loss runs

    loss_type: ClassVar[str]  # its key in transformers' table
    function: ClassVar[LossFunction]  # ours

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.stock_loss = LOSS_MAPPING[self.loss_type]
        self.our_loss = type(self).function
        self.parameters = tuple(inspect.signature(self.our_loss).parameters)
        self.labels_position = labels_position(original)

    @classmethod
    def call_loss(cls, function: LossFunction, logits: Tensor, **options: str) -> Tensor:
        """For the trial."""
        raise NotImplementedError

    @classmethod
    def why_not_applicable(cls, model: Model) -> str | None:
        stock_loss = LOSS_MAPPING[cls.loss_type]
        if _defaults(stock_loss) != _defaults(cls.function):
            return "its loss has other arguments or defaults than those that fastctc knows"
        return why_failed(functools.partial(cls._compare, stock_loss))

    def run(self, model: Model, /, *args: Any, **kwargs: Any) -> Any:
        if model.training and not is_dynamo_compiling():
            is_positional = self.labels_position is not None and len(args) > self.labels_position
            usage = usage_of(model)
            if is_positional or kwargs.get("labels") is not None:
                usage.declined = None if usage.declined == NO_LABELS else usage.declined
            elif not usage.ran:
                usage.declined = NO_LABELS
        return self.stock(model, *args, **kwargs)

    @classmethod
    def _compare(cls, stock_loss: LossFunction) -> None:
        logits = trial_logits(len(_TRIAL_DURATIONS)).requires_grad_()

        def results(function: LossFunction) -> list[Tensor]:
            found = [cls.call_loss(function, logits, reduction=name) for name in REDUCTIONS]
            return [*found, *torch.autograd.grad(found[0], logits)]

        try:
            wanted = results(stock_loss)
        except ImportError:  # its RNN-T loss needs torchaudio, and ours must run without that
            return
        torch.testing.assert_close(results(cls.function), wanted, rtol=1e-4, atol=1e-4)


class RnntModel(TransducerModel):
    loss_type = "ParakeetForRNNT"
    function = losses.rnnt_loss

    @classmethod
    def call_loss(cls, function: LossFunction, logits: Tensor, **options: str) -> Tensor:
        return function(logits, *trial_labels(blank=0), 0, **options)


class TdtModel(TransducerModel):
    loss_type = "ParakeetForTDT"
    function = losses.tdt_loss

    @classmethod
    def call_loss(cls, function: LossFunction, logits: Tensor, **options: str) -> Tensor:
        parts = (logits[..., :CLASSES], logits[..., CLASSES:])
        return function(*parts, *trial_labels(blank=0), 0, _TRIAL_DURATIONS, 0.1, **options)


def _defaults(function: LossFunction) -> list[tuple[str, object]]:
    parameters = inspect.signature(function).parameters.values()
    return [(each.name, each.default) for each in parameters]
