"""The place in autograd's graph of a head's call that has been put off."""

import weakref
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._patch.logits.projection import Projection, copy_before_update
from fastctc._torch.autocast import no_autocast
from fastctc._torch.tensors import base_of


class LinearHistory(torch.autograd.Function):
    """Gives the logits from `make` the history of a Linear's, whose backward pass does not need
    their values.

    As Linear does, it takes and saves a transposed view of the weight, which keeps its memory if
    the parameter's `.data` is rebound.
    """

    @staticmethod
    def forward(
        ctx: Any,
        projection: Projection,
        make: Callable[[], Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        ctx.set_materialize_grads(False)
        ctx.source = projection.source
        ctx.dtype = projection.dtype
        ctx.weight = weakref.ref(base_of(weight))
        projection.node = weakref.ref(ctx)
        _, _, needs_input, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None)
        return make()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Tensors:
        _, _, needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        if ctx.source.pause is not None:
            ctx.source.pause.note_backward()
        if projection := ctx.source.projection():
            projection.note_backward()
        if needs_weight:
            copy_before_update(ctx.weight())
        if upstream is None:  # a fused loss has taken the gradient past the logits
            return None, None, None, None, None

        input, weight = ctx.saved_tensors
        by_row = upstream.reshape(-1, upstream.shape[-1])
        of_input = of_weight = of_bias = None
        with no_autocast(upstream):
            if needs_input:
                of_input = upstream @ weight.to(ctx.dtype).t()
            if needs_weight:
                rows = input.reshape(-1, input.shape[-1]).to(ctx.dtype)
                of_weight = (by_row.t() @ rows).t()
            if needs_bias:
                of_bias = by_row.sum(0)
        return None, None, of_input, of_weight, of_bias
