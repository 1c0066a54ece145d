"""The ops as `torch.autograd.Function`s. `apply` takes an op's arguments positionally, in order."""

from fastctc._ce.function import CrossEntropyFunction
from fastctc._ctc.function import CTCLossFunction
from fastctc._linear_ce.function import LinearCrossEntropyFunction
from fastctc._linear_ctc.function import LinearCTCLossFunction, SelfConditionedCTCFunction

__all__ = [
    "CTCLossFunction",
    "CrossEntropyFunction",
    "LinearCTCLossFunction",
    "LinearCrossEntropyFunction",
    "SelfConditionedCTCFunction",
]
