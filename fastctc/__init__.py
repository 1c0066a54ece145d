"""Fast, accurate drop-in training ops for PyTorch."""

from fastctc import autograd
from fastctc._ctc.api import CTCLoss, ctc_loss
from fastctc.backends import available_backends, use_backend

__version__ = "0.1.0"
__all__ = ["CTCLoss", "autograd", "available_backends", "ctc_loss", "use_backend"]
