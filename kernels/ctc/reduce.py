"""Weights, divisor and reduction, in one program: the loss, and its derivative by each nll."""

import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.lattice import CtcColumns, CtcProblem, CtcResults
from fastctc.kernels.common.launch import launch

_BLOCK = tl.constexpr(128)


@triton.jit
def _weights(weight: tl.tensor, b: tl.tensor, batch: tl.tensor) -> tl.tensor:
    values = b < batch if weight is None else tl.load(weight + b, mask=b < batch, other=0.0)
    return values.to(tl.float64)


@triton.jit(do_not_specialize=["batch"], do_not_specialize_on_alignment=["weight", "normalizer"])
def _reduce_kernel(
    nll: tl.tensor,
    given_frames: tl.tensor,
    sizes: tl.tensor,
    weight: tl.tensor,
    normalizer: tl.tensor,
    loss: tl.tensor,
    scale: tl.tensor,
    frames: tl.tensor,
    batch: tl.tensor,
    REDUCTION: tl.constexpr,
    ZERO_INFINITY: tl.constexpr,
) -> None:
    lane = tl.arange(0, _BLOCK)
    if normalizer is not None:
        divisor = tl.load(normalizer).to(tl.float64)
    elif REDUCTION == "mean":
        divisor = tl.zeros((), tl.float64)
        for first in range(0, batch, _BLOCK):
            divisor += tl.sum(tl.abs(_weights(weight, first + lane, batch)))
    else:
        divisor = tl.full((), 1, tl.float64)

    total = tl.zeros((_BLOCK,), tl.float64)
    for first in range(0, batch, _BLOCK):
        b = first + lane
        value, w = tl.load(nll + b, mask=b < batch, other=0.0), _weights(weight, b, batch)
        rounded = value.to(tl.float32)
        kept = tl.where(divisor != 0, w, 0.0) != 0
        if ZERO_INFINITY:
            kept &= rounded != float("inf")
        factor = w / divisor
        if REDUCTION == "mean":
            factor /= tl.maximum(tl.load(sizes + b, mask=b < batch, other=1), 1).to(tl.float64)
        losses = tl.where(kept, factor * value, 0.0)
        factor = tl.where(tl.abs(rounded) < float("inf"), factor, float("nan"))
        tl.store(scale + b, tl.where(kept, factor, 0.0), mask=b < batch)
        counted = tl.load(given_frames + b, mask=b < batch, other=0)
        tl.store(frames + b, tl.where(divisor == 0, 0, counted), mask=b < batch)
        if REDUCTION == "none":
            tl.store(loss + b, losses, mask=b < batch)
        total += losses
    if REDUCTION != "none":
        tl.store(loss, tl.sum(total))


reduce = _reduce_kernel  # for another kernel to call


def ctc_reduce(problem: CtcProblem, nll: Tensor, found: CtcColumns, out: CtcResults) -> None:
    batch = found.sizes.shape[0]
    launch(
        _reduce_kernel,
        (1,),
        nll,
        found.frames,
        found.sizes,
        problem.labels.sample_weight,
        problem.labels.normalizer,
        out.loss,
        out.scale,
        out.frames,
        batch,
        REDUCTION=problem.options.reduction,
        ZERO_INFINITY=problem.options.zero_infinity,
    )
