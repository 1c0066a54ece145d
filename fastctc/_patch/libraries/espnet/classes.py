"""What we use of ESPnet's classes. These only describe them, and nothing here imports ESPnet."""

import sys
from typing import Any, Generic, TypeGuard, TypeVar

from torch import nn

from fastctc._patch.swap.checks import why_not_stock

_Described = TypeVar("_Described", bound=nn.Module)


class CtcModule(nn.Module):
    ctc_type: str
    ctc_lo: nn.Linear  # the output layer
    ctc_loss: nn.CTCLoss  # if its type is "builtin"
    dropout_rate: float
    reduce: bool


class SmoothedLoss(nn.Module):
    criterion: nn.KLDivLoss
    size: int  # the number of classes
    smoothing: float
    confidence: float
    padding_idx: int
    normalize_length: bool


class Unit(nn.Module):
    """cgMLP's gating unit."""

    norm: nn.LayerNorm
    conv: nn.Conv1d
    linear: nn.Linear | None
    act: nn.Module
    dropout: nn.Dropout


class Mlp(nn.Module):
    channel_proj1: nn.Module  # a `Sequential` that ends with a GELU
    csgu: nn.Module


class BranchformerLayer(nn.Module):
    depthwise_conv_fusion: nn.Conv1d


class Encoder(nn.Module):
    encoders: nn.Sequential  # its layers, which return their states and the mask
    conditioning_layer: nn.Linear
    interctc_layer_idx: list[int]


class Recogniser(nn.Module):
    encoder: Encoder
    ctc: CtcModule
    interctc_weight: float
    ctc_asr_only: list[bool]  # only OWSM-CTC has this, for each head
    aux_ctc: dict[str, str] | None  # only the ASR model has this


class Known(Generic[_Described]):
    """One or several classes of ESPnet's, of which `_Described` tells."""

    def __init__(self, *names: tuple[str, str]) -> None:
        """Each name is a file in `espnet2`, and a class in it."""
        self._names = names

    def loaded(self) -> list[type[Any]]:
        """A class that nobody has imported can have no instance."""
        found = [
            getattr(sys.modules.get(f"espnet2.{file}"), name, None) for file, name in self._names
        ]
        return [cls for cls in found if cls is not None]

    def class_of(self, module: object) -> type[Any] | None:
        """The one of them that it is an instance of."""
        return next((cls for cls in self.loaded() if isinstance(module, cls)), None)

    def why_not_stock(self, module: nn.Module, *methods: str) -> str | None:
        """For an instance of one of them."""
        cls = self.class_of(module)
        assert cls is not None
        return why_not_stock(module, cls, *methods)

    def includes(self, module: object) -> TypeGuard[_Described]:
        return self.class_of(module) is not None


CTC = Known[CtcModule](("asr.ctc", "CTC"))
UNIT = Known[Unit](("asr.layers.cgmlp", "ConvolutionalSpatialGatingUnit"))
MLP = Known[Mlp](("asr.layers.cgmlp", "ConvolutionalGatingMLP"))

_ASR_MODEL = ("asr.espnet_model", "ESPnetASRModel")
_OWSM_CTC = ("s2t.espnet_ctc_model", "ESPnetS2TCTCModel")
ASR_MODEL = Known[Recogniser](_ASR_MODEL)
OWSM_CTC = Known[Recogniser](_OWSM_CTC)
RECOGNISERS = Known[nn.Module](_ASR_MODEL, _OWSM_CTC, ("s2t.espnet_model", "ESPnetS2TModel"))

ENCODERS = Known[Encoder](
    ("asr.encoder.e_branchformer_ctc_encoder", "EBranchformerCTCEncoder"),
    ("asr.encoder.e_branchformer_encoder", "EBranchformerEncoder"),
    ("asr.encoder.conformer_encoder", "ConformerEncoder"),
    ("asr.encoder.transformer_encoder", "TransformerEncoder"),
)
_BRANCHFORMER_LAYERS = (
    ("asr.encoder.e_branchformer_ctc_encoder", "EBranchformerEncoderLayer"),
    ("asr.encoder.e_branchformer_encoder", "EBranchformerEncoderLayer"),
)
BRANCHFORMER_LAYERS = Known[BranchformerLayer](*_BRANCHFORMER_LAYERS)
ENCODER_LAYERS = Known[nn.Module](
    *_BRANCHFORMER_LAYERS,
    ("asr.encoder.conformer_encoder", "EncoderLayer"),
    ("asr.encoder.transformer_encoder", "EncoderLayer"),
)
