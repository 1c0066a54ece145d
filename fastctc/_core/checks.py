"""Checks of the arguments that ops share. They look at types and shapes, never at values."""

import contextlib
import functools
import numbers
import operator
from collections.abc import Callable, Hashable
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


class IsDTensorError(TypeError):
    """`entry` catches it for an op that can take DTensors after all."""


def remembered(check: _Check) -> _Check:
    """Caches a check of options, which seldom change from call to call. That takes several
    microseconds off a tiny call."""
    cached = functools.lru_cache(256, typed=True)(check)

    def call(*values: Hashable) -> object:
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
    if type(value) not in PLAIN and hasattr(type(value), "device_mesh"):  # DTensor imports slowly
        raise IsDTensorError(
            f"{name} is a DTensor, but fastctc needs a plain tensor. With FSDP, call the op inside "
            "the forward of the module that fully_shard wraps, where parameters are whole. Or "
            f"gather a parameter with {name}.full_tensor(grad_placements=[Partial('avg')] * "
            f"{name}.device_mesh.ndim): a bare full_tensor() drops the other ranks' gradients. "
            f"For data that is sharded by batch, pass {name}.to_local(). Under tensor parallelism, "
            "the losses over tokens take DTensors if their input is one too"
        )
    return value


def require_floats(name: str, value: object) -> Tensor:
    tensor = require_tensor(name, value)
    if tensor.dtype not in _FLOATS:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
    return tensor


def product_dtype(first_name: str, first: Tensor, /, **others: Tensor | None) -> torch.dtype:
    """The dtype in which `F.linear` or `F.conv1d` would take these, following autocast."""
    device = first.device
    dtype = first.dtype
    device_type = "cpu" if first.is_cpu else device.type  # `type` makes a new string each time
    autocast = device_type != "meta" and torch.is_autocast_enabled(device_type)
    for name, tensor in others.items():
        if tensor is None:
            continue
        if tensor.device != device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} on {device}")
        if tensor.dtype is dtype:
            continue
        is_double = torch.float64 in (dtype, tensor.dtype)  # which autocast leaves alone
        if is_double or not autocast:
            hint = "" if is_double else ", or run under torch.autocast"
            raise TypeError(
                f"{name} is {tensor.dtype}, but {first_name} is {dtype}: they must match{hint}"
            )
    if autocast and dtype != torch.float64:
        return torch.get_autocast_dtype(device_type)
    return dtype


def as_integer(name: str, value: object) -> int:
    if type(value) is int:
        return value
    if hasattr(value, "__index__") and not isinstance(value, bool):
        with contextlib.suppress(TypeError):
            return operator.index(value)
    raise TypeError(f"{name} must be an integer, not {value!r}")


def as_number(name: str, value: object) -> float:
    if isinstance(value, bool) or not isinstance(value, (float, int, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    if not -3.4e38 <= float(value) <= 3.4e38:  # torch.compile would make a named constant symbolic
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return float(value)


def as_label(name: str, value: object) -> int:
    """An integer that targets may hold, although it need not be a class."""
    label = as_integer(name, value)
    if not -(1 << 63) <= label < 1 << 63:
        raise ValueError(f"{name} is {label}, which does not fit in int64")
    return label


def as_flag(name: str, value: object) -> bool:
    if value is True or value is False:
        return value
    if getattr(value, "ndim", 0) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_int64(name: str, tensor: Tensor, what: str) -> Tensor:
    """`what` is what the error says that it must hold."""
    if tensor.is_floating_point() or tensor.is_complex() or tensor.dtype == torch.bool:
        raise TypeError(f"{name} must hold {what}, not {tensor.dtype}")
    return tensor.long()


def as_lengths(name: str, value: object) -> Tensor:
    """A tensor or a sequence of integers as an int64 tensor, whose shape is yet to be checked."""
    if isinstance(value, Tensor):
        return as_int64(name, require_tensor(name, value), "integers")
    entries = value.tolist() if hasattr(value, "tolist") else value  # NumPy
    if isinstance(entries, int):
        entries = [entries]
    if not isinstance(entries, (list, tuple, range)):
        raise TypeError(f"{name} must be a tensor, list or tuple, not {type(value).__name__}")
    lengths = [as_integer(f"{name}[{sample}]", entry) for sample, entry in enumerate(entries)]
    for sample, length in enumerate(lengths):
        if abs(length) >= 1 << 63:
            raise ValueError(f"{name} is {length} for sample {sample}, which does not fit in int64")
    return torch.tensor(lengths, dtype=torch.int64, device="cpu")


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


def as_normalizer(normalizer: object, reduction: str, like: Tensor) -> Tensor | None:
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
