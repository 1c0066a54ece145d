"""The joiner that Parakeet and the Nemotron speech models each have a copy of."""

import inspect
from typing import Any, TypeGuard

from torch import Tensor, nn

from fastctc._patch.libraries.transducer.joiner import JoinerSwap, Layers, small_output_layer
from fastctc._patch.libraries.transformers.inspection import is_librarys
from fastctc._patch.swap.checks import why_not_stock
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.swapped import own_class

_PARAMETERS = ["self", "decoder_hidden_states", "encoder_hidden_states"]


class JointNetwork(nn.Module):
    """This class only describes transformers'."""

    activation: nn.Module
    head: nn.Module


def is_joiner(module: nn.Module) -> TypeGuard[JointNetwork]:
    """By its layers and its arguments. The trial then shows what it computes."""
    if {name for name, _ in module.named_children()} != {"activation", "head"}:
        return False
    base = _librarys_class(module)
    return base is not None and list(inspect.signature(base.forward).parameters) == _PARAMETERS


def _librarys_class(module: nn.Module) -> type[nn.Module] | None:
    return next(filter(is_librarys, own_class(module).__mro__), None)


class TransformersJoiner(JoinerSwap[JointNetwork]):
    @classmethod
    def layers_of(cls, joiner: JointNetwork) -> Layers:
        return Layers(joiner.activation, joiner.head)

    @classmethod
    def why_changed(cls, joiner: JointNetwork) -> str | None:
        base = _librarys_class(joiner)
        assert base is not None
        return why_not_stock(joiner, base)

    @classmethod
    def small_copy(cls, joiner: JointNetwork) -> JointNetwork:
        return miniature(joiner, head=small_output_layer())

    @classmethod
    def join(cls, joiner: JointNetwork, encoder: Tensor, predictor: Tensor) -> Tensor:
        logits: Tensor = joiner(predictor[:, None], encoder[:, :, None])
        return logits

    def why_declined(
        self, joiner: JointNetwork, /, decoder_hidden_states: Tensor, encoder_hidden_states: Tensor
    ) -> str | None:
        return self.why_not_put_off(joiner, encoder_hidden_states, decoder_hidden_states)

    def run(
        self, joiner: JointNetwork, /, decoder_hidden_states: Tensor, encoder_hidden_states: Tensor
    ) -> Any:
        return self.put_off(joiner, encoder_hidden_states, decoder_hidden_states)
