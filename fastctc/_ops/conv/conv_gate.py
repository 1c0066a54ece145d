"""`conv_gate`: the conv primitive with a norm, on the two halves of its input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_integer, product_dtype
from fastctc._core.entry import entry
from fastctc._core.examples import Maker
from fastctc._core.op import Arguments
from fastctc._core.routes import Call, register
from fastctc._ops.conv import arguments
from fastctc._ops.conv.arguments import Padding, as_choice, as_dropout_p, as_eps, left_padding
from fastctc._ops.conv.convolution import Convolution, Inputs, Options, cast
from fastctc._ops.conv.depthwise_conv1d import DepthwiseConv1d, plain_depthwise_conv1d

_ACTIVATIONS = (None, "gelu", "silu")


@entry(Tensor)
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
) -> Call:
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
    batch, channels = arguments.halved_shape(x)
    left = left_padding(padding, arguments.kernel_size_of(weight, x, channels))
    arguments.require_shape("norm_weight", norm_weight, (channels,))
    arguments.require_shape("norm_bias", norm_bias, (channels,))
    if bias is not None:
        arguments.require_shape("bias", bias, (channels,))
    lengths = arguments.optional_lengths(lengths, batch)
    options = Options(
        left,
        activation=as_choice("activation", activation, _ACTIVATIONS),
        eps=as_eps(eps),
        dropout_p=as_dropout_p(dropout_p),
    )
    dtype = product_dtype(
        "x", x, weight=weight, norm_weight=norm_weight, norm_bias=norm_bias, bias=bias
    )
    x = cast(x, dtype)
    seed = None
    if options.dropout_p > 0:
        # From torch's generator, so that seeding and activation checkpointing replay the mask.
        seed = torch.randint(1 << 62, (), device=x.device)
    inputs = Inputs(
        x=x,
        gate=None,
        norm_weight=norm_weight,
        norm_bias=norm_bias,
        weight=weight,
        bias=bias,
        input_gate=None,
        initial_state=None,
        lengths=lengths,
        seed=seed,
    )
    return _ROUTES.call_with(inputs, options)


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
        self.activation = as_choice("activation", activation, _ACTIVATIONS)
        self.dropout_p = as_dropout_p(dropout_p)
        channels = self.size // 2
        self.norm = nn.LayerNorm(channels, as_eps(eps), device=device, dtype=dtype)
        self.conv = DepthwiseConv1d(
            channels, kernel_size, padding=padding, device=device, dtype=dtype
        )

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        norm = self.norm
        conv = self.conv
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


def plain_conv_gate(
    x: Tensor,
    norm_weight: Tensor,
    norm_bias: Tensor,
    weight: Tensor,
    bias: Tensor | None = None,
    *,
    eps: float = 1e-5,
    activation: str | None = None,
    dropout_p: float = 0.0,
    **options: Any,
) -> Tensor:
    if activation is not None:
        x = getattr(F, activation)(x)
    gate, convolved = x.chunk(2, -1)
    convolved = F.layer_norm(convolved, convolved.shape[-1:], norm_weight, norm_bias, eps)
    gated = plain_depthwise_conv1d(convolved, weight, bias, gate=gate, **options)
    return F.dropout(gated, dropout_p)


class ConvGateOp(Convolution):
    function_name = "ConvGateFunction"
    differentiable = ("x", "", "norm_weight", "norm_bias", "weight", "bias")
    sizes = (dict(B=2, T=7, C=8, K=4), dict(B=4, T=200, C=512, K=31))

    def example(self, make: Maker, *sizes: int) -> Arguments:
        batch, time, channels, kernel_size = sizes
        return dict(
            norm_weight=make.normal(channels),
            norm_bias=make.normal(channels),
            bias=make.normal(channels),
            weight=make.normal(channels, 1, kernel_size, scale=kernel_size**-0.5),
            x=make.normal(batch, time, 2 * channels),
            lengths=make.lengths(batch, time),
            activation="gelu",
        )


_ROUTES = register(ConvGateOp(conv_gate, plain_conv_gate))
