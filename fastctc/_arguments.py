"""Checks of the arguments that ops share. They look at types and shapes, never at values."""

import numbers
import operator
from typing import Any

import torch
from torch import Tensor

from fastctc.backends.interface import KERNEL_DTYPES, REDUCTIONS, result_dtype

MAX_CLASSES = 1 << 30
MAX_FRAMES = 1 << 24


def require_tensor(name: str, value: object) -> Tensor:
    if not isinstance(value, Tensor):
        raise TypeError(f"{name} must be a tensor, not {type(value).__name__}")
    if value.layout != torch.strided or value.is_nested:
        kind = "nested" if value.is_nested else value.layout
        raise TypeError(f"{name} must be a dense tensor, not {kind}")
    if hasattr(value, "device_mesh"):  # importing DTensor to ask would take a second
        raise TypeError(
            f"{name} is a DTensor, but fastctc needs a plain tensor. With FSDP, call the op inside "
            "the forward of the module that fully_shard wraps, where parameters are whole. Or "
            f"gather a parameter with {name}.full_tensor(grad_placements=[Partial('avg')] * "
            f"{name}.device_mesh.ndim): a bare full_tensor() drops the other ranks' gradients. "
            f"For data that is sharded by batch, pass {name}.to_local()"
        )
    return value


def require_floats(name: str, value: object) -> Tensor:
    tensor = require_tensor(name, value)
    if tensor.dtype not in KERNEL_DTYPES and tensor.dtype != torch.float64:
        raise TypeError(f"{name} must be float32, bfloat16, float16 or float64, not {tensor.dtype}")
    return tensor


def product_dtype(operands: dict[str, Tensor | None]) -> torch.dtype:
    """The dtype in which `F.linear` or `F.conv1d` would take these, following autocast."""
    given = [(name, tensor) for name, tensor in operands.items() if tensor is not None]
    first_name, first = given[0]
    kind = first.device.type
    autocast = kind != "meta" and torch.is_autocast_enabled(kind)
    dtypes = [
        torch.get_autocast_dtype(kind) if autocast and t.dtype != torch.float64 else t.dtype
        for _, t in given
    ]
    for (name, tensor), dtype in zip(given, dtypes, strict=True):
        if tensor.device != first.device:
            raise ValueError(f"{name} is on {tensor.device}, but {first_name} on {first.device}")
        if dtype != dtypes[0]:
            hint = "" if torch.float64 in (dtype, dtypes[0]) else ", or run under torch.autocast"
            raise TypeError(
                f"{name} is {tensor.dtype}, but {first_name} is {first.dtype}: "
                f"they must match{hint}"
            )
    return dtypes[0]


def as_integer(name: str, value: Any) -> int:
    if type(value) is int:
        return value
    if isinstance(value, bool) or not hasattr(value, "__index__"):
        raise TypeError(f"{name} must be an integer, not {value!r}")
    try:
        return operator.index(value)
    except TypeError:
        raise TypeError(f"{name} must be an integer, not {value!r}") from None


def as_number(name: str, value: Any) -> float:
    if isinstance(value, bool) or not isinstance(value, (int, float, numbers.Real)):
        raise TypeError(f"{name} must be a number, not {value!r}")
    number = float(value)
    if not -3.4e38 <= number <= 3.4e38:  # torch.compile would make a named constant symbolic
        raise ValueError(f"{name} must be finite in float32, not {value}")
    return number


def as_flag(name: str, value: Any) -> bool:
    if value is True or value is False:
        return value
    if getattr(value, "ndim", 0) or value not in (0, 1):
        raise TypeError(f"{name} must be True or False, not {value!r}")
    return bool(value)


def as_lengths(name: str, value: Any) -> Tensor:
    """A tensor or a sequence of integers as an int64 tensor, whose shape is yet to be checked."""
    if isinstance(value, Tensor):
        lengths = require_tensor(name, value)
        if lengths.dtype == torch.int64:
            return lengths
        if lengths.is_floating_point() or lengths.is_complex() or lengths.dtype == torch.bool:
            raise TypeError(f"{name} must hold integers, not {lengths.dtype}")
        return lengths.long()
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
