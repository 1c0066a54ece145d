"""The weights and biases of logits that have been put off, which may change before their use."""

from typing import Any

import torch
from torch import Tensor

from fastctc._torch import private

STALE = (
    "these logits were never computed, and the head's weight has changed since: use them before "
    "that, or call the model in eval mode"
)
_INTEGERS = {1: torch.int8, 2: torch.int16, 4: torch.int32, 8: torch.int64}


def fingerprint(weight: Tensor) -> Tensor:
    """Two integers for each row. Fused optimisers, and edits of `.data`, leave the version alone.

    A sum of the bits is the same in any order, and changes with any one element. It would miss a
    row that is negated or reordered, which the row's first element shows.
    """
    bits = weight.detach().view(_INTEGERS[weight.itemsize])
    return torch.stack([bits.sum(1, dtype=bits.dtype), bits[:, 0]])


class _Values(torch.autograd.Function):
    """A copy's values, with the original's place in the graph. The list hides it from autograd."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor, None]:
        return upstream, None


def _history(tensor: Tensor) -> tuple[bool, int | None]:
    """What changes when a new use of it would send its gradient elsewhere."""
    return tensor.requires_grad, None if tensor.is_leaf else private.version(tensor)


def nan_unless(is_unchanged: Tensor | None, tensor: Tensor) -> Tensor:
    """For the answer of `Snapshot.check`, where an error would make the host wait for a GPU."""
    return tensor if is_unchanged is None else tensor * torch.where(is_unchanged, 1.0, torch.nan)


class Snapshot:
    """A tensor's values as they are now. Without a `copy`, it can only tell that they are gone."""

    def __init__(self, original: Tensor, copy: bool) -> None:
        self.original = original
        self._history = _history(original)
        self._version = private.version(original)
        self.values = original.detach()  # which keeps its memory if `.data` is rebound
        self._fingerprint = None if copy else fingerprint(original)
        self._copied = False
        if copy:
            self.copy()

    def copy(self) -> None:
        if not self._copied:
            self.values = self.values.clone()
            self._copied = True

    def has_same_history(self) -> bool:
        return _history(self.original) == self._history

    def check(self, wait: bool) -> Tensor | None:
        """Raises if the values have changed. Where the host would have to `wait` for the answer
        and may not, this returns it as a tensor on the device, which is true if they have not."""
        if self._fingerprint is None:
            return None
        if not self._copied and private.version(self.original) != self._version:
            raise RuntimeError(STALE)
        same = (fingerprint(self.values) == self._fingerprint).all()
        if not (wait or same.is_cpu):
            return same
        if not same:
            raise RuntimeError(STALE)
        return None

    def with_gradient(self) -> Tensor:
        """The values, unchecked, with the original's history."""
        if not self._copied and self.original.is_set_to(self.values):
            return self.original
        values: Tensor = _Values.apply(self.original, [self.values])
        return values
