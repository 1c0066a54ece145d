"""The `autograd.Function`s that take the arguments of an op's public function, by position."""

import inspect
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._core.passes import Passes, function_class
from fastctc._torch.autograd import bare_apply
from fastctc._torch.compiler import hidden_from_jit
from fastctc._torch.watchers import is_plain
from fastctc.backends import requested_backend, resolve


def public_function(passes: Passes) -> type[torch.autograd.Function]:
    """The op's class in `fastctc.autograd`. Its `apply` calls the public function, as a trace does
    when it is run. Only users' subclasses, and torch.jit.trace while it records, come to its
    `forward` and `backward`."""
    op = passes.op
    names = list(op.signature.parameters)

    def apply(cls: type[torch.autograd.Function], *arguments: object) -> object:
        if cls is public:
            return op.function(**dict(zip(names[: len(arguments)], arguments, strict=True)))
        if op.constants:  # forward does not give its results in the function's order
            raise TypeError(f"{op.function_name} cannot be subclassed: call its apply instead")
        return bare_apply(cls)(*arguments)

    public: type[torch.autograd.Function] = function_class(
        op.function_name,
        _checking_forward(passes),
        _backward_by_position(passes),
        apply=classmethod(apply),
        __doc__=f"`fastctc.{op.name}`, whose arguments `apply` takes positionally.",
    )
    return public


def traced_function(passes: Passes) -> type[torch.autograd.Function]:
    """What torch.jit.trace records for an op with constants. A trace calls `apply` again and needs
    the results in forward's order, which the public function does not keep."""
    forward = _checking_forward(passes)
    return function_class(passes.op.function_name, forward, _backward_by_position(passes))


def _checking_forward(passes: Passes) -> Callable[..., Any]:
    op = passes.op
    names = list(op.signature.parameters)
    check = inspect.unwrap(op.function)

    @hidden_from_jit
    def forward(ctx: Any, *arguments: Any) -> object:
        ctx.names = names[: len(arguments)]
        requested = requested_backend()
        routes, inputs, options = check(**dict(zip(ctx.names, arguments, strict=True)))
        if routes.op is not op:
            raise ValueError(f"{routes.op.chosen_by} is not for subclasses of {op.function_name}")
        backend = None
        if is_plain(arguments):
            backend = resolve(op.name, requested, arguments[0])
        needs_by_name = dict(zip(ctx.names, ctx.needs_input_grad, strict=True))
        needs = [needs_by_name.get(name, False) for name in op.differentiable]
        return passes.forward(ctx, (requested, backend, inputs, options), needs)

    vars(forward)["__signature__"] = _with_context(op.signature)
    return forward


def _backward_by_position(passes: Passes) -> Callable[..., Tensors]:
    def backward(ctx: Any, *upstream: Tensor | None) -> Tensors:
        gradients = passes.backward(ctx, upstream)
        by_name = dict(zip(passes.op.differentiable, gradients, strict=True))
        return tuple(by_name.get(name) for name in ctx.names)

    return backward


def _with_context(signature: inspect.Signature) -> inspect.Signature:
    """`ctx`, and then all of the parameters as positional ones."""
    positional = inspect.Parameter.POSITIONAL_OR_KEYWORD
    parameters = [parameter.replace(kind=positional) for parameter in signature.parameters.values()]
    return inspect.Signature([inspect.Parameter("ctx", positional), *parameters])
