"""The tensor that a head returns in training, whose values are computed when they are first used.

Autograd records its history as it does any tensor's, so every use has the right gradient. Beneath
autograd, the steps that a fused head can follow (form.py) are noted and not run. Any other operator
computes the values. A loss that gets the tensor before then runs fused (fused.py).
"""

from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import internals, watching
from fastctc._core.watching import never_compiled, tree_map_only
from fastctc._patch import fused, losses
from fastctc._patch.form import RULES, Form, aten
from fastctc._patch.labels import Labels
from fastctc._patch.projection import Deferred, Projection

# These would read the memory, or keep the class, without calling an operator.
_NEED_VALUES = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "tolist"),
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "share_memory_", "apply_"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "record_stream"),
}
_CUT_HISTORY = {"detach_", "requires_grad_"}
_FILLS = ("empty", "zeros", "ones", "full")
_NEED_NO_VALUES = {getattr(aten, name) for f in _FILLS for name in (f"new_{f}", f"{f}_like")}


class _Value:
    """How to compute some logits: `op(*args, **kwargs)`, where `args` may have other values."""

    def __init__(self, form: Form, like: Tensor, op: Any, *args: Any, **kwargs: Any) -> None:
        self.form: Form | None = form
        self.like, self._call, self._tensor = like, (op, args, kwargs), like
        for projection in self.projections():
            projection.values.add(self)

    def projections(self) -> list[Projection]:
        return [] if self.form is None else [projection for projection, _ in self.form.terms]

    def is_pending(self) -> bool:
        return self.form is not None and all(p.logits is None for p in self.projections())

    def tensor(self) -> Tensor:
        if self.form is not None:
            op, args, kwargs = self._call
            result = op(*(x.tensor() if isinstance(x, _Value) else x for x in args), **kwargs)
            if result.stride() != self.like.stride() and not getattr(op, "is_view", False):
                result = torch.empty_like(self.like, device=result.device).copy_(result)
            self._tensor, self.form, self._call = result, None, (None, (), {})
        return self._tensor

    def settle(self) -> None:
        """Computes all that still depends on this one's memory, which may be about to change."""
        for projection in self.projections():
            for value in list(projection.values):
                value.tensor()


class Logits(Tensor):
    _value: _Value | None  # None once it has memory of its own

    @staticmethod
    def _of(value: _Value) -> "Logits":
        device = value.projections()[0].x.device
        logits: Logits = watching.without_memory(Logits, value.like, device)
        logits._value = value
        return logits

    def _projections(self) -> list[Projection]:
        return [] if self._value is None else self._value.projections()

    def _hand_out(self) -> "Logits":
        for projection in self._projections():
            projection.held[id(self)] = self
        return self

    def _plain(self) -> Tensor:
        """Beneath autograd: an ordinary tensor on its memory, which it gets now if it had none."""
        if self._value is not None:
            with internals.no_autocast(self), watching.not_for_inference():
                self._value.settle()
                real = self._value.tensor()
            with watching.no_subclass_dispatch():
                self.set_(real.untyped_storage(), real.storage_offset(), self.shape, self.stride())
            self._value = None
        layout = (self.storage_offset(), self.shape, self.stride())
        with watching.not_for_inference():
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            return empty.set_(self.untyped_storage(), *layout)

    @never_compiled
    def _fastctc_loss(self, name: str, arguments: dict[str, Any]) -> Tensor:
        """One of our ops has been given this as its first argument."""
        value = self._value
        if value is not None and value.is_pending() and value.form is not None:
            loss = fused.run(name, self, value.form, arguments)
            if loss is not None:
                return loss
        return fused.unfused(name, _formed(self), arguments)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if Labels in types:
            return NotImplemented
        if name == "__get__":
            name = getattr(func.__self__, "__name__", "")
        if name in _NEED_VALUES or any(kind not in (cls, Tensor) for kind in types):
            args, kwargs = tree_map_only(cls, _formed, (args, kwargs))
            return func(*args, **kwargs)
        with watching.no_subclass_functions():
            if func in losses.TORCHS:
                return losses.run(func, args, kwargs)
            if func is F.nll_loss and _is_normalised(args[0]):
                return losses.run(F.cross_entropy, args, kwargs)
            if name in _CUT_HISTORY:
                _formed(args[0])
            elif _wants_gradient(func, args):
                tree_map_only(cls, _watch, (args, kwargs))
            result = func(*args, **kwargs)
        return result._hand_out() if type(result) is cls else result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with watching.no_subclass_functions():
            if (value := _record(op, args, kwargs)) is not None:
                return cls._of(value)
            if op.overloadpacket in _NEED_NO_VALUES and args[0]._value is not None:
                device = kwargs.get("device") or args[0].device
                return op(args[0]._value.like, *args[1:], **kwargs | dict(device=device))
            _note_use(op, (args, kwargs))
            plain_args, plain_kwargs = tree_map_only(cls, cls._plain, (args, kwargs))
            if torch.Tag.inplace_view not in op.tags:
                return op(*plain_args, **plain_kwargs)
            with watching.no_subclass_dispatch():  # it changes this very tensor's shape
                return op(*args, **kwargs)


def _formed(logits: Logits) -> Tensor:
    """An ordinary tensor with its memory and its history."""
    with watching.no_subclass_functions():
        result: Tensor = aten.alias(logits)
    return result


def _is_normalised(x: Any) -> bool:
    """Whether it is a pending log-softmax over dimension 1, so that a second changes nothing."""
    value = x._value if type(x) is Logits else None
    form = value.form if value and value.is_pending() else None
    return form is not None and form.normalised and form.dim == 1


def _wants_gradient(func: Any, args: Any) -> bool:
    if func is Tensor.register_hook:  # FSDP's only tells it that the backward pass has come
        hook = getattr(args[-1], "func", args[-1])
        return not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
    return func in (Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)


def _watch(logits: Logits) -> None:
    for projection in logits._projections():
        projection.watched = True


def _note_use(op: Any, arguments: Any) -> None:
    def note(logits: Logits) -> None:
        for projection in logits._projections():
            if projection.usages and projection.logits is None and not projection.fused:
                projection.usages[0].declined = f"its logits were used by {op} before any loss"

    tree_map_only(Logits, note, arguments)


def _record(op: Any, args: Any, kwargs: Any) -> _Value | None:
    if op not in RULES or type(args[0]) is not Logits or torch.is_inference_mode_enabled():
        return None
    given: list[Any] = [x._value if type(x) is Logits else x for x in args]
    values = [value for x, value in zip(args, given, strict=True) if type(x) is Logits]
    if not all(value is not None and value.is_pending() for value in values):
        return None
    first, *others = given
    described = [(x.form, x.like) if isinstance(x, _Value) else x for x in others]
    if len(values) > 1 and op is not aten.add.Tensor:
        return None
    if (step := RULES[op](op, first.form, first.like, *described, **kwargs)) is None:
        return None
    form, like = step
    form = form if torch.is_grad_enabled() else form._replace(detached=True)
    # A bias or an index may have changed by the time that this runs.
    return _Value(form, like, op, *tree_map_only(Tensor, Tensor.clone, given), **kwargs)


def _root(projection: Projection) -> Logits:
    x, classes = projection.x, len(projection.weight.original)
    like = torch.empty(*x.shape[:-1], classes, dtype=projection.dtype, device="meta")
    return Logits._of(_Value(Form(((projection, 1.0),), x.dim() - 1), like, projection.form))


def deferred(projection: Projection) -> Tensor:
    weight, bias = projection.weight.original, projection.bias and projection.bias.original
    logits: Logits = Deferred.apply(projection, _root, projection.x, weight, bias)
    return logits._hand_out()
