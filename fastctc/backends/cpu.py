"""The C++ backend. The tuples built here list the fields of the structs in csrc/params.h."""

import functools
import os
from typing import TypeAlias

import torch
from torch import Tensor

from fastctc import _cpu
from fastctc.backends.interface import KERNEL_DTYPES, REDUCTIONS, CtcProblem, CtcResults

Fields: TypeAlias = tuple["int | Fields", ...]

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


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(x: Tensor) -> Fields:
    return (x.data_ptr(), KERNEL_DTYPES.index(x.dtype), *x.shape, *x.stride())


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    params = (
        _rows(p.x),
        p.targets.data_ptr(),
        p.targets.shape[-1],
        p.targets.dim() == 2,
        p.input_lengths.data_ptr(),
        p.target_lengths.data_ptr(),
        _address(p.weight),
        _address(p.normalizer),
        p.blank,
        p.longest,
        REDUCTIONS.index(p.reduction),
        p.zero_infinity,
        out.loss.data_ptr(),
        out.scale.data_ptr(),
        out.frames.data_ptr(),
        out.stats.data_ptr() if p.from_logits else 0,
        out.columns.data_ptr(),
        out.posterior.data_ptr() if p.need_grad else 0,
        out.columns.shape[1],
    )
    return kernels().ctc_forward(params, torch.get_num_threads(), out.frames.new_empty)


def row_gradient(
    x: Tensor,
    grad: Tensor,
    stats: Tensor | None,
    frames: Tensor,
    scale: Tensor,
    upstream: Tensor,
    columns: Tensor,
    posterior: Tensor,
    dense: bool,
) -> None:
    params = (
        _rows(x),
        _rows(grad),
        frames.data_ptr(),
        _address(stats),
        scale.data_ptr(),
        upstream.data_ptr(),
        upstream.stride(0) if upstream.dim() else 0,
        columns.data_ptr(),
        posterior.data_ptr(),
        columns.shape[1],
        dense,
    )
    kernels().row_gradient(params, torch.get_num_threads())
