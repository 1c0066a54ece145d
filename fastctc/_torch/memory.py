"""New tensors, for less host time than `torch.empty` takes."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from torch import Tensor, nn

from fastctc._torch.private import (
    current_device,
    empty_on_cpu,
    empty_on_cuda,
    is_deterministic,
    mode_count,
)

# The types of arguments that have no behaviour of their own.
PLAIN = {Tensor, nn.Parameter, type(None)}

# Takes a shape, strides and a dtype, and returns a tensor whose values are undefined.
Allocator: TypeAlias = Callable[[Sequence[int], Sequence[int], torch.dtype], Tensor]


def allocator(like: Tensor) -> Allocator:
    """Allocates on the device of `like`. Where nothing watches or fills new tensors, this is
    Inductor's function, which takes less than half the time of `torch.empty`."""
    if type(like) in PLAIN and not (mode_count() or is_deterministic()):
        if like.is_cpu and empty_on_cpu:
            return empty_on_cpu  # type: ignore[no-any-return]
        if like.is_cuda and empty_on_cuda and like.get_device() == current_device():
            return empty_on_cuda  # type: ignore[no-any-return]
    return lambda shape, strides, dtype: like.new_empty_strided(shape, strides, dtype=dtype)
