"""Which of transformers' models and heads are swapped."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fastctc._patch import heads
from fastctc._patch.causal_lm import CausalLM
from fastctc._patch.pretrained import LossModel, heads_of
from fastctc._patch.swap import Choice, class_method, names_in, own
from fastctc._patch.transformers_ctc import CtcModel

_HEADED = ("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration", "LMHeadModel", "ForCTC")
_OTHER_WAY = "call fastctc.linear_cross_entropy on its hidden states"
# What cannot be seen without running a model, by its class. The release tests' sweep finds these.
_UNFUSED = {
    f"the model stacks the logits of its codebooks: {_OTHER_WAY}": (
        "MusicgenForCausalLM MusicgenForConditionalGeneration MusicgenMelodyForCausalLM "
        "MusicgenMelodyForConditionalGeneration"
    ),
    f"the model masks some classes in its logits: {_OTHER_WAY}": (
        "ChameleonForConditionalGeneration"
    ),
    f"the model uses its weight without calling it: {_OTHER_WAY}": (
        "MobileBertForMaskedLM MobileBertForPreTraining"
    ),
}
_NO_OPTIONS = {
    "its loss does not take its labels as they are, so it has no token_weight": (
        "ProphetNetForCausalLM ProphetNetForConditionalGeneration"
    ),
}


def _known(table: dict[str, str], classes: list[str]) -> str | None:
    return next((reason for reason in table if {*table[reason].split()} & {*classes}), None)


def _is_ligers(model: Any) -> bool:
    forward = getattr(own(model), "__func__", own(model))
    return (getattr(inspect.unwrap(forward), "__module__", None) or "").startswith("liger_kernel")


def _heads(model: Any, classes: list[str]) -> list[nn.Module]:
    found = heads_of(model)
    headed = any(name.endswith((*_HEADED, "ForPreTraining")) for name in classes)
    if not headed or any(map(heads.layers_of, found)):
        return found
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    by_size = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == size]
    return [*by_size[-1:]] or found


def choose(module: Any) -> Iterator[Choice]:
    if not isinstance(module, PreTrainedModel):
        return
    classes = [cls.__name__ for cls in type(module).__mro__]
    found = _heads(module, classes)
    ctc = "ctc_loss" in names_in(module) or any(name.endswith("ForCTC") for name in classes)
    if not (found or ctc):
        if any(name.endswith(_HEADED) for name in classes):
            yield Choice(module, f"fastctc finds no Linear head in it: {_OTHER_WAY}")
        return
    if _is_ligers(module):
        reason = "Liger has replaced the model's forward: switch off its fused_linear_cross_entropy"
        layers = [layer for head in found for layer in heads.layers_of(head)]
        yield from (Choice(part, reason) for part in (module, *layers))
        return

    for head in found:
        for layer, outcome in heads.choices(head):
            yield Choice(layer, _known(_UNFUSED, classes) or outcome)
    if "labels" not in inspect.signature(class_method(module, "forward")).parameters:
        return
    if "forward" in module.__dict__ and not isinstance(module, LossModel):
        reason = "its forward has been wrapped, so it ignores token_weight: patch it before that"
        yield Choice(module, reason)
    elif ctc:
        yield Choice(module, CtcModel)
    else:
        yield Choice(module, _known(_NO_OPTIONS, classes) or CausalLM)
