"""Checks of the arguments that ops share. They look at types and shapes, never at values."""

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable
from typing import Any, TypeVar, cast

import torch
from torch import Tensor
from torch.compiler import is_dynamo_compiling

from fastctc._primitives import KERNEL_DTYPES, REDUCTIONS, result_dtype
from fastctc._torch.memory import PLAIN

MAX_CLASSES = 1 << 30
MAX_FRAMES = 1 << 24
_FLOATS = (*KERNEL_DTYPES, torch.float64)
_IMMUTABLE = {bool, int, float, str, type(None)}
_Check = TypeVar("_Check", bound=Callable[..., Any])


def remembered(check: _Check) -> _Check:
    """For a check of options, which seldom change from call to call."""
    cached: Any = functools.lru_cache(256, typed=True)(check)

    def call(*values: Any) -> Any:
        if is_dynamo_compiling() or not _IMMUTABLE.issuperset(map(type, values)):
            return check(*values)
        return cached(*values)

    return cast(_Check, call)


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout is not torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, not {kind}")
    if type(value) not in PLAIN and hasattr(value, "device_mesh"):  # DTensor is slow to import
        raise TypeError(
            f"{name} is a DTensor, but fastctc needs a plain tensor. With FSDP, call the op inside "
            "the forward of the module that fully_shard wraps, where parameters are whole. Or "
            f"gather a parameter with {name}.full_tensor(grad_placements=[Partial('avg')] * "
            f"{name}.device_mesh.ndim): a bare full_tensor() drops the other ranks' gradients. "
            f"For data that is sharded by batch, pass {name}.to_local()"
        )
    return value


def require_floats(name: str, value: Any) -> Tensor:
    if (tensor := require_tensor(name, value)).dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
    return tensor


def product_dtype(first_name: str, first: Tensor, /, **others: Tensor | None) -> torch.dtype:
    """The dtype in which `F.linear` or `F.conv1d` would take these, following autocast."""
    device, dtype = first.device, first.dtype
    kind = "cpu" if first.is_cpu else device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    for name, tensor in others.items():
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} on {device}")
        if tensor.dtype is dtype:
            continue
        if (double := torch.float64 in (dtype, tensor.dtype)) or not autocast:
            raise TypeError(
                f"{name} is {tensor.dtype}, but {first_name} is {dtype}: they must match"
                + ("" if double else ", or run under torch.autocast")
            )
    return torch.get_autocast_dtype(kind) if autocast and dtype != torch.float64 else dtype


def as_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if hasattr(value, "__index__") and not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not -3.4e38 <= float(value) <= 3.4e38:  # torch.compile would make a named constant symbolic
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return float(value)


def as_label(name: str, value: object) -> int:
    """One that targets may hold although it need not be a class."""
    label = as_integer(name, value)
    if not -(1 << 63) <= label < 1 << 63:
        raise ValueError(f"{name} is {label}, which does not fit in int64")
    return label


def as_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if getattr(value, "ndim", 0) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_int64(name: str, x: Tensor, what: str) -> Tensor:
    if x.is_floating_point() or x.is_complex() or x.dtype == torch.bool:
        raise TypeError(f"{name} must hold {what}, not {x.dtype}")
    return x.long()


def as_lengths(name: str, value: Any) -> Tensor:
    """A tensor or a sequence of integers as an int64 tensor, whose shape is yet to be checked."""
    if isinstance(value, Tensor):
        return as_int64(name, require_tensor(name, value), "integers")
    values = value.tolist() if hasattr(value, "tolist") else value  # NumPy
    values = [values] if isinstance(values, int) else values
    if not isinstance(values, (list, tuple, range)):
        raise TypeError(f"{name} must be a tensor, list or tuple, not {type(value).__name__}")
    integers = [as_integer(f"{name}[{b}]", n) for b, n in enumerate(values)]
    for b, n in enumerate(integers):
        if abs(n) >= 1 << 63:
            raise ValueError(f"{name} is {n} for sample {b}, which does not fit in int64")
    return torch.tensor(integers, dtype=torch.int64, device="cpu")


def as_reduction(reduction: object) -> str:
    if not isinstance(reduction, str):
        raise TypeError(f"reduction must be a string, not {reduction!r}")
    if reduction == "elementwise_mean":  # torch's older name, which it still takes
        return "mean"
    if reduction not in REDUCTIONS:
        raise ValueError(f"reduction must be 'none', 'sum' or 'mean', not {reduction!r}")
    return reduction


def as_constant(name: str, value: object, like: Tensor) -> Tensor:
    """A weight or divisor, in the dtype of the loss of `like`."""
    tensor = require_tensor(name, value)
    if tensor.is_complex():
        raise TypeError(f"{name} must be real, not {tensor.dtype}")
    if tensor.requires_grad:
        raise ValueError(f"{name} requires grad, but it gets no gradient: pass {name}.detach()")
    return tensor.to(result_dtype(like))


def as_normalizer(normalizer: Any, reduction: str, like: Tensor) -> Tensor | None:
    if normalizer is None:
        return None
    if reduction == "none":
        raise ValueError("normalizer needs reduction 'mean' or 'sum': 'none' has no divisor")
    if isinstance(normalizer, Tensor):
        if normalizer.dim() != 0:
            raise ValueError(
                f"normalizer must be a number or a 0-d tensor, not shape {tuple(normalizer.shape)}"
            )
        return as_constant("normalizer", normalizer, like)
    if isinstance(normalizer, bool) or not isinstance(normalizer, (int, float, numbers.Real)):
        raise TypeError(f"normalizer must be a number or a 0-d tensor, not {normalizer!r}")
    # As a product, a changing number does not make torch.compile compile again.
    return like.new_ones((), dtype=result_dtype(like)) * float(normalizer)
