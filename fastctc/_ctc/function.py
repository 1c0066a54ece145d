"""CTC's autograd Function."""

from typing import Any

import torch
from torch import Tensor

from fastctc._arguments import as_flag, as_normalizer, as_reduction
from fastctc._ctc.arguments import Lengths, batch_major, canonical_batch
from fastctc._ctc.library import ctc_backward, ctc_forward
from fastctc._function import detach_without_grad, padded_to_inputs, refuse_second_derivative
from fastctc.backends import requested_backend


class CTCLossFunction(torch.autograd.Function):
    """`fastctc.ctc_loss`, whose arguments `apply` takes positionally and checks in the same way."""

    @classmethod
    def apply(cls, log_probs: Tensor, *args: Any) -> Any:
        return super().apply(detach_without_grad(log_probs), *args)

    @staticmethod
    def forward(
        ctx: Any,
        log_probs: Tensor,
        targets: Tensor,
        input_lengths: Lengths,
        target_lengths: Lengths,
        blank: int = 0,
        reduction: str = "mean",
        zero_infinity: bool = False,
        from_logits: bool = False,
        batch_first: bool = False,
        exact_grad: bool = False,
        sample_weight: Tensor | None = None,
        normalizer: Tensor | float | None = None,
    ) -> Tensor:
        from_logits = as_flag("from_logits", from_logits)
        batch_first = as_flag("batch_first", batch_first)
        reduction = as_reduction(reduction)
        batch = canonical_batch(
            log_probs, targets, input_lengths, target_lengths, sample_weight, blank, batch_first
        )
        divisor = as_normalizer(normalizer, reduction, log_probs)
        ctx.batch_first = batch_first
        ctx.dense = not as_flag("exact_grad", exact_grad) or from_logits
        ctx.backend = requested_backend()
        loss, scale, frames, stats, columns, posterior = ctc_forward(
            ctx.backend,
            batch.x,
            batch.targets,
            batch.input_lengths,
            batch.target_lengths,
            batch.sample_weight,
            divisor,
            batch.blank,
            batch.longest,
            "sum" if log_probs.dim() == 2 and reduction == "none" else reduction,
            as_flag("zero_infinity", zero_infinity),
            from_logits,
            ctx.needs_input_grad[0],
        )
        ctx.save_for_backward(
            log_probs, scale, frames, stats if from_logits else None, columns, posterior
        )
        return loss

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("ctc_loss")
        log_probs, scale, frames, stats, columns, posterior = ctx.saved_tensors
        x = batch_major(log_probs, ctx.batch_first)
        grad = ctc_backward(
            ctx.backend, x, upstream, scale, frames, stats, columns, posterior, ctx.dense
        )
        if log_probs.dim() == 2:
            grad = grad.squeeze(0)
        elif not ctx.batch_first:
            grad = grad.transpose(0, 1)
        return padded_to_inputs(ctx, grad)
