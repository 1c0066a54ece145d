"""A call of an output layer that has been put off."""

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
        changed = not self.copied and watching.version(self.original) != self._version
        if check and not (self.copied or changed):  # which makes the host wait for a GPU
            changed = not torch.allclose(self._sample, some_of(self._values), 0, 0, equal_nan=True)
        if changed:
            raise RuntimeError(STALE)
        return self._values

    def with_gradient(self, check: bool) -> Tensor:
        values = self.values(check)
        return _Values.apply(self.original, [values]) if self.copied else self.original


class Projection:
    """`F.linear(x, weight, bias)`, as it would have run when this was made."""

    def __init__(self, x: Tensor, weight: Tensor, bias: Tensor | None, borrowed: bool) -> None:
        """The memory of a `borrowed` weight may be freed at any time."""
        self.x, self._x_version = x, watching.version(x)
        self.weight, self.bias = Kept(weight, borrowed), None if bias is None else Kept(bias, True)
        self.dtype = product_dtype("input", x)
        self.autocast = torch.is_autocast_enabled(x.device.type)
        self.logits: Tensor | None = None
        self.usages: list[Any] = []  # of the head, and of the models that it belongs to
        self.fused = False
        self.watched = False  # whether somebody wants the gradient by the logits
        # All that has been derived from it, and the tensors of those that a user may have.
        self.values: weakref.WeakSet[Any] = weakref.WeakSet()
        self.held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()

    def input(self) -> Tensor:
        if watching.version(self.x) != self._x_version:
            raise RuntimeError(
                "these logits were never computed, and the head's input has changed in place since"
            )
        return self.x

    def form(self) -> Tensor:
        if self.logits is None:
            x, bias = self.input().detach(), None if self.bias is None else self.bias.values(True)
            self.logits = linear_in(self.dtype, x, self.weight.values(True), bias)
        return self.logits

    def before_update(self) -> None:
        """An optimiser may step next. Whoever still has the logits gets the smaller of them and a
        copy of the weight, so that keeping them never takes more memory than it did."""
        if self.logits is None and self.held and not self.weight.copied:
            size = self.x.numel() // self.x.shape[-1] * self.dtype.itemsize
            if size <= self.x.shape[-1] * self.weight.original.itemsize:
                self.form()
            else:
                self.weight.copy()


class Deferred(torch.autograd.Function):
    """Gives logits that have no values yet the history of a Linear's, which needs none."""

    @staticmethod
    def forward(ctx: Any, projection: Projection, make: Any, x: Any, weight: Any, bias: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.projection, ctx.dtype = weakref.ref(projection), projection.dtype
        _, _, of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return make(projection)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        _, _, of_x, of_weight, of_bias = ctx.needs_input_grad
        if of_weight and (projection := ctx.projection()):
            projection.before_update()
        if grad is None:  # a fused loss has gone round
            return (None,) * 5
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        with internals.no_autocast(grad):
            x_grad = grad @ weight.to(ctx.dtype) if of_x else None
            weight_grad = rows.t() @ x.reshape(-1, x.shape[-1]).to(ctx.dtype) if of_weight else None
            return None, None, x_grad, weight_grad, rows.sum(0) if of_bias else None
