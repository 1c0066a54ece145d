"""An op in `torch.ops.fastctc`, for calls that are traced, transformed or watched by a mode.

Graphs hold `NAME`, which asks what needs a gradient only when it runs or is compiled: an exported
program is trained later than it is traced. It is made of `_NAME_forward`, whose autograd formula is
`_NAME_backward`. Both are opaque, and trust the shapes that the op has checked.

Throughout, `backend` is the name that was asked for, and `flat` is the leaves of the op's inputs
followed by those of its options.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._core import schema
from fastctc._core.flat_passes import FlatBackward, FlatForward
from fastctc._core.library import LIBRARY, OVERLOAD, TAGS, OpaqueOp, as_tuple, bare_if_single
from fastctc._core.op import AutogradOp, Needs, Tensors
from fastctc._core.refusals import refuse_second_derivative, refuse_tangents
from fastctc._core.transforms import Transformed
from fastctc._torch.compiler import pin_dtype


class _ForwardCall(NamedTuple):
    """What the autograd formula remembers of a call of `_NAME_forward`."""

    backend: str
    needs: list[bool]
    options: Sequence[object]
    # False where a program was decomposed, which fixes what forward prepares for, and is then
    # trained. The inputs are saved instead, and backward runs forward again.
    is_prepared: bool


class Registered:
    def __init__(self, op: AutogradOp[Any, Any, Any]) -> None:
        self._op = op
        self._input_names = [field.name for field in schema.fields(op.inputs_type)]
        self._gradient_count = len(op.differentiable)
        self._result_count = op.results + op.constants
        name = op.name + op.name_suffix

        forward = FlatForward(op)
        self._forward_op = OpaqueOp(
            f"_{name}_forward",
            forward.signature(),
            public_name=op.name,
            values=forward.values,
            shapes=forward.shapes,
            flops=forward.flops,
            derivative=self._derivative,
            setup_context=self._setup_context,
        )
        backward = FlatBackward(op)
        self._backward_op = OpaqueOp(
            f"_{name}_backward",
            backward.signature(),
            public_name=op.name,
            values=backward.values,
            shapes=backward.shapes,
            flops=backward.flops,
            derivative=functools.partial(refuse_second_derivative, op.name),
        )

        arguments = schema.fields(op.inputs_type) + schema.fields(op.options_type)
        signature = schema.signature(arguments, self._result_count)
        LIBRARY.define(f"{name}.{OVERLOAD}{signature}", tags=TAGS)
        self._whole_op = getattr(getattr(torch.ops.fastctc, name), OVERLOAD)
        LIBRARY.impl(self._whole_op, self._composite, "CompositeImplicitAutograd")

        # This key comes before torch.func's own, so a Function can be applied as in a user's code.
        for overload in (self._whole_op, self._forward_op.usual, self._forward_op.from_host):
            transformed = functools.partial(self._transformed, overload)
            LIBRARY.impl(overload, transformed, "FuncTorchDynamicLayerFrontMode")

    def call(self, backend: str, inputs: tuple[Any, ...], options: tuple[Any, ...]) -> Tensors:
        """The op's results, under autograd."""
        tensors = schema.leaves(inputs)
        if torch.compiler.is_exporting():
            for constant in tensors[self._gradient_count :]:
                if constant is not None:
                    pin_dtype(constant)
        packed = self._whole_op(backend, *tensors, *schema.leaves(options))
        results = schema.unpack(as_tuple(packed))
        constants = [constant.detach() for constant in results[self._op.results :]]
        return results[: self._op.results] + constants

    def forward(
        self, backend: str, inputs: tuple[Any, ...], options: tuple[Any, ...], needs: Needs
    ) -> tuple[Tensors, Tensors]:
        """The results and the saved tensors, for use inside a Function."""
        flat = schema.leaves((inputs, options))
        found = schema.unpack(self._forward_op(backend, needs, *flat), flat)
        return found[: self._result_count], tuple(found[self._result_count :])

    def backward(
        self,
        backend: str,
        saved: Tensors,
        options: tuple[Any, ...],
        needs: Needs,
        upstream: Tensors,
    ) -> Tensors:
        packed = self._backward_op(backend, needs, *upstream, *saved, *schema.leaves(options))
        return schema.unpack(packed)

    def _composite(self, backend: str, *flat: Any) -> Tensor | Sequence[Tensor]:
        """The kernel of `NAME`."""
        refuse_tangents(self._op.name, flat)
        is_recording = torch.is_grad_enabled()
        needs = [is_recording and _requires_grad(x) for x in flat[: self._gradient_count]]
        found = self._forward_op(backend, needs, *flat)
        return bare_if_single(found[: self._result_count])

    def _transformed(
        self, overload: Callable[..., Any], *arguments: Any
    ) -> Tensor | Sequence[Tensor]:
        """The kernel of `NAME` and `_NAME_forward` under torch.func."""
        start = 1 if overload is self._whole_op else 2  # after the backend, and any needs
        backend = arguments[0]
        tensors, options = self._split(arguments[start:])

        def run(*tensors: Tensor | None) -> Sequence[Tensor]:
            return as_tuple(overload(*arguments[:start], *tensors, *options))

        def derive(asked: Needs, tensors: Tensors, upstream: Tensors) -> Sequence[Tensor]:
            needs = self._checked_needs(asked)
            upstream = upstream[: self._op.results]
            return self._gradients_from_inputs(backend, needs, tensors, options, upstream)

        return bare_if_single(Transformed.apply(self._op.name, run, derive, *tensors))

    def _setup_context(self, ctx: Any, inputs: tuple[Any, ...], output: Sequence[Tensor]) -> None:
        backend, prepared_for, *flat = inputs
        tensors, options = self._split(flat)
        needs = self._checked_needs([_requires_grad(tensor) for tensor in tensors])
        call = _ForwardCall(backend, needs, options, is_prepared=needs == list(prepared_for))
        ctx.call = call
        if call.is_prepared:
            # These stay differentiable, so that a traced backward pass refuses a second derivative.
            ctx.save_for_backward(*schema.unpack(output[self._result_count :], flat))
        else:
            ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    def _derivative(self, ctx: Any, *all_upstream: Tensor | None) -> Tensors:
        if torch.is_grad_enabled():
            refuse_second_derivative(self._op.name)
        backend, needs, options, is_prepared = ctx.call
        upstream = all_upstream[: self._op.results]
        packed: Sequence[Tensor]
        if all(gradient is None for gradient in upstream):
            packed = ()
        elif is_prepared:
            packed = self._backward_op(backend, needs, *upstream, *ctx.saved_tensors, *options)
        else:
            tensors = ctx.saved_tensors
            packed = self._gradients_from_inputs(backend, needs, tensors, options, upstream)
        gradients = (None, None, *schema.unpack(packed))  # none for the backend and the needs
        return gradients + (None,) * (len(ctx.needs_input_grad) - len(gradients))

    def _gradients_from_inputs(
        self,
        backend: str,
        needs: Needs,
        tensors: Tensors,
        options: Sequence[object],
        upstream: Tensors,
    ) -> Sequence[Tensor]:
        """Packed gradients, from a forward pass that is run again to save what they need."""
        flat = (*tensors, *options)
        with torch.no_grad():
            found = schema.unpack(self._forward_op(backend, needs, *flat), flat)
            saved = found[self._result_count :]
            return self._backward_op(backend, needs, *upstream, *saved, *options)

    def _split(self, flat: Sequence[Any]) -> tuple[Tensors, Sequence[object]]:
        """Into the tensors and the options."""
        count = len(self._input_names)
        return flat[:count], flat[count:]

    def _checked_needs(self, asked: Needs) -> list[bool]:
        """`asked` says of every input tensor whether it requires a gradient."""
        count = self._gradient_count
        for name, is_asked in zip(self._input_names[count:], asked[count:], strict=False):
            if is_asked:
                raise ValueError(f"{name} requires grad, but it gets no gradient: detach it")
        return list(asked[:count])


def _requires_grad(tensor: Tensor | None) -> bool:
    return tensor is not None and tensor.requires_grad
