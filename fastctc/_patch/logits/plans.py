"""Which fused head stands for a loss on logits of a given formula, and with which arguments.

A formula's `dim` is where the logits have their classes, and its `curve` has their scale and cap.
"""

from collections.abc import Callable
from typing import Any, NamedTuple, Protocol

import torch
from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._linear.adapted import adapted
from fastctc._patch.logits.formula import Formula, Move, times
from fastctc._patch.logits.joint import JointProjection
from fastctc._patch.logits.shards import whole
from fastctc._torch.autocast import no_autocast
from fastctc._torch.private import tree_map_only
from fastctc._torch.tensors import base_of

# These speak of the logits' tensor, which a fused head does not have.
_ABOUT_THE_LOGITS = ("dim", "inplace_backward", "from_logits", "batch_first", "exact_grad")
_ONLY_OF_RNNT_LOSS = ("logit_lengths", "clamp", "fused_log_softmax")
_TAKE_DTENSORS = ("cross_entropy", "distillation_loss")


class Loss(NamedTuple):
    """An op of the table, or `gather` or `logsumexp`, and its arguments other than the logits."""

    name: str
    arguments: Arguments
    # The only classes that it is given, if it takes their softmax itself. A slice of the logits
    # could not be followed after a log-softmax over them all.
    classes: slice | None = None


class Plan(Protocol):
    def run(self, formula: Formula) -> Any: ...


class HeadPlan(NamedTuple):
    op: str  # the fused head
    arrange: Move  # from the layout of the logits to the one that it takes
    # The model has multiplied its logits by this. An op with no `logit_scale` gets its hidden
    # states and its bias multiplied instead.
    scale: float
    arguments: Arguments

    def run(self, formula: Formula) -> Any:
        with no_autocast(formula.first.input):
            input, weights, bias = formula.as_layer(self.scale)
        result = adapted(self.op, self.arrange(input), weights, linear_bias=bias, **self.arguments)
        return result if formula.first.shards is None else tree_map_only(Tensor, whole, result)


class JointPlan(NamedTuple):
    projection: JointProjection
    cells: torch.Size  # the first so many samples, frames and states
    classes: slice | None
    arguments: Arguments

    def run(self, formula: Formula) -> Any:
        batch, time, states = self.cells
        encoder = self.projection.input[:batch, :time]
        predictor = self.projection.predictor[:batch, :states]
        scale = formula.curve.scale
        with no_autocast(encoder):
            (weight,), bias = formula._replace(classes=self.classes).weights_and_bias(scale)
            weight = times(weight, scale)
        arguments = self.arguments | dict(linear_bias=bias)
        return self.projection.joining.fused_loss(encoder, predictor, weight, arguments)


def plan_for(loss: Loss, formula: Formula, dimensions: int) -> Plan | None:
    """`dimensions` is how many the logits have."""
    if loss.name not in _PLANNERS:
        return None
    is_sharded = any(projection.shards for projection in formula.projections())
    if is_sharded and not (loss.name in _TAKE_DTENSORS and formula.is_one_whole_layer()):
        return None
    return _PLANNERS[loss.name](loss, formula, dimensions)


def _cross_entropy(loss: Loss, formula: Formula, dimensions: int) -> Plan | None:
    arguments = loss.arguments
    if dimensions < 2 or arguments.get("dim", 1) % dimensions != formula.dim:
        return None
    # Only the plain loss is the same with and without a log-softmax before it.
    if formula.normalised and any(map(arguments.get, ("softcap", "z_loss", "return_stats"))):
        return None
    if arguments.get("softcap") is not None and formula.curve.cap is not None:
        return None
    arguments = _for_a_head(arguments)
    target = arguments.get("target")
    if target is not None and target.is_floating_point():
        arguments["target"] = target.movedim(formula.dim, -1)
    return HeadPlan(
        op="linear_cross_entropy",
        arrange=lambda hidden: hidden.movedim(formula.dim, -1),
        scale=1.0,
        arguments=arguments | formula.curve.options(),
    )


def _distillation_loss(loss: Loss, formula: Formula, dimensions: int) -> Plan | None:
    """A log-softmax before it changes nothing."""
    arguments = _for_a_head(loss.arguments)
    if dimensions < 2 or loss.arguments.get("dim", -1) % dimensions != formula.dim:
        return None
    arguments["teacher_input"] = arguments.pop("teacher").detach().movedim(formula.dim, -1)
    return HeadPlan(
        op="linear_distillation_loss",
        arrange=lambda hidden: hidden.movedim(formula.dim, -1),
        scale=1.0,
        arguments=arguments | formula.curve.options(),
    )


def _ctc_loss(loss: Loss, formula: Formula, dimensions: int) -> Plan | None:
    arguments = loss.arguments
    is_normalised = formula.normalised or arguments.get("from_logits")
    if not is_normalised or dimensions != 3 or formula.dim != 2 or formula.curve.cap is not None:
        return None
    batch_first = arguments.get("batch_first")
    return HeadPlan(
        op="linear_ctc_loss",
        arrange=lambda hidden: hidden if batch_first else hidden.transpose(0, 1),
        scale=formula.curve.scale,
        arguments=_for_a_head(arguments),
    )


def _rnnt_loss(loss: Loss, formula: Formula, dimensions: int) -> Plan | None:
    arguments = loss.arguments
    projection = formula.first
    if not isinstance(projection, JointProjection) or len(formula.terms) > 1:
        return None
    if dimensions != 4 or formula.dim != 3 or formula.curve.cap is not None:
        return None
    if arguments.get("clamp", -1) > 0 or (loss.classes and formula.classes):
        return None
    has_one_softmax = formula.normalised and not (arguments.get("durations") or loss.classes)
    if not (arguments.get("fused_log_softmax", True) or has_one_softmax):
        return None
    cells = _leading_cells(projection, formula)
    if cells is None:
        return None
    shared = {name: value for name, value in arguments.items() if name not in _ONLY_OF_RNNT_LOSS}
    shared["input_lengths"] = arguments["logit_lengths"]
    return JointPlan(projection, cells, loss.classes or formula.classes, shared)


def _leading_cells(projection: JointProjection, formula: Formula) -> torch.Size | None:
    """The shape of the cells that the moves leave, if they only cut the ends off its dimensions."""
    cells = projection.input.new_empty(*projection.shape_of_rows(), 1, dtype=torch.bool)
    moved = cells
    for move in formula.moves:
        moved = move(moved)
    if base_of(moved) is not cells or moved.storage_offset() or not moved.numel():
        return None
    for dim, size in enumerate(moved.shape):
        if size > cells.shape[dim] or (size > 1 and moved.stride(dim) != cells.stride(dim)):
            return None
    # Dropout numbers the cells frame by frame, so fewer states would give them another mask.
    if projection.joining.seed is not None and moved.shape[2] != cells.shape[2]:
        return None
    return moved.shape[:3]


def _for_a_head(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in _ABOUT_THE_LOGITS}


_PLANNERS: dict[str, Callable[[Loss, Formula, int], Plan | None]] = {
    "cross_entropy": _cross_entropy,
    "ctc_loss": _ctc_loss,
    "distillation_loss": _distillation_loss,
    "rnnt_loss": _rnnt_loss,
}
