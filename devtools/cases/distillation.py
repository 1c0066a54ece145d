"""Inputs and float64 oracles of the losses with soft targets, for the tests and the benchmarks."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor

import fastctc
from devtools.cases.ctc import Device, plain_op
from devtools.cases.tokens import differentiate

BETAS = (0.0, 0.001, 0.3, 0.5, 0.9, 1.0)
plain_distillation = plain_op("distillation_loss")
plain_linear_distillation = plain_op("linear_distillation_loss")


def in_float64(options: dict[str, Any]) -> dict[str, Any]:
    return {
        name: value.double() if torch.is_tensor(value) and value.is_floating_point() else value
        for name, value in options.items()
    }


def run_distillation(
    x: Tensor, teacher: Tensor, device: Device = "cpu", **options: Any
) -> list[Tensor]:
    return differentiate(fastctc.distillation_loss, [x], device, teacher=teacher, **options)


def expected_distillation(x: Tensor, teacher: Tensor, **options: Any) -> list[Tensor]:
    return differentiate(plain_distillation, [x.double()], teacher=teacher.double(), **options)


def run_head(
    layer: Iterable[Tensor],
    device: Device = "cpu",
    op: Callable[..., Any] = fastctc.linear_distillation_loss,
    **options: Any,
) -> list[Tensor]:
    """`layer` has the student's input, weight and bias."""

    def call(x: Tensor, matrix: Tensor, bias: Tensor | None = None, **options: object) -> Any:
        return op(x, matrix, linear_bias=bias, **options)

    return differentiate(call, layer, device, **options)


def expected_head(layer: Iterable[Tensor], **options: Any) -> list[Tensor]:
    exact = [tensor.double() for tensor in layer]
    return run_head(exact, op=plain_linear_distillation, **in_float64(options))
