"""Cross-entropy's autograd Function."""

from typing import Any

import torch
from torch import Tensor

from fastctc._arguments import as_flag, as_normalizer, as_reduction, require_floats, require_tensor
from fastctc._ce.arguments import (
    as_options,
    as_rows,
    as_tokens,
    check_target_shape,
    class_dimension,
    token_shape,
)
from fastctc._ce.library import ce_backward, ce_backward_in_place, ce_forward
from fastctc._ce.probabilities import are_probabilities, soft_cross_entropy
from fastctc._function import padded_to_inputs, refuse_second_derivative
from fastctc.backends import requested_backend


def _may_overwrite(input: Tensor) -> bool:
    """False where writing the gradient over `input` is known to do harm that nothing reports."""
    if torch.compiler.is_compiling():  # the compiler plans its own buffers
        return False
    if isinstance(input, torch.nn.Parameter) or isinstance(input._base, torch.nn.Parameter):
        return False
    # Under saved-tensor hooks, as in activation checkpointing, there is no version check.
    if torch._C._autograd._top_saved_tensors_default_hooks(True) is not None:
        return False
    reach = 1
    for stride, size in sorted(zip(input.stride(), input.shape, strict=True)):
        if size > 1 and stride < reach:  # elements may share memory, as after `expand`
            return False
        reach += stride * (size - 1)
    return True


class CrossEntropyFunction(torch.autograd.Function):
    """`fastctc.cross_entropy`, whose arguments `apply` takes positionally and checks in the same
    way."""

    @classmethod
    def apply(cls, input: Tensor, target: Tensor, *args: Any) -> Any:
        if are_probabilities(input, target):
            return soft_cross_entropy(input, target, *args)
        return super().apply(input, target, *args)

    @staticmethod
    def forward(
        ctx: Any,
        input: Tensor,
        target: Tensor,
        weight: Tensor | None = None,
        ignore_index: int = -100,
        reduction: str = "mean",
        label_smoothing: float = 0.0,
        dim: int = 1,
        token_weight: Tensor | None = None,
        mask: Tensor | None = None,
        normalizer: Tensor | float | None = None,
        z_loss: float = 0.0,
        softcap: float | None = None,
        inplace_backward: bool = False,
    ) -> Tensor:
        ctx.dim = dim = class_dimension(require_floats("input", input), dim)
        check_target_shape(input, require_tensor("target", target), dim)
        tokens = as_tokens(
            target, weight, ignore_index, token_weight, mask, input, input.shape[dim]
        )
        reduction = as_reduction(reduction)
        options = as_options(1.0, softcap, label_smoothing, z_loss)
        ctx.in_place = as_flag("inplace_backward", inplace_backward) and _may_overwrite(input)
        ctx.backend, ctx.options = requested_backend(), tuple(options)
        loss, divisor, labels, terms = ce_forward(
            ctx.backend,
            as_rows(input, dim),
            as_normalizer(normalizer, reduction, input),
            "sum" if input.dim() == 1 and reduction == "none" else reduction,
            dim == input.dim() - 1,
            *tokens,
            *options,
        )
        class_weight = tokens.class_weight if options.smoothing else None
        ctx.save_for_backward(input, divisor, labels, terms, class_weight)
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("cross_entropy")
        input, *saved = ctx.saved_tensors
        x = as_rows(input.detach() if ctx.in_place else input, ctx.dim)
        if ctx.in_place:
            ce_backward_in_place(ctx.backend, x, upstream, *saved, *ctx.options)
            torch.autograd.graph.increment_version(input)
            grad = x
        else:
            grad = ce_backward(ctx.backend, x, upstream, *saved, *ctx.options)
        if ctx.dim != input.dim() - 1:
            grad = grad.view(*token_shape(input, ctx.dim), x.shape[2]).movedim(-1, ctx.dim)
        elif input.dim() != 3:
            grad = grad.view_as(input)
        return padded_to_inputs(ctx, grad)
