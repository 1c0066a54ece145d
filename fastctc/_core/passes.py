"""An op's forward and backward passes, as an `autograd.Function` runs them."""

from collections.abc import Callable
from typing import Any, TypeAlias

import torch
from torch import Tensor

from fastctc._core.op import AutogradOp, Needs, Tensors
from fastctc._core.refusals import refuse_second_derivative
from fastctc._core.registered import Registered
from fastctc._torch.autograd import use_bare_backward
from fastctc._torch.private import save_for_backward
from fastctc._torch.watchers import is_plain
from fastctc.backends.base import Backend

# The name of the backend that was asked for, the backend that runs, the inputs and the options.
# Without a backend, the passes go through `torch.ops`, where whoever is watching can see them.
PlannedCall: TypeAlias = tuple[str, Backend | None, Any, Any]


class _UntracedMeta(type(torch.autograd.Function)):  # type: ignore[misc]
    """Dynamo goes past the `apply` of a class whose type is exactly FunctionMeta, in a way that
    loses gradients under strict export, and tangents. With this one it calls `apply`."""


def function_class(
    name: str, forward: Callable[..., Any], backward: Callable[..., Any], **members: object
) -> type[torch.autograd.Function]:
    members["forward"] = staticmethod(forward)
    members["backward"] = staticmethod(backward)
    members["__module__"] = "fastctc.autograd"
    made: Any = _UntracedMeta(name, (torch.autograd.Function,), members)
    return made  # type: ignore[no-any-return]


class Passes:
    """What all of an op's Functions share. `ctx` is autograd's context of the call."""

    def __init__(self, op: AutogradOp[Any, Any, Any], registered: Registered) -> None:
        self.op = op
        self._registered = registered
        self._has_one_result = op.results + op.constants == 1

    def forward(self, ctx: Any, call: PlannedCall, needs: Needs) -> Tensor | Tensors | None:
        op = self.op
        requested, backend, inputs, options = call
        if backend is None:
            results, saved = self._registered.forward(requested, inputs, options, needs)
        else:
            results, saved = op.forward(backend, inputs, options, needs)
            if not self._has_one_result:
                ctx.set_materialize_grads(False)  # a result that is not used then costs nothing
        ctx.call = requested, backend, options, needs
        save_for_backward(ctx, saved)
        if op.constants:
            ctx.mark_non_differentiable(*results[op.results :])
        return results[0] if self._has_one_result else tuple(results)

    def backward(self, ctx: Any, upstream: tuple[Any, ...]) -> Tensors:
        """A gradient or None for each of the op's differentiable arguments."""
        op = self.op
        upstream = upstream[: op.results]
        is_unused = upstream[0] is None and all(gradient is None for gradient in upstream)
        if torch.is_grad_enabled() and not is_unused:
            refuse_second_derivative(op.name)  # `once_differentiable` would not raise for a loss
        requested, backend, options, needs = ctx.call
        saved = ctx.saved_tensors
        if is_unused or True not in needs:
            return (None,) * len(op.differentiable)
        if backend is None or not is_plain(upstream, saved):
            return self._registered.backward(requested, saved, options, needs, upstream)
        named = tuple.__new__(op.saved_type, saved)  # `_make` takes twice as long
        return op.backward(backend, named, options, needs, upstream, True)

    def direct_function(self) -> type[torch.autograd.Function]:
        """The Function of eager calls. It takes a `PlannedCall`, and then the differentiable
        tensors again, which is how autograd learns of them."""

        def forward(ctx: Any, call: PlannedCall, *tensors: Tensor | None) -> object:
            return self.forward(ctx, call, ctx.needs_input_grad[1:])

        def backward(ctx: Any, *upstream: Tensor | None) -> Tensors:
            return None, *self.backward(ctx, upstream)

        function = function_class(self.op.function_name, forward, backward)
        use_bare_backward(function)
        return function
