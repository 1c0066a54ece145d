"""The convolutions' autograd Functions."""

from collections.abc import Sequence
from typing import Any

import torch
from torch import Tensor

from fastctc._arguments import as_flag, product_dtype
from fastctc._conv.arguments import (
    Padding,
    as_activation,
    as_dropout_p,
    as_eps,
    draw_seed,
    kernel_size_of,
    left_padding,
    optional_lengths,
    require_frames,
    require_shape,
)
from fastctc._conv.library import conv_backward, conv_forward
from fastctc._function import padded_to_inputs, refuse_second_derivative
from fastctc.backends import requested_backend


def _forward(
    ctx: Any,
    inputs: tuple[Tensor | None, ...],
    lengths: Tensor | None,
    seed: Tensor | None,
    *options: Any,
) -> Tensor:
    """The arguments after `ctx` are the fields of a `ConvProblem`, the first six in one tuple."""
    ctx.backend, ctx.options = requested_backend(), options
    out, stats, copy = conv_forward(ctx.backend, *inputs, lengths, seed, *options)
    ctx.save_for_backward(stats, *inputs, None if lengths is None else copy, seed)
    return out


def _backward(ctx: Any, upstream: Tensor, needed: list[bool]) -> list[Tensor | None]:
    stats, *tensors = ctx.saved_tensors
    grads = iter(conv_backward(ctx.backend, upstream, stats, needed, *tensors, *ctx.options))
    return [next(grads) if need else None for need in needed]


def _cast(x: Tensor, dtype: torch.dtype) -> Tensor:
    """For autocast. Parameters need no cast: the kernels read each in its own dtype."""
    return x if x.dtype == dtype else x.to(dtype)


class DepthwiseConv1dFunction(torch.autograd.Function):
    """`fastctc.depthwise_conv1d`, whose arguments `apply` takes positionally and checks in the same
    way."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        lengths: Tensor | Sequence[int] | None = None,
        padding: Padding = "same",
        residual: bool = False,
        gate: Tensor | None = None,
    ) -> Tensor:
        batch, _, channels = require_frames(x, "C").shape
        left = left_padding(padding, kernel_size_of(weight, x, channels))
        if bias is not None:
            require_shape("bias", bias, (channels,))
        if gate is not None:
            require_shape("gate", gate, x.shape)
        lengths = optional_lengths(lengths, batch)
        residual = as_flag("residual", residual)
        dtype = product_dtype({"x": x, "weight": weight, "bias": bias, "gate": gate})
        gate = None if gate is None else _cast(gate, dtype)
        inputs = (_cast(x, dtype), gate, None, None, weight, bias)
        return _forward(ctx, inputs, lengths, None, left, residual, None, 0.0, 0.0)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("depthwise_conv1d")
        need = (*ctx.needs_input_grad, *[False] * 5)
        needed = [need[0], need[6], False, False, need[1], need[2]]
        x, gate, _, _, weight, bias = _backward(ctx, upstream, needed)
        return padded_to_inputs(ctx, x, weight, bias, None, None, None, gate)


class ConvGateFunction(torch.autograd.Function):
    """`fastctc.conv_gate`, whose arguments `apply` takes positionally and checks in the same
    way."""

    @staticmethod
    def forward(
        ctx: Any,
        x: Tensor,
        norm_weight: Tensor,
        norm_bias: Tensor,
        weight: Tensor,
        bias: Tensor | None = None,
        eps: float = 1e-5,
        lengths: Tensor | Sequence[int] | None = None,
        padding: Padding = "same",
        activation: str | None = None,
        dropout_p: float = 0.0,
    ) -> Tensor:
        batch, _, size = require_frames(x, "2C").shape
        if size % 2:
            raise ValueError(
                f"x has {size} channels, but needs an even number to split in two "
                "(its channels must come last)"
            )
        shape = (size // 2,)
        left = left_padding(padding, kernel_size_of(weight, x, size // 2))
        parameters = {
            "norm_weight": require_shape("norm_weight", norm_weight, shape),
            "norm_bias": require_shape("norm_bias", norm_bias, shape),
            "weight": weight,
            "bias": None if bias is None else require_shape("bias", bias, shape),
        }
        lengths = optional_lengths(lengths, batch)
        activation, eps, dropout_p = as_activation(activation), as_eps(eps), as_dropout_p(dropout_p)
        inputs = (_cast(x, product_dtype({"x": x, **parameters})), None, *parameters.values())
        seed = draw_seed(x.device) if dropout_p > 0 else None
        return _forward(ctx, inputs, lengths, seed, left, False, activation, eps, dropout_p)

    @staticmethod
    def backward(ctx: Any, upstream: Tensor) -> tuple[Tensor | None, ...]:
        refuse_second_derivative("conv_gate")
        need = (*ctx.needs_input_grad, False)
        x, _, *parameters = _backward(ctx, upstream, [need[0], False, *need[1:5]])
        return padded_to_inputs(ctx, x, *parameters)
