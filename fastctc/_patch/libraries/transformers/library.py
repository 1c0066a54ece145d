"""Which of transformers' models and heads are swapped."""

import inspect
from collections.abc import Iterator
from typing import Any

from torch import nn
from transformers import PreTrainedModel

from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.call import LossModel, heads_of, labels_position
from fastctc._patch.libraries.transformers.exceptions import (
    NO_KEYWORDS,
    OTHER_WAY,
    UNFUSED,
    reason_in,
)
from fastctc._patch.libraries.transformers.keywords import (
    Refusing,
    RefusingForLiger,
    is_librarys,
    library_names,
)
from fastctc._patch.libraries.transformers.model import CausalLM
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.libraries.trl.head import TrlModel
from fastctc._patch.swap.base import Choice, own, own_class

_HEADED = ("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration", "LMHeadModel", "ForCTC")


def _is_ligers(model: Any) -> bool:
    forward = getattr(own(model), "__func__", own(model))
    return (getattr(inspect.unwrap(forward), "__module__", None) or "").startswith("liger_kernel")


def _heads(model: Any, may_have_one: bool) -> list[nn.Module]:
    found = heads_of(model)
    if not may_have_one or any(map(heads.layers_of, found)):
        return found
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    by_size = [m for m in model.modules() if isinstance(m, nn.Linear) and m.out_features == size]
    return [*by_size[-1:]] or found


def choose(module: Any) -> Iterator[Choice]:
    if not isinstance(module, PreTrainedModel):
        return
    if trl_forward.is_served(module):
        yield Choice(module, TrlModel)
        return
    cls = own_class(module)
    classes = library_names(cls)
    headed = any(name.endswith(_HEADED) for name in classes)
    takes_labels = labels_position(cls) is not None
    is_users = takes_labels and not is_librarys(cls.forward)
    pretrains = any(name.endswith("ForPreTraining") for name in classes)
    found = _heads(module, headed or is_users or pretrains)
    if not (found or is_users or any(name.endswith("ForCTC") for name in classes)):
        if headed:
            yield Choice(module, f"fastctc finds no Linear head in it: {OTHER_WAY}", Refusing)
        elif takes_labels and module.base_model is not module:  # a backbone computes no loss
            yield Choice(module, "it has no language or CTC head", Refusing)
        return
    if _is_ligers(module):
        reason = "Liger has replaced the model's forward: switch off its fused_linear_cross_entropy"
        layers = [layer for head in found for layer in heads.layers_of(head)]
        yield Choice(module, reason, RefusingForLiger)
        yield from (Choice(layer, reason) for layer in layers)
        return

    for head in found:
        for layer, outcome, _ in heads.choices(head):
            yield Choice(layer, reason_in(UNFUSED, type(module)) or outcome)
    if not takes_labels:
        return
    if "forward" in module.__dict__ and not isinstance(module, LossModel):
        reason = "its forward has been wrapped, so it has no token_weight: patch it before that"
        yield Choice(module, trl_forward.ADVICE if trl_forward.find(module) else reason, Refusing)
    else:
        yield Choice(module, reason_in(NO_KEYWORDS, type(module)) or CausalLM, Refusing)
