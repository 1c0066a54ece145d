"""The parameters of the C++ and CUDA C++ kernels: tuples of the fields in csrc/params.h."""

from typing import TypeAlias

from torch import Tensor

from fastctc.backends.interface import (
    KERNEL_DTYPES,
    REDUCTIONS,
    CtcProblem,
    CtcResults,
    RowGradient,
)

Fields: TypeAlias = tuple["int | Fields", ...]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(x: Tensor) -> Fields:
    return (x.data_ptr(), KERNEL_DTYPES.index(x.dtype), *x.shape, *x.stride())


def ctc_forward_params(p: CtcProblem, out: CtcResults) -> Fields:
    return (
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


def row_gradient_params(p: RowGradient) -> Fields:
    return (
        _rows(p.x),
        _rows(p.grad),
        p.frames.data_ptr(),
        _address(p.stats),
        p.scale.data_ptr(),
        p.upstream.data_ptr(),
        p.upstream.stride(0) if p.upstream.dim() else 0,
        p.columns.data_ptr(),
        p.posterior.data_ptr(),
        p.columns.shape[1],
        p.dense,
    )
