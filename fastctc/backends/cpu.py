"""The C++ backend."""

import functools
import os

import torch
from torch import Tensor

from fastctc import _cpu
from fastctc.backends import conv_native, native
from fastctc.backends.conv_interface import ConvGradients, ConvProblem, ConvResults
from fastctc.backends.heads import FrameChunk, TokenGradient, TokenProblem, TokenResults
from fastctc.backends.interface import (
    CtcColumns,
    CtcProblem,
    CtcResults,
    RowGradient,
    empty_ctc_columns,
)

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
SUPPORTED = _cpu.supported_kernels()
_DEFAULT = next(name for name in reversed(INSTRUCTION_SETS) if name in SUPPORTED)


@functools.cache
def kernels() -> _cpu.Kernels:
    name = os.environ.get("FASTCTC_CPU_ISA") or _DEFAULT
    if name in SUPPORTED:
        return SUPPORTED[name]
    if name in INSTRUCTION_SETS:
        raise RuntimeError(f"FASTCTC_CPU_ISA is {name!r}, which this processor does not support")
    raise ValueError(f"FASTCTC_CPU_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {name!r}")


def conv_forward(p: ConvProblem, out: ConvResults) -> None:
    params = conv_native.forward_params(p, out)
    kernels().conv_forward(params, torch.get_num_threads(), out.stats.new_empty)


def conv_backward(p: ConvProblem, stats: Tensor, upstream: Tensor, grads: ConvGradients) -> None:
    params = conv_native.backward_params(p, stats, upstream, grads)
    kernels().conv_backward(params, torch.get_num_threads(), stats.new_empty)


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    params = native.ctc_forward_params(p, out)
    return kernels().ctc_forward(params, torch.get_num_threads(), out.frames.new_empty)


def row_gradient(p: RowGradient) -> None:
    kernels().row_gradient(native.row_gradient_params(p), torch.get_num_threads())


def ctc_columns(p: CtcProblem) -> tuple[CtcColumns, bool]:
    out = empty_ctc_columns(p, planes=1)
    return out, _cpu.ctc_labels(*native.ctc_labels_params(p, out))


def token_loss(p: TokenProblem, out: TokenResults) -> bool:
    return kernels().token_loss(native.token_loss_params(p, out), torch.get_num_threads())


def token_gradient(p: TokenGradient) -> None:
    kernels().token_gradient(native.token_gradient_params(p), torch.get_num_threads())


def frame_chunk(p: FrameChunk) -> None:
    kernels().frame_chunk(native.frame_chunk_params(p), torch.get_num_threads())


def rescale(source: Tensor, factor: Tensor, sink: Tensor) -> None:
    kernels().rescale(native.rescale_params(source, factor, sink), torch.get_num_threads())


def ask_for_huge_pages(fresh: Tensor) -> None:
    """Its first touch costs more in 4 KiB pages than computing what goes there does."""
    _cpu.ask_for_huge_pages(fresh.data_ptr(), fresh.nbytes)
