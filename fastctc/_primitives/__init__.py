"""What the backends compute. Each primitive is a problem, its results, and its reference: plain
PyTorch that is written to be read, and computes in float64.

`x` is a `(B, T, V)` tensor with any strides; other tensors are contiguous and on its device. "Real"
tensors have `result_dtype(x)`. Entries for what does not count are left undefined.

What is saved for backward is allocated by the ops and not by the backends, because it needs one
layout on all of them: activation checkpointing may compute it again on another.
"""

from collections.abc import Iterator
from typing import TypeVar

import torch
from torch import Tensor

from fastctc._torch.memory import allocator

KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
REDUCTIONS = ("none", "sum", "mean")
_RUN_ELEMENTS = 1 << 18

MaybeTensor = TypeVar("MaybeTensor", Tensor, Tensor | None)


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype is torch.float64 else torch.float32


def contiguous(x: MaybeTensor) -> MaybeTensor:
    return None if x is None else x.contiguous()


def empty_gradient(x: Tensor) -> Tensor:
    """Dense, with contiguous rows in the order of `x`'s, so that autograd need not copy it."""
    batch, time, width = x.shape
    stride_b, stride_t, _ = x.stride()
    strides = (width, batch * width, 1) if stride_b < stride_t else (time * width, width, 1)
    return allocator(x)((batch, time, width), strides, x.dtype)


def frame_mask(frames: Tensor, time: int) -> Tensor:
    """`(B, T)`: whether each frame counts."""
    return torch.arange(time, device=frames.device) < frames[:, None]


def widen(x: Tensor) -> Tensor:
    """`x` in the widest dtype that its device has."""
    return x.to(torch.float32 if x.device.type == "mps" else torch.float64)


def frame_runs(x: Tensor) -> Iterator[slice]:
    """Runs of frames, so that no temporary of a reference is as large as `x`."""
    batch, time, width = x.shape
    step = max(1, _RUN_ELEMENTS // max(1, batch * width))
    return (slice(start, start + step) for start in range(0, time, step))
