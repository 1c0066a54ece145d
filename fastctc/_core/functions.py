"""An op's `torch.autograd.Function`s."""

import inspect
from typing import TYPE_CHECKING, Any

import torch

from fastctc._core import internals
from fastctc._core.registered import refuse_second_derivative
from fastctc._torch.private import save_for_backward
from fastctc.backends import requested_backend, resolve

if TYPE_CHECKING:
    from fastctc._core.op import Op


class _Untraced(type(torch.autograd.Function)):  # type: ignore[misc]
    """Dynamo goes past the `apply` of a class whose type is exactly FunctionMeta, in a way that
    loses gradients under strict export, and tangents. With this one it calls `apply`."""


def functions_of(op: "Op") -> tuple[Any, Any, Any]:
    """The public Function, the one that torch.jit.trace records, and the `apply` of the one that
    eager calls take. That goes straight to the backend, since the dispatcher would cost as much as
    a small op."""
    names, saved_type = list(op.signature.parameters), op.types[2]

    def forward(ctx: Any, call: Any, *_: Any, needs: Any = None) -> Any:
        requested, backend, inputs, options = call
        needs = needs or ctx.needs_input_grad[1:]
        if backend is None:
            results, saved = op.registered.forward(requested, inputs, options, needs)
            saved = tuple(saved)
        else:
            results, saved = op.forward(backend, inputs, options, needs)
            if op.outputs > 1:
                ctx.set_materialize_grads(False)  # a result that is not used then costs nothing
        ctx.call = requested, backend, options, needs
        save_for_backward(ctx, saved)
        if op.constants:
            ctx.mark_non_differentiable(*results[op.results :])
        return results[0] if op.outputs == 1 else tuple(results)

    def backward(ctx: Any, *upstream: Any) -> Any:
        if torch.is_grad_enabled():  # `once_differentiable` would not raise for a loss
            refuse_second_derivative(op.name)
        (requested, backend, options, needs), saved = ctx.call, ctx.saved_tensors
        upstream = upstream[: op.results]
        if (upstream[0] is None and all(x is None for x in upstream)) or True not in needs:
            return (None,) * (1 + op.count)
        if backend is None or not internals.is_plain(upstream, saved):
            return None, *op.registered.backward(requested, saved, options, needs, upstream)
        named = tuple.__new__(saved_type, saved)
        return None, *op.backward(backend, named, options, needs, upstream, True)

    def apply(cls: Any, *arguments: Any) -> Any:
        if cls is not op.Function:
            if op.constants:  # its results are not in the function's order
                raise TypeError(f"{op.function_name} cannot be subclassed: call its apply instead")
            return internals.bare_apply(cls)(*arguments)
        return op.function(**dict(zip(names[: len(arguments)], arguments, strict=True)))

    # torch.jit.trace and subclasses come to these two, past `apply`.
    @internals.hidden_from_jit
    def checking_forward(ctx: Any, *arguments: Any) -> Any:
        ctx.names, requested = names[: len(arguments)], requested_backend()
        given = dict(zip(ctx.names, arguments, strict=True))
        if given.get("return_stats") and not op.constants:
            raise ValueError(f"return_stats is not for subclasses of {op.function_name}")
        inputs, options = op.check(**given)
        asked = dict(zip(ctx.names, ctx.needs_input_grad, strict=True))
        is_plain = internals.is_plain(arguments)
        backend = resolve(op.check.__name__, requested, arguments[0]) if is_plain else None
        needs = [asked.get(name, False) for name in op.differentiable]
        return forward(ctx, (requested, backend, inputs, options), needs=needs)

    def placing_backward(ctx: Any, *upstream: Any) -> Any:
        grads = dict(zip(op.differentiable, backward(ctx, *upstream)[1:], strict=True))
        return tuple(grads.get(name) for name in ctx.names)

    def function(forward: Any, backward: Any, **more: Any) -> Any:
        more.update(forward=staticmethod(forward), backward=staticmethod(backward))
        more.update(__module__="fastctc.autograd")
        return _Untraced(op.function_name, (torch.autograd.Function,), more)

    given = [inspect.Parameter("ctx", inspect.Parameter.POSITIONAL_OR_KEYWORD)]
    given += [p.replace(kind=p.POSITIONAL_OR_KEYWORD) for p in op.signature.parameters.values()]
    vars(checking_forward)["__signature__"] = inspect.Signature(given)
    summary = f"`fastctc.{op.name}`, whose arguments `apply` takes positionally."
    public = function(checking_forward, placing_backward, apply=classmethod(apply), __doc__=summary)
    # A trace calls `apply` again, and needs the results as forward gave them.
    traced = function(checking_forward, placing_backward) if op.constants else public
    eager = internals.with_bare_backward(function(forward, backward))
    return public, traced, internals.bare_apply(eager)
