"""The C++ backend."""

import functools
import os

import torch

from fastctc import _cpu
from fastctc.backends import native
from fastctc.backends.interface import CtcProblem, CtcResults, RowGradient

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
SUPPORTED = _cpu.supported_kernels()
# AVX-512 is opt-in until it has passed the tests on a processor that has it.
_DEFAULT = "avx2" if "avx2" in SUPPORTED else "baseline"


@functools.cache
def kernels() -> _cpu.Kernels:
    name = os.environ.get("FASTCTC_CPU_ISA") or _DEFAULT
    if name in SUPPORTED:
        return SUPPORTED[name]
    if name in INSTRUCTION_SETS:
        raise RuntimeError(f"FASTCTC_CPU_ISA is {name!r}, which this processor does not support")
    raise ValueError(f"FASTCTC_CPU_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {name!r}")


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    params = native.ctc_forward_params(p, out)
    return kernels().ctc_forward(params, torch.get_num_threads(), out.frames.new_empty)


def row_gradient(p: RowGradient) -> None:
    kernels().row_gradient(native.row_gradient_params(p), torch.get_num_threads())
