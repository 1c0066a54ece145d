"""The public functions and modules."""

from collections.abc import Sequence

import torch
from torch import Tensor, nn

from fastctc._arguments import as_flag, as_integer
from fastctc._conv.arguments import (
    Padding,
    as_activation,
    as_dropout_p,
    as_eps,
    check_kernel_size,
    left_padding,
)
from fastctc._conv.function import ConvGateFunction, DepthwiseConv1dFunction
from fastctc._function import call


def depthwise_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    padding: Padding = "same",
    residual: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    """`F.conv1d(x.mT, weight, bias, padding="same", groups=C).mT`, with no transposed copy.

    Args:
        x: `(B, T, C)`, with any strides.
        weight: `(C, 1, K)`, as in `nn.Conv1d`. K is at most 255.
        bias: `(C,)`.
        lengths: each sample's frames. Later frames are never used, and their result is zero.
        padding: `"same"`, `"causal"`, or the zero frames `(left, right)`, which sum to K - 1.
        residual: add `x` to the result.
        gate: `(B, T, C)`, which multiplies the result, after the residual.

    Returns:
        A contiguous `(B, T, C)` tensor.
    """
    out: Tensor = call(DepthwiseConv1dFunction, x, weight, bias, lengths, padding, residual, gate)
    return out


def conv_gate(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    lengths: Tensor | Sequence[int] | None = None,
    padding: Padding = "same",
    activation: str | None = None,
    dropout_p: float = 0.0,
) -> Tensor:
    """`dropout(a * depthwise_conv1d(layer_norm(g)))` with `a, g = activation(x).chunk(2, -1)`: the
    gating unit of Branchformer's cgMLP.

    Args:
        x: `(B, T, 2C)`, with any strides.
        norm_weight: the layer norm's `(C,)` scale.
        norm_bias: the layer norm's `(C,)` shift.
        weight: `(C, 1, K)`, as in `nn.Conv1d`. K is at most 255.
        bias: the convolution's `(C,)` bias.
        eps: added to the layer norm's variance.
        lengths: each sample's frames. Later frames are never used, and their result is zero.
        padding: `"same"`, `"causal"`, or the zero frames `(left, right)`, which sum to K - 1.
        activation: `None`, `"gelu"` (the erf form) or `"silu"`.
        dropout_p: the share of results that are zeroed. It always applies: pass 0 to evaluate.

    Returns:
        A contiguous `(B, T, C)` tensor.
    """
    out: Tensor = call(
        ConvGateFunction,
        x,
        norm_weight,
        norm_bias,
        weight,
        bias,
        eps,
        lengths,
        padding,
        activation,
        dropout_p,
    )
    return out


class DepthwiseConv1d(nn.Module):
    """`fastctc.depthwise_conv1d` with the parameters, and the initial values, of
    `nn.Conv1d(channels, channels, kernel_size, groups=channels)`."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        *,
        bias: bool = True,
        padding: Padding = "same",
        residual: bool = False,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.channels = as_integer("channels", channels)
        if self.channels < 1:
            raise ValueError(f"channels must be positive, not {channels}")
        self.kernel_size = check_kernel_size("kernel_size", as_integer("kernel_size", kernel_size))
        left_padding(padding, self.kernel_size)
        self.padding = padding
        self.residual = as_flag("residual", residual)
        weight = torch.empty(self.channels, 1, self.kernel_size, device=device, dtype=dtype)
        self.weight = nn.Parameter(weight)
        self.bias: nn.Parameter | None
        self.register_parameter(
            "bias", nn.Parameter(weight.new_empty(self.channels)) if as_flag("bias", bias) else None
        )
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.kernel_size**-0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        return depthwise_conv1d(
            x, self.weight, self.bias, lengths=lengths, padding=self.padding, residual=self.residual
        )

    def extra_repr(self) -> str:
        return (
            f"{self.channels}, {self.kernel_size}, bias={self.bias is not None}, "
            f"padding={self.padding!r}, residual={self.residual}"
        )


class ConvGate(nn.Module):
    """`fastctc.conv_gate` on `size` = 2C channels, with dropout only in training.

    `norm` and `conv` hold the parameters, under the names that ESPnet's gating unit gives them, and
    the settings `eps` and `padding`. They are never called.
    """

    def __init__(
        self,
        size: int,
        kernel_size: int,
        *,
        eps: float = 1e-5,
        padding: Padding = "same",
        activation: str | None = None,
        dropout_p: float = 0.0,
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__()
        self.size = as_integer("size", size)
        if self.size < 2 or self.size % 2:
            raise ValueError(f"size must be a positive even number of channels, not {size}")
        self.activation = as_activation(activation)
        self.dropout_p = as_dropout_p(dropout_p)
        self.norm = nn.LayerNorm(self.size // 2, as_eps(eps), device=device, dtype=dtype)
        self.conv = DepthwiseConv1d(
            self.size // 2, kernel_size, padding=padding, device=device, dtype=dtype
        )

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        norm, conv = self.norm, self.conv
        return conv_gate(
            x,
            norm.weight,
            norm.bias,
            conv.weight,
            conv.bias,
            eps=norm.eps,
            lengths=lengths,
            padding=conv.padding,
            activation=self.activation,
            dropout_p=self.dropout_p if self.training else 0.0,
        )

    def extra_repr(self) -> str:
        return f"{self.size}, activation={self.activation!r}, dropout_p={self.dropout_p}"
