"""`glu_conv1d`: the conv primitive with an input gate, on the two halves of its input."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core.checks import product_dtype
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments
from fastctc._core.routes import Call, register
from fastctc._ops.conv import arguments
from fastctc._ops.conv.arguments import Padding, as_choice, left_padding
from fastctc._ops.conv.convolution import Convolution, Inputs, Options, cast
from fastctc._ops.conv.depthwise_conv1d import past_the_end, plain_depthwise_conv1d
from fastctc._ops.conv.filters import Filters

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
) -> Call:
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
    batch, channels = arguments.halved_shape(x)
    left = left_padding(padding, arguments.kernel_size_of(weight, x, channels))
    if bias is not None:
        arguments.require_shape("bias", bias, (channels,))
    lengths = arguments.optional_lengths(lengths, batch)
    options = Options(left, input_activation=as_choice("gate", gate, _GATES), full_output=True)
    inputs = Inputs(
        x=cast(x, product_dtype("x", x, weight=weight, bias=bias)),
        gate=None,
        norm_weight=None,
        norm_bias=None,
        weight=weight,
        bias=bias,
        input_gate=None,
        initial_state=None,
        lengths=lengths,
    )
    return _ROUTES.call_with(inputs, options)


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
        super().__init__(channels, kernel_size, bias, padding, device, dtype)
        self.gate = as_choice("gate", gate, _GATES)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        return glu_conv1d(
            x, self.weight, self.bias, lengths=lengths, padding=self.padding, gate=self.gate
        )

    def extra_repr(self) -> str:
        return f"{super().extra_repr()}, gate={self.gate!r}"


def plain_glu_conv1d(
    x: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    lengths: Tensor | Sequence[int] | None = None,
    padding: Padding = "same",
    gate: str = "sigmoid",
) -> Tensor:
    if lengths is not None:
        x = x.masked_fill(past_the_end(x, lengths), 0)
    if gate == "sigmoid":
        gated = F.glu(x)
    else:
        values, gates = x.chunk(2, -1)
        gated = values * F.silu(gates)
    return plain_depthwise_conv1d(gated, weight, bias, padding=padding)


class GluConv1dOp(Convolution):
    function_name = "GluConv1dFunction"
    differentiable = ("x", "", "", "", "weight", "bias")
    sizes = (dict(B=2, T=7, C=8, K=4), dict(B=4, T=200, C=512, K=31))

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, channels, kernel_size = sizes
        return dict(
            x=make.normal(batch, time, 2 * channels),
            weight=make.normal(channels, 1, kernel_size, scale=kernel_size**-0.5),
            bias=make.normal(channels),
            lengths=make.lengths(batch, time),
        )


_ROUTES = register(GluConv1dOp(glu_conv1d, plain_glu_conv1d))
