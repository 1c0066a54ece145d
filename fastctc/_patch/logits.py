"""The tensor that a head returns in training, whose values are computed when they are first used.

Autograd records its history as it does any tensor's, so every use has the right gradient. Beneath
autograd, the steps that a fused head can follow (form.py) are noted and not run. Any other operator
computes the values. A loss that gets the tensor before then runs fused (fused.py).
"""

import functools
import traceback
import weakref
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._core import internals, watching
from fastctc._core.watching import never_compiled, tree_map_only
from fastctc._patch import fused, losses
from fastctc._patch.form import Form, aten
from fastctc._patch.labels import Labels
from fastctc._patch.projection import Deferred, Projection
from fastctc._patch.value import Value, derived, root

# These would read the memory, or keep the class, without calling an operator.
_NEED_VALUES = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "tolist"),
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "share_memory_", "apply_"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "record_stream"),
}
# What is cut from its history may be kept for long, and must not keep that history alive.
_CUT_HISTORY = {"detach", "detach_", "data", "requires_grad_"}
_ON_THE_WAY = (__name__, "torch._compile", "torch._dynamo.eval_frame")
_FILLS = ("empty", "zeros", "ones", "full")
_NEED_NO_VALUES = {getattr(aten, name) for f in _FILLS for name in (f"new_{f}", f"{f}_like")}


class Logits(internals.PutOff):
    _value: Value | None  # None once it has memory of its own
    _sources: list["weakref.ref[Projection]"]  # which a fused loss's history keeps alive

    @staticmethod
    def _of(value: Value) -> "Logits":
        first = value.projections()[0]
        cls = Logits if first.between_graphs else TraceableLogits
        logits: Logits = watching.without_memory(cls, value.like, first.x.device)
        logits._value, logits._sources = value, [weakref.ref(p) for p in value.projections()]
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
    def run_loss(self, name: str, arguments: dict[str, Any]) -> Any:
        """One of our ops has been given this as its first argument."""
        form = _pending_form(self)
        loss = None if form is None else fused.run(name, self, form, arguments)
        return fused.unfused(name, _formed(self), arguments) if loss is None else loss

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if Labels in types:
            return NotImplemented
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _NEED_VALUES or not {*types} <= {Logits, TraceableLogits, Tensor}:
            with watching.no_fake_tensors():  # the compiler looks at its inputs' storage
                args, kwargs = tree_map_only(Logits, _formed, (args, kwargs))
            return func(*args, **kwargs)
        with watching.no_subclass_functions():
            _see_through_ddp(args[0] if args else None)
            if loss := _fusing_loss(func, args):
                return losses.run(loss, args, kwargs)
            if name in _CUT_HISTORY:
                tree_map_only(Logits, functools.partial(_use, name), args)
            elif _wants_gradient(name, func, args):
                tree_map_only(Logits, _watch, (args, kwargs))
            result = func(*args, **kwargs)
        return result._hand_out() if isinstance(result, Logits) else result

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
            plain_args, plain_kwargs = tree_map_only(Logits, lambda x: x._plain(), (args, kwargs))
            if torch.Tag.inplace_view not in op.tags:
                return op(*plain_args, **plain_kwargs)
            with watching.no_subclass_dispatch():  # it changes this very tensor's shape
                return op(*args, **kwargs)


class TraceableLogits(Logits):
    """To torch.compile, this is a wrapper of its values, so that a compiled function can take it.
    At a plain `Logits` it ends its graph, which leaves the loss to be fused."""

    _traced: Tensor | None = None  # in place of those values, while a function is being compiled

    @functools.cached_property
    def wrapped(self) -> Tensor:
        with torch.no_grad(), watching.no_fake_tensors():
            return _formed(self).detach() if self._traced is None else self._traced

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["wrapped"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: Any) -> Any:
        inner = parts["wrapped"]
        logits = watching.without_memory(TraceableLogits, inner, inner.device)
        logits._value, logits._sources, logits._traced = None, [], inner
        return logits

    def _plain(self) -> Tensor:
        vars(self).pop("wrapped", None)  # an operator may change its shape
        return super()._plain() if self._traced is None else self._traced

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return super().__torch_function__(func, types, args, kwargs)
        with watching.no_subclass_functions():
            return func(*args, **kwargs or {})


def _formed(logits: Logits) -> Tensor:
    """An ordinary tensor with its memory and its history."""
    with watching.no_subclass_functions():
        result: Tensor = aten.alias(logits)
    return result


def _pending_form(x: Any) -> Form | None:
    value = x._value if isinstance(x, Logits) else None
    return value.form if value and value.is_pending() else None


def _fusing_loss(func: Any, args: Any) -> Any:
    """The function of torch's for which this call can run fused, or None."""
    form = _pending_form(args[0]) if func in (*losses.TORCHS, F.nll_loss) else None
    if form is None:
        return None
    if func is F.nll_loss:  # a second log-softmax changes nothing
        func = F.cross_entropy if form.normalised and form.dim == 1 else None
    return func if func and fused.is_possible(args[0], form) else None


def _use(name: str, logits: Logits) -> None:
    _note_use(name, logits)
    _formed(logits)


def _see_through_ddp(x: Any) -> None:
    """DDP may pass results through a Function of its own, which only copies them."""
    value = x._value if isinstance(x, Logits) else None
    if value and value.form and type(x.grad_fn).__name__ == "_DDPSinkBackward":
        value.form = value.form._replace(detached=False)


def _wants_gradient(name: str, func: Any, args: Any) -> bool:
    if name == "grad_fn":  # it may get a hook, but DDP and the compiler only look
        frames = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(None))
        caller = next((name for name in frames if not name.startswith(_ON_THE_WAY)), "")
        return caller.startswith("torch.autograd") or not caller.startswith("torch.")
    if func is Tensor.register_hook:  # FSDP's only tells it that the backward pass has come
        hook = getattr(args[-1], "func", args[-1])
        return not str(getattr(hook, "__module__", "")).startswith("torch.distributed.fsdp")
    return func in (Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)


def _watch(logits: Logits) -> None:
    for source in logits._sources:
        if projection := source():
            projection.watched = True


def _note_use(op: Any, arguments: Any) -> None:
    def note(logits: Logits) -> None:
        for projection in logits._projections():
            projection.decline(f"its logits were used by {op} before any loss")

    tree_map_only(Logits, note, arguments)


def _record(op: Any, args: Any, kwargs: Any) -> Value | None:
    if any(isinstance(x, Logits) and not _pending_form(x) for x in args):
        return None
    return (
        derived(op, [x._value if isinstance(x, Logits) else x for x in args], kwargs)
        if args
        else None
    )


def deferred(projection: Projection) -> Tensor:
    weight, bias = projection.weight.original, projection.bias and projection.bias.original
    logits: Logits = Deferred.apply(
        projection, lambda p: Logits._of(root(p)), projection.x, weight, bias
    )
    return logits._hand_out()
