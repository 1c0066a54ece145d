"""The routes that a call can take from an op's public function to its passes."""

from typing import Any, Generic, TypeAlias

import torch
from torch.compiler import is_dynamo_compiling

from fastctc._core.deferred import Deferred
from fastctc._core.op import Arguments, AutogradOp, InputsT, OptionsT, Tensors, add_to_table
from fastctc._core.passes import Passes
from fastctc._core.public_function import public_function, traced_function
from fastctc._core.registered import Registered
from fastctc._torch.autograd import bare_apply
from fastctc._torch.private import is_jit_tracing
from fastctc.backends import current, requested_backend, resolve

# A checked call: the op's routes, its inputs and its options. It is a bare tuple, since a named one
# would add 1% to a tiny call.
Call: TypeAlias = tuple["Routes[Any, Any]", Any, Any]


class Routes(Generic[InputsT, OptionsT]):
    """Making one defines the op in `torch.ops.fastctc`, and its `autograd.Function`s."""

    def __init__(self, op: AutogradOp[InputsT, OptionsT, Any]) -> None:
        self.op = op
        self.registered = Registered(op)
        passes = Passes(op, self.registered)
        self.Function = public_function(passes)
        traced = traced_function(passes) if op.constants else self.Function
        self._apply_traced = bare_apply(traced)
        self._apply_directly = bare_apply(passes.direct_function())
        self._parameters = list(op.signature.parameters)
        self._no_needs = (False,) * len(op.differentiable)
        self._has_one_result = op.results + op.constants == 1

    def call_with(self, inputs: InputsT, options: OptionsT) -> Call:
        """What a function that is marked with `entry` returns."""
        return self, inputs, options

    def run_directly(
        self, inputs: InputsT, options: OptionsT, tensors: Tensors | None = None, shards: str = ""
    ) -> object:
        """The route of ordinary tensors in eager code. It goes straight to the backend, since
        torch's dispatcher would cost as much as a small op.

        The gradients go to `tensors`, which by default are the differentiable inputs. `shards` is
        added to the backend's name, if other ranks have a part of the classes.
        """
        op = self.op
        if tensors is None:
            tensors = op.differentiable_tensors(inputs)
        first: Any = tensors[0]
        requested, backend = current(op.name, first)
        if shards:
            requested += shards
            backend = resolve(op.name, requested, first)
        if torch.is_grad_enabled():
            results = self._apply_directly((requested, backend, inputs, options), *tensors)
            return op.public_results(results, options) if op.constants else results
        results, _ = op.forward(backend, inputs, options, self._no_needs)
        return self._public(results, options)

    def run_watched(
        self, inputs: InputsT, options: OptionsT, args: tuple[Any, ...], kwargs: Arguments
    ) -> object:
        """The routes of a call that a tracer, a transform, a dispatch mode or a tensor subclass has
        to see. `args` and `kwargs` are those of the public function."""
        op = self.op
        if not is_dynamo_compiling() and isinstance(inputs[0], Deferred):
            by_name = dict(zip(self._parameters, args, strict=False), **kwargs)
            del by_name[self._parameters[0]]
            return inputs[0].run_op(op.name, by_name)
        if is_jit_tracing():
            # It records a Function with the caller's arguments, which checks them again.
            bound = op.signature.bind(*args, **kwargs)
            bound.apply_defaults()
            results = self._apply_traced(*bound.arguments.values())
            return op.public_results(results, options) if op.constants else results
        return self.run_registered(inputs, options)

    def run_registered(self, inputs: InputsT, options: OptionsT, shards: str = "") -> object:
        """The route through `torch.ops.fastctc`."""
        results = self.registered.call(requested_backend() + shards, inputs, options)
        return self._public(results, options)

    def _public(self, results: Tensors, options: OptionsT) -> object:
        return results[0] if self._has_one_result else self.op.public_results(results, options)


# Those of the table's autograd ops, by name.
ROUTES: dict[str, Routes[Any, Any]] = {}


def register(op: AutogradOp[InputsT, OptionsT, Any]) -> Routes[InputsT, OptionsT]:
    """Adds the op to the table and to `fastctc.autograd`, and makes its routes."""
    add_to_table(op)
    routes = Routes(op)
    ROUTES[op.name] = routes
    return routes
