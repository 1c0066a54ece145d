"""An op under torch.func.

Transforms nest, and each level needs gradients of its own. So nothing is saved but the inputs, and
backward runs the forward pass again. `vmap` loops.
"""

from typing import Any, NoReturn

import torch
from torch import Tensor

from fastctc._core.schema import unpack


def refuse_forward_mode(name: str) -> NoReturn:
    raise NotImplementedError(f"fastctc.{name} has no forward-mode derivative")


class Transformed(torch.autograd.Function):
    """`run(*tensors)`, whose packed gradients are `derive(needs, tensors, upstream)`. These are
    themselves computed through this class, with no `derive`."""

    @staticmethod
    def forward(name: str, run: Any, derive: Any, *tensors: Any) -> Any:
        return tuple(run(*tensors))

    @staticmethod
    def setup_context(ctx: Any, inputs: Any, output: Any) -> None:
        ctx.name, _, ctx.derive, *tensors = inputs
        ctx.save_for_backward(*tensors)
        ctx.set_materialize_grads(False)

    @staticmethod
    def backward(ctx: Any, *upstream: Any) -> tuple[Tensor | None, ...]:
        tensors, asked, derive = ctx.saved_tensors, ctx.needs_input_grad[3:], ctx.derive
        given = [x for x in upstream if x is not None]

        def run(*both: Any) -> Any:
            return derive(asked, both[: len(asked)], both[len(asked) :])

        if not given:
            grads = []
        elif derive is None:
            refuse, pairs = torch.ops.fastctc._refuse, zip(tensors, asked, strict=True)
            grads = [refuse(ctx.name, x, given[0]) if on else None for x, on in pairs]
        else:
            grads = unpack(Transformed.apply(ctx.name, run, None, *tensors, *upstream))
        return (None, None, None, *grads, *[None] * (len(tensors) - len(grads)))

    @staticmethod
    def jvp(ctx: Any, *_: Any) -> NoReturn:
        refuse_forward_mode(ctx.name)

    @staticmethod
    def vmap(info: Any, dims: Any, *arguments: Any) -> tuple[Any, int]:
        def sample(i: int) -> Any:
            picked = zip(arguments, dims, strict=True)
            return Transformed.apply(*(x if d is None else x.select(d, i) for x, d in picked))

        if info.batch_size == 0:
            raise ValueError(f"vmap over fastctc.{arguments[0]} needs at least one sample")
        results = zip(*map(sample, range(info.batch_size)), strict=True)
        return tuple(map(torch.stack, results)), 0
