"""What a language model's head returns in place of logits, while they may not be needed."""

import functools
from collections.abc import Callable
from contextlib import nullcontext
from typing import Any

import torch
from torch import Tensor, nn

from fastctc._core.checks import product_dtype

_Step = tuple[str, Any]


class Projection:
    """A call of the head that has been put off. `layer` is the Linear that it had reached."""

    def __init__(self, head: nn.Module, layer: Any, hidden: Tensor) -> None:
        # A wrapper may choose another layer later, so it is called only for FSDP's sake.
        self.module = head if hasattr(head, "_get_fsdp_state") else layer
        self.layer, self.weight, self.hidden = layer, layer.weight, hidden
        self.dtype = product_dtype("input", hidden)
        self.version = None if torch.compiler.is_compiling() else self.weight._version
        self.sample = self._sample().clone()  # fused optimisers do not change the version
        self.overdue = False  # once the model's forward pass is over

    def _sample(self) -> Tensor:
        local: Tensor = getattr(self.weight, "_local_tensor", self.weight).detach()
        return local[:: len(local) // 16 + 1]

    def run(self) -> Tensor:
        """As it would have run in the forward pass, whatever the modes are now."""
        if self.overdue and (
            self.layer.weight is not self.weight
            or self.version not in (None, self.weight._version)
            or not torch.allclose(self.sample, self._sample(), 0, 0, equal_nan=True)
        ):
            raise RuntimeError(
                "these logits were never computed, and the head's weight has changed since: use "
                "them straight after the forward pass, or call the model in eval mode"
            )
        half = self.dtype in (torch.float16, torch.bfloat16)
        with torch.autocast(self.hidden.device.type, self.dtype if half else None, half):
            logits: Tensor = self.module(self.hidden)
        return logits


class LazyLogits:
    """A projection, and the scaling, softcap and upcast that the model has applied since.

    Any other use computes the real logits, once. Reading the config instead of recording these
    steps would miss what a model does in its own way.
    """

    def __init__(self, projection: Projection, steps: tuple[_Step, ...] = ()) -> None:
        self.projection, self.steps = projection, steps
        self.real: Tensor | None = None
        hidden, upcast = projection.hidden, any(name == "float" for name, _ in steps)
        self.shape = torch.Size((*hidden.shape[:-1], projection.weight.shape[0]))
        self.device, self.ndim = hidden.device, hidden.dim()
        self.dtype = torch.float32 if upcast else projection.dtype

    def scale_and_softcap(self) -> tuple[float, float | None] | None:
        """The steps as `linear_cross_entropy`'s two options, if they have that form."""
        inner, outer = 1.0, None
        for name, value in self.steps:
            if name == "tanh":
                if outer is not None:
                    return None
                outer = 1.0
            elif name != "float":
                factor = value if name == "mul" else 1 / value
                inner, outer = (inner * factor, None) if outer is None else (inner, outer * factor)
        if outer is None:
            return inner, None
        return (inner * outer, outer) if outer > 0 else None

    def compute(self) -> Tensor:
        if self.real is None:
            # The forward pass had gradients on, and a later use may need them.
            with (
                torch.inference_mode(False) if self.projection.overdue else nullcontext(),
                torch.enable_grad(),
            ):
                logits = self.projection.run()
                for name, value in self.steps:
                    logits = getattr(logits, name)(*(() if value is None else (value,)))
            self.real = logits
        return self.real

    def _then(self, name: str, value: Any = None) -> Any:
        number = isinstance(value, (int, float)) and value != 0
        if self.real is None and torch.is_grad_enabled() and (number or name in ("tanh", "float")):
            return LazyLogits(self.projection, (*self.steps, (name, value)))
        return getattr(self.compute(), name)(*(() if value is None else (_real(value),)))

    def contiguous(self) -> "LazyLogits":
        return self

    def __mul__(self, other: Any) -> Any:
        return self._then("mul", other)

    __rmul__ = __mul__

    def __truediv__(self, other: Any) -> Any:
        return self._then("div", other)

    def tanh(self) -> Any:
        return self._then("tanh")

    def float(self) -> Any:
        return self._then("float")

    def size(self, dim: int | None = None) -> Any:
        return self.shape if dim is None else self.shape[dim]

    def dim(self) -> int:
        return self.ndim

    def __repr__(self) -> str:
        return f"LazyLogits(shape={tuple(self.shape)}, dtype={self.dtype})"

    def __getattr__(self, name: str) -> Any:
        # Libraries probe results for attributes, which must not cost the logits.
        if name.startswith("_") or not hasattr(Tensor, name):
            raise AttributeError(f"'LazyLogits' object has no attribute {name!r}")
        if callable(getattr(Tensor, name)):
            return functools.partial(_on_real(name), self)
        return getattr(self.compute(), name)

    @classmethod
    def __torch_function__(cls, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func is torch.tanh and not kwargs:
            return args[0].tanh()
        return func(*_real(args), **{name: _real(value) for name, value in (kwargs or {}).items()})


def _real(value: Any) -> Any:
    if type(value) in (list, tuple):
        return type(value)(_real(item) for item in value)
    return value.compute() if isinstance(value, LazyLogits) else value


def _on_real(name: str) -> Callable[..., Any]:
    def method(self: LazyLogits, *args: Any, **kwargs: Any) -> Any:
        return getattr(self.compute(), name)(*_real(args), **kwargs)

    return method


# Python looks these up on the class, past `__getattr__`.
_ARITHMETIC = "add radd sub rsub rtruediv pow rpow matmul rmatmul neg abs lt le gt ge eq ne"
for _name in [*_ARITHMETIC.split(), "getitem", "setitem", "len", "iter", "array"]:
    setattr(LazyLogits, f"__{_name}__", _on_real(f"__{_name}__"))
