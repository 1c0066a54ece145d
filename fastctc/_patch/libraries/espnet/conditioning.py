"""The self-conditioned heads of ESPnet's ASR models and of OWSM-CTC.

The encoder feeds back `conditioning_layer(ctc.softmax(states))`, and the model computes
those states' losses only afterwards. To project them once, the conditioning layer computes the
loss too, from the batch's targets. The model gets it when it asks for that very loss.
"""

import functools
from typing import Any, ClassVar

import torch
from torch import Tensor, nn

import fastctc
from fastctc._patch.libraries.espnet.call import Call, HeadLoss, Softmax, Text
from fastctc._patch.libraries.espnet.classes import (
    ASR_MODEL,
    ENCODERS,
    OWSM_CTC,
    Encoder,
    Recogniser,
)
from fastctc._patch.libraries.espnet.ctc import Ctc, is_plain_head, why_not_builtin
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call, why_not_stock
from fastctc._patch.swap.known import Known
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.signature import Signature
from fastctc._patch.swap.swapped import Swapped, own_method
from fastctc._patch.swap.usage import note
from fastctc._torch.hooks import is_unhooked

_NOT_FUSED = "it was not training, its encoder was checkpointed, or a head has been changed"


class _TakesKnownLosses(Swapped):
    def _calc_ctc_loss(self, states: Tensor, frames: Tensor, text: Tensor, sizes: Tensor) -> Any:
        call: Call | None = shared(self)
        loss = None if call is None else call.loss_for(states, frames, Text(text, sizes))
        if loss is not None:
            return loss, None  # ESPnet has no error rate in training
        return super()._calc_ctc_loss(states, frames, text, sizes)  # type: ignore[misc]


class ConditionedModel(Swap[Recogniser]):
    """Shares a `Call` with the model's parts, and runs the model's own code."""

    mixin = _TakesKnownLosses
    known: ClassVar[Known[Recogniser]]

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.signature = Signature(original.forward)

    def text_names(self, model: Recogniser) -> list[str]:
        """For each self-conditioned head, the field of the batch that has its targets."""
        raise NotImplementedError

    @classmethod
    def why_not_applicable(cls, model: Recogniser) -> str | None:
        encoder = model.encoder
        if not _is_known(encoder):
            return (
                "fastctc does not know its encoder: replace conditioning_layer(ctc.softmax(states))"
                " there with fastctc.self_conditioned_ctc"
            )
        if _trims(encoder):
            return "ctc_trim needs the whole softmax"
        if reason := Ctc.why_not_applicable(model.ctc):
            return f"its ctc was left: {reason}"
        if why_not_stock(encoder.conditioning_layer, nn.Linear):
            return "its conditioning layer is not a plain Linear"
        return cls.known.why_not_stock(model, "forward", "_calc_ctc_loss")

    def why_declined(self, model: Recogniser, /, *args: Any, **kwargs: Any) -> str | None:
        ctc = model.ctc
        layer = model.encoder.conditioning_layer
        is_fused = (
            Ctc.is_on(ctc)
            and ConditioningLayer.is_on(layer)
            and model.training
            and is_plain_head(ctc.ctc_lo)
            and not why_not_builtin(ctc)
            and is_unhooked(layer)
            and not why_not_plain_call(layer.weight, layer.bias)
            and not _trims(model.encoder)
        )
        return None if is_fused else _NOT_FUSED

    def run(self, model: Recogniser, /, *args: Any, **kwargs: Any) -> Any:
        texts = []
        if _can_share_losses(model):
            batch = self.signature.by_name(args, kwargs)
            texts = [Text(batch[name], batch[f"{name}_lengths"]) for name in self.text_names(model)]
        call = Call(model.ctc, getattr(model, "na", None), texts)
        encoder = model.encoder
        first_layers = [part for part in encoder.encoders[0].modules() if FirstLayer.is_on(part)]
        with sharing([model, model.ctc, encoder.conditioning_layer, *first_layers], call):
            return self.stock(model, *args, **kwargs)


class OwsmModel(ConditionedModel):
    description = (
        "its own code, with each self-conditioned head projected once at a CTC dropout of 0"
    )
    known = OWSM_CTC

    def text_names(self, model: Recogniser) -> list[str]:
        return ["text_ctc" if is_asr_only else "text" for is_asr_only in model.ctc_asr_only[:-1]]


class AsrModel(ConditionedModel):
    description = OwsmModel.description
    known = ASR_MODEL

    def text_names(self, model: Recogniser) -> list[str]:
        other_names = model.aux_ctc or {}
        layers = sorted(model.encoder.interctc_layer_idx)
        return [other_names.get(str(layer), "text") for layer in layers]


def _is_known(encoder: Encoder) -> bool:
    forward = own_method(encoder)
    return any(isinstance(encoder, cls) and forward is cls.forward for cls in ENCODERS.loaded())


def _trims(encoder: Encoder) -> bool:
    return bool(getattr(encoder, "ctc_trim", False))


def _can_share_losses(model: Recogniser) -> bool:
    ctc = model.ctc
    # Dropout comes before the output layer on the way to the loss, but not to the softmax.
    return ctc.dropout_rate == 0 and ctc.reduce and model.interctc_weight != 0 and is_unhooked(ctc)


class FirstLayer(Swap[nn.Module]):
    description = "its own code, and tells the self-conditioned heads the lengths"

    def why_declined(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> str | None:
        return _NOT_FUSED if shared(layer) is None else None

    def run(self, layer: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        states, mask = self.stock(layer, *args, **kwargs)
        call: Call = shared(layer)
        call.frames = mask.squeeze(1).sum(1)
        return states, mask


class ConditioningLayer(Swap[nn.Linear]):
    description = "self_conditioned_ctc, in training"

    def why_declined(self, layer: nn.Linear, /, input: Tensor | Softmax) -> str | None:
        return None if isinstance(input, Softmax) else _NOT_FUSED

    def run(self, layer: nn.Linear, /, input: Softmax) -> Tensor:
        call: Call = shared(layer)
        ctc = call.ctc
        note(ctc, None)
        fused = functools.partial(
            fastctc.self_conditioned_ctc,
            input.states,
            ctc.ctc_lo.weight,
            layer.weight,
            linear_bias=ctc.ctc_lo.bias,
            cond_bias=layer.bias,
        )
        if not call.texts or call.frames is None:
            _, conditioning = fused(None, None, None)
            return conditioning

        text = call.texts.pop(0)
        # ESPnet drops the samples that have no text, and divides by the number kept.
        if call.no_text_token is None:
            is_kept = torch.ones_like(text.lengths).bool()
        else:
            is_kept = (text.tokens != call.no_text_token).all(1)
        loss, conditioning = fused(
            text.tokens,
            call.frames,
            text.lengths.where(is_kept, 0),
            blank=ctc.ctc_loss.blank,
            zero_infinity=ctc.ctc_loss.zero_infinity,
            reduction="sum",
            sample_weight=is_kept,
            normalizer=is_kept.sum(),
        )
        assert loss is not None
        call.losses.append(HeadLoss(input.states, call.frames, text, loss.to(input.states.dtype)))
        return conditioning
