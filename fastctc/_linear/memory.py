"""How chunks of logits and gradients of weights are laid out and allocated."""

import torch
from torch import Tensor

from fastctc import backends

_HUGE_PAGE = 2 << 20
WHOLE = slice(None)


def part(matrix: Tensor, rows: slice, columns: slice = WHOLE) -> Tensor:
    """`matrix[rows, columns]`, with no view for `WHOLE`. On small tensors a view costs as much as a
    product."""
    if rows is not WHOLE:
        matrix = matrix[rows]
    if columns is not WHOLE:
        matrix = matrix[:, columns]
    return matrix


def round_up(size: int, multiple: int) -> int:
    return size + -size % multiple


def padded_stride(classes: int) -> int:
    """A row stride that suits the BLAS and the row kernels, and spreads rows over cache sets."""
    stride = round_up(classes, 32)
    return stride if stride % 512 else stride + 32


def with_padding(chunk: Tensor) -> Tensor:
    """A chunk's whole memory, to be saved. `[:, :classes]` of it is the chunk again."""
    return chunk.as_strided((len(chunk), padded_stride(chunk.shape[1])), chunk.stride())


def large_empty(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    """`like.new_empty`, in huge pages. In 4 KiB pages, its first touch would cost more than
    computing what goes there does."""
    fresh = like.new_empty(*shape, dtype=dtype)
    is_large = fresh.nbytes > _HUGE_PAGE and fresh.is_cpu
    if is_large and backends.why_unavailable("cpu", fresh.device) is None:
        from fastctc import _cpu

        _cpu.ask_for_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh
