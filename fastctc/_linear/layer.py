"""An output layer's forward and backward passes, a chunk of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple, TypeAlias

import torch
from torch import Tensor

from fastctc._linear.arguments import Layer, PartlyFrozen
from fastctc._linear.products import WHOLE, Accumulator, Products, large_empty, padded_stride, part
from fastctc._torch.devices import is_capturing

Wanted: TypeAlias = Sequence[torch.dtype | None]  # each gradient's dtype, or None for no gradient
NO_GRADIENTS = (None, None, None)

# Every chunk reads the weight twice and updates its gradient, whatever its size. A chunk may have
# this many rows, to hide that, and more where the vocabulary is so small that they fit the budget.
CPU_ROWS, GPU_ROWS = 1024, 2560
CPU_BYTES, GPU_BYTES = 16 << 20, 256 << 20

# To skip rows, the host waits for a GPU, which then idles until it gets the next launches. That is
# taken to cost 0.1 ms, and a third of the rows to be skipped. So skipping pays from this many
# multiply-adds on, which an H100 makes in about 0.3 ms in half precision.
WORTH_A_WAIT = 10**11
_SLOWER_IN_FULL_PRECISION = 8


class Chunk(NamedTuple):
    span: slice  # of the rows that are not skipped
    x: Tensor  # (n, D)
    logits: Tensor  # (n, V), in memory that the next chunk reuses; a lone chunk's is its own


class Rows(NamedTuple):
    """Which of a layer's rows matter. The gradient by the logits of the others must be zero."""

    picked: Tensor | None = None  # int64 (n,): the numbers of those that are not skipped
    dead: Tensor | None = None  # bool (n, 1): those among them that are zeroed instead


def rows_where(live: Tensor | None, worth_a_wait: bool) -> Rows:
    """Skips the rows that are not `live`. Finding them makes the host wait for a GPU, so they are
    zeroed instead during graph capture, and where that is not `worth_a_wait`."""
    if live is None:
        return Rows()
    if not can_skip(live.device, worth_a_wait):
        return Rows(None, ~live.reshape(-1, 1))
    picked, dead, total = live.flatten().nonzero()[:, 0], None, live.numel()
    if total and not (len(picked) or live.is_cpu):
        # This may be a capture's warm-up, so one zeroed row loads the kernels and cuBLAS.
        picked, dead = picked.new_zeros(1), live.new_ones(1, 1)
    return Rows(picked if picked.shape[0] < total else None, dead)


def can_skip(device: torch.device, worth_a_wait: bool) -> bool:
    if device.type == "cpu":
        return True
    return worth_a_wait and device.type != "meta" and not is_capturing(device)


def is_worth_a_wait(products: Products, layer: Layer, dtypes: Wanted) -> bool:
    """Whether the products that skipped rows would save can outweigh a wait for a GPU."""
    x_dtype, weight_dtype, _ = dtypes
    count = 1 + (x_dtype is not None) + (weight_dtype is not None)
    multiply_adds = count * layer.input.numel() * layer.linear_weight.shape[0]
    if products.working.itemsize > 2:
        multiply_adds *= _SLOWER_IN_FULL_PRECISION
    return multiply_adds >= WORTH_A_WAIT


class OutputLayer:
    """`F.linear(*layer)` and its gradients, for some `rows`. With `defer_bias`, the caller adds
    `deferred_bias` to each chunk, since a product would fill the chunk with it and read that back.
    """

    def __init__(
        self, products: Products, layer: Layer, dtypes: Wanted, rows: Rows, defer_bias: bool = False
    ) -> None:
        x, weight, bias = layer
        self.products, self._shape = products, x.shape
        self._frozen = layer.frozen if type(layer) is PartlyFrozen else 0
        self._x_dtype, self._weight_dtype, self._bias_dtype = dtypes
        total = math.prod(self._shape[:-1])
        self._x = x if x.dim() == 2 else x.reshape(total, self._shape[-1])
        self.matrix = products.matrix(weight)
        self._bias = None if bias is None else products.operand(bias).contiguous()
        self.deferred_bias = None
        if defer_bias and not products.overreads:  # oneDNN adds it for free, before rounding
            self._bias, self.deferred_bias = None, self._bias
        self.picked, self._dead = rows
        self.size = total if self.picked is None else self.picked.shape[0]

        self._classes = weight.shape[0]
        self._stride = padded_stride(self._classes)
        self._step = self._rows_per_chunk()
        self.chunk_count = -(-self.size // self._step)
        self._x_grad = self._weight_grad = None
        self._bias_grad: Tensor | None = None
        if self._x_dtype is not None:
            new = x.new_empty if self.picked is None else x.new_zeros
            self._x_grad = new(total, self._shape[-1], dtype=self._x_dtype)
        if self._weight_dtype is not None:
            trained = weight[:, self._frozen :] if self._frozen else weight
            self._weight_grad = Accumulator(products, trained, self._weight_dtype, self.chunk_count)

    def _rows_per_chunk(self) -> int:
        working, rows = self.products.working, max(self.size, 1)
        row_bytes = self._stride * working.itemsize
        floor, budget = (CPU_ROWS, CPU_BYTES) if self._x.is_cpu else (GPU_ROWS, GPU_BYTES)
        limit = max(floor, budget // row_bytes)
        # A single chunk needs no float32 accumulator, and may be smaller than one.
        avoidable = self._weight_dtype == working != self.products.real and not self._frozen
        if rows <= limit or (avoidable and (rows - limit) * row_bytes <= 4 * self.matrix.numel()):
            return rows
        even = -(-rows // -(-rows // limit))
        return min(even + -even % 64, limit)

    def row_numbers(self, span: slice) -> Tensor | int:
        """Of a chunk's rows, or only the first if none are skipped."""
        return span.start or 0 if self.picked is None else part(self.picked, span)

    def empty_chunk(self) -> Tensor:
        padded = large_empty(self._x, self._step, self._stride, dtype=self.products.working)
        if self._stride == self._classes:
            return padded
        if self.products.overreads:
            padded[:, self._classes :].zero_()
        return padded.narrow(1, 0, self._classes)

    def gather(self, source: Tensor, span: slice, dead: Tensor | None = None) -> Tensor:
        """A chunk's rows of a two-dimensional tensor, ready for a product."""
        if self.picked is None:
            rows = self.products.operand(part(source, span))
        else:
            rows = self.products.operand(source.index_select(0, part(self.picked, span)))
        rows = rows if dead is None else rows.masked_fill(part(dead, span), 0)
        padded = self.products.zero_padded(rows).contiguous()
        return padded[:, : rows.shape[1]] if self.products.overreads else padded

    def chunks(self) -> Iterator[Chunk]:
        if self.chunk_count == 1:
            yield self._project(WHOLE, self.empty_chunk())
        elif self.chunk_count:
            room = self.empty_chunk()
            for start in range(0, self.size, self._step):
                yield self._project(slice(start, start + self._step), room[: self.size - start])

    def _project(self, span: slice, logits: Tensor) -> Chunk:
        x = self.gather(self._x, span, self._dead)
        self.products.widen(x, self.matrix, self._bias, logits)
        return Chunk(span, x, logits)

    def backpropagate(self, chunk: Chunk) -> None:
        """Takes a chunk whose logits have become the gradient by them."""
        grad = chunk.logits
        if self._x_grad is not None:
            self._fill_rows(self._x_grad, chunk)
        if self._weight_grad is not None:
            x = chunk.x[:, self._frozen :].contiguous() if self._frozen else chunk.x
            self._weight_grad.add(grad.t(), x)
        if self._bias_dtype is not None:
            sums = self.products.column_sums(grad, self._bias_dtype, self.chunk_count)
            self._bias_grad = sums if self._bias_grad is None else self._bias_grad.add_(sums)

    def _fill_rows(self, x_grad: Tensor, chunk: Chunk) -> None:
        out = part(x_grad, chunk.span) if self.picked is None else None
        rows = self.products.narrow(chunk.logits, self.matrix, out)
        if self._dead is not None:  # zero even where the weight is not finite
            rows.masked_fill_(part(self._dead, chunk.span), 0)
        if self.picked is not None:
            x_grad.index_copy_(0, part(self.picked, chunk.span), rows.to(x_grad.dtype))
        elif out is not None and rows is not out:
            out.copy_(rows)

    def gradients(self) -> tuple[Tensor | None, ...]:
        x, weight, bias = self._x_grad, self._weight_grad, self._bias_grad
        if bias is None and self._bias_dtype is not None:
            bias = self.matrix.new_zeros(self._classes)
        return (
            x if x is None or len(self._shape) == 2 else x.resize_(self._shape),
            None if weight is None else weight.result(),
            bias if bias is None or bias.dtype is self._bias_dtype else bias.to(self._bias_dtype),
        )
