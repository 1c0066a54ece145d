"""Which convolution modules are swapped."""

import inspect
from collections.abc import Iterator

import torch
from torch import nn

from fastctc._patch.libraries.conformer.module import ConvolutionModule
from fastctc._patch.libraries.conformer.parts import part_at
from fastctc._patch.libraries.conformer.recipes import known_base, recipe_of
from fastctc._patch.swap.base import Choice
from fastctc._patch.swap.library import Library
from fastctc._patch.swap.miniature import miniature
from fastctc._patch.swap.proof import Trial, why_unproven
from fastctc._patch.swap.swapped import own_class, own_method


class Conformers(Library):
    def __init__(self, target: object, heads: list[str]) -> None:
        super().__init__(target, heads)
        self._verdicts: dict[tuple[type, str, str], str | None] = {}

    def choose(self, module: nn.Module) -> Iterator[Choice]:
        if known_base(type(module)) is None:
            return
        if reason := ConvolutionModule.why_not_applicable(module) or self._why_unproven(module):
            yield Choice(module, reason)
            return
        yield Choice(module, ConvolutionModule)
        yield Choice(part_at(module, recipe_of(type(module)).depthwise), None)

    def _why_unproven(self, module: nn.Module) -> str | None:
        """A model's like layers need only one trial."""
        settings = [each for each in vars(module).values() if type(each) in (int, bool, str, tuple)]
        kind = (own_class(module), repr(module), repr(settings))
        if kind not in self._verdicts:
            self._verdicts[kind] = why_unproven(ConvolutionModule, lambda: _trial(module))
        return self._verdicts[kind]


def _trial(module: nn.Module) -> Trial:
    recipe = recipe_of(type(module))
    small = miniature(module)
    for part in small.modules():
        if isinstance(part, nn.Dropout):  # whose masks depend on the layout
            part.p = 0.0
    channels = part_at(small, recipe.first).weight.shape[1]
    frames = part_at(module, recipe.depthwise).kernel_size[0] + 4
    x = torch.randn(2, frames, channels)
    takes_mask = len(inspect.signature(own_method(module)).parameters) > 2
    if recipe.mask is None or not takes_mask:
        return Trial(small, x)
    padding = torch.arange(frames) >= torch.tensor([[frames], [3]])
    return Trial(small, x, (recipe.mask.from_padding(padding),))
