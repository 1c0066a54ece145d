"""The parameters of the C++ and CUDA C++ convolutions: tuples of the fields in conv_params.h."""

from torch import Tensor

from fastctc.backends.conv_interface import ACTIVATIONS, ConvGradients, ConvProblem, ConvResults
from fastctc.backends.interface import KERNEL_DTYPES
from fastctc.backends.native import Fields, _address, _rows


def _optional_rows(x: Tensor | None) -> Fields:
    return (0,) * 8 if x is None else _rows(x)


def _parameter(x: Tensor | None) -> Fields:
    return (0, 0) if x is None else (x.data_ptr(), KERNEL_DTYPES.index(x.dtype))


def _conv(p: ConvProblem, stats: Tensor) -> Fields:
    return (
        _rows(p.x),
        _optional_rows(p.gate),
        *map(_parameter, (p.norm_weight, p.norm_bias, p.weight, p.bias)),
        _address(p.lengths),
        _address(p.seed),
        p.weight.shape[2],
        p.left,
        p.residual,
        ACTIVATIONS.index(p.activation),
        p.eps,
        *p.dropout(),
        0 if p.norm_weight is None else stats.data_ptr(),
    )


def forward_params(p: ConvProblem, out: ConvResults) -> Fields:
    return (_conv(p, out.stats), _rows(out.out), out.lengths.data_ptr())


def backward_params(
    p: ConvProblem, stats: Tensor, upstream: Tensor, grads: ConvGradients
) -> Fields:
    return (
        _conv(p, stats),
        *map(_optional_rows, (upstream, grads.x, grads.gate)),
        *map(_parameter, (grads.norm_weight, grads.norm_bias, grads.weight, grads.bias)),
    )
