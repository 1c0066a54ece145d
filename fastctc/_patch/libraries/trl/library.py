"""Which models get our head in place of TRL's."""

from collections.abc import Iterable, Iterator
from typing import Any

from torch import nn

from fastctc._patch.libraries.transformers.inspection import is_model
from fastctc._patch.libraries.transformers.refusing import Refusing
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.libraries.trl.head import TrlModel
from fastctc._patch.libraries.trl.log_probs import ZERO_3
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.report import PatchReport
from fastctc._patch.swap.swapped import Swapped


class Trl(Library):
    """Only a trainer gives a model our head, with `choice_under`. This keeps and undoes that."""

    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if is_model(module) and trl_forward.is_served(module):
            yield Choice(module, TrlModel)

    def finish(self, report: PatchReport) -> None:
        """A model that was patched without its trainer will give advice when TRL calls it."""
        if not isinstance(self.target, nn.Module):
            return
        for module in _swapped_in(self.target):
            if trl_forward.find(module) and not trl_forward.is_served(module):
                trl_forward.install(module)

    def undo(self, models: Iterable[nn.Module]) -> None:
        for model in models:
            for module in _swapped_in(model):
                trl_forward.restore(module)


def _swapped_in(model: nn.Module) -> list[nn.Module]:
    return [module for module in model.modules() if isinstance(module, Swapped)]


def choice_under(trainer: Any, model: Any) -> Choice:
    """For a model on which this trainer has put TRL's head."""
    deepspeed = getattr(trainer.accelerator.state, "deepspeed_plugin", None)
    if getattr(deepspeed, "zero_stage", None) == 3:
        return Choice(model, ZERO_3, guard=Refusing)
    device = trainer.args.device.type
    if device not in ("cpu", "cuda"):
        reason = f"fastctc has no kernels for {device}, so TRL's own head runs"
        return Choice(model, reason, guard=Refusing)
    return TrlModel.choice(model, guard=Refusing)
