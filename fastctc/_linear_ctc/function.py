"""The fused CTC head's autograd Functions."""

from typing import Any

import torch
from torch import Tensor

from fastctc._arguments import as_flag, as_normalizer, as_reduction, require_floats
from fastctc._ctc.arguments import Lengths, canonical_batch
from fastctc._function import detach_without_grad, padded_to_inputs, refuse_second_derivative
from fastctc._linear.arguments import check_bias, check_layer
from fastctc._linear.early import finish
from fastctc._linear.layer import own_dtypes, wanted
from fastctc._linear_ctc.lattice import NAMES, logits_shape
from fastctc._linear_ctc.library import head_backward, head_early, head_forward
from fastctc.backends import requested_backend
from fastctc.backends.interface import result_dtype

_NO_TARGETS = (None, None, None, None, None, 0, 0, "none", False)


def _check_hidden(hidden: object) -> None:
    if (x := require_floats("hidden", hidden)).dim() != 3:
        raise ValueError(f"hidden must have shape (B, T, D), not {tuple(x.shape)}")


def _target_fields(
    hidden: Tensor,
    linear_weight: Tensor,
    targets: object,
    input_lengths: object,
    target_lengths: object,
    blank: object,
    reduction: object,
    zero_infinity: object,
    sample_weight: object,
    normalizer: object,
) -> tuple[Any, ...]:
    """The ops' last arguments."""
    x, reduction = logits_shape(hidden, linear_weight), as_reduction(reduction)
    batch = canonical_batch(
        x, targets, input_lengths, target_lengths, sample_weight, blank, True, NAMES
    )
    return (
        *batch[1:5],
        as_normalizer(normalizer, reduction, hidden),
        batch.blank,
        batch.longest,
        reduction,
        as_flag("zero_infinity", zero_infinity),
    )


class LinearCTCLossFunction(torch.autograd.Function):
    """`fastctc.linear_ctc_loss`, whose arguments `apply` takes positionally and checks in the same
    way."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        return super().apply(*map(detach_without_grad, args[:6]), *args[6:])

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        linear_bias: Tensor | None = None,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        _check_hidden(hidden)
        layer, needs = (hidden, linear_weight, linear_bias), ctx.needs_input_grad
        ctx.dtype = check_layer("hidden", *layer)
        options = (blank, reduction, zero_infinity, sample_weight, normalizer)
        fields = _target_fields(*layer[:2], targets, input_lengths, target_lengths, *options)
        ctx.needs = [needs[0], needs[1], linear_bias is not None and needs[5]]
        ctx.backend, ctx.early = requested_backend(), reduction != "none" or not any(ctx.needs)
        if ctx.early:
            loss, *early = head_early(ctx.backend, *layer, ctx.dtype, ctx.needs, *fields)
            ctx.dtypes = own_dtypes(layer, ctx.needs)
            ctx.save_for_backward(*early)
        else:
            loss, _, *labels = head_forward(
                ctx.backend, *layer, None, None, ctx.dtype, True, *fields
            )
            ctx.save_for_backward(*layer, *labels)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("linear_ctc_loss")
        saved = ctx.saved_tensors
        if ctx.early:
            grads = finish(ctx.backend, upstream, saved[0], saved[1:], ctx.dtypes)
        else:
            needs = [*ctx.needs, False]
            formed = head_backward(
                ctx.backend,
                saved[0],
                saved[1],
                saved[2],
                None,
                ctx.dtype,
                needs,
                upstream,
                None,
                *saved[3:],
            )
            grads = wanted(formed, needs)
        return padded_to_inputs(ctx, grads[0], grads[1], None, None, None, grads[2])


class SelfConditionedCTCFunction(torch.autograd.Function):
    """`fastctc.self_conditioned_ctc`, whose arguments `apply` takes positionally and checks in the
    same way."""

    @classmethod
    def apply(cls, *args: Any) -> Any:
        return super().apply(*map(detach_without_grad, args[:8]), *args[8:])

    @staticmethod
    def forward(
        ctx: Any,
        hidden: Tensor,
        linear_weight: Tensor,
        cond_weight: Tensor,
        targets: Tensor | None,
        input_lengths: Lengths | None,
        target_lengths: Lengths | None,
        linear_bias: Tensor | None = None,
        cond_bias: Tensor | None = None,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> tuple[Tensor | None, Tensor]:
        _check_hidden(hidden)
        layer, needs = (hidden, linear_weight, linear_bias), ctx.needs_input_grad
        check_layer("hidden", *layer)
        if require_floats("cond_weight", cond_weight).shape[1:] != linear_weight.shape[:1]:
            raise ValueError(
                f"cond_weight must have shape (D_out, {linear_weight.shape[0]}), with one column a "
                f"class, not {tuple(cond_weight.shape)}"
            )
        check_bias("cond_bias", cond_bias, cond_weight)
        ctx.dtype = check_layer("hidden", *layer, cond_weight=cond_weight, cond_bias=cond_bias)
        fields: tuple[Any, ...] = _NO_TARGETS
        if targets is not None:
            options = (blank, reduction, zero_infinity, sample_weight, normalizer)
            fields = _target_fields(*layer[:2], targets, input_lengths, target_lengths, *options)
        ctx.needs = [needs[0], needs[1], linear_bias is not None and needs[6], needs[2]]
        ctx.cond_bias_dtype = cond_bias.dtype if cond_bias is not None and needs[7] else None
        ctx.backend = requested_backend()
        loss, conditioning, *labels = head_forward(
            ctx.backend, *layer, cond_weight, cond_bias, ctx.dtype, any(ctx.needs[:3]), *fields
        )
        ctx.save_for_backward(*layer, cond_weight, *labels)
        if not torch.compiler.is_compiling():
            ctx.set_materialize_grads(False)  # a result that is not used then costs no products
        return None if targets is None else loss, conditioning

    @staticmethod
    def backward(
        ctx: Any, upstream: Tensor | None, cond_upstream: Tensor | None
    ) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("self_conditioned_ctc")
        hidden, weight, bias, cond_weight, *labels = ctx.saved_tensors
        layers = (hidden, weight, bias, cond_weight)
        needs = [*ctx.needs[:3], ctx.needs[3] and cond_upstream is not None]
        grads: list[Tensor | None] = [None] * 4
        if any(needs):
            formed = head_backward(
                ctx.backend, *layers, ctx.dtype, needs, upstream, cond_upstream, *labels
            )
            grads = wanted(formed, needs)
        cond_bias = None
        if ctx.cond_bias_dtype is not None and cond_upstream is not None:
            real = result_dtype(cond_upstream)
            cond_bias = cond_upstream.sum((0, 1), dtype=real).to(ctx.cond_bias_dtype)
        return padded_to_inputs(ctx, *grads[:2], grads[3], None, None, None, grads[2], cond_bias)
