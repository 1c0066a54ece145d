"""Which of transformers' transducers and joiners are swapped."""

from collections.abc import Iterator

from torch import nn
from transformers.loss.loss_utils import LOSS_MAPPING

from fastctc._patch.libraries.transformers.inspection import Model, is_librarys, is_model
from fastctc._patch.libraries.transformers.refusing import Refusing
from fastctc._patch.libraries.transformers.transducer.joiner import TransformersJoiner, is_joiner
from fastctc._patch.libraries.transformers.transducer.model import RnntModel, TdtModel
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.swapped import own_class

_OTHER_LOSS = (
    "its loss_function is not one of transformers' transducer losses: its joiner is fused if you "
    "give it one that calls fastctc.rnnt_loss"
)


class Transducers(Library):
    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if is_joiner(module):
            yield TransformersJoiner.choice(module)
        if not is_model(module):
            return
        joiners = [child for child in module.children() if is_joiner(child)]
        for joiner in joiners:
            yield Choice(joiner.head, None)  # it could be taken for a language model's head
        if joiners:
            yield from _choose_loss(module)


def _choose_loss(model: Model) -> Iterator[Choice]:
    # The model's own property would log a warning if it has no loss.
    function = getattr(model, "_loss_function", None) or LOSS_MAPPING.get(model.loss_type)
    for swap in (RnntModel, TdtModel):
        if function is not None and function is LOSS_MAPPING.get(swap.loss_type):
            yield swap.choice(model, guard=Refusing)
            return
    if is_librarys(own_class(model).forward):
        yield Choice(model, _OTHER_LOSS, guard=Refusing)
