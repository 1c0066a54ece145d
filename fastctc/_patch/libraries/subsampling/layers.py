"""A FastConformer's subsampling layers, with their channels last from end to end.

Every library has the same list: a convolution and an activation, and then one or more stages of a
depthwise convolution, a pointwise one and an activation. All but the pointwise ones have stride 2.
"""

import sys
from collections.abc import Sequence
from typing import Any

from torch import Tensor, nn
from torch.nn.utils.parametrize import is_parametrized

import fastctc
from fastctc._patch.swap.checks import why_not_plain_call
from fastctc._primitives import frame_mask
from fastctc._primitives.subsample import LEFT_PADDING, halved
from fastctc._torch.hooks import has_global_hooks, is_unhooked

Layers = Sequence[Any]

_NEMOS_CONVOLUTIONS = "nemo.collections.asr.parts.submodules.causal_convs"


def why_not_fused(layers: Layers) -> str | None:
    if len(layers) < 5 or len(layers) % 3 != 2 or not _are_usual(layers):
        return "its layers are not a FastConformer's 3 x 3 convolutions with ReLU or SiLU"
    if has_global_hooks() or not all(is_unhooked(layer) for layer in layers):
        return "one of its layers has a hook"
    if is_parametrized(layers[0]) or is_parametrized(layers[2]):
        return "one of its first convolutions is parametrized"
    return None


def why_declined(layers: Layers, x: Tensor, other: Tensor | None) -> str | None:
    """`other` is the call's mask or its lengths."""
    if reason := why_not_fused(layers):
        return reason
    first, _, depthwise, *_ = layers
    filters = (first.weight, first.bias, depthwise.weight, depthwise.bias)
    if reason := why_not_plain_call(x, other, *filters):
        return reason
    if x.dim() != 3 or not x.numel():
        return "its input was not (B, T, F)"
    return None


def subsample(layers: Layers, x: Tensor, lengths: Tensor | None) -> Tensor:
    """From `(B, T, F)` to `(B, C, T', F')`, which is zero past each sample's end."""
    first, activation, depthwise, *rest = layers
    padding = _padding_of(first)
    kind = _kind_of(activation)
    assert padding is not None
    assert kind is not None
    if lengths is not None:
        lengths = lengths.clamp(0, x.shape[1])
    x = fastctc.subsample_conv2d(
        x,
        first.weight,
        first.bias,
        depthwise.weight,
        depthwise.bias,
        lengths=lengths,
        activation=kind,
        padding=padding,
    ).permute(0, 3, 1, 2)

    for index, layer in enumerate(rest):
        x = layer(x)
        # A depthwise convolution's frames reach only the same frames of the pointwise one, and the
        # activation keeps zeros. So one mask serves a whole stage.
        if lengths is not None and index % 3 == 0:
            frames = lengths_after(layers[: index + 4], lengths)
            x = x.mul_(frame_mask(frames, x.shape[2])[:, None, :, None])
    return x


def lengths_after(layers: Layers, lengths: Tensor) -> Tensor:
    padding = _padding_of(layers[0])
    assert padding is not None
    for _ in range(1 + len(layers) // 3):
        lengths = halved(lengths, LEFT_PADDING[padding])
    return lengths


def _are_usual(layers: Layers) -> bool:
    padding = _padding_of(layers[0])
    if padding is None or layers[0].in_channels != 1 or _kind_of(layers[1]) is None:
        return False
    channels = layers[0].out_channels
    for start in range(2, len(layers), 3):
        depthwise, pointwise, activation = layers[start : start + 3]
        if _padding_of(depthwise) != padding or _kind_of(activation) is None:
            return False
        if not depthwise.groups == depthwise.in_channels == depthwise.out_channels == channels:
            return False
        if not _is_pointwise(pointwise):
            return False
    return True


def _padding_of(conv: Any) -> str | None:
    """None unless it is a plain 3 x 3 convolution of stride 2."""
    if getattr(type(conv), "_conv_forward", None) is not nn.Conv2d._conv_forward:
        return None
    settings = (conv.kernel_size, conv.stride, conv.dilation, conv.padding_mode)
    if settings != ((3, 3), (2, 2), (1, 1), "zeros"):
        return None
    if type(conv).forward is nn.Conv2d.forward:
        return "same" if conv.padding == (1, 1) else None
    nemos = getattr(sys.modules.get(_NEMOS_CONVOLUTIONS), "CausalConv2D", nn.Conv2d)
    if type(conv).forward is not nemos.forward:
        return None
    is_causal = (conv._left_padding, conv._right_padding, conv.padding) == (2, 1, (0, 0))
    return "causal" if is_causal else None


def _is_pointwise(conv: Any) -> bool:
    if type(conv).forward is not nn.Conv2d.forward:
        return False
    return (conv.kernel_size, conv.stride, conv.padding) == ((1, 1), (1, 1), (0, 0))


def _kind_of(activation: nn.Module) -> str | None:
    forward = type(activation).forward
    if forward is nn.ReLU.forward:
        return "relu"
    theirs = getattr(sys.modules.get("transformers.activations"), "SiLUActivation", nn.SiLU)
    return "silu" if forward is nn.SiLU.forward or forward is theirs.forward else None
