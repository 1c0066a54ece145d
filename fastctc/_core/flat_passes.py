"""An op's passes on flat arguments, which are the kernels of its two opaque library ops.

Forward takes `(backend, needs, *inputs, *options)`, and gives `(*results, *saved)`. Backward takes
`(backend, needs, *upstream, *saved, *options)`, and gives the gradients. `backend` is the name that
was asked for, and the results are packed as `schema.pack` says.
"""

from collections.abc import Sequence
from typing import Any, Generic

import torch
from torch import Tensor, nn

from fastctc._core import schema
from fastctc._core.op import AutogradOp, InputsT, Needs, OptionsT, SavedT
from fastctc.backends import resolve
from fastctc.backends.base import SHAPES_ONLY, Backend


class FlatForward(Generic[InputsT, OptionsT, SavedT]):
    def __init__(self, op: AutogradOp[InputsT, OptionsT, SavedT]) -> None:
        self._op = op
        self._input_names = [field.name for field in schema.fields(op.inputs_type)]

    def signature(self) -> str:
        op = self._op
        arguments = [schema.NEEDS, *schema.fields(op.inputs_type), *schema.fields(op.options_type)]
        saved = len(schema.fields(op.saved_type))
        return schema.signature(arguments, op.results + op.constants + saved)

    def values(self, requested: str, needs: Needs, *flat: Any) -> tuple[Tensor, ...]:
        backend = resolve(self._op.name, requested, flat[0])
        inputs, options = self._rebuild(flat)
        results, saved = self._op.forward(backend, inputs, options, needs)
        saved = self._op.without_shortcuts(saved)
        return schema.pack((*results, *saved), flat, like=flat[0])

    def shapes(self, requested: str, needs: Needs, *flat: Any) -> tuple[Tensor, ...]:
        self._refuse_stray_meta_tensors(flat)
        inputs, options = self._rebuild(flat)
        results, saved = self._op.forward_shapes(inputs, options, needs)
        return schema.pack((*results, *saved), flat, like=flat[0])

    def flops(self, requested: str, needs: Needs, *flat: Any) -> int:
        backend, countable = _for_counting(self._op.name, requested, flat)
        inputs, options = self._rebuild(countable)
        return self._op.forward_flops(backend, inputs, options, needs)

    def _rebuild(self, flat: Sequence[object]) -> tuple[InputsT, OptionsT]:
        remaining = iter(flat)
        inputs = schema.rebuild(self._op.inputs_type, remaining)
        options = schema.rebuild(self._op.options_type, remaining)
        return inputs, options

    def _refuse_stray_meta_tensors(self, flat: Sequence[Any]) -> None:
        """Any meta tensor sends a call to `shapes`, whose unfilled results real input must not
        get."""
        if flat[0].device.type == "meta":
            return
        for name, tensor in zip(self._input_names, flat, strict=False):
            if tensor is not None and tensor.device.type == "meta":
                raise ValueError(f"{name} is on the meta device, but {self._input_names[0]} is not")


class FlatBackward(Generic[InputsT, OptionsT, SavedT]):
    def __init__(self, op: AutogradOp[InputsT, OptionsT, SavedT]) -> None:
        self._op = op

    def signature(self) -> str:
        op = self._op
        arguments = [schema.NEEDS]
        arguments += [schema.Field("Tensor?", f"upstream{index}") for index in range(op.results)]
        arguments += schema.fields(op.saved_type)
        arguments += schema.fields(op.options_type)
        return schema.signature(arguments, len(op.differentiable))

    def values(self, requested: str, needs: Needs, *flat: Any) -> tuple[Tensor, ...]:
        like = _first_tensor(flat)
        backend = resolve(self._op.name, requested, like)
        upstream, saved, options = self._rebuild(flat)
        gradients = self._op.backward(backend, saved, options, needs, upstream, may_overwrite=False)
        return schema.pack(gradients, (), like)

    def shapes(self, requested: str, needs: Needs, *flat: Any) -> tuple[Tensor, ...]:
        upstream, saved, options = self._rebuild(flat)
        gradients = self._op.backward_shapes(saved, options, needs, upstream)
        return schema.pack(gradients, (), _first_tensor(flat))

    def flops(self, requested: str, needs: Needs, *flat: Any) -> int:
        backend, countable = _for_counting(self._op.name, requested, flat)
        upstream, saved, options = self._rebuild(countable)
        return self._op.backward_flops(backend, saved, options, needs, upstream)

    def _rebuild(self, flat: Sequence[Any]) -> tuple[Sequence[Tensor], SavedT, OptionsT]:
        upstream = flat[: self._op.results]
        remaining = iter(flat[self._op.results :])
        saved = schema.rebuild(self._op.saved_type, remaining)
        options = schema.rebuild(self._op.options_type, remaining)
        return upstream, saved, options


def _first_tensor(flat: Sequence[object]) -> Tensor:
    return next(value for value in flat if isinstance(value, Tensor))


def _for_counting(
    name: str, requested: str, flat: Sequence[object]
) -> tuple[Backend, Sequence[object]]:
    """A backend and arguments on which an op can run. Without values, every row counts."""
    first = _first_tensor(flat)
    if type(first) in (Tensor, nn.Parameter) and not first.is_meta:
        return resolve(name, requested, first), flat
    on_meta = [
        torch.empty_like(value, device="meta") if isinstance(value, Tensor) else value
        for value in flat
    ]
    return SHAPES_ONLY, on_meta
