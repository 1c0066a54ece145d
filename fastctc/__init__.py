"""Fast, accurate drop-in training ops for PyTorch."""

import sys
from typing import TYPE_CHECKING, Any

from fastctc import _packing, _pickles
from fastctc._ops.align.forced_align import forced_align
from fastctc._ops.align.merge_tokens import TokenSpan, merge_tokens
from fastctc._ops.common.normalizer import global_normalizer, total_weight
from fastctc._ops.conv.causal_conv1d import causal_conv1d_fn
from fastctc._ops.conv.conv_gate import ConvGate, conv_gate
from fastctc._ops.conv.depthwise_conv1d import DepthwiseConv1d, depthwise_conv1d
from fastctc._ops.conv.glu_conv1d import GluConv1d, glu_conv1d
from fastctc._ops.conv.subsample_conv2d import SubsampleConv2d, subsample_conv2d
from fastctc._ops.ctc.ctc_greedy_decode import ctc_greedy_decode
from fastctc._ops.ctc.ctc_loss import CTCLoss, ctc_loss
from fastctc._ops.ctc.linear_ctc_loss import LinearCTCLoss, linear_ctc_loss
from fastctc._ops.ctc.self_conditioned_ctc import self_conditioned_ctc
from fastctc._ops.tokens.cross_entropy import CrossEntropyLoss, cross_entropy
from fastctc._ops.tokens.distillation_loss import DistillationLoss, distillation_loss
from fastctc._ops.tokens.linear_cross_entropy import LinearCrossEntropyLoss, linear_cross_entropy
from fastctc._ops.tokens.linear_distillation_loss import (
    LinearDistillationLoss,
    linear_distillation_loss,
)
from fastctc._ops.tokens.linear_log_probs import LinearLogProbs, linear_log_probs
from fastctc._ops.transducer.linear_rnnt_loss import LinearRNNTLoss, linear_rnnt_loss
from fastctc._ops.transducer.rnnt_loss import RNNTLoss, rnnt_loss
from fastctc._primitives.tokens import TokenStats
from fastctc.backends import available_backends, use_backend

# isort: split
from fastctc import autograd  # once the ops above are in the table

if TYPE_CHECKING:
    from fastctc._patch.api import PatchReport, patch, unpatch

__version__ = "0.2.0"
__all__ = [
    "CTCLoss",
    "ConvGate",
    "CrossEntropyLoss",
    "DepthwiseConv1d",
    "DistillationLoss",
    "GluConv1d",
    "LinearCTCLoss",
    "LinearCrossEntropyLoss",
    "LinearDistillationLoss",
    "LinearLogProbs",
    "LinearRNNTLoss",
    "PatchReport",
    "RNNTLoss",
    "SubsampleConv2d",
    "TokenSpan",
    "TokenStats",
    "autograd",
    "available_backends",
    "causal_conv1d_fn",
    "conv_gate",
    "cross_entropy",
    "ctc_greedy_decode",
    "ctc_loss",
    "depthwise_conv1d",
    "distillation_loss",
    "forced_align",
    "global_normalizer",
    "glu_conv1d",
    "linear_cross_entropy",
    "linear_ctc_loss",
    "linear_distillation_loss",
    "linear_log_probs",
    "linear_rnnt_loss",
    "merge_tokens",
    "patch",
    "rnnt_loss",
    "self_conditioned_ctc",
    "subsample_conv2d",
    "total_weight",
    "unpatch",
    "use_backend",
]
_pickles.publish(sys.modules[__name__])
_packing.watch()


def __getattr__(name: str) -> Any:
    if name not in ("PatchReport", "patch", "unpatch"):
        raise AttributeError(f"module 'fastctc' has no attribute {name!r}")
    from fastctc._patch import api

    return getattr(api, name)
