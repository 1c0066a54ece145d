"""Which subsampling modules are swapped."""

from collections.abc import Iterator

from torch import nn

from fastctc._patch.libraries.subsampling.swaps import (
    CohereSubsampling,
    NemoSubsampling,
    ParakeetSubsampling,
)
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library


class Subsamplings(Library):
    def choose(self, module: nn.Module) -> Iterator[Choice]:
        for swap in (ParakeetSubsampling, CohereSubsampling, NemoSubsampling):
            if swap.known.includes(module):
                yield swap.choice(module)
