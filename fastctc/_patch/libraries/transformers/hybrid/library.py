"""Which parts of a hybrid language model are swapped."""

from collections.abc import Iterator

from torch import nn

from fastctc._patch.libraries.transformers.hybrid.mixer import Mixer, PackingMixer, is_mixer
from fastctc._patch.libraries.transformers.hybrid.packing import Backbone, mixers_that_can_pack
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.swapped import own_class


class HybridModels(Library):
    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if classes := mixers_that_can_pack(module):
            yield Choice(module, Backbone)
            for part in module.modules():
                if own_class(part) in classes:
                    yield PackingMixer.choice(part)
        elif is_mixer(module):
            yield Mixer.choice(module)
            for part in module.children():
                if isinstance(part, nn.Conv1d):  # which only holds the weights
                    yield Choice(part, None)
