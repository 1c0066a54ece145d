"""The convolutions' two `torch.library` ops, which allocate the results and call a backend.

They are opaque to torch.compile, and private: the Functions check their shapes. Both take the
fields of a `ConvProblem`, except that with a norm `x` is the gate and the input side by side.
"""

from typing import Any

import torch
from torch import Tensor

from fastctc._devices import check_lengths, debugging, refuse_meta, to_device
from fastctc._library import define
from fastctc.backends import resolve
from fastctc.backends.conv_interface import ConvGradients, ConvProblem, ConvResults
from fastctc.backends.interface import empty_gradient, result_dtype

_PROBLEM = (
    "Tensor x, Tensor? gate, Tensor? norm_weight, Tensor? norm_bias, Tensor weight, Tensor? bias,"
    " Tensor? lengths, Tensor? seed, SymInt left, bool residual, str? activation, float eps,"
    " float dropout_p"
)


def _halves(x: Tensor) -> list[Tensor]:
    """The input, which is the second half, and the gate."""
    gate, source = x.split_with_sizes([x.shape[2] // 2] * 2, 2)
    return [source, gate]


def _for_backend(p: ConvProblem) -> ConvProblem:
    return ConvProblem._make(
        (
            *(p[:2] if p.norm_weight is None else _halves(p.x)),
            *(None if parameter is None else parameter.contiguous() for parameter in p[2:6]),
            to_device("lengths", p.lengths, p.x.device),
            *p[7:],
        )
    )


def _empty_results(p: ConvProblem) -> ConvResults:
    batch, time, _ = p.x.shape
    return ConvResults(
        p.x.new_empty(batch, time, p.weight.shape[0]),
        p.x.new_empty(0 if p.norm_weight is None else (batch, time, 2), dtype=result_dtype(p.x)),
        p.x.new_empty(0 if p.lengths is None else batch, dtype=torch.int64),
    )


def _forward(requested_backend: str, *fields: Any) -> ConvResults:
    p = ConvProblem._make(fields)
    backend = resolve(requested_backend, p.x.device, p.x.dtype)
    if p.lengths is not None and (p.lengths.is_cpu or p.x.is_cpu or debugging()):
        check_lengths("lengths", p.lengths.tolist(), p.x.shape[1], "the frames of x")
    results = _empty_results(p)
    backend.conv_forward(_for_backend(p), results)
    return results


def _forward_shapes(requested_backend: str, *fields: Any) -> tuple[Tensor, ...]:
    p = ConvProblem._make(fields)
    refuse_meta("lengths", p.lengths, "x", p.x)
    return tuple(_empty_results(p))


def _empty_gradients(needed: list[bool], fields: tuple[Any, ...]) -> list[Tensor | None]:
    return [
        None if not need else empty_gradient(like) if i < 2 else like.new_empty(like.shape)
        for i, (need, like) in enumerate(zip(needed, fields, strict=False))
    ]


def _backward(
    requested_backend: str, upstream: Tensor, stats: Tensor, needed: list[bool], *fields: Any
) -> list[Tensor]:
    p, grads = ConvProblem._make(fields), _empty_gradients(needed, fields)
    wide = grads[:2] if p.norm_weight is None or grads[0] is None else _halves(grads[0])
    resolve(requested_backend, p.x.device, p.x.dtype).conv_backward(
        _for_backend(p), stats.contiguous(), upstream, ConvGradients._make((*wide, *grads[2:]))
    )
    return [grad for grad in grads if grad is not None]


def _backward_shapes(
    requested_backend: str, upstream: Tensor, stats: Tensor, needed: list[bool], *fields: Any
) -> list[Tensor]:
    return [grad for grad in _empty_gradients(needed, fields) if grad is not None]


conv_forward = define(
    f"_conv_forward(str backend, {_PROBLEM}) -> (Tensor, Tensor, Tensor)", _forward, _forward_shapes
)
# `needed` has a flag for each of the first six fields. Only those gradients come back.
conv_backward = define(
    f"_conv_backward(str backend, Tensor upstream, Tensor stats, bool[] needed, {_PROBLEM})"
    " -> Tensor[]",
    _backward,
    _backward_shapes,
)
