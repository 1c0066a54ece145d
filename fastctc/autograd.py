"""The ops as `torch.autograd.Function`s. `apply` takes an op's arguments positionally, in order."""

from fastctc._ctc.function import CTCLossFunction

__all__ = ["CTCLossFunction"]
