"""What `patch` does when it is given a trainer."""

from collections.abc import Iterable

from torch import nn
from transformers.trainer import Trainer

from fastctc._patch.libraries.transformers.trainer import trainer
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.report import PatchReport


class Trainers(Library):
    def models(self) -> dict[str, nn.Module]:
        if not isinstance(self.target, Trainer):
            return {}
        return trainer.models_of(self.target)

    def choose_first(self, name: str, model: nn.Module) -> Iterable[Choice]:
        trainer.refuse_packed_weights(self.target)  # before anything has changed
        return trainer.choices(self.target, model)

    def finish(self, report: PatchReport) -> None:
        trainer.apply(self.target, self.heads, report)

    def undo(self, models: Iterable[nn.Module]) -> None:
        trainer.undo(self.target)
