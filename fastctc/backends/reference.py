"""The backend in plain PyTorch."""

from fastctc._primitives import align, chunks, conv, ctc_head, lattice, rows, tokens
from fastctc.backends.base import KERNELS, Backend

backend = Backend()
for _primitive in (align, chunks, conv, ctc_head, lattice, rows, tokens):
    vars(backend).update({k: v for k, v in vars(_primitive).items() if k in KERNELS})
