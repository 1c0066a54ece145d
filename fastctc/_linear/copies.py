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

from fastctc._torch import private
from fastctc._torch.autocast import keep_through_autocast
from fastctc._torch.autograd import keep_through_backward
from fastctc._torch.devices import is_capturing
from fastctc._torch.private import backward_number, current_stream


class Copies:
    def __init__(self) -> None:
        self._made: dict[Hashable, tuple[Tensor, Tensor]] = {}

    def get(self, weight: Tensor, kind: Hashable, make: Callable[[], Tensor]) -> Tensor:
        if type(weight) is not nn.Parameter:  # any other tensor may be a new one in each call
            return make()
        if not private.version:  # a change in place would go unnoticed
            return make()
        stream = current_stream(weight.get_device())
        key = (id(weight), private.version(weight), weight.data_ptr(), kind, stream)
        made = self._made.get(key)
        if made is None:
            made = weight, make()  # while the weight is held, its id stays its own
            self._made[key] = made
        _, copy = made
        return copy

    def clear(self) -> None:
        self._made.clear()


# By a backward pass's number, and by the thread of an autocast region.
_of_passes: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()
_of_regions: weakref.WeakValueDictionary[int, Copies] = weakref.WeakValueDictionary()


def current(device: torch.device, may_start: bool) -> Copies | None:
    """The copies of the running backward pass or autocast region. If it has none yet, they are
    started only if `may_start`."""
    if not (may_start or _of_passes or _of_regions):
        return None
    if device.type != "cuda" or is_capturing(device):  # a replay has to make its own
        return None
    number = backward_number()
    if number >= 0:
        return _of_backward_pass(number, may_start)
    if torch.is_autocast_enabled("cuda") and torch.is_autocast_cache_enabled():
        return _of_autocast_region(may_start)
    return None


def end_autocast_regions(*unused: object) -> None:
    if _of_regions:
        for copies in list(_of_regions.values()):
            copies.clear()


def _of_backward_pass(number: int, may_start: bool) -> Copies | None:
    copies = _of_passes.get(number)
    if copies is None and may_start:
        copies = _of_passes.setdefault(number, Copies())
        keep_through_backward(copies)
    return copies


def _of_autocast_region(may_start: bool) -> Copies | None:
    thread = threading.get_ident()
    copies = _of_regions.get(thread)
    if copies is None and may_start:
        copies = Copies()
        keep_through_autocast(copies)
        _of_regions[thread] = copies
        hook = register_optimizer_step_post_hook(end_autocast_regions)
        weakref.finalize(copies, hook.remove)
    return copies
