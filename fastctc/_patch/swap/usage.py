"""Counts what each swap did, and warns of those that the first training step never ran."""

import inspect
import os
import warnings
import weakref
from collections.abc import Iterable
from types import SimpleNamespace
from typing import Any

import torch
from torch import Tensor, nn
from torch.compiler import is_dynamo_compiling

import fastctc
from fastctc._core.watching import while_compiling

# What a head reports until its first loss, which may be computed anywhere.
NO_LOSS = "its logits did not reach cross_entropy, or log_softmax and ctc_loss"
NO_LABELS = "it was called without labels"  # and a model, until the same

# Kept apart from the modules, so that their pickles and copies have none of it.
_usages: weakref.WeakKeyDictionary[nn.Module, Any] = weakref.WeakKeyDictionary()
_reviews: weakref.WeakKeyDictionary[nn.Module, "Review"] = weakref.WeakKeyDictionary()
# Counting in compiled code would compile it again for each count. So for each kind of swap, this
# has only why it declined when it was compiled, or None if it has been compiled with its op.
_compiled: dict[str, str | None] = {}
# Compiled code can name a module only by its id.
_by_id: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
_LIBRARIES = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(fastctc.__file__) + os.sep,
)


def users_line() -> str:
    """To end a reason with: the innermost line that is neither torch's nor ours, if any."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_LIBRARIES):
        frame = frame.f_back
    return "" if frame is None else f", at {frame.f_code.co_filename}:{frame.f_lineno}"


def usage(module: nn.Module) -> Any:
    """Its entry in `PatchReport.calls`."""
    if (found := _usages.get(module)) is None:
        found = _usages.setdefault(module, SimpleNamespace(ran=0, declined=None))
        _by_id[id(module)] = module
    return found


def count_with(used: Any, successor: nn.Module) -> Any:
    """A module that `patch` has not seen counts toward the one whose place it has taken."""
    _by_id[id(successor)] = successor
    return _usages.setdefault(successor, used)


@while_compiling
def _note_compiled(what: str, reason: str | None) -> None:
    _compiled[what] = _compiled.get(what, reason) and reason


@while_compiling
def note_in_graph(module_id: int, reason: str | None) -> None:
    """Puts what is being compiled in one module's own record. Taking a module's id ties the graph
    to that module, so this is not for layers that repeat, and would share one graph."""
    if (module := _by_id.get(module_id)) is not None:
        usage(module).declined = reason


def note(module: Any, reason: str | None) -> bool:
    """Notes that a swap's op runs, or the reason that it declines. Returns whether it runs."""
    if is_dynamo_compiling():
        _note_compiled(module.what, reason)
    elif reason is None:
        usage(module).ran += 1
    else:
        usage(module).declined = reason
    return reason is None


class Review:
    """Waits for the first gradient to reach the model. Its forward pass is over by then."""

    def __init__(self, model: nn.Module, swapped: dict[str, Any]) -> None:
        self._entries = [(name, module.what, usage(module)) for name, module in swapped.items()]
        self._handles: list[Any] = []
        for module in swapped.values():
            if earlier := _reviews.get(module):
                earlier.end()
            _reviews[module] = self
        trained = [p for p in model.parameters() if p.requires_grad and type(p) is nn.Parameter]
        self.wait_for(trained[:1] + trained[-1:])

    def wait_for(self, tensors: Iterable[Tensor]) -> None:
        @torch.utils.hooks.unserializable_hook
        def hook(grad: Any) -> None:
            if not is_dynamo_compiling():
                self._warn()

        self._handles += [x.register_hook(hook) for x in tensors if self._entries]

    def end(self) -> None:
        self._entries = []
        while self._handles:
            self._handles.pop().remove()

    def _warn(self) -> None:
        entries = self._entries
        self.end()
        ran = {what for _, what, used in entries if used.ran}
        lines = []
        for name, what, used in entries:
            # One that was not called while its like was may be in a layer that is dropped at times.
            uncalled = None if what in ran else _compiled.get(what, "it was not called")
            if not used.ran and (reason := used.declined or uncalled):
                lines.append(f"  {name or '(the model)'}: {reason}")
        if lines:
            more = [f"  and {len(lines) - 5} more, in the report's `calls`"] * (len(lines) > 5)
            title = "fastctc's ops did not run in these modules in the first training step:"
            warnings.warn("\n".join([title, *lines[:5], *more]), stacklevel=1)


def review_after(module: nn.Module, result: object) -> None:
    """Adapters and FSDP freeze or replace the parameters that a review began with."""
    if is_dynamo_compiling() or not (review := _reviews.get(module)):
        return
    if type(result) is Tensor and result.requires_grad:
        review.wait_for([result])


def end_review(module: nn.Module) -> None:
    if review := _reviews.pop(module, None):
        review.end()
