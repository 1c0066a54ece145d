"""Logits whose classes may be in any dimension, and the rows that the kernels take of them."""

import math

import torch
from torch import Tensor

from fastctc._core import checks
from fastctc._core.checks import MAX_CLASSES
from fastctc._ops.tokens.arguments import token_shape
from fastctc._primitives import empty_gradient


def class_dimension(shape: torch.Size, dim: int) -> int:
    """`dim`, checked and counted from the front."""
    count = len(shape)
    if count == 0:
        raise ValueError("input must have a class dimension, but has shape ()")
    dim = checks.as_integer("dim", dim)
    is_default_for_unbatched = count == 1 and dim == 1
    if not (-count <= dim < count or is_default_for_unbatched):
        raise ValueError(f"dim is {dim}, but input has shape {tuple(shape)}")
    dim %= count
    if not 0 < shape[dim] <= MAX_CLASSES:
        raise ValueError(
            f"input must have between 1 and {MAX_CLASSES} classes, but has shape {tuple(shape)} "
            f"with dim={dim}"
        )
    return dim


def as_rows(logits: Tensor, dim: int) -> Tensor:
    """`(B, T, V)`, with the tokens in order. It is a view, unless more than two dimensions of
    tokens have strides that do not merge."""
    count = logits.dim()
    rows = logits if dim == count - 1 else logits.movedim(dim, -1)
    if count == 3:
        return rows
    if count == 2:
        return rows.unsqueeze(0)
    if count == 1:
        return rows[None, None]
    split = dim if 0 < dim < count - 1 else 1
    batch = math.prod(rows.shape[:split])
    time = math.prod(rows.shape[split:-1])
    return rows.reshape(batch, time, rows.shape[-1])


def room_for_gradient(rows: Tensor) -> Tensor:
    # The C++ kernels are as fast in the input's own layout, which saves autograd a copy.
    return torch.empty_like(rows) if rows.is_cpu else empty_gradient(rows)


def from_rows(rows: Tensor, shape: torch.Size, dim: int) -> Tensor:
    """Undoes `as_rows`, for logits of this shape."""
    return rows.view(*token_shape(shape, dim), rows.shape[-1]).movedim(-1, dim)
