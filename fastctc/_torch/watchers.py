"""Who is watching a call: a tracer, a transform, a dispatch mode or a tensor subclass."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor
from torch.autograd import forward_ad
from torch.compiler import is_dynamo_compiling

from fastctc._torch import private, stand_ins
from fastctc._torch.compiler import while_compiling
from fastctc._torch.memory import PLAIN
from fastctc._torch.private import DispatchKey, forward_mode, is_zero_tensor

# `isinstance(value, Tensor)` as one built-in call, with which `filter` runs no Python.
_is_tensor = type(Tensor).__instancecheck__.__get__(Tensor)

# Dispatch modes, torch.func and every tracer switch on one of the keys in WATCHING for the thread.
_KNOWS_KEYS = all((DispatchKey, private.DispatchKeySet, private.included_keys, private.raw_keys))
_switched_on: Callable[[], Any] = private.included_keys if _KNOWS_KEYS else stand_ins.EveryKey
WATCHING: int = -1
if _KNOWS_KEYS:
    _ORDINARY = private.DispatchKeySet(DispatchKey.BackendSelect).add(DispatchKey.ADInplaceOrView)
    WATCHING = ~_ORDINARY.raw_repr()


def is_plain(values: Iterable[Any], saved: Iterable[object] = ()) -> bool:
    """Whether a kernel may take the memory of these tensors as it is, unseen by the dispatcher.
    Those that were `saved` have been plain, but hooks may have put others in their place."""
    if is_dynamo_compiling() or _switched_on().raw_repr() & WATCHING:
        return False
    for tensor in filter(_is_tensor, values):
        if type(tensor) not in PLAIN or tensor.is_meta or tensor.is_neg() or is_zero_tensor(tensor):
            return False
    if forward_mode._current_level >= 0:
        return False
    return not saved or PLAIN.issuperset(map(type, saved))


def is_readable(tensor: Tensor) -> bool:
    """Whether its values exist, and what follows from them will not be taken for a constant."""
    if is_dynamo_compiling() or type(tensor) is not Tensor:
        return False
    is_watched = _switched_on().raw_repr() & WATCHING
    return not (is_watched and (private.is_transforming() or is_making_fx()))


def is_making_fx() -> bool:
    """Whether `make_fx` is recording, as it does for torch.export and AOTAutograd too."""
    if not (_KNOWS_KEYS and private.mode_of and private.PROXY is not None):
        return stand_ins.is_making_fx()
    return bool(_switched_on().has(DispatchKey.PreDispatch) or private.mode_of(private.PROXY))


def is_in_forward_mode() -> bool:
    return bool(forward_mode._current_level >= 0)


def has_tangent(tensor: Tensor) -> bool:
    """A kernel may ask too, for which autograd is switched off. If that cannot be undone, the
    answer is yes throughout forward mode."""
    if not is_in_forward_mode():
        return False
    if not (private.exclude_key and DispatchKey):
        return True
    with (
        private.exclude_key(DispatchKey.AutogradFunctionality, False),
        private.exclude_key(DispatchKey.ADInplaceOrView, False),
    ):
        return forward_ad.unpack_dual(tensor).tangent is not None


def transforming_tool() -> str | None:
    """The tool, other than torch.compile, that is recording or transforming this call."""
    if _is_exporting():
        return "export"
    if private.is_transforming():
        return "torch.func"
    if is_in_forward_mode():
        return "forward-mode AD"
    if is_dynamo_compiling():
        return None
    return "tracing" if is_making_fx() or private.is_jit_tracing() else None


@while_compiling
def _is_exporting() -> bool:
    """If torch 2.11's Dynamo saw this call, it would take it to be true."""
    return torch.compiler.is_exporting()
