"""A call of an output layer that has been put off."""

import threading
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import internals, watching
from fastctc._core.checks import product_dtype

STALE = (
    "these logits were never computed, and the head's weight has changed since: use them before "
    "that, or call the model in eval mode"
)


def some_of(weight: Tensor) -> Tensor:
    """Enough to see an optimiser's step."""
    return weight[:: len(weight) // 16 + 1]


def linear_in(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with internals.no_autocast(x):
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


class _Values(torch.autograd.Function):
    """A copy's values, with the original's place in the graph."""

    @staticmethod
    def forward(ctx: Any, original: Tensor, copy: list[Tensor]) -> Tensor:
        return copy[0].detach()

    @staticmethod
    def backward(ctx: Any, grad: Tensor) -> tuple[Tensor, None]:
        return grad, None


class Kept:
    """A tensor's values as they are now, for a use that may come after they have changed."""

    def __init__(self, original: Tensor, copy: bool) -> None:
        self.original, self._values, self.copied = original, original.detach(), False
        self._vouched = copy  # a later copy may have come too late
        if copy:
            self.copy()
        else:  # fused optimisers do not change the version
            self._version, self._sample = (
                watching.version(original),
                some_of(original.detach()).clone(),
            )

    def copy(self) -> None:
        if not self.copied:
            self._values, self.copied = self._values.clone(), True

    def values(self, check: bool) -> Tensor:
        """To `check` them makes the host wait for a GPU."""
        same = self.copied or watching.version(self.original) == self._version
        if same and check and not self._vouched:
            same = torch.allclose(self._sample, some_of(self._values), 0, 0, equal_nan=True)
        if not same:
            raise RuntimeError(STALE)
        return self._values

    def with_gradient(self) -> Tensor:
        values = self.values(False)
        return _Values.apply(self.original, [values]) if self.copied else self.original


_living: weakref.WeakSet["Projection"] = weakref.WeakSet()
_living_lock = threading.Lock()


class Projection:
    """`F.linear(x, weight, bias)`, as it would have run when this was made."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, borrowed: bool) -> None:
        """The memory of a `borrowed` weight may be freed at any time."""
        self.x = x.clone(memory_format=torch.contiguous_format)  # the model may reuse its own
        self.weight, self.bias = Kept(weight, borrowed), None if bias is None else Kept(bias, True)
        self.dtype = product_dtype("input", x)
        self.autocast = torch.is_autocast_enabled(x.device.type)
        self.with_grad = torch.is_grad_enabled()
        self.hooks = watching.saved_tensor_hooks()
        self.logits: Tensor | None = None
        self.usages: list[Any] = []  # of the head, and of the models that it belongs to
        self.accounted = False  # whether those say already what became of it
        self.fused = False
        self.between_graphs = False  # whether torch.compile has stopped for it
        self.watched = False  # whether somebody wants the gradient by the logits
        self.late = False  # whether its backward pass has come
        # All that has been derived from it, and the tensors of those that a user may have.
        self.values: weakref.WeakSet[Any] = weakref.WeakSet()
        self.held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        with _living_lock:
            _living.add(self)

    def decline(self, reason: str) -> None:
        if self.usages and not self.accounted:
            self.usages[0].declined, self.accounted = reason, True

    def form(self) -> Tensor:
        if self.logits is None:
            x, bias = self.x.detach(), None if self.bias is None else self.bias.values(True)
            self.logits = linear_in(self.dtype, x, self.weight.values(True), bias)
        return self.logits

    def finish(self) -> None:
        """Keeping a part of the logits must not take more memory than its values do."""
        self.late, held = True, list(self.held.values())
        if self.logits is None and any(x.nbytes <= self.weight.original.nbytes for x in held):
            with torch.no_grad():
                for x in held:
                    torch.ops.aten.alias(x)


def _before_update(weight: Tensor | None) -> None:
    """An optimiser may step next, so whoever still has logits of this weight gets a copy of it."""
    with _living_lock:
        waiting = [p for p in _living if p.logits is None and p.held]
    for projection in waiting:
        if watching.base_of(projection.weight.original) is weight:
            projection.weight.copy()


class Deferred(torch.autograd.Function):
    """Gives logits that have no values yet the history of a Linear's, which needs none."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, make: Any, x: Any, weight: Any, bias: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.projection, ctx.dtype = weakref.ref(projection), projection.dtype
        ctx.weight = weakref.ref(watching.base_of(weight))
        _, _, of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return make(projection)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        _, _, of_x, of_weight, of_bias = ctx.needs_input_grad
        if projection := ctx.projection():
            projection.finish()
        if of_weight:
            _before_update(ctx.weight())
        if grad is None:  # a fused loss has gone round
            return (None,) * 5
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        with internals.no_autocast(grad):
            x_grad = grad @ weight.to(ctx.dtype) if of_x else None
            weight_grad = rows.t() @ x.reshape(-1, x.shape[-1]).to(ctx.dtype) if of_weight else None
            return None, None, x_grad, weight_grad, rows.sum(0) if of_bias else None
