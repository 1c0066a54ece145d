"""CTC's two `torch.library` ops, which allocate the results and call a backend.

They are opaque to torch.compile, and private: `CTCLossFunction` checks their shapes.
"""

from typing import Any

import torch
from torch import Tensor

from fastctc._ctc.arguments import LOG_PROBS, MAX_TARGET_LENGTH, Names
from fastctc._ctc.capture import load_for_capture
from fastctc._ctc.values import check_values
from fastctc._devices import debugging, refuse_meta, to_device
from fastctc._library import define
from fastctc.backends import resolve
from fastctc.backends.interface import (
    CtcProblem,
    CtcResults,
    RowGradient,
    empty_ctc_results,
    empty_gradient,
)

# The fields of a CtcProblem that may be on any device, under their public names.
_SMALL = tuple(
    enumerate(["targets", "input_lengths", "target_lengths", "sample_weight", "normalizer"], 1)
)


def problem_on(fields: tuple[Any, ...], device: torch.device) -> CtcProblem:
    moved = list(fields)
    for i, name in _SMALL:
        moved[i] = to_device(name, fields[i], device)
    return CtcProblem._make(moved)


def check_problem(fields: tuple[Any, ...], names: Names = LOG_PROBS) -> None:
    if fields[0].is_cpu or debugging():
        fields = problem_on(fields, torch.device("cpu"))
    check_values(CtcProblem._make(fields), names)


def refuse_meta_labels(fields: tuple[Any, ...], input_name: str) -> None:
    for i, name in _SMALL:
        refuse_meta(name, fields[i], input_name, fields[0])


def _forward(requested_backend: str, *fields: Any) -> CtcResults:
    x = fields[0]
    backend, problem = resolve(requested_backend, x.device, x.dtype), problem_on(fields, x.device)
    if problem.longest == MAX_TARGET_LENGTH:  # refuse a longer one before allocating for it
        check_problem(fields)
    results = empty_ctc_results(problem)
    if not backend.ctc_forward(problem, results):
        check_problem(fields)
    if fields[3].is_cuda:
        load_for_capture(backend, problem)
    return results


def _forward_shapes(requested_backend: str, *fields: Any) -> tuple[Tensor, ...]:
    refuse_meta_labels(fields, "log_probs")
    return tuple(empty_ctc_results(CtcProblem._make(fields)))


def _backward(
    requested_backend: str,
    x: Tensor,
    upstream: Tensor,
    scale: Tensor,
    frames: Tensor,
    stats: Tensor | None,
    columns: Tensor,
    posterior: Tensor,
    dense: bool,
) -> Tensor:
    grad = empty_gradient(x)
    # Saved-tensor hooks may give tensors back with other strides.
    problem = RowGradient(
        x,
        grad,
        None if stats is None else stats.contiguous(),
        frames.contiguous(),
        scale.contiguous(),
        upstream,
        columns.contiguous(),
        posterior.contiguous(),
        dense,
    )
    resolve(requested_backend, x.device, x.dtype).row_gradient(problem)
    return grad


ctc_forward = define(
    "_ctc_forward(str backend, Tensor x, Tensor targets, Tensor input_lengths,"
    " Tensor target_lengths, Tensor? weight, Tensor? normalizer, int blank, SymInt longest,"
    " str reduction, bool zero_infinity, bool from_logits, bool need_grad)"
    " -> (Tensor, Tensor, Tensor, Tensor, Tensor, Tensor)",
    _forward,
    _forward_shapes,
)
ctc_backward = define(
    "_ctc_backward(str backend, Tensor x, Tensor upstream, Tensor scale, Tensor frames,"
    " Tensor? stats, Tensor columns, Tensor posterior, bool dense) -> Tensor",
    _backward,
    lambda _, x, *rest: empty_gradient(x),
)
