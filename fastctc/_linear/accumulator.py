"""A weight's gradient, as a sum over chunks."""

import torch
from torch import Tensor

from fastctc._linear.memory import large_empty, padded_stride
from fastctc._linear.products import Products

_CACHED_ELEMENTS = 1 << 18


class Accumulator:
    """A sum of `terms` products, shaped like `weight`. Only the sum is rounded to `dtype`.

    It takes its memory at the first product, by when a chunk may have given up its own.
    """

    def __init__(self, products: Products, weight: Tensor, dtype: torch.dtype, terms: int) -> None:
        self._products = products
        self._weight = weight
        self._dtype = dtype
        is_one_product = terms <= 1 and dtype == products.working_dtype
        self._total_dtype = dtype if is_one_product else products.sum_dtype
        self._padded: Tensor | None = None

    def add(self, left: Tensor, right: Tensor) -> None:
        """Adds `left @ right`."""
        rows, width = self._weight.shape
        has_started = self._padded is not None
        if self._padded is None:
            # Rows as wide as a vocabulary are worth aligning, even for a copy at the end.
            stride = padded_stride(width) if width % 8 and width > rows else width
            self._padded = large_empty(self._weight, rows, stride, dtype=self._total_dtype)
        total = self._padded if self._padded.shape[1] == width else self._padded[:, :width]
        self._products.multiply(total, left, right, add=has_started)

    def result(self) -> Tensor:
        """Ends the sum."""
        shape = self._weight.shape
        padded = self._padded
        self._padded = None
        if padded is None:
            return self._weight.new_zeros(shape, dtype=self._dtype)
        if padded.dtype == self._dtype and padded.shape == shape:
            return padded
        if padded.dtype == self._dtype and padded.is_cpu:  # on a GPU it would take many launches
            return _close_up(padded, shape[1])
        return large_empty(padded, *shape, dtype=self._dtype).copy_(padded[:, : shape[1]])


def _close_up(padded: Tensor, width: int) -> Tensor:
    """`padded[:, :width].contiguous()` in the same memory. Rows only move toward its start."""
    rows = len(padded)
    step = max(1, _CACHED_ELEMENTS // width)
    dense = padded.view(-1)[: rows * width].view(rows, width)
    for start in range(0, rows, step):
        dense[start : start + step] = padded[start : start + step, :width].clone()
    return padded.resize_(rows, width)
