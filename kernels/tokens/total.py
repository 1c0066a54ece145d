"""The sum of the tokens' losses over its divisor, in a fixed order.

One program does it all for up to SPAN tokens. For more, a first launch of the same kernel adds up
each SPAN of them, so that millions of tokens still use the whole device.
"""

import triton
import triton.language as tl
from torch import Tensor

from fastctc.kernels.common.launch import ceil_div, launch

SPAN = 1 << 15
_BLOCK = 2048


@triton.jit(do_not_specialize=["count", "span"], do_not_specialize_on_alignment=["normalizer"])
def _total_kernel(
    losses: tl.tensor,
    weights: tl.tensor,
    normalizer: tl.tensor,
    total_out: tl.tensor,
    divisor_out: tl.tensor,
    count: tl.tensor,
    span: tl.tensor,
    BLOCK: tl.constexpr,
) -> None:
    """The divisor is the sum of the `weights`, as in `add_weights`, or the `normalizer`, or there
    is none. Only a program that is alone divides by it."""
    part = tl.program_id(0)
    start = part.to(tl.int64) * span
    end = tl.minimum(start + span, count)
    loss_sums = tl.zeros((BLOCK,), tl.float32)
    weight_sums = tl.zeros((BLOCK,), tl.float32)
    for first in range(start, end, BLOCK):
        i = first + tl.arange(0, BLOCK).to(tl.int64)
        loss_sums += tl.load(losses + i, mask=i < end, other=0.0)
        if weights is not None:
            weight_sums += tl.load(weights + i, mask=i < end, other=0.0)

    total = tl.sum(loss_sums)
    if weights is not None or normalizer is not None:
        if normalizer is None:
            divisor = tl.sum(weight_sums)
            divisor = tl.where(tl.abs(divisor) < float("inf"), divisor, float("nan"))
        else:
            divisor = tl.load(normalizer)
        quotient = tl.where(divisor != 0, tl.div_rn(total, divisor), 0.0)
        total = tl.where(tl.num_programs(0) == 1, quotient, total)
        if divisor_out is not None:
            tl.store(divisor_out + part, divisor)
    tl.store(total_out + part, total)


def total(
    losses: Tensor, weights: Tensor | None, normalizer: Tensor | None, divisor: Tensor | None
) -> Tensor:
    """The sum of `losses` over that of `weights` or over the `normalizer`, if either is given, and
    zero where that is zero. `divisor`, if given, is filled with what it was divided by."""
    count = losses.shape[0]
    if count > SPAN:
        parts = ceil_div(count, SPAN)
        part_losses = losses.new_empty(parts)
        part_divisors = None if divisor is None else losses.new_empty(parts)
        arguments = (losses, weights, normalizer, part_losses, part_divisors, count, SPAN)
        launch(_total_kernel, (parts,), *arguments, BLOCK=_BLOCK, num_warps=8)
        losses = part_losses
        count = parts
        weights = None if weights is None else part_divisors
    result = losses.new_empty(())
    arguments = (losses, weights, normalizer, result, divisor, count, count)
    launch(_total_kernel, (1,), *arguments, BLOCK=_BLOCK, num_warps=8)
    return result
