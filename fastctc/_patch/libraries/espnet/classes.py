"""What we use of ESPnet's classes. These only describe them, and nothing here imports ESPnet."""

from torch import nn

from fastctc._patch.swap.known import Known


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


CTC = Known[CtcModule](("espnet2.asr.ctc", "CTC"))
UNIT = Known[Unit](("espnet2.asr.layers.cgmlp", "ConvolutionalSpatialGatingUnit"))
MLP = Known[Mlp](("espnet2.asr.layers.cgmlp", "ConvolutionalGatingMLP"))

_ASR_MODEL = ("espnet2.asr.espnet_model", "ESPnetASRModel")
_OWSM_CTC = ("espnet2.s2t.espnet_ctc_model", "ESPnetS2TCTCModel")
ASR_MODEL = Known[Recogniser](_ASR_MODEL)
OWSM_CTC = Known[Recogniser](_OWSM_CTC)
RECOGNISERS = Known[nn.Module](
    _ASR_MODEL, _OWSM_CTC, ("espnet2.s2t.espnet_model", "ESPnetS2TModel")
)

ENCODERS = Known[Encoder](
    ("espnet2.asr.encoder.e_branchformer_ctc_encoder", "EBranchformerCTCEncoder"),
    ("espnet2.asr.encoder.e_branchformer_encoder", "EBranchformerEncoder"),
    ("espnet2.asr.encoder.conformer_encoder", "ConformerEncoder"),
    ("espnet2.asr.encoder.transformer_encoder", "TransformerEncoder"),
)
_BRANCHFORMER_LAYERS = (
    ("espnet2.asr.encoder.e_branchformer_ctc_encoder", "EBranchformerEncoderLayer"),
    ("espnet2.asr.encoder.e_branchformer_encoder", "EBranchformerEncoderLayer"),
)
BRANCHFORMER_LAYERS = Known[BranchformerLayer](*_BRANCHFORMER_LAYERS)
ENCODER_LAYERS = Known[nn.Module](
    *_BRANCHFORMER_LAYERS,
    ("espnet2.asr.encoder.conformer_encoder", "EncoderLayer"),
    ("espnet2.asr.encoder.transformer_encoder", "EncoderLayer"),
)
