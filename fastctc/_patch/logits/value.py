"""The values behind a `Logits`: how to compute them, until that has been done."""

from typing import Any

import torch
from torch import Tensor

from fastctc._core.watching import saved_tensor_hooks, tree_map_only
from fastctc._patch.logits.form import RULES, Form, aten
from fastctc._patch.logits.projection import Projection


class Value:
    """How to compute some logits: `op(*args, **kwargs)`, where `args` may have other values."""

    def __init__(self, form: Form, like: Tensor, op: Any, *args: Any, **kwargs: Any) -> None:
        self.form: Form | None = form
        self.like, self._call, self._tensor = like, (op, args, kwargs), like
        for projection in self.projections():
            projection.values.add(self)

    def projections(self) -> list[Projection]:
        return [] if self.form is None else self.form.projections()

    def is_pending(self) -> bool:
        return self.form is not None and all(
            p.logits is None and not p.late for p in self.projections()
        )

    def tensor(self) -> Tensor:
        if self.form is not None:
            op, args, kwargs = self._call
            result = op(*(x.tensor() if isinstance(x, Value) else x for x in args), **kwargs)
            if result.stride() != self.like.stride() and not getattr(op, "is_view", False):
                result = torch.empty_like(self.like, device=result.device).copy_(result)
            self._tensor, self.form, self._call = result, None, (None, (), {})
        return self._tensor

    def settle(self) -> None:
        """Computes all that still depends on this one's memory, which may be about to change."""
        for projection in self.projections():
            for value in list(projection.values):
                value.tensor()


def root(projection: Projection) -> Value:
    x, classes = projection.x, len(projection.weight.original)
    like = torch.empty(*x.shape[:-1], classes, dtype=projection.dtype, device="meta")
    return Value(Form(((projection, 1.0),), x.dim() - 1), like, projection.form)


def derived(op: Any, given: list[Any], kwargs: Any) -> Value | None:
    """The result of an operator on pending values, or None if it has to run now."""
    first, *others = given
    if op not in RULES or not isinstance(first, Value) or torch.is_inference_mode_enabled():
        return None
    if first.form is None or (
        op is not aten.add.Tensor and any(isinstance(x, Value) for x in others)
    ):
        return None
    # Autograd saves tensors detached. DDP copies them without their gradient, and then restores it.
    sources = [p for x in given if isinstance(x, Value) for p in x.projections()]
    # A checkpoint repeats this step when the logits have values, and must then save the same.
    if any(saved_tensor_hooks() not in (None, p.hooks) for p in sources):
        for projection in sources:
            projection.decline("a checkpoint, or other saved-tensor hooks, began after it")
        return None
    same_mode = all(p.with_grad == torch.is_grad_enabled() for p in sources)
    cut = first.form.detached or not (same_mode or op is aten.clone.default)
    if cut and op is not aten.detach.default:
        return None
    described = [(x.form, x.like) if isinstance(x, Value) else x for x in others]
    if (step := RULES[op](op, first.form, first.like, *described, **kwargs)) is None:
        return None
    form, like = step
    form = form if same_mode else form._replace(detached=True)
    # A bias or an index may have changed by the time that this runs.
    return Value(form, like, op, *tree_map_only(Tensor, Tensor.clone, given), **kwargs)
