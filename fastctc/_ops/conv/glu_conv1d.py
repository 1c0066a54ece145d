"""`glu_conv1d`: the conv primitive with an input gate, on the two halves of its input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import product_dtype
from fastctc._core.modules import settings
from fastctc._core.op import Maker, entry
from fastctc._ops.conv import arguments as conv_arguments
from fastctc._ops.conv.arguments import Padding, as_choice, left_padding
from fastctc._ops.conv.convolution import Convolution, Filters, Inputs, Options, cast
from fastctc._ops.conv.depthwise_conv1d import past_the_end, plain_depthwise_conv1d

_GATES = ("sigmoid", "silu")


@entry(Tensor)
def glu_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    padding: Padding = "same",
    gate: str = "sigmoid",
) -> Any:
    """`F.conv1d(F.glu(x).mT, weight, bias, padding="same", groups=C).mT`: the middle of a
    Conformer's convolution module.

    Args:
        x: `(B, T, 2C)`, with any strides. Its second half gates the first.
        weight: `(C, 1, K)`, as in `nn.Conv1d`. K is at most 255.
        bias: `(C,)`.
        lengths: each sample's frames. The convolution sees zeros in place of later ones. The result
            there is not zeroed, since a BatchNorm that follows reads it.
        padding: `"same"`, `"causal"`, or the zero frames `(left, right)`, which sum to K - 1.
        gate: `"sigmoid"` or `"silu"`, applied to the second half.

    Returns:
        A contiguous `(B, T, C)` tensor.
    """
    batch, channels = conv_arguments.halved_shape(x)
    left = left_padding(padding, conv_arguments.kernel_size_of(weight, x, channels))
    if bias is not None:
        conv_arguments.require_shape("bias", bias, (channels,))
    lengths = conv_arguments.optional_lengths(lengths, batch)
    options = Options(left, input_activation=as_choice("gate", gate, _GATES), full_output=True)
    x = cast(x, product_dtype("x", x, weight=weight, bias=bias))
    return Inputs(x, None, None, None, weight, bias, None, None, lengths), options


class GluConv1d(Filters):
    """`fastctc.glu_conv1d` with the parameters, and the initial values, of
    `nn.Conv1d(channels, channels, kernel_size, groups=channels)`. Its input has 2 * channels."""

    def __init__(
        self,
        channels: int,
        kernel_size: int,
        *,
        bias: bool = True,
        padding: Padding = "same",
        gate: str = "sigmoid",
        device: torch.device | str | int | None = None,
        dtype: torch.dtype | None = None,
    ) -> None:
        super().__init__(channels, kernel_size, bias, padding, device=device, dtype=dtype)
        self.gate = as_choice("gate", gate, _GATES)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        return glu_conv1d(x, lengths=lengths, **settings(self, "weight bias padding gate"))

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gate={self.gate!r}"


def plain_glu_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Any = None,
    padding: Padding = "same",
    gate: str = "sigmoid",
) -> Tensor:
    x = x if lengths is None else x.masked_fill(past_the_end(x, lengths), 0)
    a, g = x.chunk(2, -1)
    n = F.glu(x) if gate == "sigmoid" else a * F.silu(g)
    return plain_depthwise_conv1d(n, weight, bias, padding=padding)


class _Op(Convolution, of=glu_conv1d, plain=plain_glu_conv1d, named="GluConv1d"):
    differentiable = ("x", "", "", "", "weight", "bias")
    sizes = (dict(B=2, T=7, C=8, K=4), dict(B=4, T=200, C=512, K=31))

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        batch, time, channels, size = sizes
        x, lengths = make.normal(batch, time, 2 * channels), make.lengths(batch, time)
        weight, bias = make.normal(channels, 1, size, scale=size**-0.5), make.normal(channels)
        return dict(x=x, weight=weight, bias=bias, lengths=lengths)
