"""Which of transformers' models and heads are swapped."""

import inspect
from collections.abc import Iterator

from torch import nn

from fastctc._patch.libraries import heads
from fastctc._patch.libraries.transformers.exceptions import CALL_THE_OP, why_head_is_not_fused
from fastctc._patch.libraries.transformers.inspection import (
    Model,
    heads_of,
    is_librarys,
    is_model,
    labels_position,
    library_names,
)
from fastctc._patch.libraries.transformers.model import ModelWithLoss
from fastctc._patch.libraries.transformers.refusing import Refusing, RefusingForLiger
from fastctc._patch.libraries.trl import forward as trl_forward
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.swapped import own_class, own_method

# How the names of the classes with a language or CTC head end.
_WITH_HEAD = ("ForCausalLM", "ForMaskedLM", "ForConditionalGeneration", "LMHeadModel", "ForCTC")
_LIGER = "Liger has replaced the model's forward: switch off its fused_linear_cross_entropy"


class Transformers(Library):
    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if is_model(module) and not trl_forward.is_served(module):
            yield from _choices(module)


def _choices(model: Model) -> Iterator[Choice]:
    cls = own_class(model)
    takes_labels = labels_position(cls) is not None
    has_users_loss = takes_labels and not is_librarys(cls.forward)
    should_have_head = _is_named(cls, *_WITH_HEAD)

    found = heads_of(model)
    may_have_head = should_have_head or has_users_loss or _is_named(cls, "ForPreTraining")
    if may_have_head and not any(map(heads.layers_of, found)):
        found = _head_by_size(model) or found

    if not (found or has_users_loss or _is_named(cls, "ForCTC")):
        if should_have_head:
            reason = f"fastctc finds no Linear head in it: {CALL_THE_OP}"
            yield Choice(model, reason, guard=Refusing)
        elif takes_labels and model.base_model is not model:  # a backbone computes no loss
            yield Choice(model, "it has no language or CTC head", guard=Refusing)
        return

    if _has_ligers_forward(model):
        yield Choice(model, _LIGER, guard=RefusingForLiger)
        for head in found:
            for layer in heads.layers_of(head):
                yield Choice(layer, _LIGER)
        return

    for head in found:
        for choice in heads.choices(head):
            yield Choice(choice.module, why_head_is_not_fused(cls) or choice.outcome)
    if takes_labels:
        yield ModelWithLoss.choice(model, guard=Refusing)


def _is_named(cls: type, *endings: str) -> bool:
    return any(name.endswith(endings) for name in library_names(cls))


def _head_by_size(model: Model) -> list[nn.Module]:
    """Its last Linear with an output for each token of the vocabulary, if it has one."""
    size = getattr(model.config.get_text_config(decoder=True), "vocab_size", None)
    for part in reversed(list(model.modules())):
        if isinstance(part, nn.Linear) and part.out_features == size:
            return [part]
    return []


def _has_ligers_forward(model: Model) -> bool:
    method = own_method(model)
    function = inspect.unwrap(getattr(method, "__func__", method))
    return (getattr(function, "__module__", None) or "").startswith("liger_kernel")
