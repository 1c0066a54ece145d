"""The steps that a fused head can follow, and how each changes a `Formula`.

Following the model's own steps serves every architecture, where reading its config would miss what
each does in its own way. Steps arrive as torch's elementary operators, however they were spelled.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple, TypeAlias, TypeVar

import torch
from torch import Tensor, nn

from fastctc._patch.logits.formula import Bias, Curve, Formula, Term
from fastctc._patch.logits.joint import JointProjection
from fastctc._patch.logits.snapshot import Snapshot

aten = torch.ops.aten

Operator: TypeAlias = Any  # one overload in `torch.ops.aten`


class Pending(NamedTuple):
    """Logits that have no values."""

    formula: Formula
    like: Tensor  # on the meta device, with their shape, strides and dtype


# A rule takes an operator, its first argument's `formula` and `like`, and its other arguments. It
# gives the result, or None if a fused head cannot follow.
Rule: TypeAlias = Callable[..., Pending | None]
RULES: dict[Operator, Rule] = {}
_Rule = TypeVar("_Rule", bound=Rule)


def _rule_for(*operators: Operator) -> Callable[[_Rule], _Rule]:
    def register(rule: _Rule) -> _Rule:
        RULES.update(dict.fromkeys(operators, rule))
        return rule

    return register


@_rule_for(aten.detach.default, aten.clone.default)
def _copy(operator: Operator, formula: Formula, like: Tensor, **options: object) -> Pending:
    is_cut = operator is aten.detach.default and not formula.first.may_be_detached
    detached = formula.detached or is_cut
    return Pending(formula._replace(detached=detached), operator(like, **options))


@_rule_for(aten._to_copy.default)
def _cast(
    operator: Operator,
    formula: Formula,
    like: Tensor,
    device: torch.device | None = None,
    **options: object,
) -> Pending | None:
    first = formula.first
    if device not in (None, first.input.device):
        return None
    result = operator(like, **options)
    loss_dtype = torch.promote_types(first.dtype, torch.float32)
    if result.dtype not in (like.dtype, first.dtype, loss_dtype):
        return None
    return Pending(formula, result)


@_rule_for(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
def _reshape(operator: Operator, formula: Formula, like: Tensor, *args: object) -> Pending | None:
    result = operator(like, *args)
    shape = result.shape
    old_dim = formula.dim
    dim = _same_dimension(like.shape, old_dim, shape)
    if dim is None:
        return None

    def reshape(hidden: Tensor) -> Tensor:
        return hidden.reshape(*shape[:dim], hidden.shape[old_dim], *shape[dim + 1 :])

    return Pending(formula.moved(dim, reshape), result)


def _same_dimension(old_shape: torch.Size, old_dim: int, shape: torch.Size) -> int | None:
    """After a reshape it is the one of the same size, with as many elements after it."""
    elements_after = math.prod(old_shape[old_dim + 1 :])
    for dim in reversed(range(len(shape))):
        if shape[dim] == old_shape[old_dim] and math.prod(shape[dim + 1 :]) == elements_after:
            return dim
    return None


@_rule_for(aten.transpose.int, aten.permute.default, aten.t.default)
def _reorder(operator: Operator, formula: Formula, like: Tensor, *args: object) -> Pending:
    # The classes go where the only dimension of size 2 goes.
    marked = like.new_empty([2 if dim == formula.dim else 1 for dim in range(like.dim())])
    dim = operator(marked, *args).shape.index(2)
    moved = formula.moved(dim, lambda hidden: operator(hidden, *args))
    return Pending(moved, operator(like, *args))


@_rule_for(aten.slice.Tensor)
def _slice(
    operator: Operator,
    formula: Formula,
    like: Tensor,
    dim: int = 0,
    start: int | None = None,
    end: int | None = None,
    step: int = 1,
) -> Pending | None:
    result = operator(like, dim, start, end, step)
    if result.shape == like.shape:
        return Pending(formula, result)
    if dim % like.dim() != formula.dim:
        moved = formula.moved(formula.dim, lambda hidden: operator(hidden, dim, start, end, step))
        return Pending(moved, result)
    fewest = 1 if isinstance(formula.first, JointProjection) else 2  # a TDT may have one duration
    if formula.normalised or formula.classes is not None or result.shape[dim] < fewest:
        return None
    return Pending(formula._replace(classes=slice(start, end, step)), result)


def side_by_side(left: Tensor, right: Tensor, dim: int) -> Tensor:
    """`aten.cat`, whose list of tensors a step cannot have."""
    return torch.cat([left, right], dim)


@_rule_for(side_by_side)
def _rejoin(
    operator: Operator, formula: Formula, like: Tensor, right: Pending, dim: int
) -> Pending | None:
    """Undoes a cut of the classes, such as that between a transducer's tokens and durations."""
    if formula.classes is None or right.formula.classes is None or formula.normalised:
        return None
    is_same_otherwise = formula == right.formula._replace(classes=formula.classes)
    if not is_same_otherwise or dim % like.dim() != formula.dim or like.dtype != right.like.dtype:
        return None
    every_class = range(formula.first.classes)
    first = every_class[formula.classes]
    second = every_class[right.formula.classes]
    if first.step != 1 or second.step != 1 or first.stop != second.start:
        return None
    classes = slice(first.start, second.stop)
    is_whole = every_class[classes] == every_class
    joined = formula._replace(classes=None if is_whole else classes)
    shape = list(like.shape)
    shape[dim] += len(second)
    return Pending(joined, like.new_empty(shape))


@_rule_for(aten.select.int)
def _select(
    operator: Operator, formula: Formula, like: Tensor, dim: int, index: int
) -> Pending | None:
    dim %= like.dim()
    if dim == formula.dim:
        return None
    class_dim = formula.dim - 1 if dim < formula.dim else formula.dim
    moved = formula.moved(class_dim, lambda hidden: operator(hidden, dim, index))
    return Pending(moved, operator(like, dim, index))


@_rule_for(aten.index.Tensor)
def _pick(
    operator: Operator, formula: Formula, like: Tensor, indices: list[Tensor]
) -> Pending | None:
    if len(indices) != 1 or formula.dim != like.dim() - 1:
        return None
    index = indices[0].clone()
    is_mask = index.dtype in (torch.bool, torch.uint8)
    indexed_dimensions = index.dim() if is_mask else 1
    if indexed_dimensions > formula.dim:
        return None
    # How many rows a mask picks depends on its values, which a meta tensor cannot read.
    one_class = formula.first.input.new_empty(*like.shape[:-1], 1)
    rows = operator(one_class, [index]).shape[:-1]
    moved = formula.moved(len(rows), lambda hidden: operator(hidden, [index]))
    return Pending(moved, like.new_empty(*rows, like.shape[-1]))


@_rule_for(aten.mul.Tensor, aten.div.Tensor)
def _scale(operator: Operator, formula: Formula, like: Tensor, by: Any) -> Pending | None:
    if formula.normalised or type(by) not in (int, float) or not 1e-20 < abs(by) < 1e20:
        return None
    curve = formula.curve.times(by if operator is aten.mul.Tensor else 1 / by)
    return Pending(formula._replace(curve=curve), torch.empty_like(like))


@_rule_for(aten.tanh.default)
def _cap(operator: Operator, formula: Formula, like: Tensor) -> Pending | None:
    if formula.normalised or formula.curve.cap is not None:
        return None
    curve = Curve(formula.curve.scale, cap=1.0)
    return Pending(formula._replace(curve=curve), torch.empty_like(like))


@_rule_for(aten.add.Tensor)
def _add(
    operator: Operator, formula: Formula, like: Tensor, other: object, alpha: object = 1
) -> Pending | None:
    if not formula.is_sum() or alpha != 1:
        return None
    if isinstance(other, Pending):
        total = _plus_logits(formula, like, other)
        other_dtype = other.like.dtype
    elif isinstance(other, Tensor) and type(other) in (Tensor, nn.Parameter):
        total = _plus_bias(formula, like, other)
        other_dtype = other.dtype
    else:
        return None
    if total is None:
        return None
    dtype = torch.promote_types(like.dtype, other_dtype)
    return Pending(total, torch.empty_like(like, dtype=dtype))


def _plus_logits(formula: Formula, like: Tensor, other: Pending) -> Formula | None:
    added = other.formula
    if other.like.shape != like.shape or added.first.input.device != formula.first.input.device:
        return None
    if not added.is_sum() or formula.moves or added.moves or added.biases:
        return None
    ratio = added.curve.scale / formula.curve.scale
    terms = [Term(projection, ratio * factor) for projection, factor in added.terms]
    detached = formula.detached or added.detached
    return formula._replace(terms=(*formula.terms, *terms), detached=detached)


def _plus_bias(formula: Formula, like: Tensor, bias: Tensor) -> Formula | None:
    by_class = [size if dim == formula.dim else 1 for dim, size in enumerate(like.shape)]
    broadcast = [1] * (like.dim() - bias.dim()) + list(bias.shape)
    if not bias.dtype.is_floating_point or broadcast != by_class:
        return None
    if bias.device != formula.first.input.device or bias.itemsize > max(like.itemsize, 4):
        return None
    added = Bias(Snapshot(bias, copy=True), 1 / formula.curve.scale)
    return formula._replace(biases=(*formula.biases, added))


@_rule_for(aten._log_softmax.default)
def _normalise(
    operator: Operator, formula: Formula, like: Tensor, dim: int, to_float: bool
) -> Pending | None:
    if dim % like.dim() != formula.dim:
        return None
    dtype = torch.float32 if to_float else like.dtype
    return Pending(formula._replace(normalised=True), like.new_empty(like.shape, dtype=dtype))
