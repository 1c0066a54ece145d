"""`conv_gate`: the conv primitive with a norm, on the two halves of its input."""

from collections.abc import Sequence
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._core.checks import as_integer, product_dtype
from fastctc._core.op import Maker, entry
from fastctc._ops.conv import arguments as conv_arguments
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
) -> Any:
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
    batch, channels = conv_arguments.halved_shape(x)
    left = left_padding(padding, conv_arguments.kernel_size_of(weight, x, channels))
    parameters = dict(norm_weight=norm_weight, norm_bias=norm_bias, bias=bias)
    for name in ("norm_weight", "norm_bias", *["bias"] * (bias is not None)):
        conv_arguments.require_shape(name, parameters[name], (channels,))
    lengths = conv_arguments.optional_lengths(lengths, batch)
    activation = as_choice("activation", activation, _ACTIVATIONS)
    eps, dropout_p = as_eps(eps), as_dropout_p(dropout_p)
    x = cast(x, product_dtype("x", x, weight=weight, **parameters))
    # From torch's generator, so that seeding and activation checkpointing replay the mask.
    seed = torch.randint(1 << 62, (), device=x.device) if dropout_p > 0 else None
    inputs = Inputs(x, None, norm_weight, norm_bias, weight, bias, None, None, lengths, seed)
    return inputs, Options(left, False, activation, eps, dropout_p)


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
        where: Any = dict(device=device, dtype=dtype)
        self.norm = nn.LayerNorm(self.size // 2, as_eps(eps), **where)
        self.conv = DepthwiseConv1d(self.size // 2, kernel_size, padding=padding, **where)

    def forward(self, x: Tensor, lengths: Tensor | Sequence[int] | None = None) -> Tensor:
        norm, conv = self.norm, self.conv
        parameters = (norm.weight, norm.bias, conv.weight, conv.bias)
        given: Any = dict(eps=norm.eps, padding=conv.padding, activation=self.activation)
        p = self.dropout_p if self.training else 0.0
        return conv_gate(x, *parameters, lengths=lengths, dropout_p=p, **given)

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
    a, g = (x if activation is None else getattr(F, activation)(x)).chunk(2, -1)
    n = F.layer_norm(g, g.shape[-1:], norm_weight, norm_bias, eps)
    return F.dropout(plain_depthwise_conv1d(n, weight, bias, gate=a, **options), dropout_p)


class _Op(Convolution, of=conv_gate, plain=plain_conv_gate, named="ConvGate"):
    differentiable = ("x", "", "norm_weight", "norm_bias", "weight", "bias")
    sizes = (dict(B=2, T=7, C=8, K=4), dict(B=4, T=200, C=512, K=31))

    def example(self, make: Maker, *sizes: int) -> dict[str, Any]:
        batch, time, channels, size = sizes
        given = {name: make.normal(channels) for name in ("norm_weight", "norm_bias", "bias")}
        weight = make.normal(channels, 1, size, scale=size**-0.5)
        x, lengths = make.normal(batch, time, 2 * channels), make.lengths(batch, time)
        return dict(x=x, weight=weight, **given, lengths=lengths, activation="gelu")
