"""Counts how often each swap has run its op, and keeps why it last declined."""

import inspect
import os
import weakref
from types import SimpleNamespace
from typing import Any, Protocol

import torch
from torch import nn
from torch.compiler import is_dynamo_compiling

import fastctc
from fastctc._torch.compiler import while_compiling

# What a head reports until its first loss, which may be computed anywhere.
NO_LOSS = "its logits did not reach cross_entropy, or log_softmax and ctc_loss"
# What a joiner does.
NO_TRANSDUCER_LOSS = "its logits did not reach rnnt_loss, or a loss that patch has swapped"
# What a model reports until then.
NO_LABELS = "it was called without labels"


class Usage(Protocol):
    """An entry of `PatchReport.calls`."""

    ran: int
    declined: str | None


def new_usage() -> Usage:
    """It is a plain namespace, so that a pickled report names no private class."""
    return SimpleNamespace(ran=0, declined=None)


# These are kept apart from the modules, so that their pickles and copies have none of it.
_usages: weakref.WeakKeyDictionary[nn.Module, Usage] = weakref.WeakKeyDictionary()
# Compiled code can name a module only by its id.
_modules_by_id: weakref.WeakValueDictionary[int, nn.Module] = weakref.WeakValueDictionary()
# Counting in compiled code would compile it again for each count. So for each swap's description,
# this has only why it declined when it was compiled, or None once it has been compiled with its op.
compiled_reasons: dict[str, str | None] = {}

_NOT_THE_USERS = (
    os.path.dirname(torch.__file__) + os.sep,
    os.path.dirname(fastctc.__file__) + os.sep,
)


def usage_of(module: nn.Module) -> Usage:
    usage = _usages.get(module)
    if usage is None:
        usage = count_with(new_usage(), module)
    return usage


def count_with(usage: Usage, module: nn.Module) -> Usage:
    """Lets a module that has no record yet share that of the one whose place it has taken."""
    _modules_by_id[id(module)] = module
    return _usages.setdefault(module, usage)


def description_of(module: nn.Module) -> str:
    swap: Any = module._fastctc_swap
    description: str = swap.description
    return description


def note(module: nn.Module, reason: str | None) -> None:
    """Notes why a swapped module declines a call. Without a reason, its op runs."""
    if is_dynamo_compiling():
        note_compiled(description_of(module), reason)
    elif reason is None:
        usage_of(module).ran += 1
    else:
        usage_of(module).declined = reason


@while_compiling
def note_compiled(description: str, reason: str | None) -> None:
    has_run = description in compiled_reasons and compiled_reasons[description] is None
    if not has_run:
        compiled_reasons[description] = reason


@while_compiling
def note_in_graph(module_id: int, reason: str | None) -> None:
    """Puts what is being compiled in one module's own record. Taking a module's id ties the graph
    to that module, so this is not for layers that repeat, which would otherwise share one graph."""
    module = _modules_by_id.get(module_id)
    if module is not None:
        usage_of(module).declined = reason


def users_line() -> str:
    """Text to end a reason with: the innermost line that is neither torch's nor ours, if any."""
    frame = inspect.currentframe()
    while frame is not None and frame.f_code.co_filename.startswith(_NOT_THE_USERS):
        frame = frame.f_back
    if frame is None:
        return ""
    return f", at {frame.f_code.co_filename}:{frame.f_lineno}"
