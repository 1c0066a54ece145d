"""`depthwise_conv1d`: the conv primitive without a norm."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_flag, as_integer, product_dtype
from fastctc._core.modules import describe, settings
from fastctc._core.op import Maker, entry
from fastctc._ops import conv_arguments
from fastctc._ops.conv_arguments import Padding, check_kernel_size, left_padding, require_shape
from fastctc._ops.convolution import Convolution, Inputs, Options, cast


@entry(Tensor)
def depthwise_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    padding: Padding = "same",
    residual: bool = False,
    gate: Tensor | None = None,
) -> Any:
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
    batch, _, channels = conv_arguments.frames_shape(x, "C")
    left = left_padding(padding, conv_arguments.kernel_size_of(weight, x, channels))
    if bias is not None:
        require_shape("bias", bias, (channels,))
    if gate is not None:
        require_shape("gate", gate, x.shape)
    lengths = conv_arguments.optional_lengths(lengths, batch)
    residual = as_flag("residual", residual)
    dtype = product_dtype("x", x, weight=weight, bias=bias, gate=gate)
    gate = None if gate is None else cast(gate, dtype)
    inputs = Inputs(cast(x, dtype), gate, None, None, weight, bias, lengths, None)
    return inputs, Options(left, residual)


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
        shift = nn.Parameter(weight.new_empty(self.channels)) if as_flag("bias", bias) else None
        self.register_parameter("bias", shift)
        self.reset_parameters()

    def reset_parameters(self) -> None:
        bound = self.kernel_size**-0.5
        for parameter in (self.weight, self.bias):
            if parameter is not None:
                nn.init.uniform_(parameter, -bound, bound)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        given = settings(self, "bias padding residual")
        return depthwise_conv1d(x, self.weight, lengths=lengths, **given)

    def extra_repr(self) -> str:
        sizes = f"{self.channels}, {self.kernel_size}, bias={self.bias is not None}"
        return f"{sizes}, {describe(self, 'padding residual')}"


def plain_depthwise_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Any = None,
    padding: Padding = "same",
    residual: bool = False,
    gate: Tensor | None = None,
) -> Tensor:
    if lengths is not None:
        ends = torch.as_tensor(lengths, device=x.device)[:, None, None]
        past = torch.arange(x.shape[1], device=x.device)[:, None] >= ends
        x = x.masked_fill(past, 0)
    left = left_padding(padding, weight.shape[2])
    right = weight.shape[2] - 1 - left
    source, both = (x.mT, left) if left == right else (F.pad(x.mT, (left, right)), 0)
    y = F.conv1d(source, weight, bias, padding=both, groups=len(weight)).mT
    y = y + x if residual else y
    y = y if lengths is None else y.masked_fill(past, 0)
    return y if gate is None else y * gate


class _Op(Convolution, of=depthwise_conv1d, plain=plain_depthwise_conv1d, named="DepthwiseConv1d"):
    differentiable = ("x", "gate", "", "", "weight", "bias")
    sizes = (dict(B=2, T=7, C=8, K=4), dict(B=4, T=200, C=512, K=31))

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        batch, time, channels, size = sizes
        x, gate = make.normal(batch, time, channels), make.normal(batch, time, channels)
        weight, bias = make.normal(channels, 1, size, scale=size**-0.5), make.normal(channels)
        return dict(x=x, weight=weight, bias=bias, lengths=make.lengths(batch, time), gate=gate)
