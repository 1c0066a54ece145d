"""The place in autograd's graph of a head's or a joiner's call that has been put off.

Their backward passes do not need the logits' values. As Linear does, they take and save a
transposed view of the weight, which keeps its memory if the parameter's `.data` is rebound.
"""

import weakref
from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._patch.logits.joint import JointProjection
from fastctc._patch.logits.projection import Projection, copy_before_update
from fastctc._torch.autocast import no_autocast
from fastctc._torch.tensors import base_of


def with_history(projection: Projection, make: Callable[[], Tensor]) -> Any:
    """The logits from `make`, whose gradient goes to what the projection was given."""
    weight = projection.weight.original.t()
    bias = None if projection.bias is None else projection.bias.original
    if isinstance(projection, JointProjection):
        inputs = (projection.input, projection.predictor)
        return JointHistory.apply(projection, make, *inputs, weight, bias)
    return LinearHistory.apply(projection, make, projection.input, weight, bias)


class LinearHistory(torch.autograd.Function):
    @staticmethod
    def forward(
        ctx: Any,
        projection: Projection,
        make: Callable[[], Tensor],
        input: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        _remember(ctx, projection, weight)
        _, _, needs_input, needs_weight, _ = ctx.needs_input_grad
        ctx.save_for_backward(input if needs_weight else None, weight if needs_input else None)
        return make()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Tensors:
        _, _, needs_input, needs_weight, needs_bias = ctx.needs_input_grad
        _note_backward(ctx, needs_weight)
        if upstream is None:  # a fused loss has taken the gradient past the logits
            return (None,) * 5

        input, weight = ctx.saved_tensors
        needs = (needs_input, needs_weight, needs_bias)
        if ctx.shards is not None:
            upstream = ctx.shards.own_part(upstream)
        of_input, *of_layer = _linear_gradients(upstream, input, weight, ctx.dtype, needs)
        if ctx.shards is not None and of_input is not None:
            of_input = ctx.shards.added_up(of_input)
        return None, None, of_input, *of_layer


class JointHistory(torch.autograd.Function):
    """It forms the hidden rows again in the backward pass, if it gets a gradient at all."""

    @staticmethod
    def forward(
        ctx: Any,
        projection: JointProjection,
        make: Callable[[], Tensor],
        encoder: Tensor,
        predictor: Tensor,
        weight: Tensor,
        bias: Tensor | None,
    ) -> Tensor:
        _remember(ctx, projection, weight)
        ctx.joining = projection.joining
        ctx.save_for_backward(encoder, predictor, weight)
        return make()

    @staticmethod
    def backward(ctx: Any, upstream: Tensor | None) -> Tensors:
        _, _, needs_encoder, needs_predictor, needs_weight, needs_bias = ctx.needs_input_grad
        _note_backward(ctx, needs_weight)
        if upstream is None:
            return (None,) * 6

        encoder, predictor, weight = ctx.saved_tensors
        with torch.enable_grad():
            hidden = ctx.joining.hidden(encoder, predictor)
        needs = (needs_encoder or needs_predictor, needs_weight, needs_bias)
        of_hidden, *of_layer = _linear_gradients(upstream, hidden, weight, ctx.dtype, needs)
        if of_hidden is None:
            return None, None, None, None, *of_layer

        trained = [tensor for tensor in (encoder, predictor) if tensor.requires_grad]
        found = torch.autograd.grad(
            hidden, trained, of_hidden.to(hidden.dtype), create_graph=torch.is_grad_enabled()
        )
        of_encoder = found[0] if needs_encoder else None
        of_predictor = found[-1] if needs_predictor else None
        return None, None, of_encoder, of_predictor, *of_layer


def _remember(ctx: Any, projection: Projection, weight: Tensor) -> None:
    ctx.set_materialize_grads(False)
    ctx.source = projection.source
    ctx.dtype = projection.dtype
    ctx.shards = projection.shards
    ctx.weight = weakref.ref(base_of(weight))
    projection.node = weakref.ref(ctx)


def _note_backward(ctx: Any, needs_weight: bool) -> None:
    if ctx.source.pause is not None:
        ctx.source.pause.note_backward()
    if projection := ctx.source.projection():
        projection.note_backward()
    if needs_weight:
        copy_before_update(ctx.weight())


def _linear_gradients(
    upstream: Tensor, input: Tensor, weight: Tensor, dtype: torch.dtype, needs: Sequence[bool]
) -> Tensors:
    """By the input, the transposed weight and the bias."""
    needs_input, needs_weight, needs_bias = needs
    by_row = upstream.reshape(-1, upstream.shape[-1])
    of_input = of_weight = of_bias = None
    with no_autocast(upstream):
        if needs_input:
            of_input = upstream @ weight.to(dtype).t()
        if needs_weight:
            rows = input.reshape(-1, input.shape[-1]).to(dtype)
            of_weight = (by_row.t() @ rows).t()
        if needs_bias:
            of_bias = by_row.sum(0)
    return of_input, of_weight, of_bias
