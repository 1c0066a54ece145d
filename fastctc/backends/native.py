"""The parameters of the C++ and CUDA C++ kernels: tuples of the fields in csrc/*params.h."""

from typing import TypeAlias

from torch import Tensor

from fastctc.backends.heads import (
    FRAME_MODES,
    FrameChunk,
    TokenGradient,
    TokenProblem,
    TokenResults,
)
from fastctc.backends.interface import (
    KERNEL_DTYPES,
    REDUCTIONS,
    CtcColumns,
    CtcProblem,
    CtcResults,
    RowGradient,
)

Fields: TypeAlias = tuple["float | Fields", ...]


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(x: Tensor) -> Fields:
    return (x.data_ptr(), KERNEL_DTYPES.index(x.dtype), *x.shape, *x.stride())


def _ctc_inputs(p: CtcProblem) -> Fields:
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
    )


def ctc_labels_params(p: CtcProblem, out: CtcColumns) -> tuple[Fields, Fields]:
    width = out.columns.shape[1]
    return (*_ctc_inputs(p), *[0] * 6, width), (*map(_address, out), width, p.longest)


def ctc_forward_params(p: CtcProblem, out: CtcResults) -> Fields:
    return (
        *_ctc_inputs(p),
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


def token_loss_params(p: TokenProblem, out: TokenResults) -> Fields:
    inputs = (p.target, p.mask, p.token_weight, p.class_weight)
    return (_rows(p.x), *map(_address, inputs), p.ignore_index, p.options, *map(_address, out))


def token_gradient_params(p: TokenGradient) -> Fields:
    return (
        _rows(p.x),
        _rows(p.grad),
        *map(_address, (p.labels, p.terms, p.class_weight, p.upstream)),
        p.upstream.stride(0) if p.upstream.dim() else 0,
        _address(p.divisor),
        p.options,
    )


def frame_chunk_params(p: FrameChunk) -> Fields:
    return (
        _rows(p.logits[None]),
        _address(p.feedback),
        FRAME_MODES.index(p.mode),
        p.frames.data_ptr(),
        p.factor.shape[1],
        *map(_address, (p.factor, p.columns, p.label_logits, p.posterior)),
        p.columns.shape[1],
        *map(_address, (p.label_stats, p.excess, p.scratch)),
    )


def rescale_params(source: Tensor, factor: Tensor, sink: Tensor) -> Fields:
    return (
        *(source.data_ptr(), KERNEL_DTYPES.index(source.dtype)),
        *(sink.data_ptr(), KERNEL_DTYPES.index(sink.dtype)),
        source.numel(),
        factor.data_ptr(),
    )
