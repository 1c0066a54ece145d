"""`--ops torch`: the model's calls of fastctc, as one would write them in plain PyTorch."""

from fastctc._ops.conv_gate import plain_conv_gate as conv_gate
from fastctc._ops.depthwise_conv1d import plain_depthwise_conv1d as depthwise_conv1d
from fastctc._ops.linear_ctc_loss import plain_linear_ctc_loss as linear_ctc_loss
from fastctc._ops.self_conditioned_ctc import plain_self_conditioned_ctc as self_conditioned_ctc

__all__ = ["conv_gate", "depthwise_conv1d", "linear_ctc_loss", "self_conditioned_ctc"]
