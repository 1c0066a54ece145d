"""A Conformer's convolution module, with its channels last from end to end.

There is one forward, and recipes.py describes each library's module to it.
"""

from typing import Any, NamedTuple

import torch.nn.functional as F
from torch import Tensor, nn

import fastctc
from fastctc._patch.libraries.conformer.parts import (
    call_channels_first,
    only_pads_and_convolves,
    part_at,
)
from fastctc._patch.libraries.conformer.recipes import (
    CHANNELS_LAST,
    Place,
    Recipe,
    known_base,
    recipe_of,
)
from fastctc._patch.libraries.torch.convolution import why_length_changes, why_not_filters
from fastctc._patch.swap.base import Swap
from fastctc._patch.swap.checks import why_not_plain_call, why_not_plain_weights, why_not_stock
from fastctc._patch.swap.signature import Signature, is_absent
from fastctc._patch.swap.usage import note
from fastctc._torch.hooks import has_global_hooks, is_unhooked
from fastctc._torch.watchers import is_readable

_LIBRARIES = ("torch.nn.modules.", "transformers.")  # which have all the parts that are bypassed


class _Filters(NamedTuple):
    weight: Tensor
    bias: Tensor | None


class ConvolutionModule(Swap[nn.Module]):
    description = "glu_conv1d, with its channels last throughout"
    counts_calls = False  # `run` may still decline

    def __init__(self, original: type[Any]) -> None:
        super().__init__(original)
        self.recipe = recipe_of(original)
        self.tried_forward = original.forward
        self.signature = Signature(original.forward)
        takes_mask = self.recipe.mask is not None and len(self.signature.names) > 1
        self.mask_name = self.signature.names[1] if takes_mask else None

    @classmethod
    def why_not_applicable(cls, module: nn.Module) -> str | None:
        """The library adds a trial, which like layers share."""
        base = known_base(type(module))
        assert base is not None
        recipe = recipe_of(base)
        try:
            return (
                why_not_stock(module, base)
                or _why_not_fused(module, recipe)
                or why_not_plain_weights(part_at(module, recipe.depthwise))
            )
        except (AttributeError, IndexError, TypeError) as error:
            return f"this release of the library is not supported: {error}"

    def why_declined(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> str | None:
        if self.stock is not self.tried_forward:
            return "the forward of its class has been replaced"
        if reason := _why_not_fused(module, self.recipe):
            return reason
        if reason := self.signature.why_unusual(args, kwargs, self.mask_name):
            return reason
        x, mask = self._input_and_mask(args, kwargs)
        return why_not_plain_call(x, mask) or _why_unusual_shapes(self.recipe, x, mask)

    def run(self, module: nn.Module, /, *args: Any, **kwargs: Any) -> Any:
        conv = part_at(module, self.recipe.depthwise)
        # They are read only once, since a parametrization may have state.
        filters = _Filters(conv.weight, conv.bias)
        if reason := why_not_plain_call(filters.weight, filters.bias):
            return self.decline(module, reason, *args, **kwargs)
        note(module, None)
        x, mask = self._input_and_mask(args, kwargs)
        return _forward(module, self.recipe, filters, x, mask)

    def _input_and_mask(
        self, args: tuple[Any, ...], kwargs: dict[str, Any]
    ) -> tuple[Tensor, Tensor | None]:
        given = self.signature.by_name(args, kwargs)
        x = given[self.signature.names[0]]
        if self.mask_name is None or is_absent(given.get(self.mask_name)):
            return x, None
        return x, given[self.mask_name]


def _why_not_fused(module: nn.Module, recipe: Recipe) -> str | None:
    conv = part_at(module, recipe.depthwise)
    bypassed = [part_at(module, path) for path in recipe.bypassed]
    is_usual = only_pads_and_convolves(conv)
    if recipe.glu is not None:
        glu = part_at(module, recipe.glu)
        bypassed.append(glu)
        is_usual = is_usual and type(glu).forward is nn.GLU.forward
    if not is_usual or not all(type(part).__module__.startswith(_LIBRARIES) for part in bypassed):
        return "its GLU or its depthwise convolution has been wrapped or replaced"
    if has_global_hooks() or not all(is_unhooked(part) for part in (conv, *bypassed)):
        return "its GLU or its depthwise convolution has a hook"
    if reason := why_not_filters(conv) or why_length_changes(conv, recipe.padding(module, conv)):
        return reason
    if recipe.gate(module) is None:
        return "its gate is neither a sigmoid nor a SiLU"
    return None


def _why_unusual_shapes(recipe: Recipe, x: Tensor, mask: Tensor | None) -> str | None:
    if x.dim() != 3 or not x.numel():
        return "its input was not (B, T, C)"
    if mask is not None and recipe.mask is not None and not _fits(mask, recipe.mask.shape, x):
        return "its mask had an unusual shape"
    return None


def _fits(mask: Tensor, letters: str, x: Tensor) -> bool:
    if mask.dim() != len(letters):
        return False
    sizes = {"B": x.shape[0], "T": x.shape[1], "1": 1}
    pairs = zip(letters, mask.shape, strict=True)
    return all(letter == "?" or sizes[letter] == size for letter, size in pairs)


def _forward(
    module: nn.Module, recipe: Recipe, filters: _Filters, given: Tensor, mask: Tensor | None
) -> Tensor | tuple[Tensor, Tensor]:
    # For each place at which the library zeroes frames, a (B, T) tensor that is true in those.
    padding_at: dict[Place, Tensor] = {}
    if mask is not None and recipe.mask is not None:
        padding = recipe.mask.to_padding(mask)
        for place in recipe.mask.places:
            padding_at[place] = padding
    context = 0 if recipe.context is None else getattr(module, recipe.context)

    x = given
    for path in recipe.before:
        x = part_at(module, path)(x)
    x = _zeroed(x, padding_at.get("input"))
    if context:
        x = F.pad(x, (0, 0, context, 0))
    with_context = x
    x = _first_product(module, recipe, x)
    x = _gated_convolution(module, recipe, filters, x, padding_at.get("gated"))
    if context:
        x = x[:, context:]
    for index in range(len(recipe.after)):
        x = _step_after(module, recipe, index, x)
    if recipe.residual:
        x = x + given
    x = _zeroed(x, padding_at.get("output"))

    if recipe.context is None:
        return x
    cache = with_context[:, -context:].mT if context else x.new_zeros(0, 0, 0)
    return x, cache


def _zeroed(x: Tensor, padding: Tensor | None) -> Tensor:
    return x if padding is None else x.masked_fill(padding[..., None], 0)


def _first_product(module: nn.Module, recipe: Recipe, x: Tensor) -> Tensor:
    first = part_at(module, recipe.first)
    x = first(x) if recipe.first_is_linear else call_channels_first(first, x)
    if recipe.first_bias is not None:
        x = x + recipe.first_bias(module)
    return x


def _gated_convolution(
    module: nn.Module, recipe: Recipe, filters: _Filters, x: Tensor, padding: Tensor | None
) -> Tensor:
    lengths = None
    if padding is not None and _is_seen_to_come_last(padding):
        lengths = (~padding).sum(1)
    else:
        x = _zeroed(x, padding)
    gate = recipe.gate(module)
    assert gate is not None
    return fastctc.glu_conv1d(
        x,
        filters.weight,
        filters.bias,
        lengths=lengths,
        padding=recipe.padding(module, part_at(module, recipe.depthwise)),
        gate=gate,
    )


def _is_seen_to_come_last(padding: Tensor) -> bool:
    """Only on the host is it cheap to make sure."""
    if not (padding.is_cpu and is_readable(padding)):
        return False
    return not (padding[:, :-1] > padding[:, 1:]).any()


def _step_after(module: nn.Module, recipe: Recipe, index: int, x: Tensor) -> Tensor:
    step = recipe.after[index]
    if step == CHANNELS_LAST:
        return x
    if callable(step):
        return step(module, x)
    is_transposed_back = any(earlier == CHANNELS_LAST for earlier in recipe.after[:index])
    if is_transposed_back or (index == 0 and recipe.norm_takes_channels_last(module)):
        x = part_at(module, step)(x)
    else:
        x = call_channels_first(part_at(module, step), x)
    return x
