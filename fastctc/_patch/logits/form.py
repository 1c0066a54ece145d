"""What a model has done to its logits, in the terms of a fused head.

Recording the model's own steps serves every architecture, where reading its config would miss what
each does in its own way. Steps arrive as torch's elementary operators, however they were spelled.
"""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from torch import Tensor

from fastctc._patch.logits.kept import Kept
from fastctc._patch.logits.projection import Projection

aten = torch.ops.aten

Move = Callable[[Tensor], Tensor]  # does to the hidden states what was done to the logits' rows


class Curve(NamedTuple):
    """`scale * x`, or with a cap, `cap * tanh(scale * x)`."""

    scale: float = 1.0
    cap: float | None = None

    def times(self, factor: float) -> "Curve":
        if self.cap is None:
            return Curve(self.scale * factor)
        return Curve(self.scale, self.cap * factor)

    def options(self) -> dict[str, Any]:
        """For `linear_cross_entropy`."""
        if self.cap is None:
            return dict(logit_scale=self.scale)
        return dict(logit_scale=self.scale * self.cap, softcap=abs(self.cap))


class Form(NamedTuple):
    """`curve(sum of terms and biases)`, cut to some classes, and rearranged."""

    terms: tuple[tuple[Projection, float], ...]  # with a factor for each; LoRA adds a second
    dim: int  # of the classes
    biases: tuple[tuple[Kept, float], ...] = ()
    curve: Curve = Curve()
    classes: slice | None = None
    moves: tuple[Move, ...] = ()
    normalised: bool = False  # whether a log-softmax comes last
    for_nll: bool = False  # whether the loss is `nll_loss`, which does not normalise again
    detached: bool = False  # whether a step had no gradient, or one that autograd did not make

    def moved(self, dim: int, move: Move) -> "Form":
        return self._replace(dim=dim, moves=(*self.moves, move))

    def projections(self) -> list[Projection]:
        return [projection for projection, _ in self.terms]

    def parameters(self) -> list[Kept]:
        """Every weight and bias."""
        found = [bias for bias, _ in self.biases]
        for projection in self.projections():
            found.append(projection.weight)
            if projection.bias is not None:
                found.append(projection.bias)
        return found

    def is_sum(self) -> bool:
        return self.curve.cap is None and not self.normalised and self.classes is None


# A rule takes the form, a meta tensor like the logits, and the operator's other arguments. It gives
# the new form and a meta tensor like the result, or None if a fused head cannot follow.
Step = tuple[Form, Tensor] | None
RULES: dict[Any, Callable[..., Step]] = {}


def _rule(*ops: Any) -> Callable[[Any], Any]:
    def register(rule: Any) -> Any:
        RULES.update(dict.fromkeys(ops, rule))
        return rule

    return register


@_rule(aten.detach.default, aten.clone.default)
def _copy(op: Any, form: Form, like: Tensor, **options: Any) -> Step:
    return form._replace(detached=form.detached or op.is_view), op(like, **options)


@_rule(aten._to_copy.default)
def _cast(op: Any, form: Form, like: Tensor, device: Any = None, **options: Any) -> Step:
    first = form.terms[0][0]
    if device not in (None, first.x.device):
        return None
    result = op(like, **options)
    wide = torch.promote_types(first.dtype, torch.float32)  # the dtype of the fused loss
    return (form, result) if result.dtype in (like.dtype, first.dtype, wide) else None


@_rule(aten.view.default, aten._unsafe_view.default, aten.unsqueeze.default, aten.squeeze.dim)
def _reshape(op: Any, form: Form, like: Tensor, *args: Any) -> Step:
    result, after = op(like, *args), math.prod(like.shape[form.dim + 1 :])
    shape = result.shape
    for dim in reversed(range(len(shape))):
        if shape[dim] == like.shape[form.dim] and math.prod(shape[dim + 1 :]) == after:
            break
    else:
        return None
    old = form.dim
    return form.moved(
        dim, lambda x: x.reshape(*shape[:dim], x.shape[old], *shape[dim + 1 :])
    ), result


@_rule(aten.transpose.int, aten.permute.default, aten.t.default)
def _reorder(op: Any, form: Form, like: Tensor, *args: Any) -> Step:
    marked = like.new_empty([1 + (dim == form.dim) for dim in range(like.dim())])
    return form.moved(op(marked, *args).shape.index(2), lambda x: op(x, *args)), op(like, *args)


@_rule(aten.slice.Tensor)
def _slice(op: Any, form: Form, like: Tensor, dim: int = 0, *bounds: Any) -> Step:
    result = op(like, dim, *bounds)
    if result.shape == like.shape:
        return form, result
    if dim % like.dim() != form.dim:
        return form.moved(form.dim, lambda x: op(x, dim, *bounds)), result
    if form.normalised or form.classes is not None or result.shape[dim] < 2:
        return None
    return form._replace(classes=slice(*(*bounds, None, None)[:3])), result


@_rule(aten.select.int)
def _select(op: Any, form: Form, like: Tensor, dim: int, index: int) -> Step:
    dim %= like.dim()
    if dim == form.dim:
        return None
    return form.moved(form.dim - (dim < form.dim), lambda x: op(x, dim, index)), op(
        like, dim, index
    )


@_rule(aten.index.Tensor)
def _pick(op: Any, form: Form, like: Tensor, indices: list[Any]) -> Step:
    if len(indices) != 1 or form.dim != like.dim() - 1:
        return None
    index = indices[0].clone()
    if (index.dim() if index.dtype in (torch.bool, torch.uint8) else 1) > form.dim:
        return None
    rows = op(form.terms[0][0].x.new_empty(*like.shape[:-1], 1), [index]).shape[:-1]
    return form.moved(len(rows), lambda x: op(x, [index])), like.new_empty(*rows, like.shape[-1])


@_rule(aten.mul.Tensor, aten.div.Tensor)
def _scale(op: Any, form: Form, like: Tensor, by: Any) -> Step:
    if form.normalised or type(by) not in (int, float) or not 1e-20 < abs(by) < 1e20:
        return None
    curve = form.curve.times(by if op is aten.mul.Tensor else 1 / by)
    return form._replace(curve=curve), torch.empty_like(like)


@_rule(aten.tanh.default)
def _cap(op: Any, form: Form, like: Tensor) -> Step:
    if form.normalised or form.curve.cap is not None:
        return None
    return form._replace(curve=Curve(form.curve.scale, 1.0)), torch.empty_like(like)


@_rule(aten.add.Tensor)
def _add(op: Any, form: Form, like: Tensor, other: Any, alpha: Any = 1) -> Step:
    """`other` is a bias, or the form and the meta tensor of other logits."""
    if not form.is_sum() or alpha != 1:
        return None
    if isinstance(other, tuple):
        more, other = other
        same = (other.shape, more.terms[0][0].x.device) == (like.shape, form.terms[0][0].x.device)
        if not (same and more.is_sum()) or form.moves or more.moves or more.biases:
            return None
        factor = more.curve.scale / form.curve.scale
        terms = (*form.terms, *((term, factor * its) for term, its in more.terms))
        form = form._replace(terms=terms, detached=form.detached or more.detached)
    elif type(other) in (Tensor, torch.nn.Parameter) and other.dtype.is_floating_point:
        wanted = [size if dim == form.dim else 1 for dim, size in enumerate(like.shape)]
        if [1] * (like.dim() - other.dim()) + list(other.shape) != wanted:
            return None
        if other.device != form.terms[0][0].x.device or other.itemsize > max(like.itemsize, 4):
            return None
        form = form._replace(biases=(*form.biases, (Kept(other, True), 1 / form.curve.scale)))
    else:
        return None
    return form, torch.empty_like(like, dtype=torch.promote_types(like.dtype, other.dtype))


@_rule(aten._log_softmax.default)
def _normalise(op: Any, form: Form, like: Tensor, dim: int, to_float: bool) -> Step:
    if dim % like.dim() != form.dim:
        return None
    dtype = torch.float32 if to_float else like.dtype
    return form._replace(normalised=True), like.new_empty(like.shape, dtype=dtype)
