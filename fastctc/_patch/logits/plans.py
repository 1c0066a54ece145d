"""Which fused head stands for a loss on logits of a given formula, and with which arguments.

A formula's `dim` is where the logits have their classes, and its `curve` has their scale and cap.
"""

from collections.abc import Callable
from typing import NamedTuple

from fastctc._core.op import Arguments
from fastctc._patch.logits.formula import Formula, Move

# These speak of the logits' tensor, which a fused head does not have.
_ABOUT_THE_LOGITS = ("dim", "inplace_backward", "from_logits", "batch_first", "exact_grad")


class Loss(NamedTuple):
    """An op of the table, and its arguments other than the logits."""

    name: str
    arguments: Arguments


class Plan(NamedTuple):
    op: str  # the fused head
    arrange: Move  # from the layout of the logits to the one that it takes
    # The model has multiplied its logits by this. An op with no `logit_scale` gets its hidden
    # states and its bias multiplied instead.
    scale: float
    arguments: Arguments


def plan_for(loss: Loss, formula: Formula, dimensions: int) -> Plan | None:
    """`dimensions` is how many the logits have."""
    if loss.name not in _PLANNERS:
        return None
    return _PLANNERS[loss.name](loss.arguments, formula, dimensions)


def _cross_entropy(arguments: Arguments, formula: Formula, dimensions: int) -> Plan | None:
    if dimensions < 2 or arguments.get("dim", 1) % dimensions != formula.dim:
        return None
    # Only the plain loss is the same with and without a log-softmax before it.
    if formula.normalised and any(map(arguments.get, ("softcap", "z_loss", "return_stats"))):
        return None
    if arguments.get("softcap") is not None and formula.curve.cap is not None:
        return None
    return Plan(
        op="linear_cross_entropy",
        arrange=lambda hidden: hidden.movedim(formula.dim, -1),
        scale=1.0,
        arguments=_for_a_head(arguments) | formula.curve.options(),
    )


def _ctc_loss(arguments: Arguments, formula: Formula, dimensions: int) -> Plan | None:
    is_normalised = formula.normalised or arguments.get("from_logits")
    if not is_normalised or dimensions != 3 or formula.dim != 2 or formula.curve.cap is not None:
        return None
    batch_first = arguments.get("batch_first")
    return Plan(
        op="linear_ctc_loss",
        arrange=lambda hidden: hidden if batch_first else hidden.transpose(0, 1),
        scale=formula.curve.scale,
        arguments=_for_a_head(arguments),
    )


def _for_a_head(arguments: Arguments) -> Arguments:
    return {name: value for name, value in arguments.items() if name not in _ABOUT_THE_LOGITS}


_PLANNERS: dict[str, Callable[[Arguments, Formula, int], Plan | None]] = {
    "cross_entropy": _cross_entropy,
    "ctc_loss": _ctc_loss,
}
