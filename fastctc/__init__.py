"""Fast, accurate drop-in training ops for PyTorch."""

from typing import TYPE_CHECKING, Any

from fastctc import autograd
from fastctc._ce.api import CrossEntropyLoss, cross_entropy
from fastctc._ce.normalizer import global_normalizer, total_weight
from fastctc._conv.api import ConvGate, DepthwiseConv1d, conv_gate, depthwise_conv1d
from fastctc._ctc.api import CTCLoss, ctc_loss
from fastctc._linear_ce.api import LinearCrossEntropyLoss, linear_cross_entropy
from fastctc._linear_ctc.api import LinearCTCLoss, linear_ctc_loss, self_conditioned_ctc
from fastctc.backends import available_backends, use_backend

if TYPE_CHECKING:
    from fastctc._patch.api import PatchReport, patch, unpatch

__version__ = "0.1.0"
__all__ = [
    "CTCLoss",
    "ConvGate",
    "CrossEntropyLoss",
    "DepthwiseConv1d",
    "LinearCTCLoss",
    "LinearCrossEntropyLoss",
    "PatchReport",
    "autograd",
    "available_backends",
    "conv_gate",
    "cross_entropy",
    "ctc_loss",
    "depthwise_conv1d",
    "global_normalizer",
    "linear_cross_entropy",
    "linear_ctc_loss",
    "patch",
    "self_conditioned_ctc",
    "total_weight",
    "unpatch",
    "use_backend",
]


def __getattr__(name: str) -> Any:
    if name not in ("PatchReport", "patch", "unpatch"):
        raise AttributeError(f"module 'fastctc' has no attribute {name!r}")
    from fastctc._patch import api

    return getattr(api, name)
