"""The joiner of `torchaudio.models.RNNT`, and `torchaudio.transforms.RNNTLoss`."""

from typing import Any

import torch
from torch import Tensor, nn

from fastctc._patch.libraries.transducer.joiner import JoinerSwap, Layers, small_output_layer
from fastctc._patch.libraries.transducer.loss import Batch, LossModule, LossSwap
from fastctc._patch.logits.losses import as_torch_returns
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.miniature import miniature


class Joiner(nn.Module):
    """This class and the next only describe torchaudio's."""

    activation: nn.Module
    linear: nn.Module


class RnntLoss(LossModule):
    clamp: float
    fused_log_softmax: bool


JOINER = Known[Joiner](("torchaudio.models.rnnt", "_Joiner"))


class TorchaudioJoiner(JoinerSwap[Joiner]):
    @classmethod
    def layers_of(cls, joiner: Joiner) -> Layers:
        return Layers(joiner.activation, joiner.linear)

    @classmethod
    def why_changed(cls, joiner: Joiner) -> str | None:
        return JOINER.why_not_stock(joiner)

    @classmethod
    def small_copy(cls, joiner: Joiner) -> Joiner:
        return miniature(joiner, linear=small_output_layer())

    @classmethod
    def join(cls, joiner: Joiner, encoder: Tensor, predictor: Tensor) -> Tensor:
        frames = torch.tensor([1, 2])
        states = torch.tensor([3, 4])
        results: tuple[Tensor, ...] = joiner(encoder, frames, predictor, states)
        torch.testing.assert_close(results[1:], (frames, states))
        return results[0]

    def run(
        self,
        joiner: Joiner,
        /,
        source_encodings: Tensor,
        source_lengths: Tensor,
        target_encodings: Tensor,
        target_lengths: Tensor,
    ) -> Any:
        encoder = source_encodings.unsqueeze(2)
        predictor = target_encodings.unsqueeze(1)
        if reason := self.why_not_put_off(joiner, encoder, predictor):
            arguments = (source_encodings, source_lengths, target_encodings, target_lengths)
            return self.decline(joiner, reason, *arguments)
        return self.put_off(joiner, encoder, predictor), source_lengths, target_lengths


class TorchaudioLoss(LossSwap[RnntLoss]):
    known = Known[RnntLoss](("torchaudio.transforms", "RNNTLoss"))
    label_dtype = torch.int32

    @classmethod
    def why_unusual(cls, loss: RnntLoss) -> str | None:
        if loss.reduction not in ("none", "mean", "sum"):
            return f"its reduction is {loss.reduction!r}"
        return None

    def compute(self, loss: RnntLoss, batch: Batch) -> Tensor:
        losses = batch.losses(
            blank=loss.blank, clamp=loss.clamp, fused_log_softmax=loss.fused_log_softmax
        )
        if loss.reduction == "mean":
            losses = losses.mean()
        elif loss.reduction == "sum":
            losses = losses.sum()
        return as_torch_returns(losses, batch.logits)
