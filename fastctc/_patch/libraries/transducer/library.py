"""Which joiners and transducer losses of NeMo, ESPnet and torchaudio are swapped."""

from collections.abc import Iterator
from typing import Any

from torch import nn

from fastctc._patch.libraries.transducer import espnet, nemo, torchaudio, warp
from fastctc._patch.libraries.transducer.joiner import JoinerSwap
from fastctc._patch.libraries.transducer.loss import LossSwap
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.library import Library

_JOINERS: dict[Known[Any], type[JoinerSwap[Any]]] = {
    espnet.JOINER: espnet.EspnetJoiner,
    nemo.JOINER: nemo.NemoJoiner,
    torchaudio.JOINER: torchaudio.TorchaudioJoiner,
}
_LOSSES: tuple[type[LossSwap[Any]], ...] = (
    nemo.NumbaRnntLoss,
    nemo.NumbaTdtLoss,
    nemo.PytorchRnntLoss,
    nemo.PytorchTdtLoss,
    torchaudio.TorchaudioLoss,
    warp.WarpLoss,
)


class Transducers(Library):
    def choose_first(self, name: str, model: nn.Module) -> Iterator[Choice]:
        """A joiner is left if a loss in the model would need its logits, or even their address."""
        obstacles = [
            espnet.build_criterion(module)
            for module in list(model.modules())
            if espnet.MODEL.includes(module)
        ]
        for loss, swap in _losses(model):
            if swap is None:
                choice = Choice(loss, "fastctc has no op for this kind of transducer loss")
            else:
                choice = swap.choice(loss)
            yield choice
            if swap is None or isinstance(choice.outcome, str):
                obstacles.append("its loss was left, and takes its full logits")
            else:
                obstacles.append(swap.why_needs_logits(loss))

        obstacle = next(filter(None, obstacles), None)
        for module in model.modules():
            for known, joiner_swap in _JOINERS.items():
                if known.includes(module):
                    yield Choice(module, obstacle) if obstacle else joiner_swap.choice(module)


def _losses(model: nn.Module) -> Iterator[tuple[nn.Module, type[LossSwap[Any]] | None]]:
    """Each transducer loss in it, with its swap if it has one."""
    inside_nemos = {module._loss for module in model.modules() if nemo.OUTER_LOSS.includes(module)}
    for module in model.modules():
        swap = next((each for each in _LOSSES if each.known.includes(module)), None)
        if swap or module in inside_nemos or espnet.MULTI_BLANK_LOSS.includes(module):
            yield module, swap
