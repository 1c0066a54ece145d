"""Adds up the partial sums of all the parameters' gradients, in a fixed order and in one launch."""

import torch
import triton
import triton.language as tl
from torch import Tensor

from fastctc._primitives.conv import ConvGradients, ConvProblem
from fastctc.kernels.common.launch import block_size, ceil_div, launch

_BLOCK = tl.constexpr(32)  # channels
_TILE = tl.constexpr(128)  # groups times lines


@triton.jit
def _add_lines(
    grad: tl.tensor,
    partials: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    FIRST: tl.constexpr,
    COUNT: tl.constexpr,
    LINES: tl.constexpr,
    BLOCK_LINES: tl.constexpr,
) -> None:
    """`grad[c, k]` is the sum of `partials[:, FIRST + k, c]`, for k below COUNT."""
    c = tl.program_id(0).to(tl.int64) * _BLOCK + tl.arange(0, _BLOCK)[None, :]
    for first_line in range(0, COUNT, BLOCK_LINES):
        k = first_line + tl.arange(0, BLOCK_LINES)[:, None]
        wanted = (k < COUNT) & (c < width)
        sums = tl.zeros((_TILE // BLOCK_LINES, BLOCK_LINES, _BLOCK), tl.float32)
        for first in range(0, groups, _TILE // BLOCK_LINES):
            group = first + tl.arange(0, _TILE // BLOCK_LINES)[:, None, None].to(tl.int64)
            at = partials + (group * LINES + FIRST + k[None]) * width + c[None]
            sums += tl.load(at, mask=wanted[None] & (group < groups), other=0.0)
        tl.store(grad + c * COUNT + k, tl.sum(sums, 0), mask=wanted)


@triton.jit(do_not_specialize=["groups"])
def _partials_kernel(
    partials: tl.tensor,
    norm_weight: tl.tensor,
    norm_bias: tl.tensor,
    weight: tl.tensor,
    bias: tl.tensor,
    groups: tl.tensor,
    width: tl.tensor,
    TAPS: tl.constexpr,
    BLOCK_TAPS: tl.constexpr,
) -> None:
    # Each `is not None` is settled in compiling, so it cannot share an `if` with the other test.
    which = tl.program_id(1)
    if weight is not None:  # noqa: SIM102
        if which == 0:
            _add_lines(weight, partials, groups, width, 3, TAPS, TAPS + 3, BLOCK_TAPS)
    if bias is not None:  # noqa: SIM102
        if which == 1:
            _add_lines(bias, partials, groups, width, 2, 1, TAPS + 3, 1)
    if norm_weight is not None:  # noqa: SIM102
        if which == 2:
            _add_lines(norm_weight, partials, groups, width, 0, 1, TAPS + 3, 1)
    if norm_bias is not None:  # noqa: SIM102
        if which == 3:
            _add_lines(norm_bias, partials, groups, width, 1, 1, TAPS + 3, 1)


def new_partials(problem: ConvProblem, grads: ConvGradients, groups: int) -> Tensor | None:
    """For a problem without a norm. None if no parameter needs a gradient."""
    if grads.weight is None and grads.bias is None:
        return None
    taps = problem.weight.shape[2]
    return problem.x.new_empty(groups, 3 + taps, problem.x.shape[2], dtype=torch.float32)


def add_partials(partials: Tensor, grads: ConvGradients) -> None:
    """`partials` is `(groups, 3 + K, C)`: the norm's weight and bias, the bias, and each tap."""
    groups, lines, width = partials.shape
    taps = lines - 3
    parameters = 2 if grads.norm_weight is None and grads.norm_bias is None else 4
    launch(
        _partials_kernel,
        (ceil_div(width, _BLOCK.value), parameters),
        partials,
        grads.norm_weight,
        grads.norm_bias,
        grads.weight,
        grads.bias,
        groups,
        width,
        TAPS=taps,
        BLOCK_TAPS=block_size(taps, 1, 32),
        maxnreg=255,  # the programs are few, but ptxas would spill to fit more on an SM
    )
