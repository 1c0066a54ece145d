"""The tensor that a head returns in training, whose values are computed when they are first used.

Autograd records its history as it does any tensor's, so every use has the right gradient. Beneath
autograd, the steps that a fused head can follow (form.py) are noted and not run. Any other operator
computes the values. A loss that gets the tensor before then runs fused (fused.py).
"""

import functools
from typing import Any

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fastctc._core import internals, watching
from fastctc._core.watching import never_compiled, tree_map_only
from fastctc._patch.logits import fused, losses
from fastctc._patch.logits.form import RULES, Form, aten
from fastctc._patch.logits.projection import Deferred, Projection, Source
from fastctc._patch.logits.value import Value, derived, root

# These would read the memory, or keep the class, without calling an operator.
_NEED_VALUES = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "tolist"),
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "share_memory_", "apply_"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "record_stream"),
}
# What is cut from its history may be kept for long, and must not keep that history alive.
_CUT_HISTORY = {"detach", "detach_", "data", "requires_grad_"}
_ASK_FOR_GRADIENT = (Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)
_LOSSES = {F.cross_entropy: "cross_entropy", F.nll_loss: "cross_entropy", F.ctc_loss: "ctc_loss"}
_FILLS = ("empty", "zeros", "ones", "full")
_NEED_NO_VALUES = {getattr(aten, name) for f in _FILLS for name in (f"new_{f}", f"{f}_like")}


class Logits(internals.PutOff):
    _value: Value | None  # None once it has memory of its own
    _sources: list[Source]

    @staticmethod
    def _of(value: Value) -> "Logits":
        first = value.projections()[0]
        cls = Logits if first.between_graphs else TraceableLogits
        logits: Logits = watching.without_memory(cls, value.like, first.x.device)
        logits._value = value
        logits._sources = [projection.source for projection in value.projections()]
        return logits

    def _followed_by(self, result: Tensor) -> "Logits":
        """Beneath autograd: the computed result of a step, as logits of the same sources."""
        logits: Logits = watching.without_memory(type(self), result, result.device)
        logits._take_memory(result)
        logits._sources = self._sources
        return logits

    def _take_memory(self, real: Tensor) -> None:
        # Autograd detaches what it has saved while it is still on, and would count this as an edit.
        with watching.no_subclass_dispatch(), watching.beneath_autograd():
            self.set_(real.untyped_storage(), real.storage_offset(), self.shape, self.stride())
        self._value = None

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
            self._take_memory(real)
        layout = (self.storage_offset(), self.shape, self.stride())
        with watching.not_for_inference():
            empty = torch.empty(0, dtype=self.dtype, device=self.device)
            return empty.set_(self.untyped_storage(), *layout)

    @never_compiled
    def run_loss(self, name: str, arguments: dict[str, Any]) -> Any:
        """One of our ops has been given this as its first argument."""

        def on_values() -> Any:
            return fused.unfused(name, _formed(self), arguments)

        form = _pending_form(self)
        if form is None or not fused.is_possible(name, self, form, arguments):
            return on_values()
        return fused.unless_paused(form, lambda: fused.run(name, self, form, arguments), on_values)

    @classmethod
    @never_compiled
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        kwargs, name = kwargs or {}, getattr(func, "__name__", "")
        if any(issubclass(each, losses.Targets) for each in types):
            return NotImplemented
        if name in ("__get__", "__set__"):
            name = getattr(func.__self__, "__name__", "")
        if name in _NEED_VALUES or not {*types} <= {Logits, TraceableLogits, Tensor}:
            with watching.no_fake_tensors():  # the compiler looks at its inputs' storage
                args, kwargs = tree_map_only(Logits, _formed, (args, kwargs))
            return func(*args, **kwargs)
        with watching.no_subclass_functions():
            form = _pending_form(args[0]) if func in _LOSSES else None
            if form is not None and _can_fuse(func, args[0], form):
                return _fuse(func, form, args, kwargs)
            if name in _CUT_HISTORY:
                tree_map_only(Logits, functools.partial(_use, name), args)
            elif name == "grad_fn":
                _note_node_read(args[0])
            elif _asks_for_gradient(func, args, kwargs):
                tree_map_only(Logits, _watch, (args, kwargs))
            result = func(*args, **kwargs)
        return result._hand_out() if isinstance(result, Logits) else result

    @classmethod
    @never_compiled
    def __torch_dispatch__(cls, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:  # type: ignore[override]
        kwargs = kwargs or {}
        with watching.no_subclass_functions():
            if (view := watching.as_views(op, args, kwargs)) is not NotImplemented:
                return view
            if (value := _record(op, args, kwargs)) is not None:
                return cls._of(value)
            if op.overloadpacket in _NEED_NO_VALUES and args[0]._value is not None:
                device = kwargs.get("device") or args[0].device
                return op(args[0]._value.like, *args[1:], **kwargs | dict(device=device))
            return _compute(op, args, kwargs)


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


def _compute(op: Any, args: Any, kwargs: Any) -> Any:
    """Beneath autograd: runs an operator on the values."""
    first = args[0] if args else None
    # While a head is paused, only a use that would have computed its logits keeps it so.
    is_step = op in RULES and _is_computed_for_loss(first)
    _note_use(op, (args[1:] if is_step else args, kwargs))
    plain_args, plain_kwargs = tree_map_only(Logits, lambda x: x._plain(), (args, kwargs))
    if torch.Tag.inplace_view in op.tags:
        with watching.no_subclass_dispatch():  # it changes this very tensor's shape
            return op(*args, **kwargs)
    result = op(*plain_args, **plain_kwargs)
    if args and result is plain_args[0]:  # as from a cast that has nothing to do
        return first
    return args[0]._followed_by(result) if is_step and type(result) is Tensor else result


def _is_computed_for_loss(x: object) -> bool:
    if not isinstance(x, Logits) or torch.is_inference_mode_enabled() or _is_in_backward():
        return False
    return any(source.paused for source in x._sources)


def _is_in_backward() -> bool:
    return bool(internals.backward_number() != -1)


def _pending_form(x: object) -> Form | None:
    """What a fused head would have to compute in place of `x`, or None if it has to be computed.

    A custom Function can give a tensor another history, unseen by any operator. It then has the
    Function's node, or a new version if that was done in place, perhaps to a view.
    """
    if not isinstance(x, Logits) or x._value is None or x._value.form is None:
        return None
    form = x._value.form
    with watching.no_subclass_functions():
        if not x._value.is_pending() or watching.version(x):
            return None
        node = x.grad_fn
    if watching.is_copy_by_ddp(node):
        x._value.form = form._replace(detached=False)
    elif isinstance(node, BackwardCFunction) and node is not form.terms[0][0].node():
        return None
    return x._value.form


def _can_fuse(func: Any, logits: Logits, form: Form) -> bool:
    """If not, torch's own function runs. Ours would save other tensors for the backward pass."""
    if func is F.nll_loss and not form.normalised:
        return False
    return fused.is_possible(_LOSSES[func], logits, form, {})


def _fuse(func: Any, form: Form, args: Any, kwargs: Any) -> Any:
    def as_cross_entropy() -> Any:
        """A second log-softmax changes only the gradient by the log-probabilities."""
        value = args[0]._value
        value.form = form._replace(for_nll=True)
        try:
            return losses.run(F.cross_entropy, args, kwargs)
        finally:
            if value.form is not None:
                value.form = form

    ours = as_cross_entropy if func is F.nll_loss else lambda: losses.run(func, args, kwargs)
    return fused.unless_paused(form, ours, lambda: func(*args, **kwargs))


def _use(name: str, logits: Logits) -> None:
    _note_use(name, logits)
    _formed(logits)


def _asks_for_gradient(func: Any, args: Any, kwargs: Any) -> bool:
    if func is Tensor.register_hook:
        return not watching.is_fsdp_hook(kwargs.get("hook", args[-1]))
    return func in _ASK_FOR_GRADIENT


def _watch(logits: Logits) -> None:
    for source in logits._sources:
        source.note_use("differentiated")
        if projection := source.projection():
            projection.watched = True


def _note_node_read(logits: Logits) -> None:
    for source in logits._sources:
        if projection := source.projection():
            projection.node_was_read = True


def _note_use(op: Any, arguments: Any) -> None:
    def note(logits: Logits) -> None:
        for projection in logits._projections():
            projection.decline(f"its logits were used by {op} before any loss")
        if not _is_in_backward():  # where autograd reads what it has saved
            for source in logits._sources:
                source.note_use(f"used by {op}")

    tree_map_only(Logits, note, arguments)


def _record(op: Any, args: Any, kwargs: Any) -> Value | None:
    if any(isinstance(x, Logits) and not _pending_form(x) for x in args):
        return None
    return (
        derived(op, [x._value if isinstance(x, Logits) else x for x in args], kwargs)
        if args
        else None
    )


def deferred(projection: Projection) -> Logits:
    weight = projection.weight.original.t()
    bias = None if projection.bias is None else projection.bias.original
    logits: Logits = Deferred.apply(
        projection, lambda p: Logits._of(root(p)), projection.x, weight, bias
    )
    return logits._hand_out()


def tied_to_graph(loss: Tensor, logits: Tensor) -> Tensor:
    """A loss that a compiled graph has fused, with these logits in its history."""
    form = _pending_form(logits)
    return loss if form is None else fused.tied(loss, logits, form, None)
