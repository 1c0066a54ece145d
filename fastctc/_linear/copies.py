"""Cast and padded copies of weights, shared by the heads of one training step on a GPU.

A fused optimiser changes a weight without raising its version, so a copy cannot be checked. Instead
it lives only where the weight stands still: within one backward pass, or within one autocast
region, as torch's own copies do. A head's backward pass or an optimiser's step drops a region's.
"""

import threading
import weakref
from collections.abc import Callable, Hashable

import torch
from torch import Tensor, nn
from torch.optim.optimizer import register_optimizer_step_post_hook

from fastctc._core import internals
from fastctc._torch import private
from fastctc._torch.devices import is_capturing


class Copies:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def get(self, weight: Tensor, kind: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if type(weight) is not nn.Parameter:  # any other tensor may be a new one in each call
            return make()
        if not private.version:  # a change in place would go unnoticed
            return make()
        stream = internals.current_stream(weight.get_device())
        key = (id(weight), private.version(weight), weight.data_ptr(), kind, stream)
        if (made := self._made.get(key)) is None:
            made = self._made[key] = weight, make()  # with the weight, its id stays its own
        return made[1]


# By a backward pass's number, and by the thread of an autocast region.
_of_passes: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()
_of_regions: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()


def current(device: torch.device, start: bool) -> Copies | None:
    """Those of the running backward pass or autocast region, if there are any or it may `start`."""
    if not (start or _of_passes or _of_regions):
        return None
    if device.type != "cuda" or is_capturing(device):  # a replay has to make its own
        return None
    if (number := internals.backward_number()) >= 0:
        if (copies := _of_passes.get(number)) is None and start:
            internals.keep_through_backward(copies := _of_passes.setdefault(number, Copies()))
        return copies
    if not (torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled()):
        return None
    if start and threading.get_ident() not in _of_regions:
        internals.keep_through_autocast(copies := Copies())
        _of_regions[threading.get_ident()] = copies
        weakref.finalize(copies, register_optimizer_step_post_hook(end_autocast_regions).remove)
    return _of_regions.get(threading.get_ident())


def end_autocast_regions(*_: object) -> None:
    for copies in list(_of_regions.values()) if _of_regions else ():
        copies._made.clear()
