"""A call of an output layer that has been put off."""

import threading
import weakref
from collections.abc import Callable
from dataclasses import dataclass
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import internals, watching
from fastctc._core.checks import product_dtype
from fastctc._patch.logits.kept import Kept, nan_unless
from fastctc._patch.logits.pausing import Pause
from fastctc._patch.swap.usage import users_line


def linear_in(dtype: torch.dtype, x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    with internals.no_autocast(x):
        return F.linear(x.to(dtype), weight.to(dtype), None if bias is None else bias.to(dtype))


@dataclass
class Source:
    """What logits remember of the call that made them, even once they have their values."""

    projection: "weakref.ref[Projection]"  # which a fused loss's history keeps alive
    pause: Pause | None = None  # None for a head that never stops fusing
    had_loss: bool = False  # one that was fused, or would have been but for the pause
    paused: bool = False  # whether it was not

    def note_use(self, use: str) -> None:
        if self.had_loss and self.pause is not None:
            self.pause.note_use(use)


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
        self.node_was_read = False  # whether somebody has had a `grad_fn` of theirs
        self.node: Callable[[], object] = lambda: None  # its own in the graph, held weakly
        self.source = Source(weakref.ref(self))
        self.late = False  # whether its backward pass has come
        # All that has been derived from it, and the tensors of those that a user may have.
        self.values: weakref.WeakSet[Any] = weakref.WeakSet()
        self.held: weakref.WeakValueDictionary[int, Tensor] = weakref.WeakValueDictionary()
        with _living_lock:
            _living.add(self)

    def decline(self, reason: str) -> None:
        if self.usages and not self.accounted:
            self.usages[0].declined = reason + users_line()
            self.accounted = True

    def form(self, wait: bool = True) -> Tensor:
        if self.logits is None:
            x = nan_unless(self.weight.check(wait), self.x.detach())
            bias = None if self.bias is None else self.bias.values
            self.logits = linear_in(self.dtype, x, self.weight.values, bias)
        return self.logits

    def finish(self) -> None:
        """Keeping a part of the logits must not take more memory than its values do."""
        self.late, held = True, list(self.held.values())
        if self.logits is None and any(x.nbytes <= self.weight.original.nbytes for x in held):
            with torch.no_grad():
                self.form(wait=False)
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
    """Gives logits that have no values yet the history of a Linear's, which needs none.

    As Linear does, it takes and saves a transposed view of the weight, which keeps its memory if
    the parameter's `.data` is rebound.
    """

    @staticmethod
    def forward(ctx: Any, projection: Projection, make: Any, x: Any, weight: Any, bias: Any) -> Any:
        ctx.set_materialize_grads(False)
        ctx.source = projection.source
        ctx.dtype = projection.dtype
        projection.node = weakref.ref(ctx)
        ctx.weight = weakref.ref(watching.base_of(weight))
        _, _, of_x, of_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(x if of_weight else None, weight if of_x else None)
        return make(projection)

    @staticmethod
    def backward(ctx: Any, grad: Tensor | None) -> Any:
        _, _, of_x, of_weight, of_bias = ctx.needs_input_grad
        if ctx.source.pause is not None:
            ctx.source.pause.note_backward()
        if projection := ctx.source.projection():
            projection.finish()
        if of_weight:
            _before_update(ctx.weight())
        if grad is None:  # a fused loss has gone round
            return (None,) * 5
        (x, weight), rows = ctx.saved_tensors, grad.reshape(-1, grad.shape[-1])
        with internals.no_autocast(grad):
            x_grad = grad @ weight.to(ctx.dtype).t() if of_x else None
            weight_grad = None
            if of_weight:
                weight_grad = (rows.t() @ x.reshape(-1, x.shape[-1]).to(ctx.dtype)).t()
            return None, None, x_grad, weight_grad, rows.sum(0) if of_bias else None
