"""An op in `torch.ops.fastctc`, for calls that are traced, transformed or watched by a mode.

Graphs hold `NAME`, which asks what needs a gradient only when it runs or is compiled: an exported
program is trained later than it is traced. It is made of `_NAME_forward`, whose autograd formula is
`_NAME_backward`. Both are opaque, and trust the shapes that the op has checked.
"""

import functools
from collections.abc import Sequence
from typing import TYPE_CHECKING, Any, NoReturn

import torch
from torch import Tensor

from fastctc._core import internals
from fastctc._core.schema import fields, leaves, pack, rebuild, unpack
from fastctc._core.transforms import Transformed, refuse_forward_mode
from fastctc.backends import resolve
from fastctc.backends.base import SHAPES_ONLY

if TYPE_CHECKING:
    from fastctc._core.op import Op

_library = torch.library.Library("fastctc", "DEF")
_TAGS = (torch.Tag.needs_exact_strides, torch.Tag.pt2_compliant_tag)
_FLOPS: dict[Any, Any] = {}


def refuse_second_derivative(name: str, *_: Any) -> NoReturn:
    raise RuntimeError(
        f"fastctc.{name} has no second derivative: run backward without create_graph=True, and do "
        "not differentiate its gradient"
    )


# As an op, it raises when a compiled backward pass runs, and not when that is compiled.
_library.define("_refuse(str name, Tensor like, Tensor upstream) -> Tensor", tags=_TAGS)
_library.impl("_refuse", refuse_second_derivative, "CompositeExplicitAutograd")
torch.library.register_fake("fastctc::_refuse", lambda _, x, __: torch.empty_like(x), lib=_library)


def _signature(arguments: Sequence[tuple[str, str]], results: int) -> str:
    listed = ", ".join(f"{kind} {name}" for kind, name in arguments)
    return f"(str backend, {listed}) -> ({', '.join(['Tensor'] * results)})"


def _as_tuple(results: Any) -> Any:
    return (results,) if isinstance(results, Tensor) else results


def _refuse_tangents(name: str, arguments: Sequence[Any]) -> None:
    if any(isinstance(x, Tensor) and internals.has_tangent(x) for x in arguments):
        refuse_forward_mode(name)


def _define(name: str, signature: str, run: Any, derivative: Any, setup: Any = None) -> Any:
    """`run` takes what it is to give, "values", "shapes" or "flops", and then the arguments.

    A CUDA graph cannot hold a call that reads tensors on the host, but Inductor judges a node by
    its results' device and its tags. So such a call goes to an overload with that tag.
    """

    def kernel(wanted: str, *arguments: Any) -> Any:
        _refuse_tangents(name[1:].rpartition("_")[0], arguments)  # torch would drop them
        # A head would keep its copy of a Parameter for the next head. Inductor's CUDA graphs own
        # the memory that is allocated here, and refuse to let any of it outlive them.
        plain = (x.detach() if type(x) is torch.nn.Parameter else x for x in arguments)
        results = run(wanted, *plain)
        return results[0] if len(results) == 1 else results

    for overload, more in ((name, ()), (f"{name}.from_host", (torch.Tag.cudagraph_unsafe,))):
        _library.define(overload + signature, tags=_TAGS + more)
        _library.impl(overload, functools.partial(kernel, "values"), "CompositeExplicitAutograd")
        full = f"fastctc::{overload}"
        torch.library.register_fake(full, functools.partial(kernel, "shapes"), lib=_library)
        torch.library.register_autograd(full, derivative, setup_context=setup, lib=_library)
    packet = getattr(torch.ops.fastctc, name)
    _FLOPS[packet] = lambda *arguments, out_val: run("flops", *arguments)
    internals.teach_flop_counters(_FLOPS)

    def call(*arguments: Any) -> Any:
        if not torch.compiler.is_compiling():
            internals.teach_flop_counters(_FLOPS)
        kinds = [x.device.type for x in arguments if isinstance(x, Tensor)]
        overload = packet.from_host if "cpu" in kinds and "cuda" in kinds else packet.default
        return _as_tuple(overload(*arguments))

    return call


def _for_counting(
    name: str, wanted: str, requested: str, flat: Sequence[Any]
) -> tuple[Any, Sequence[Any]]:
    """A backend and arguments on which an op can run. Without values, every row counts."""
    if wanted != "flops":
        return None, flat
    tensors = [x for x in flat if isinstance(x, Tensor)]
    if type(tensors[0]) in (Tensor, torch.nn.Parameter) and not tensors[0].is_meta:
        return resolve(name, requested, tensors[0]), flat
    empty = functools.partial(torch.empty_like, device="meta")
    return SHAPES_ONLY, [empty(x) if torch.is_tensor(x) else x for x in flat]


class Registered:
    """`flat` is always the leaves of the op's inputs and then of its options."""

    def __init__(self, op: "Op") -> None:
        self.op, self.count = op, len(op.differentiable)
        self._public_name = op.check.__name__
        inputs, options, saved = (list(fields(kind)) for kind in op.types)
        self.names = [name for _, name in inputs]
        needs = ("bool[]", "needs")
        upstream = [("Tensor?", f"upstream{i}") for i in range(op.results)]
        formula = self._derivative, self._setup_context
        signature = _signature([needs, *inputs, *options], op.outputs + len(saved))
        self._forward = _define(f"_{op.name}_forward", signature, self._run_forward, *formula)
        signature = _signature([needs, *upstream, *saved, *options], self.count)
        refuse = functools.partial(refuse_second_derivative, op.name)
        self._backward = _define(f"_{op.name}_backward", signature, self._run_backward, refuse)

        _library.define(op.name + _signature([*inputs, *options], op.outputs), tags=_TAGS)
        _library.impl(op.name, self._composite, "CompositeImplicitAutograd")
        self.whole = getattr(torch.ops.fastctc, op.name).default
        decomposed = getattr(torch.ops.fastctc, f"_{op.name}_forward")
        # This key comes before torch.func's own, so a Function can be applied as in a user's code.
        for overload in (self.whole, decomposed.default, decomposed.from_host):
            transformed = functools.partial(self._transformed, overload)
            _library.impl(overload, transformed, "FuncTorchDynamicLayerFrontMode")

    def call(self, backend: str, inputs: Any, options: Any) -> list[Any]:
        tensors = leaves(inputs)
        if torch.compiler.is_exporting():
            for x in filter(torch.is_tensor, tensors[self.count :]):
                internals.pin_dtype(x)
        found = unpack(_as_tuple(self.whole(backend, *tensors, *leaves(options))))
        return found[: self.op.results] + [x.detach() for x in found[self.op.results :]]

    def forward(self, backend: str, inputs: Any, options: Any, needs: Any) -> tuple[Any, Any]:
        flat = leaves((inputs, options))
        found = unpack(self._forward(backend, needs, *flat), flat)
        return found[: self.op.outputs], found[self.op.outputs :]

    def backward(self, backend: str, saved: Any, options: Any, needs: Any, upstream: Any) -> Any:
        return unpack(self._backward(backend, needs, *upstream, *saved, *leaves(options)))

    def _composite(self, backend: str, *flat: Any) -> Any:
        _refuse_tangents(self.op.name, flat)
        recording = torch.is_grad_enabled()
        needs = [recording and x is not None and x.requires_grad for x in flat[: self.count]]
        results = self._forward(backend, needs, *flat)
        return results[0] if self.op.outputs == 1 else results[: self.op.outputs]

    def _transformed(self, overload: Any, *arguments: Any) -> Any:
        start = 1 if overload is self.whole else 2  # after the backend, and any needs
        backend, flat = arguments[0], arguments[start:]
        tensors, options = flat[: len(self.names)], flat[len(self.names) :]

        def run(*tensors: Any) -> Any:
            return _as_tuple(overload(*arguments[:start], *tensors, *options))

        def derive(asked: Sequence[bool], tensors: Any, upstream: Any) -> Any:
            needs, upstream = self._needs(asked), upstream[: self.op.results]
            return self._afresh(backend, needs, (*tensors, *options), upstream)

        results = Transformed.apply(self.op.name, run, derive, *tensors)
        return results[0] if len(results) == 1 else results

    def _needs(self, asked: Sequence[bool]) -> list[bool]:
        for name, wanted in list(zip(self.names, asked, strict=False))[self.count :]:
            if wanted:
                raise ValueError(f"{name} requires grad, but it gets no gradient: detach it")
        return list(asked[: self.count])

    def _afresh(self, backend: str, needs: list[bool], flat: Any, upstream: Any) -> Any:
        """Packed gradients, from a forward pass that is run again to save what they need."""
        with torch.no_grad():
            saved = unpack(self._forward(backend, needs, *flat), flat)[self.op.outputs :]
            return self._backward(backend, needs, *upstream, *saved, *flat[len(self.names) :])

    def _setup_context(self, ctx: Any, inputs: Any, output: Any) -> None:
        backend, prepared, *flat = inputs
        tensors, saved = flat[: len(self.names)], output[self.op.outputs :]
        needs = self._needs([x is not None and x.requires_grad for x in tensors])
        # They differ where a program was decomposed, which fixes `prepared`, and is then trained.
        ctx.call = backend, needs, needs == list(prepared), flat[len(self.names) :]
        ctx.save_for_backward(*unpack(saved, flat) if needs == list(prepared) else tensors)
        # `saved` stay differentiable, so that a traced backward pass refuses a second derivative.
        ctx.set_materialize_grads(False)

    def _derivative(self, ctx: Any, *upstream: Any) -> tuple[Any, ...]:
        if torch.is_grad_enabled():
            refuse_second_derivative(self.op.name)
        (backend, needs, prepared, options), upstream = ctx.call, upstream[: self.op.results]
        if all(x is None for x in upstream):
            grads = []
        elif prepared:
            grads = unpack(self._backward(backend, needs, *upstream, *ctx.saved_tensors, *options))
        else:
            grads = unpack(self._afresh(backend, needs, (*ctx.saved_tensors, *options), upstream))
        return (None, None, *grads, *[None] * (len(ctx.needs_input_grad) - 2 - len(grads)))

    def _run_forward(self, wanted: str, requested: str, needs: Any, *flat: Any) -> Any:
        op, x = self.op, flat[0]
        backend, given = _for_counting(self._public_name, wanted, requested, flat)
        rest = iter(given)
        inputs, options = rebuild(op.types[0], rest), rebuild(op.types[1], rest)
        if wanted == "flops":
            return op.flops(backend, inputs, options, needs, None)
        if wanted == "values":
            backend = resolve(self._public_name, requested, x)
            results, saved = op.forward(backend, inputs, options, needs)
        else:
            # Any meta tensor sends a call here, whose unfilled results real input must not get.
            for name, other in zip(self.names, flat, strict=False):
                if other is not None and other.device.type == "meta" != x.device.type:
                    raise ValueError(f"{name} is on the meta device, but {self.names[0]} is not")
            results, saved = op.forward_shapes(inputs, options, needs)
        return pack((*results, *saved), flat, x)

    def _run_backward(self, wanted: str, requested: str, needs: Any, *flat: Any) -> Any:
        op, like = self.op, next(x for x in flat if x is not None)
        backend, given = _for_counting(self._public_name, wanted, requested, flat)
        upstream, rest = given[: op.results], iter(given[op.results :])
        saved, options = rebuild(op.types[2], rest), rebuild(op.types[1], rest)
        if wanted == "flops":
            return op.flops(backend, saved, options, needs, upstream)
        if wanted == "values":
            backend = resolve(self._public_name, requested, like)
            grads = op.backward(backend, saved, options, needs, upstream, False)
        else:
            grads = op.backward_shapes(saved, options, needs, upstream)
        return pack(grads, (), like)
