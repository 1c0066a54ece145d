"""Warns once of the swaps whose ops the first training step never ran."""

import warnings
import weakref
from collections.abc import Mapping
from typing import NamedTuple

from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling
from torch.utils.hooks import RemovableHandle, unserializable_hook

from fastctc._patch.swap.usage import Usage, compiled_reasons, description_of, usage_of

_MOST_LINES = 5


class _Entry(NamedTuple):
    name: str
    description: str
    usage: Usage


class _Review:
    """Waits for the first gradient to reach a model. Its forward pass is over by then."""

    def __init__(self, entries: list[_Entry]) -> None:
        self._entries = entries
        self._handles: list[RemovableHandle] = []

    def wait_for(self, tensor: Tensor) -> None:
        @unserializable_hook
        def hook(grad: Tensor) -> None:
            if not is_dynamo_compiling():
                self._finish()

        if self._entries:
            self._handles.append(tensor.register_hook(hook))

    def end(self) -> None:
        self._entries = []
        while self._handles:
            self._handles.pop().remove()

    def _finish(self) -> None:
        lines = _complaints(self._entries)
        self.end()
        if not lines:
            return
        if len(lines) > _MOST_LINES:
            more = len(lines) - _MOST_LINES
            lines[_MOST_LINES:] = [f"  and {more} more, in the report's `calls`"]
        title = "fastctc's ops did not run in these modules in the first training step:"
        warnings.warn("\n".join([title, *lines]), stacklevel=1)


def _complaints(entries: list[_Entry]) -> list[str]:
    kinds_that_ran = {entry.description for entry in entries if entry.usage.ran}
    lines = []
    for name, description, usage in entries:
        if usage.ran:
            continue
        reason = usage.declined
        # A layer that was dropped in this step is no fault, so a module that was never called is
        # mentioned only if none of its kind ran. Compiled calls are not counted, but compiling them
        # leaves an outcome for each kind of swap.
        is_kind_unused = description not in kinds_that_ran
        if not reason and is_kind_unused:
            reason = compiled_reasons.get(description, "it was not called")
        if reason:
            lines.append(f"  {name or '(the model)'}: {reason}")
    return lines


_reviews: weakref.WeakKeyDictionary[nn.Module, _Review] = weakref.WeakKeyDictionary()


def begin_review(model: nn.Module, swapped: Mapping[str, nn.Module]) -> None:
    """`swapped` has the model's swapped modules by their names."""
    review = _Review(
        [_Entry(name, description_of(module), usage_of(module)) for name, module in swapped.items()]
    )
    for module in swapped.values():
        end_review(module)
        _reviews[module] = review
    trained = [
        weight
        for weight in model.parameters()
        if weight.requires_grad and type(weight) is nn.Parameter
    ]
    if trained:
        review.wait_for(trained[0])
        review.wait_for(trained[-1])


def review_after(module: nn.Module, result: object) -> None:
    """Waits for this result's gradient too, since adapters and FSDP freeze or replace the
    parameters that a review began with."""
    if is_dynamo_compiling():
        return
    review = _reviews.get(module)
    if review is not None and type(result) is Tensor and result.requires_grad:
        review.wait_for(result)


def end_review(module: nn.Module) -> None:
    review = _reviews.pop(module, None)
    if review is not None:
        review.end()
