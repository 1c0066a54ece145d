"""NeMo's joiner, and the modules inside its `RNNTLoss` that compute each sample's loss.

`RNNTLoss` itself and the loop of `fuse_loss_wer` run their own code, and so apply the reductions.
"""

import random
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

from fastctc._patch.libraries.transducer.joiner import JoinerSwap, Layers, small_output_layer
from fastctc._patch.libraries.transducer.loss import (
    REDUCTIONS,
    Batch,
    LossModule,
    LossSwap,
    reduce_as_warp,
)
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.miniature import miniature
from fastctc._torch.hooks import is_unhooked

_ASR = "nemo.collections.asr"
_NUMBA = f"{_ASR}.parts.numba.rnnt_loss.rnnt_pytorch"
_PYTORCH = f"{_ASR}.losses.rnnt_pytorch"


class Joint(nn.Module):
    """This class and the next two only describe NeMo's."""

    joint_net: nn.Sequential  # the activation, any dropout, and the output layer
    masking_prob: float
    log_softmax: bool | None
    temperature: float
    is_adapter_available: Any
    joint_after_projection: Any


class OuterLoss(nn.Module):
    _loss: nn.Module


class InnerLoss(LossModule):
    """Each kind has only some of these."""

    fastemit_lambda: float
    clamp: float
    durations: list[int]
    sigma: float
    omega: float


JOINER = Known[Joint]((f"{_ASR}.modules.rnnt", "RNNTJoint"))
OUTER_LOSS = Known[OuterLoss]((f"{_ASR}.losses.rnnt", "RNNTLoss"))


class NemoJoiner(JoinerSwap[Joint]):
    """The arguments have NeMo's names for the encoder's and the predictor's states."""

    replaces = "joint_after_projection"

    @classmethod
    def layers_of(cls, joiner: Joint) -> Layers:
        activation, *between, output = joiner.joint_net
        return Layers(activation, output, *between)

    @classmethod
    def why_changed(cls, joiner: Joint) -> str | None:
        return JOINER.why_not_stock(joiner, cls.replaces) or _why_other_layers(joiner)

    @classmethod
    def small_copy(cls, joiner: Joint) -> Joint:
        activation = miniature(cls.layers_of(joiner).activation)
        others = dict.fromkeys(name for name, _ in joiner.named_children())
        layers = dict(joint_net=nn.Sequential(activation, small_output_layer()))
        return miniature(joiner, **others | layers)

    @classmethod
    def join(cls, joiner: Joint, encoder: Tensor, predictor: Tensor) -> Tensor:
        logits: Tensor = joiner.joint_after_projection(encoder, predictor)
        return logits

    def why_declined(self, joiner: Joint, /, f: Tensor, g: Tensor) -> str | None:
        if reason := _why_other_layers(joiner):
            return reason
        return self.why_not_put_off(joiner, f.unsqueeze(2), g.unsqueeze(1))

    def run(self, joiner: Joint, /, f: Tensor, g: Tensor) -> Tensor:
        encoder = f.unsqueeze(2)
        predictor = g.unsqueeze(1)
        if joiner.training and joiner.masking_prob > 0:
            draws = torch.rand(*predictor.shape[:3], 1)  # from the CPU's generator, as NeMo's are
            predictor = predictor * (draws.to(predictor.device) > joiner.masking_prob)
        logits = self.put_off(joiner, encoder, predictor)

        normalises = not f.is_cuda if joiner.log_softmax is None else joiner.log_softmax
        if not normalises:
            return logits
        if joiner.temperature != 1:
            logits = logits / joiner.temperature
        return logits.log_softmax(-1)


def _why_other_layers(joiner: Joint) -> str | None:
    layers = joiner.joint_net
    if type(layers) is not nn.Sequential or len(layers) not in (2, 3) or not is_unhooked(layers):
        return "its joint_net has hooks, or other layers than NeMo's"
    if joiner.is_adapter_available():
        return "it has an adapter, which is applied to every cell"
    return None


class NumbaRnntLoss(LossSwap[InnerLoss]):
    known = Known[InnerLoss]((_NUMBA, "RNNTLossNumba"))

    def compute(self, loss: InnerLoss, batch: Batch) -> Tensor:
        clamp = loss.clamp
        if clamp > 0 and not batch.logits.is_cuda:
            batch = batch._replace(logits=_ClampGradient.apply(batch.logits, clamp))
            clamp = -1
        losses = batch.losses(blank=loss.blank, clamp=clamp, fastemit_lambda=loss.fastemit_lambda)
        return _as_numba_returns(loss, losses).float()


class PytorchRnntLoss(LossSwap[InnerLoss]):
    known = Known[InnerLoss]((_PYTORCH, "RNNTLossPytorch"))
    refuses_padding = False

    def compute(self, loss: InnerLoss, batch: Batch) -> Tensor:
        return _as_pytorch_returns(loss, batch, batch.losses(blank=loss.blank))


class _TdtLoss(LossSwap[InnerLoss]):
    """NeMo's own code runs only on a GPU, so it has no trial. Its settings must all be known."""

    settings: ClassVar[set[str]]

    @classmethod
    def why_unusual(cls, loss: InnerLoss) -> str | None:
        return None if loss.durations else "it has no durations"

    @classmethod
    def why_unproven(cls, loss: InnerLoss) -> str | None:
        found = {name for name in vars(loss) if not name.startswith("_")}
        if differences := found ^ {"training", "blank", "reduction", "durations", *cls.settings}:
            return f"its settings differ from those that fastctc knows, in {sorted(differences)}"
        return None


class NumbaTdtLoss(_TdtLoss):
    known = Known[InnerLoss]((_NUMBA, "TDTLossNumba"))
    settings: ClassVar[set[str]] = {"loss", "fastemit_lambda", "clamp", "sigma", "omega"}

    def compute(self, loss: InnerLoss, batch: Batch) -> Tensor:
        shared: dict[str, Any] = dict(
            blank=loss.blank, clamp=loss.clamp, fastemit_lambda=loss.fastemit_lambda
        )
        if random.uniform(0, 1) < loss.omega:  # NeMo draws this in every call, whatever omega is
            losses = batch.losses(classes=slice(-len(loss.durations)), **shared)
        else:
            losses = batch.losses(durations=tuple(loss.durations), sigma=loss.sigma, **shared)
        return _as_numba_returns(loss, losses)


class PytorchTdtLoss(_TdtLoss):
    known = Known[InnerLoss]((_PYTORCH, "TDTLossPytorch"))
    settings: ClassVar[set[str]] = {"n_durations", "sigma"}
    refuses_padding = False

    def compute(self, loss: InnerLoss, batch: Batch) -> Tensor:
        losses = batch.losses(blank=loss.blank, durations=tuple(loss.durations), sigma=loss.sigma)
        return _as_pytorch_returns(loss, batch, losses)


def _as_numba_returns(loss: InnerLoss, losses: Tensor) -> Tensor:
    """With FastEmit the value is multiplied by 1 + λ, and the gradient is not."""
    if loss.fastemit_lambda:
        losses = losses + loss.fastemit_lambda * losses.detach()
    return reduce_as_warp(losses, loss.reduction)


def _as_pytorch_returns(loss: InnerLoss, batch: Batch, losses: Tensor) -> Tensor:
    if loss.reduction not in REDUCTIONS:
        return losses
    return REDUCTIONS[loss.reduction](losses, batch.target_lengths)


class _ClampGradient(torch.autograd.Function):
    """On a CPU, NeMo clamps the gradient after the reduction has scaled it. On a GPU it does so
    before, as `rnnt_loss` does."""

    @staticmethod
    def forward(ctx: Any, logits: Tensor, bound: float) -> Tensor:
        ctx.bound = bound
        return logits.view_as(logits)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream.clamp(-ctx.bound, ctx.bound), None
