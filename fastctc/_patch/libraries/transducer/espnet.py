"""ESPnet's joiner. Its loss is warp-transducer's."""

import importlib.util
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn

from fastctc._patch.libraries.transducer import warp
from fastctc._patch.libraries.transducer.joiner import (
    JoinerSwap,
    Layers,
    small_output_layer,
    why_not_a_grid,
)
from fastctc._patch.libraries.transducer.trial import WIDTH, trial_labels, trial_logits
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import why_failed


class JointNetwork(nn.Module):
    """This class and the next only describe ESPnet's."""

    lin_enc: nn.Module
    lin_dec: nn.Module
    joint_activation: nn.Module
    lin_out: nn.Module


class TransducerModel(nn.Module):
    criterion_transducer: nn.Module | None  # until its first loss
    use_k2_pruned_loss: bool
    _calc_transducer_loss: Callable[..., Tensor]


JOINER = Known[JointNetwork](("espnet2.asr_transducer.joint_network", "JointNetwork"))
MODEL = Known[TransducerModel](
    ("espnet2.asr_transducer.espnet_transducer_model", "ESPnetASRTransducerModel")
)
MULTI_BLANK_LOSS = Known[nn.Module](
    ("espnet2.asr.transducer.rnnt_multi_blank.rnnt_multi_blank", "MultiblankRNNTLossNumba")
)


class EspnetJoiner(JoinerSwap[JointNetwork]):
    @classmethod
    def layers_of(cls, joiner: JointNetwork) -> Layers:
        return Layers(joiner.joint_activation, joiner.lin_out)

    @classmethod
    def why_changed(cls, joiner: JointNetwork) -> str | None:
        return JOINER.why_not_stock(joiner)

    @classmethod
    def small_copy(cls, joiner: JointNetwork) -> JointNetwork:
        return miniature(
            joiner,
            lin_enc=nn.Linear(WIDTH, WIDTH),
            lin_dec=nn.Linear(WIDTH, WIDTH),
            lin_out=small_output_layer(),
        )

    @classmethod
    def join(cls, joiner: JointNetwork, encoder: Tensor, predictor: Tensor) -> Tensor:
        logits: Tensor = joiner(encoder[:, :, None], predictor[:, None])
        return logits

    def why_declined(
        self, joiner: JointNetwork, /, enc_out: Tensor, dec_out: Tensor, no_projection: bool = False
    ) -> str | None:
        return why_not_a_grid(enc_out, dec_out)

    def run(
        self, joiner: JointNetwork, /, enc_out: Tensor, dec_out: Tensor, no_projection: bool = False
    ) -> Any:
        encoder = enc_out if no_projection else joiner.lin_enc(enc_out)
        predictor = dec_out if no_projection else joiner.lin_dec(dec_out)
        if reason := self.why_not_put_off(joiner, encoder, predictor):
            return self.decline(joiner, reason, encoder, predictor, no_projection=True)
        return self.put_off(joiner, encoder, predictor)


def build_criterion(model: TransducerModel) -> str | None:
    """The model makes its criterion in its first loss, so this has it compute a small one. Returns
    why it has none afterwards."""
    if model.use_k2_pruned_loss:
        return "its model uses k2's pruned loss"
    if model.criterion_transducer is not None:
        return None
    if warp.PACKAGE not in sys.modules and importlib.util.find_spec(warp.PACKAGE) is None:
        return f"its model's loss needs {warp.PACKAGE}, which is not installed"

    def first_loss() -> None:
        logits = trial_logits()
        try:
            model._calc_transducer_loss(logits[:, :, 0], logits, *trial_labels(0, torch.int32))
        except SystemExit as error:  # which is how it says that the import failed
            raise ImportError(warp.PACKAGE) from error

    return why_failed(first_loss)
