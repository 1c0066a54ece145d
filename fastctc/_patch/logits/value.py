"""The values behind a `Logits`: how to compute them, until that has been done."""

from collections.abc import Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import Arguments
from fastctc._patch.logits.formula import Formula, Term
from fastctc._patch.logits.projection import Projection
from fastctc._patch.logits.steps import RULES, Operator, Pending, aten, side_by_side
from fastctc._torch.autograd import saved_tensor_hooks


class _Step(NamedTuple):
    operator: Operator
    args: Sequence[object]  # with other values in the place of logits
    kwargs: Arguments


class Value:
    """The step that gives some logits, and their formula. Once it has run, it has only them."""

    def __init__(self, pending: Pending, step: _Step) -> None:
        self.formula: Formula | None = pending.formula
        self.like = pending.like
        self.logsumexp: Tensor | None = None  # over the classes, if a fused `gather` has found it
        self._content: _Step | Tensor = step
        for projection in self.projections():
            projection.values.add(self)

    def projections(self) -> list[Projection]:
        return [] if self.formula is None else self.formula.projections()

    def is_pending(self) -> bool:
        """Whether a fused loss could still take its place."""
        if self.formula is None:
            return False
        return all(projection.is_pending() for projection in self.projections())

    def tensor(self) -> Tensor:
        if isinstance(self._content, Tensor):
            return self._content
        operator, args, kwargs = self._content
        computed = [value.tensor() if isinstance(value, Value) else value for value in args]
        result: Tensor = operator(*computed, **kwargs)
        if result.stride() != self.like.stride() and not getattr(operator, "is_view", False):
            result = torch.empty_like(self.like, device=result.device).copy_(result)
        self._content = result
        self.formula = None
        self.logsumexp = None
        return result

    def settle(self) -> None:
        """Computes all that still depends on this one's memory, which may be about to change."""
        for projection in self.projections():
            for value in list(projection.values):
                value.tensor()


def value_of(projection: Projection) -> Value:
    shape = (*projection.shape_of_rows(), projection.classes)
    like = torch.empty(shape, dtype=projection.dtype, device="meta")
    formula = Formula(terms=(Term(projection, 1.0),), dim=len(shape) - 1)
    return Value(Pending(formula, like), _Step(projection.compute, (), {}))


def value_after(operator: Operator, args: Sequence[object], kwargs: Arguments) -> Value | None:
    """The result of an operator on pending values, or None if it has to run now."""
    first, *others = args
    if operator not in RULES or torch.is_inference_mode_enabled():
        return None
    if not isinstance(first, Value) or first.formula is None:
        return None
    values = [value for value in args if isinstance(value, Value)]
    if len(values) > 1 and operator not in (aten.add.Tensor, side_by_side):
        return None
    projections = [projection for value in values for projection in value.projections()]

    # A checkpoint repeats this step when the logits have values, and must then save the same.
    if not all(projection.has_same_hooks(saved_tensor_hooks()) for projection in projections):
        for projection in projections:
            projection.decline("a checkpoint, or other saved-tensor hooks, began after it")
        return None

    # Autograd saves tensors detached. DDP copies them without their gradient, and then restores it.
    # Those two are the only steps that are followed across a cut in the history.
    with_grad = torch.is_grad_enabled()
    is_same_mode = all(each.with_grad == with_grad or each.may_be_detached for each in projections)
    is_cut = first.formula.detached or not (is_same_mode or operator is aten.clone.default)
    if is_cut and operator is not aten.detach.default:
        return None

    rule = RULES[operator]
    result = rule(operator, first.formula, first.like, *map(_as_pending, others), **kwargs)
    if result is None:
        return None
    if not is_same_mode:
        result = Pending(result.formula._replace(detached=True), result.like)
    return Value(result, _Step(operator, list(map(_copy_of, args)), kwargs))


def _copy_of(argument: object) -> object:
    """A bias or an index may have changed by the time that its step runs."""
    if isinstance(argument, list):
        return list(map(_copy_of, argument))
    return argument.clone() if isinstance(argument, Tensor) else argument


def _as_pending(argument: object) -> object:
    if isinstance(argument, Value) and argument.formula is not None:
        return Pending(argument.formula, argument.like)
    return argument
