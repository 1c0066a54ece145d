"""How each library names and orders the parts of a Conformer's convolution module."""

import sys
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._patch.libraries.torch.modules import own_padding

LAST = "channels last"  # among the steps: the library transposes back here


class Mask(NamedTuple):
    """The forward's second argument."""

    places: tuple[str, ...]  # where it zeroes frames: "input", "gated" or "output"
    shape: str  # "?" is any size
    read: Callable[[Tensor], Tensor]  # gives (B, T), true in the padding
    make: Callable[[Tensor], Tensor]  # the other way, for the trial


def _causal(module: Any, conv: Any) -> tuple[int, int]:
    return conv.kernel_size[0] - 1, 0


class Row(NamedTuple):
    """`before`, then `first`, a GLU and `depthwise`, and then `after`. Steps are attribute names,
    or functions of the module and its states."""

    after: tuple[Any, ...]
    before: tuple[str, ...] = ()
    first: str = "pointwise_conv1"
    depthwise: str = "depthwise_conv"
    bypassed: tuple[str, ...] = ()  # the other modules whose work the fused op does, but for `glu`
    padding: Callable[[Any, Any], tuple[int, int]] = lambda module, conv: own_padding(conv)
    mask: Mask | None = None
    glu: str | None = None  # its `nn.GLU`, if it has one
    gate: Callable[[Any], str | None] = lambda module: "sigmoid"
    more_bias: Callable[[Any], Tensor] | None = None  # for `first`
    norm_is_last: Callable[[Any], bool] = lambda module: False  # its channels, in the first step
    first_is_linear: bool = False  # and not a convolution
    residual: bool = False
    context: str = ""  # the attribute with the zero frames that come before `first`, as in WeNet


def _phis_bias(module: Any) -> Tensor:
    size = module.glu.output_dim  # autocast may refuse a `cat`
    return F.pad(module.glu.b1.flatten(), (0, size)) + F.pad(module.glu.b2.flatten(), (size, 0))


def _unattended(mask: Tensor) -> Tensor:
    return ~(mask if mask.dtype == torch.bool else mask == 0).amax(2)[:, 0]


def _clamp(module: Any, x: Tensor) -> Tensor:
    return x.clamp(-module.gradient_clipping, module.gradient_clipping)


def _speechbrains_padding(module: Any, conv: Any) -> tuple[int, int]:
    left, right = own_padding(conv)
    return left, right - module.padding * module.causal


def _phis_gate(module: Any) -> str | None:
    activations = sys.modules["transformers.activations"]  # the compiler cannot import lazily
    cls = type(module.glu.glu_act)
    if cls is nn.Sigmoid:
        return "sigmoid"
    return "silu" if cls in (nn.SiLU, getattr(activations, "SiLUActivation", None)) else None


_VALID = Mask(("input",), "BT", lambda mask: mask == 0, lambda padding: ~padding)
_ONE_ROW = Mask(("gated",), "B1T", lambda mask: mask[:, 0] == 0, lambda padding: ~padding[:, None])
_WAV2VEC2 = Row(("batch_norm", "activation", "pointwise_conv2", "dropout"), ("layer_norm",))
_WAV2VEC2 = _WAV2VEC2._replace(glu="glu")
_W2V_BERT = _WAV2VEC2._replace(
    after=("depthwise_layer_norm", *_WAV2VEC2.after[1:]),
    padding=_causal,
    mask=_VALID,
    norm_is_last=lambda module: True,
)
_ESPNET = Row(
    ("norm", "activation", "pointwise_conv2"),
    mask=_ONE_ROW,
)
_PARAKEET = _ESPNET._replace(
    mask=Mask(("gated",), "B1?T", _unattended, lambda p: ~(p[:, None, None] | p[:, None, :, None]))
)
_GRANITE = Row(
    ("batch_norm", "silu", "down_conv", LAST, "dropout"),
    ("norm",),
    "up_conv",
    "depth_conv.conv",
    ("depth_conv",),
    lambda module, conv: module.depth_conv.padding,
    glu="glu",
)

# By the start of the class's package, and its name.
ROWS = {
    ("transformers", "Wav2Vec2ConformerConvolutionModule"): _WAV2VEC2,
    ("transformers", "Wav2Vec2BertConvolutionModule"): _W2V_BERT,
    ("transformers", "SeamlessM4Tv2ConformerConvolutionModule"): _W2V_BERT,
    ("transformers", "SeamlessM4TConformerConvolutionModule"): _WAV2VEC2._replace(mask=_VALID),
    ("transformers", "ParakeetEncoderConvolutionModule"): _PARAKEET,
    ("transformers", "LasrEncoderConvolutionModule"): _PARAKEET,
    ("transformers", "CohereAsrV2EncoderConvolutionModule"): _PARAKEET,
    ("transformers", "FastSpeech2ConformerConvolutionModule"): _PARAKEET,
    ("transformers", "GraniteSpeechConformerConvModule"): _GRANITE,
    ("transformers", "GraniteSpeechPlusConformerConvModule"): _GRANITE,
    ("transformers", "Gemma3nAudioConformerLightConv1d"): Row(
        (LAST, _clamp, "conv_norm", lambda module, x: F.silu(x), "linear_end"),
        ("pre_layer_norm",),
        "linear_start",
        "depthwise_conv1d",
        padding=lambda module, conv: (module.causal_padding, 0),
        first_is_linear=True,
        residual=True,
    ),
    ("transformers", "Phi4MultimodalAudioConvModule"): Row(
        ("dw_sep_conv_1d.pw_conv", "act", "ext_pw_conv_1d", LAST, "dropout"),
        ("layer_norm",),
        "glu.ext_pw_conv_1d",
        "dw_sep_conv_1d.dw_conv",
        # The stock module gives that pointwise convolution frames that it then cuts off.
        ("glu", "glu.glu_act", "dw_sep_conv_1d", "dw_sep_conv_1d.pw_conv"),
        lambda module, conv: (conv.padding[0], conv.padding[0] - module.kernel_size + 1),
        gate=_phis_gate,
        more_bias=_phis_bias,
    ),
    ("espnet", "ConvolutionModule"): _ESPNET,
    ("speechbrain", "ConvolutionModule"): Row(
        (LAST, "after_conv"),
        ("layer_norm",),
        "bottleneck.0",
        "conv",
        ("bottleneck",),
        _speechbrains_padding,
        Mask(("output",), "BT1", lambda mask: mask[..., 0], lambda padding: padding[..., None]),
        glu="bottleneck.1",
    ),
    ("nemo", "ConformerConvolution"): Row(
        ("batch_norm", "activation", "pointwise_conv2"),
        padding=lambda module, conv: (conv._left_padding, conv._right_padding),
        mask=Mask(("gated",), "BT", lambda mask: mask, lambda padding: padding),
        norm_is_last=lambda module: module.norm_type == "layer_norm",
        gate=lambda module: "sigmoid" if module.pointwise_activation == "glu_" else None,
    ),
    ("torchaudio", "_ConvolutionModule"): Row(
        ("sequential.3", "sequential.4", "sequential.5", "sequential.6"),
        ("layer_norm",),
        "sequential.0",
        "sequential.2",
        ("sequential",),
        glu="sequential.1",
    ),
    ("wenet", "ConvolutionModule"): _ESPNET._replace(
        padding=lambda module, conv: (module.lorder, 0) if module.lorder else own_padding(conv),
        mask=_ONE_ROW._replace(places=("input", "output")),
        norm_is_last=lambda module: getattr(module, "use_layer_norm", False),
        context="lorder",
    ),
}
