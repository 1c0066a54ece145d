"""How each library names and orders the parts of a Conformer's convolution module.

Each library's module has settings of its own, so the functions here take it as `Any`.
"""

import sys
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import torch
import torch.nn.functional as F
from torch import Tensor, nn

from fastctc._patch.libraries.torch.convolution import own_padding
from fastctc._patch.swap.swapped import is_made_by_swap

# A step is the path of a part, a function of the module and its states, or `CHANNELS_LAST`.
Step = str | Callable[[Any, Tensor], Tensor]
CHANNELS_LAST = "channels last"  # the library transposes back here

Place = Literal["input", "gated", "output"]
Gate = Literal["sigmoid", "silu"]


class Mask(NamedTuple):
    """The forward's second argument."""

    places: tuple[Place, ...]  # where it zeroes frames
    shape: str  # a letter for each dimension: "B", "T", "1", or "?" for any size
    to_padding: Callable[[Tensor], Tensor]  # gives (B, T), true in the padding
    from_padding: Callable[[Tensor], Tensor]  # the other way, for the trial


class Recipe(NamedTuple):
    """The module runs `before`, then `first`, a GLU and `depthwise`, and then `after`."""

    after: tuple[Step, ...]
    before: tuple[str, ...] = ()
    first: str = "pointwise_conv1"
    first_is_linear: bool = False  # and not a convolution
    first_bias: Callable[[Any], Tensor] | None = None  # beside the one that `first` has
    glu: str | None = None  # its `nn.GLU`, if it has one
    gate: Callable[[Any], Gate | None] = lambda module: "sigmoid"
    depthwise: str = "depthwise_conv"
    padding: Callable[[Any, Any], tuple[int, int]] = lambda module, conv: own_padding(conv)
    bypassed: tuple[str, ...] = ()  # the other parts whose work the fused op does, but for `glu`
    # Whether the first step of `after` takes its channels last.
    norm_takes_channels_last: Callable[[Any], bool] = lambda module: False
    mask: Mask | None = None
    residual: bool = False
    # The attribute with the number of zero frames that come before `first`, as in WeNet. Such a
    # module also returns the next call's cache.
    context: str | None = None


def _unattended(mask: Tensor) -> Tensor:
    attended = mask if mask.dtype == torch.bool else mask == 0
    return ~attended.amax(2)[:, 0]


def _attention_mask(padding: Tensor) -> Tensor:
    return ~(padding[:, None, None] | padding[:, None, :, None])


_VALID_FRAMES = Mask(
    places=("input",),
    shape="BT",
    to_padding=lambda mask: mask == 0,
    from_padding=lambda padding: ~padding,
)
_ONE_ROW = Mask(
    places=("gated",),
    shape="B1T",
    to_padding=lambda mask: mask[:, 0] == 0,
    from_padding=lambda padding: ~padding[:, None],
)

_WAV2VEC2 = Recipe(
    before=("layer_norm",),
    glu="glu",
    after=("batch_norm", "activation", "pointwise_conv2", "dropout"),
)
_WAV2VEC2_BERT = _WAV2VEC2._replace(
    padding=lambda module, conv: (conv.kernel_size[0] - 1, 0),
    after=("depthwise_layer_norm", "activation", "pointwise_conv2", "dropout"),
    norm_takes_channels_last=lambda module: True,
    mask=_VALID_FRAMES,
)
_SEAMLESS = _WAV2VEC2._replace(mask=_VALID_FRAMES)
_ESPNET = Recipe(after=("norm", "activation", "pointwise_conv2"), mask=_ONE_ROW)
_PARAKEET = _ESPNET._replace(
    mask=Mask(places=("gated",), shape="B1?T", to_padding=_unattended, from_padding=_attention_mask)
)
_GRANITE = Recipe(
    before=("norm",),
    first="up_conv",
    glu="glu",
    depthwise="depth_conv.conv",
    padding=lambda module, conv: module.depth_conv.padding,
    bypassed=("depth_conv",),
    after=("batch_norm", "silu", "down_conv", CHANNELS_LAST, "dropout"),
)


def _gemmas_clamp(module: Any, x: Tensor) -> Tensor:
    return x.clamp(-module.gradient_clipping, module.gradient_clipping)


_GEMMA = Recipe(
    before=("pre_layer_norm",),
    first="linear_start",
    first_is_linear=True,
    depthwise="depthwise_conv1d",
    padding=lambda module, conv: (module.causal_padding, 0),
    after=(CHANNELS_LAST, _gemmas_clamp, "conv_norm", lambda module, x: F.silu(x), "linear_end"),
    residual=True,
)


def _phis_bias(module: Any) -> Tensor:
    size = module.glu.output_dim  # autocast may refuse a `cat`
    return F.pad(module.glu.b1.flatten(), (0, size)) + F.pad(module.glu.b2.flatten(), (size, 0))


def _phis_gate(module: Any) -> Gate | None:
    activations = sys.modules["transformers.activations"]  # the compiler cannot import lazily
    cls = type(module.glu.glu_act)
    if cls is nn.Sigmoid:
        return "sigmoid"
    if cls in (nn.SiLU, getattr(activations, "SiLUActivation", None)):
        return "silu"
    return None


_PHI = Recipe(
    before=("layer_norm",),
    first="glu.ext_pw_conv_1d",
    first_bias=_phis_bias,
    gate=_phis_gate,
    depthwise="dw_sep_conv_1d.dw_conv",
    padding=lambda module, conv: (conv.padding[0], conv.padding[0] - module.kernel_size + 1),
    # The stock module gives that pointwise convolution frames that it then cuts off.
    bypassed=("glu", "glu.glu_act", "dw_sep_conv_1d", "dw_sep_conv_1d.pw_conv"),
    after=("dw_sep_conv_1d.pw_conv", "act", "ext_pw_conv_1d", CHANNELS_LAST, "dropout"),
)


def _speechbrains_padding(module: Any, conv: nn.Conv1d) -> tuple[int, int]:
    left, right = own_padding(conv)
    if module.causal:
        right -= module.padding
    return left, right


_SPEECHBRAIN = Recipe(
    before=("layer_norm",),
    first="bottleneck.0",
    glu="bottleneck.1",
    depthwise="conv",
    padding=_speechbrains_padding,
    bypassed=("bottleneck",),
    after=(CHANNELS_LAST, "after_conv"),
    mask=Mask(
        places=("output",),
        shape="BT1",
        to_padding=lambda mask: mask[..., 0],
        from_padding=lambda padding: padding[..., None],
    ),
)
_NEMO = Recipe(
    gate=lambda module: "sigmoid" if module.pointwise_activation == "glu_" else None,
    padding=lambda module, conv: (conv._left_padding, conv._right_padding),
    after=("batch_norm", "activation", "pointwise_conv2"),
    norm_takes_channels_last=lambda module: module.norm_type == "layer_norm",
    mask=Mask(
        places=("gated",),
        shape="BT",
        to_padding=lambda mask: mask,
        from_padding=lambda padding: padding,
    ),
)
_TORCHAUDIO = Recipe(
    before=("layer_norm",),
    first="sequential.0",
    glu="sequential.1",
    depthwise="sequential.2",
    bypassed=("sequential",),
    after=("sequential.3", "sequential.4", "sequential.5", "sequential.6"),
)
_WENET = _ESPNET._replace(
    padding=lambda module, conv: (module.lorder, 0) if module.lorder else own_padding(conv),
    norm_takes_channels_last=lambda module: getattr(module, "use_layer_norm", False),
    mask=_ONE_ROW._replace(places=("input", "output")),
    context="lorder",
)

# By the class's package and its name. "espnet" stands for "espnet2" too.
_RECIPES = {
    ("transformers", "Wav2Vec2ConformerConvolutionModule"): _WAV2VEC2,
    ("transformers", "Wav2Vec2BertConvolutionModule"): _WAV2VEC2_BERT,
    ("transformers", "SeamlessM4Tv2ConformerConvolutionModule"): _WAV2VEC2_BERT,
    ("transformers", "SeamlessM4TConformerConvolutionModule"): _SEAMLESS,
    ("transformers", "ParakeetEncoderConvolutionModule"): _PARAKEET,
    ("transformers", "LasrEncoderConvolutionModule"): _PARAKEET,
    ("transformers", "CohereAsrV2EncoderConvolutionModule"): _PARAKEET,
    ("transformers", "FastSpeech2ConformerConvolutionModule"): _PARAKEET,
    ("transformers", "GraniteSpeechConformerConvModule"): _GRANITE,
    ("transformers", "GraniteSpeechPlusConformerConvModule"): _GRANITE,
    ("transformers", "Gemma3nAudioConformerLightConv1d"): _GEMMA,
    ("transformers", "Phi4MultimodalAudioConvModule"): _PHI,
    ("espnet", "ConvolutionModule"): _ESPNET,
    ("speechbrain", "ConvolutionModule"): _SPEECHBRAIN,
    ("nemo", "ConformerConvolution"): _NEMO,
    ("torchaudio", "_ConvolutionModule"): _TORCHAUDIO,
    ("wenet", "ConvolutionModule"): _WENET,
}


def _name_of(cls: type) -> tuple[str, str]:
    package = cls.__module__.partition(".")[0]
    return package.removesuffix("2"), cls.__name__


def known_base(cls: type) -> type | None:
    """The class with a recipe that this one is or derives from."""
    for base in cls.__mro__:
        if _name_of(base) in _RECIPES and not is_made_by_swap(base):
            return base
    return None


def recipe_of(cls: type) -> Recipe:
    return _RECIPES[_name_of(known_base(cls) or cls)]
