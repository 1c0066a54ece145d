"""The tensor that a head returns in training, whose values are computed when they are first used.

Autograd records its history as it does any tensor's, so every use has the right gradient. Beneath
autograd, the steps that a fused head can follow (steps.py) are noted and not run. Any other
operator computes the values. A loss that gets the tensor before then runs fused (fused.py).

Users get these tensors, so what only this file needs of them starts with an underscore.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any, cast

import torch
import torch.nn.functional as F
from torch import Tensor
from torch.autograd.function import BackwardCFunction

from fastctc._core.deferred import Deferred
from fastctc._core.op import Arguments
from fastctc._patch.logits import best, fused, gathering, losses
from fastctc._patch.logits.formula import Formula
from fastctc._patch.logits.history import with_history
from fastctc._patch.logits.plans import Loss
from fastctc._patch.logits.projection import Projection, Source
from fastctc._patch.logits.shards import Shards
from fastctc._patch.logits.steps import RULES, Operator, aten, side_by_side
from fastctc._patch.logits.value import Value, value_after, value_of
from fastctc._patch.swap.sharing import shared, sharing
from fastctc._patch.swap.usage import Usage
from fastctc._torch import private
from fastctc._torch.autocast import no_autocast
from fastctc._torch.autograd import not_for_inference
from fastctc._torch.compiler import never_compiled
from fastctc._torch.hooks import is_copy_by_ddp
from fastctc._torch.private import (
    backward_number,
    beneath_autograd,
    is_fsdp_hook,
    no_fake_tensors,
    no_subclass_dispatch,
    no_subclass_functions,
    tree_map_only,
)
from fastctc._torch.tensors import as_views, without_memory

# These would read the memory, or keep the class, without calling an operator.
_NEED_VALUES = {
    *("data_ptr", "const_data_ptr", "untyped_storage", "storage", "_typed_storage", "tolist"),
    *("numpy", "__array__", "__dlpack__", "__cuda_array_interface__", "share_memory_", "apply_"),
    *("__repr__", "__format__", "__reduce_ex__", "__deepcopy__", "record_stream"),
}
# These take only a tensor's shape and dtype.
_NEED_NO_VALUES = {
    *(aten.new_empty, aten.new_zeros, aten.new_ones, aten.new_full),
    *(aten.empty_like, aten.zeros_like, aten.ones_like, aten.full_like),
}
# What is cut from its history may be kept for long, and must not keep that history alive.
_CUT_HISTORY = {"detach", "detach_", "data", "requires_grad_"}
_ASK_FOR_GRADIENT = (Tensor.retain_grad, torch.autograd.grad, torch.autograd.backward)
_INDEXING = object()  # shared while some logits are being indexed
# Our op for each of torch's losses.
_OPS: dict[Callable[..., Tensor], str] = {
    F.cross_entropy: "cross_entropy",
    F.nll_loss: "cross_entropy",
    F.ctc_loss: "ctc_loss",
}


class Logits(Deferred):
    _value: Value | None  # None once it has memory of its own
    _sources: list[Source]
    _shards: Shards | None = None

    @never_compiled
    def run_op(self, name: str, arguments: Arguments) -> Any:
        """One of our ops has been given this as its first argument."""
        return self._run_loss(Loss(name, arguments))

    @never_compiled
    def _run_loss(self, loss: Loss) -> Any:
        def on_values() -> Any:
            return fused.unfused(loss, with_values(self))

        formula = pending_formula(self)
        if formula is None:
            return on_values()
        plan = fused.try_to_plan(loss, self, formula)
        if plan is None:
            return on_values()
        return fused.unless_paused(formula, lambda: fused.run(loss, plan, self, formula), on_values)

    @classmethod
    @never_compiled
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        """Above autograd. It catches torch's losses, and whatever would go past the operators."""
        kwargs = kwargs or {}
        if any(issubclass(each, losses.Targets) for each in types):
            return NotImplemented
        name = _name_of(func)
        if name in _NEED_VALUES or not {cls, Logits, TraceableLogits, Tensor}.issuperset(types):
            with no_fake_tensors():  # the compiler looks at its inputs' storage
                plain_args, plain_kwargs = tree_map_only(Logits, with_values, (args, kwargs))
            return func(*plain_args, **plain_kwargs)

        with no_subclass_functions():
            formula = pending_formula(args[0]) if func in _OPS else None
            if formula is not None and _can_fuse(func, args[0], formula):
                return _fuse(func, formula, args, kwargs)
            if func in gathering.FUNCTIONS and args and pending_formula(args[0]) is not None:
                result = gathering.run(name, args[0], args[0]._value, args[1:], kwargs)
                if result is not None:
                    return result
            if name in _CUT_HISTORY:
                tree_map_only(Logits, functools.partial(_compute_for, name), args)
            elif name == "grad_fn":
                _note_node_read(args[0])
            elif _asks_for_gradient(func, args, kwargs):
                tree_map_only(Logits, _note_gradient_wanted, (args, kwargs))
            if name == "__getitem__":
                with sharing([_INDEXING], True):
                    result = func(*args, **kwargs)
            else:
                result = func(*args, **kwargs)
        if isinstance(result, Logits):
            result._note_held()
        return result

    @classmethod
    @never_compiled
    def __torch_dispatch__(  # type: ignore[override]
        cls,
        operator: Operator,
        types: Sequence[type],
        args: Any = (),
        kwargs: Arguments | None = None,
    ) -> Any:
        """Beneath autograd. It notes the operator as a step, or else runs it on the values."""
        kwargs = kwargs or {}
        with no_subclass_functions():
            view = as_views(operator, args, kwargs)
            if view is not NotImplemented:
                return view
            value = _as_step(operator, args, kwargs)
            if value is not None:
                return _logits_of(value)
            if operator.overloadpacket in _NEED_NO_VALUES and args[0]._value is not None:
                device = kwargs.get("device") or args[0].device
                return operator(args[0]._value.like, *args[1:], **kwargs | dict(device=device))
            result = _best_classes(operator, args, kwargs) if operator in best.OPERATORS else None
            return _run_on_values(operator, args, kwargs) if result is None else result

    def _projections(self) -> list[Projection]:
        return [] if self._value is None else self._value.projections()

    def _note_held(self) -> None:
        """A user may have this tensor from now on."""
        for projection in self._projections():
            projection.held[id(self)] = self

    def _plain(self) -> Tensor:
        """Beneath autograd: an ordinary tensor on its memory, which it gets now if it had none."""
        if self._value is not None:
            with no_autocast(self), not_for_inference():
                self._value.settle()
                values = self._value.tensor()
            self._take_memory(values)
        with not_for_inference():
            plain = torch.empty(0, dtype=self.dtype, device=self.device)
            offset = self.storage_offset()
            return plain.set_(self.untyped_storage(), offset, self.shape, self.stride())

    def _take_memory(self, values: Tensor) -> None:
        # Autograd detaches what it has saved while it is still on, and would count this as an edit.
        with no_subclass_dispatch(), beneath_autograd():
            self.set_(values.untyped_storage(), values.storage_offset(), self.shape, self.stride())
        self._value = None

    def _followed_by(self, result: Tensor) -> "Logits":
        """Beneath autograd: the computed result of a step, as logits of the same sources."""
        logits: Logits = without_memory(type(self), result, result.device)
        logits._take_memory(result)
        logits._sources = self._sources
        logits._shards = self._shards
        return logits


class TraceableLogits(Logits):
    """To torch.compile, this is a wrapper of its values, so that a compiled function can take it.
    At a plain `Logits` it ends its graph, which leaves the loss to be fused."""

    _traced: Tensor | None = None  # in place of those values, while a function is being compiled

    @functools.cached_property
    def wrapped(self) -> Tensor:
        if self._traced is not None:
            return self._traced
        with torch.no_grad(), no_fake_tensors():
            return with_values(self).detach()

    def __tensor_flatten__(self) -> tuple[list[str], None]:
        return ["wrapped"], None

    @staticmethod
    def __tensor_unflatten__(parts: dict[str, Tensor], *_: object) -> "TraceableLogits":
        traced = parts["wrapped"]
        logits: TraceableLogits = without_memory(TraceableLogits, traced, traced.device)
        logits._value = None
        logits._sources = []
        logits._traced = traced
        return logits

    @classmethod
    def __torch_function__(
        cls, func: Any, types: Sequence[type], args: Any = (), kwargs: Arguments | None = None
    ) -> Any:
        if not torch.compiler.is_dynamo_compiling():
            return super().__torch_function__(func, types, args, kwargs)
        with no_subclass_functions():
            return func(*args, **kwargs or {})

    def _plain(self) -> Tensor:
        vars(self).pop("wrapped", None)  # an operator may change its shape
        return super()._plain() if self._traced is None else self._traced


def deferred(projection: Projection) -> Logits:
    """What a head returns for this call."""
    logits: Logits = with_history(projection, lambda: _logits_of(value_of(projection)))
    logits._note_held()
    return logits


def run_loss(loss: Loss, logits: Tensor) -> Tensor:
    """On any logits, and fused if they allow it."""
    if isinstance(logits, Logits):
        return cast(Tensor, logits._run_loss(loss))
    return cast(Tensor, fused.unfused(loss, logits))


def tied_to_graph(loss: Tensor, logits: Tensor) -> Tensor:
    """A loss that a compiled graph has fused, with these logits in its history."""
    formula = pending_formula(logits)
    return loss if formula is None else fused.tied(loss, logits, formula, None)


def usages_counted_for(logits: object) -> list[Usage]:
    """Those to which fusing the loss of these logits has added."""
    if not isinstance(logits, Logits):
        return []
    return [usage for each in logits._projections() if each.fused for usage in each.usages]


def _logits_of(value: Value) -> Logits:
    first = value.projections()[0]
    cls: type[Any] = first.logits_type or (Logits if first.between_graphs else TraceableLogits)
    logits: Logits = without_memory(cls, value.like, first.input.device)
    logits._value = value
    logits._sources = [projection.source for projection in value.projections()]
    logits._shards = first.shards
    return logits


def with_values(logits: Logits) -> Tensor:
    """An ordinary tensor with its memory and its history."""
    with no_subclass_functions():
        result: Tensor = aten.alias(logits)
    return result


def pending_formula(logits: object) -> Formula | None:
    """What a fused head would have to compute in their place, or None if they have to be computed.

    A custom Function can give a tensor another history, unseen by any operator. It then has the
    Function's node, or a new version if that was done in place, perhaps to a view.
    """
    if not isinstance(logits, Logits):
        return None
    value = logits._value
    if value is None or value.formula is None:
        return None
    with no_subclass_functions():
        if not value.is_pending() or private.version(logits):
            return None
        node = logits.grad_fn
    if is_copy_by_ddp(node):
        value.formula = value.formula._replace(detached=False)
    elif isinstance(node, BackwardCFunction) and node is not value.formula.first.node():
        return None
    return value.formula


# Above autograd.


def _name_of(func: Any) -> str:
    """Reading or setting an attribute goes by the attribute's name."""
    name: str = getattr(func, "__name__", "")
    if name in ("__get__", "__set__"):
        return getattr(func.__self__, "__name__", "")
    return name


def _can_fuse(func: Callable[..., Tensor], logits: Logits, formula: Formula) -> bool:
    """If not, torch's own function runs. Ours would save other tensors for the backward pass."""
    if func is F.nll_loss and not formula.normalised:
        return False
    return fused.try_to_plan(Loss(_OPS[func], {}), logits, formula) is not None


def _fuse(func: Callable[..., Tensor], formula: Formula, args: Any, kwargs: Arguments) -> Tensor:
    """Calls our op in the place of torch's loss. That comes back to `Logits.run_op`."""

    def ours() -> Tensor:
        if func is not F.nll_loss:
            return losses.run(func, args, kwargs)
        # A second log-softmax changes only the gradient by the log-probabilities.
        value = args[0]._value
        value.formula = formula._replace(for_nll=True)
        try:
            return losses.run(F.cross_entropy, args, kwargs)
        finally:
            if value.formula is not None:
                value.formula = formula

    return fused.unless_paused(formula, ours, lambda: func(*args, **kwargs))


def _compute_for(name: str, logits: Logits) -> None:
    projections = logits._projections()
    if name == "detach" and projections and all(each.may_be_detached for each in projections):
        return
    _note_use(name, logits)
    with_values(logits)


def _asks_for_gradient(func: object, args: Sequence[object], kwargs: Arguments) -> bool:
    if func is Tensor.register_hook:
        return not is_fsdp_hook(kwargs.get("hook", args[-1]))
    return func in _ASK_FOR_GRADIENT


def _note_gradient_wanted(logits: Logits) -> None:
    for source in logits._sources:
        source.note_use("differentiated")
        if projection := source.projection():
            projection.gradient_is_wanted = True


def _note_node_read(logits: Logits) -> None:
    for source in logits._sources:
        if projection := source.projection():
            projection.node_was_read = True


# Beneath autograd.


def _as_step(operator: Operator, args: Sequence[object], kwargs: Arguments) -> Value | None:
    """The operator's result without running it, if a fused head can follow."""
    if operator is aten.alias.default and shared(_INDEXING):
        operator = aten.slice.Tensor  # for slices that cut nothing off, torch calls only this
    if operator is aten.cat.default:
        parts = cast(Sequence[object], args[0])
        if len(args) != 2 or len(parts) != 2 or not all(map(pending_formula, parts)):
            return None
        operator = side_by_side
        args = (*parts, args[1])
    if not args or any(isinstance(each, Logits) and not pending_formula(each) for each in args):
        return None
    values = [each._value if isinstance(each, Logits) else each for each in args]
    return value_after(operator, values, kwargs)


def _best_classes(operator: Operator, args: Any, kwargs: Arguments) -> object | None:
    value = args[0]._value
    if value is None or value.formula is None:
        return None
    return best.answer(operator, value.formula, value.like, *args[1:], **kwargs)


def _run_on_values(operator: Operator, args: Any, kwargs: Arguments) -> Any:
    # While a head is paused, only a use that would have computed its logits keeps it so.
    is_step = operator in RULES and bool(args) and _is_paused(args[0])
    _note_use(operator, (args[1:] if is_step else args, kwargs))
    plain_args, plain_kwargs = tree_map_only(Logits, lambda each: each._plain(), (args, kwargs))
    if torch.Tag.inplace_view in operator.tags:
        with no_subclass_dispatch():  # it changes this very tensor's shape
            return operator(*args, **kwargs)
    result = operator(*plain_args, **plain_kwargs)
    if args and result is plain_args[0]:  # as from a cast that has nothing to do
        return args[0]
    if is_step and type(result) is Tensor:
        return args[0]._followed_by(result)
    return result


def _is_paused(logits: object) -> bool:
    """Whether they were computed only because their head does not fuse for now."""
    if not isinstance(logits, Logits) or torch.is_inference_mode_enabled() or _is_in_backward():
        return False
    return any(source.paused for source in logits._sources)


def _is_in_backward() -> bool:
    return bool(backward_number() != -1)


def _note_use(user: object, arguments: object) -> None:
    """For the report and the pause: an operator or a method needs these arguments' values."""

    def note(logits: Logits) -> None:
        for projection in logits._projections():
            projection.decline(f"its logits were used by {user} before any loss")
        if not _is_in_backward():  # where autograd reads what it has saved
            for source in logits._sources:
                source.note_use(f"used by {user}")

    tree_map_only(Logits, note, arguments)
