"""What a causal language model's head returns under torch.compile.

A graph cannot make or return a `Logits`, but it can an ordinary object. This one follows only the
steps between such a head and transformers' stock loss. The model makes a `Logits` of it afterwards,
unless it is itself part of one whole graph.
"""

import functools
from collections.abc import Callable
from typing import Any, NamedTuple, NoReturn

import torch
from torch import Tensor

from fastctc._core.checks import product_dtype
from fastctc._linear.arguments import Layer
from fastctc._patch.logits.formula import Curve
from fastctc._patch.logits.fused import INSIDE_GRAPH
from fastctc._patch.logits.logits import deferred, tied_to_graph
from fastctc._patch.logits.projection import Projection, linear_in
from fastctc._patch.logits.snapshot import STALE, fingerprint
from fastctc._patch.swap.usage import note_in_graph
from fastctc._torch.autograd import not_for_inference

_ASK_FOR_GRADIENT = ("register_hook", "retain_grad")


class _Call(NamedTuple):
    """How things stood when the head was called."""

    head_id: int
    fingerprint: Tensor
    trained: tuple[bool, ...]
    product_dtype: torch.dtype


def _trained(layer: Layer) -> tuple[bool, ...]:
    return tuple(tensor is not None and tensor.requires_grad for tensor in layer)


class StandIn:
    """A projection, and the scaling, softcap and upcast that the model has applied since. Any
    other use computes the real logits, once."""

    def __init__(self, layer: Layer, call: _Call, dtype: torch.dtype, curve: Curve) -> None:
        self.layer = layer
        self.call = call
        self.dtype = dtype
        self.curve = curve
        self.real: Tensor | None = None
        self.shape = torch.Size((*layer.input.shape[:-1], layer.linear_weight.shape[0]))
        self.device = layer.input.device
        self.ndim = layer.input.dim()

    @staticmethod
    def of(layer: Layer, head_id: int) -> "StandIn":
        dtype = product_dtype("input", layer.input)
        call = _Call(head_id, fingerprint(layer.linear_weight), _trained(layer), dtype)
        return StandIn(layer, call, dtype, Curve())

    def compute(self) -> Tensor:
        if self.real is not None:
            return self.real
        if torch.compiler.is_compiling():
            note_in_graph(self.call.head_id, "the compiled graph used its full logits")
            self.real = self._logits()
            return self.real
        has_same_values = torch.equal(self.call.fingerprint, fingerprint(self.layer.linear_weight))
        if not has_same_values or self.call.trained != _trained(self.layer):
            raise RuntimeError(STALE)
        with not_for_inference():
            self.real = self._logits()
        return self.real

    def as_tensor(self, loss: Tensor) -> tuple[Tensor, Tensor]:
        """Outside the graph: the loss, whose backward pass will now tell the logits, and those."""
        if self.real is not None:
            return loss, self.real
        dtype = self.call.product_dtype
        is_half = dtype.itemsize == 2
        with torch.autocast(self.device.type, dtype if is_half else None, enabled=is_half):
            logits = self._steps(deferred(Projection(*self.layer, borrowed=False)))
        return tied_to_graph(loss, logits), logits

    def _steps(self, logits: Tensor) -> Tensor:
        scale, cap = self.curve
        logits = logits.to(self.dtype)
        if scale != 1:
            logits = logits * scale
        return logits if cap is None else logits.tanh() * cap

    def _logits(self) -> Tensor:
        # The forward pass had gradients on, and a later use may need them.
        with torch.enable_grad(), torch.autocast(self.device.type, enabled=False):
            return self._steps(linear_in(self.call.product_dtype, *self.layer))

    def _then(
        self, curve: Curve | None, dtype: torch.dtype, otherwise: Callable[[Tensor], Tensor]
    ) -> "StandIn | Tensor":
        """After a step. Without a `curve` it cannot be followed, and `otherwise` computes it."""
        if curve is None or self.real is not None or not torch.is_grad_enabled():
            return otherwise(self.compute())
        return StandIn(self.layer, self.call, dtype, curve)

    def __mul__(self, by: object) -> "StandIn | Tensor":
        curve = self.curve.times(by) if isinstance(by, (int, float)) and by else None
        return self._then(curve, self.dtype, lambda logits: logits * _real(by))

    __rmul__ = __mul__

    def __truediv__(self, by: object) -> "StandIn | Tensor":
        curve = self.curve.times(1 / by) if isinstance(by, (int, float)) and by else None
        return self._then(curve, self.dtype, lambda logits: logits / _real(by))

    def tanh(self) -> "StandIn | Tensor":
        curve = Curve(self.curve.scale, 1.0) if self.curve.cap is None else None
        return self._then(curve, self.dtype, torch.tanh)

    def float(self) -> "StandIn | Tensor":
        return self._then(self.curve, torch.float32, lambda logits: logits.float())

    def contiguous(self) -> "StandIn":
        return self

    def size(self, dim: int | None = None) -> torch.Size | int:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> Any:
        # Libraries probe results for attributes, which must not cost the logits.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"the stand-in for logits has no attribute {name!r}")
        if name in _ASK_FOR_GRADIENT and not torch.compiler.is_compiling():
            return _refuse_gradient
        if callable(getattr(Tensor, name)):
            return functools.partial(_on_real(name), self)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        if func in (torch.autograd.grad, torch.autograd.backward):
            _refuse_gradient()
        return func(*_real(args), **{name: _real(value) for name, value in (kwargs or {}).items()})


def _refuse_gradient(*_: object, **__: object) -> NoReturn:
    raise RuntimeError(INSIDE_GRAPH)


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_real(item) for item in value)
    return value.compute() if isinstance(value, StandIn) else value


def _on_real(name: str) -> Callable[..., Any]:
    def method(self: StandIn, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.compute(), name)(*_real(args), **kwargs)

    return method


# Python looks these up on the class, past `__getattr__`.
_OPERATORS = (
    *("add", "radd", "sub", "rsub", "rtruediv", "pow", "rpow", "matmul", "rmatmul", "neg", "abs"),
    *("lt", "le", "gt", "ge", "eq", "ne", "getitem", "setitem", "len", "iter", "array"),
)
for _name in _OPERATORS:
    setattr(StandIn, f"__{_name}__", _on_real(f"__{_name}__"))
