"""The autograd Function of `linear_cross_entropy`."""

from typing import Any

import torch
from torch import Tensor

from fastctc._arguments import as_normalizer, as_reduction, require_tensor
from fastctc._ce.arguments import as_options, as_tokens
from fastctc._function import detach_without_grad, padded_to_inputs, refuse_second_derivative
from fastctc._linear.arguments import check_layer
from fastctc._linear.early import finish
from fastctc._linear.layer import own_dtypes, wanted
from fastctc._linear_ce.library import linear_ce_backward, linear_ce_forward
from fastctc.backends import requested_backend


class LinearCrossEntropyFunction(torch.autograd.Function):
    """`fastctc.linear_cross_entropy`, whose arguments `apply` takes positionally and checks in the
    same way."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        return super().apply(*map(detach_without_grad, args[:4]), *args[4:])

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        linear_weight: Tensor,
        target: Tensor,
        linear_bias: Tensor | None = None,
        weight: Tensor | None = None,
        ignore_index: int | None = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        token_weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
        logit_scale: float = 1.0,
    ) -> Tensor:
        ctx.dtype = check_layer("input", input, linear_weight, linear_bias)
        if require_tensor("target", target).shape != input.shape[:-1]:
            raise ValueError(
                f"target must have shape {tuple(input.shape[:-1])}, for input of shape "
                f"{tuple(input.shape)}, not {tuple(target.shape)}"
            )
        classes = linear_weight.shape[0]
        tokens = as_tokens(target, weight, ignore_index, token_weight, mask, input, classes)
        reduction = as_reduction(reduction)
        options = as_options(logit_scale, softcap, label_smoothing, z_loss)
        layer, needs = (input, linear_weight, linear_bias), ctx.needs_input_grad
        ctx.needs = [needs[0], needs[1], linear_bias is not None and needs[3]]
        ctx.backend, ctx.early = requested_backend(), reduction != "none"
        loss, *early = linear_ce_forward(
            ctx.backend,
            *layer,
            ctx.dtype,
            ctx.needs if ctx.early else [False] * 3,
            as_normalizer(normalizer, reduction, input),
            reduction,
            *tokens,
            *options,
        )
        if ctx.early:
            ctx.dtypes = own_dtypes(layer, ctx.needs)
            ctx.save_for_backward(*early)
        else:
            ctx.numbers = (tokens.ignore_index, *options)
            ctx.save_for_backward(*layer, *tokens[:4])
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_cross_entropy")
        saved = ctx.saved_tensors
        if ctx.early:
            grads = finish(ctx.backend, upstream, saved[0], saved[1:], ctx.dtypes)
        else:
            formed = linear_ce_backward(
                ctx.backend, *saved[:3], ctx.dtype, ctx.needs, upstream, *saved[3:], *ctx.numbers
            )
            grads = wanted(formed, ctx.needs)
        return padded_to_inputs(ctx, grads[0], grads[1], None, grads[2])
