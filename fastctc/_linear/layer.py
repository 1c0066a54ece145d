"""An output layer's forward and backward passes, a chunk of rows at a time."""

import math
from collections.abc import Iterator, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._devices import is_capturing
from fastctc._linear.products import Accumulator, Products, large_empty, padded_stride

# Every chunk reads the weight twice and updates its gradient, whatever its size. A chunk may have
# this many rows, to hide that, and more where the vocabulary is so small that they fit the budget.
CPU_ROWS, GPU_ROWS = 1024, 2560
CPU_BYTES, GPU_BYTES = 16 << 20, 256 << 20


class Chunk(NamedTuple):
    span: slice  # of `OutputLayer.rows`
    rows: Tensor  # int64 (n,)
    x: Tensor  # (n, D)
    logits: Tensor  # (n, V), in memory that the next chunk reuses; a lone chunk's is its own


class OutputLayer:
    """`F.linear(hidden, weight, bias)` and its gradients, for the rows where `live` is true.

    The other rows are skipped. Finding them makes the host wait for a GPU, so unless `may_wait`,
    and during graph capture, they are zeroed instead, and their gradient must be zero.
    `dtypes` are those of the three gradients, None for one that is not wanted.
    """

    def __init__(
        self,
        products: Products,
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor | None,
        dtypes: Sequence[torch.dtype | None],
        live: Tensor | None,
        may_wait: bool = True,
    ) -> None:
        self.products, self._dtypes, self._shape = products, dtypes, hidden.shape
        self._hidden = hidden.reshape(math.prod(hidden.shape[:-1]), hidden.shape[-1])
        self.matrix = products.matrix(weight)
        self._bias = None if bias is None else products.operand(bias).contiguous()
        self._dead = None
        total = self._hidden.shape[0]
        if live is not None and can_skip(hidden.device, may_wait):
            self.rows = live.flatten().nonzero()[:, 0]
            if total and not (len(self.rows) or hidden.is_cpu):
                # This may be a capture's warm-up, so one zeroed row loads the kernels and cuBLAS.
                self.rows, self._dead = self.rows.new_zeros(1), live.new_ones(1, 1)
        else:
            self.rows = torch.arange(total, device=hidden.device)
            self._dead = None if live is None else ~live.reshape(-1, 1)
        self.skips = self.rows.shape[0] < total

        self._stride = padded_stride(weight.shape[0])
        self._step = self._rows_per_chunk()
        self.count = -(-len(self.rows) // self._step)
        hidden_dtype, weight_dtype, _ = dtypes
        self._hidden_grad = self._weight_grad = None
        self._bias_grad: Tensor | None = None
        if hidden_dtype is not None:
            new = hidden.new_zeros if self.skips else hidden.new_empty
            self._hidden_grad = new(self._hidden.shape, dtype=hidden_dtype)
        if weight_dtype is not None:
            self._weight_grad = Accumulator(products, weight, weight_dtype, self.count)

    def _rows_per_chunk(self) -> int:
        working, rows = self.products.working, max(len(self.rows), 1)
        row_bytes = self._stride * working.itemsize
        floor, budget = (CPU_ROWS, CPU_BYTES) if self._hidden.is_cpu else (GPU_ROWS, GPU_BYTES)
        limit = max(floor, budget // row_bytes)
        # A single chunk needs no float32 accumulator, and may be smaller than one.
        avoidable = self._dtypes[1] == working != self.products.real
        if avoidable and (rows - limit) * row_bytes <= 4 * self.matrix.numel():
            return rows
        even = -(-rows // -(-rows // limit))
        return min(even + -even % 64, limit, rows)

    def empty_chunk(self) -> Tensor:
        padded = large_empty(self._hidden, self._step, self._stride, dtype=self.products.working)
        if self.products.overreads:
            padded[:, self.matrix.shape[0] :].zero_()
        return padded[:, : self.matrix.shape[0]]

    def gather(self, source: Tensor, rows: Tensor, span: slice) -> Tensor:
        """A chunk's rows of a two-dimensional tensor, ready for a product."""
        picked = self.products.operand(source.index_select(0, rows) if self.skips else source[span])
        picked = picked if self._dead is None else picked.masked_fill(self._dead[span], 0)
        padded = self.products.zero_padded(picked).contiguous()
        return padded[:, : picked.shape[1]] if self.products.overreads else padded

    def chunks(self) -> Iterator[Chunk]:
        shared = self.empty_chunk() if self.count > 1 else None
        for start in range(0, self.rows.shape[0], self._step):
            yield self._project(slice(start, start + self._step), shared)

    def _project(self, span: slice, room: Tensor | None) -> Chunk:
        rows = self.rows[span]
        x = self.gather(self._hidden, rows, span)
        logits = self.empty_chunk() if room is None else room[: rows.shape[0]]
        self.products.widen(x, self.matrix, self._bias, logits)
        return Chunk(span, rows, x, logits)

    def backpropagate(self, chunk: Chunk) -> None:
        """Takes a chunk whose logits have become the gradient by them."""
        grad = chunk.logits
        if self._hidden_grad is not None:
            self._fill_rows(self._hidden_grad, chunk)
        if self._weight_grad is not None:
            self._weight_grad.add(grad.t(), chunk.x)
        if self._dtypes[2] is not None:
            sums = self.products.column_sums(grad).to(self.products.real)
            self._bias_grad = sums if self._bias_grad is None else self._bias_grad.add_(sums)

    def _fill_rows(self, hidden_grad: Tensor, chunk: Chunk) -> None:
        out = None if self.skips else hidden_grad[chunk.span]
        rows = self.products.narrow(chunk.logits, self.matrix, out)
        if self._dead is not None:  # zero even where the weight is not finite
            rows.masked_fill_(self._dead[chunk.span], 0)
        if out is None:
            hidden_grad.index_copy_(0, chunk.rows, rows.to(hidden_grad.dtype))
        elif rows is not out:
            out.copy_(rows)

    def gradients(self) -> tuple[Tensor, Tensor, Tensor]:
        """Those that are not wanted are empty."""
        hidden, weight, bias = self._hidden_grad, self._weight_grad, self._bias_grad
        if bias is None and self._dtypes[2] is not None:
            bias = self.matrix.new_zeros(self.matrix.shape[0])
        return (
            self._hidden.new_empty(0) if hidden is None else hidden.resize_(self._shape),
            self._hidden.new_empty(0) if weight is None else weight.result(),
            self._hidden.new_empty(0) if bias is None else bias.to(self._dtypes[2]),
        )


def can_skip(device: torch.device, may_wait: bool) -> bool:
    return device.type == "cpu" or (may_wait and not is_capturing(device))


def empty_gradients(
    parameters: Sequence[Tensor | None], dtypes: Sequence[torch.dtype | None], hidden: Tensor
) -> tuple[Tensor, ...]:
    """What `gradients` returns, for tracing."""
    return tuple(
        hidden.new_empty(0) if p is None or dtype is None else p.new_empty(p.shape, dtype=dtype)
        for p, dtype in zip(parameters, dtypes, strict=True)
    )


def wanted(grads: Sequence[Tensor], needs: Sequence[bool]) -> list[Tensor | None]:
    """None in place of the empty ones."""
    return [grad if need else None for grad, need in zip(grads, needs, strict=True)]


def own_dtypes(
    parameters: Sequence[Tensor | None], needs: Sequence[bool]
) -> list[torch.dtype | None]:
    """`dtypes` for gradients that are formed in the backward pass."""
    return [
        p.dtype if need and p is not None else None
        for p, need in zip(parameters, needs, strict=True)
    ]
