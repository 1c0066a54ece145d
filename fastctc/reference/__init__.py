"""The backend in plain PyTorch. It is written to be read, and computes in float64."""

from fastctc.reference.ctc import ctc_forward as ctc_forward
from fastctc.reference.rows import row_gradient as row_gradient
