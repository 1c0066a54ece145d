"""The backend in plain PyTorch. It is written to be read, and computes in float64."""

from fastctc.reference.ctc import ctc_labels as ctc_labels
from fastctc.reference.ctc import ctc_lattice as ctc_lattice
from fastctc.reference.ctc import ctc_reduce as ctc_reduce
from fastctc.reference.rows import row_gradient as row_gradient
from fastctc.reference.rows import row_stats as row_stats

__all__: list[str] = []
