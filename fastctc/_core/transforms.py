"""An op under torch.func.

Transforms nest, and each level needs gradients of its own. So nothing is saved but the inputs, and
backward runs the forward pass again. `vmap` loops.
"""

from collections.abc import Callable, Sequence
from typing import Any, NoReturn, TypeAlias

import torch
from torch import Tensor

from fastctc._core import schema
from fastctc._core.op import Needs, Tensors
from fastctc._core.refusals import refuse_forward_mode

_Run: TypeAlias = Callable[..., Sequence[Tensor]]
# From which tensors need gradients, those tensors and the upstream gradients, to packed gradients.
_Derive: TypeAlias = Callable[[Needs, Tensors, Tensors], Sequence[Tensor]]


class Transformed(torch.autograd.Function):
    """`run(*tensors)`, whose gradients come from `derive`. Those are themselves computed through
    this class, with no `derive`, so that differentiating them is refused."""

    @staticmethod
    def forward(
        name: str, run: _Run, derive: _Derive | None, *tensors: Tensor | None
    ) -> tuple[Tensor, ...]:
        return tuple(run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: tuple[Any, ...], output: object) -> None:
        name, _, derive, *tensors = inputs
        ctx.name = name
        ctx.derive = derive
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Tensor | None) -> Tensors:
        tensors = ctx.saved_tensors
        needs = ctx.needs_input_grad[3:]
        derive = ctx.derive
        used = [gradient for gradient in upstream if gradient is not None]

        def run(*tensors_and_upstream: Tensor | None) -> Any:
            count = len(needs)
            return derive(needs, tensors_and_upstream[:count], tensors_and_upstream[count:])

        if not used:
            gradients = []
        elif derive is None:
            gradients = [
                torch.ops.fastctc._refuse(ctx.name, tensor, used[0]) if is_needed else None
                for tensor, is_needed in zip(tensors, needs, strict=True)
            ]
        else:
            gradients = schema.unpack(Transformed.apply(ctx.name, run, None, *tensors, *upstream))
        gradients += [None] * (len(tensors) - len(gradients))
        return None, None, None, *gradients

    @staticmethod
    def jvp(ctx: Any, *tangents: Tensor | None) -> NoReturn:
        refuse_forward_mode(ctx.name)

    @staticmethod
    def vmap(info: Any, dims: Sequence[int | None], *arguments: Any) -> tuple[Tensors, int]:
        if info.batch_size == 0:
            raise ValueError(f"vmap over fastctc.{arguments[0]} needs at least one sample")
        by_sample = []
        for index in range(info.batch_size):
            sample = [
                argument if dim is None else argument.select(dim, index)
                for argument, dim in zip(arguments, dims, strict=True)
            ]
            by_sample.append(Transformed.apply(*sample))
        by_result = zip(*by_sample, strict=True)
        return tuple(torch.stack(samples) for samples in by_result), 0
