"""The ops as `torch.autograd.Function`s. `apply` takes an op's arguments positionally, in order."""

from fastctc._ce.function import CrossEntropyFunction
from fastctc._conv.function import ConvGateFunction, DepthwiseConv1dFunction
from fastctc._ctc.function import CTCLossFunction
from fastctc._linear_ce.function import LinearCrossEntropyFunction
from fastctc._linear_ctc.function import LinearCTCLossFunction, SelfConditionedCTCFunction

__all__ = [
    "CTCLossFunction",
    "ConvGateFunction",
    "CrossEntropyFunction",
    "DepthwiseConv1dFunction",
    "LinearCTCLossFunction",
    "LinearCrossEntropyFunction",
    "SelfConditionedCTCFunction",
]
