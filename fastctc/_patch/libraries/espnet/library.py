"""Which of ESPnet's modules are swapped."""

from collections.abc import Iterator
from typing import TypeGuard

from torch import nn

from fastctc._patch.libraries.espnet import classes
from fastctc._patch.libraries.espnet.attention import LabelSmoothingLoss
from fastctc._patch.libraries.espnet.conditioning import (
    AsrModel,
    ConditionedModel,
    ConditioningLayer,
    FirstLayer,
    OwsmModel,
)
from fastctc._patch.libraries.espnet.ctc import Ctc
from fastctc._patch.libraries.espnet.gating import (
    GatingMlp,
    GatingUnit,
    GatingUnitOfRecogniser,
    Gelu,
    TransposedConv,
    activation_of,
)
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.swapped import own_class


class Espnet(Library):
    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if classes.CTC.includes(module):
            yield Ctc.choice(module)
            if isinstance(module.ctc_loss, nn.Module):
                # It stays torch's, since "builtin2" reaches into its grad_fn.
                yield Choice(module.ctc_loss, None)
        if _is_smoothed_loss(module):
            yield LabelSmoothingLoss.choice(module)
        if classes.OWSM_CTC.includes(module):
            yield from _self_conditioning(module, OwsmModel)
        if classes.ASR_MODEL.includes(module):
            yield from _self_conditioning(module, AsrModel)
        if classes.RECOGNISERS.includes(module):
            yield from _units_of_recogniser(module)
        if classes.UNIT.includes(module):
            yield GatingUnit.choice(module)
            yield TransposedConv.choice(module.conv)
        if classes.MLP.includes(module) and not GatingMlp.why_not_applicable(module):
            yield Choice(module, GatingMlp)
            yield Choice(activation_of(module), Gelu)
        if classes.BRANCHFORMER_LAYERS.includes(module):
            yield from _merge_convolution(module)


def _is_smoothed_loss(module: nn.Module) -> TypeGuard[classes.SmoothedLoss]:
    cls = own_class(module)  # which moved from the package `espnet` to `espnet2`
    return cls.__name__ == "LabelSmoothingLoss" and cls.__module__.startswith("espnet")


def _self_conditioning(model: classes.Recogniser, swap: type[ConditionedModel]) -> Iterator[Choice]:
    if not getattr(model.encoder, "interctc_use_conditioning", False):
        return
    if reason := swap.why_not_applicable(model):
        yield Choice(model, reason)
        return
    yield Choice(model, swap)
    yield Choice(model.encoder.conditioning_layer, ConditioningLayer)
    for part in model.encoder.encoders[0].modules():  # it may have been wrapped
        if classes.ENCODER_LAYERS.includes(part):
            yield Choice(part, FirstLayer)


def _units_of_recogniser(model: nn.Module) -> Iterator[Choice]:
    for part in model.modules():
        if classes.UNIT.includes(part) and not GatingUnitOfRecogniser.why_not_applicable(part):
            yield Choice(part, GatingUnitOfRecogniser)


def _merge_convolution(layer: classes.BranchformerLayer) -> Iterator[Choice]:
    if not classes.BRANCHFORMER_LAYERS.why_not_stock(layer):
        yield TransposedConv.choice(layer.depthwise_conv_fusion)
