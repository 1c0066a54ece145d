"""torch's matrix products, arranged so that half precision is fast and sums stay in float32."""

import enum
import functools
from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc import backends

_TILE_ELEMENTS = 1 << 21
_MIN_TILE_ROWS = 256
_CACHED_ELEMENTS = 1 << 18
_WHOLE = slice(None)


class Method(enum.Enum):
    PLAIN = "float32 or float64 throughout"
    WIDE = "half-precision operands, with float32 results where they are gradients"
    ROUNDED = "bfloat16 operands and results, which add up in float32"
    UPCAST = "half-precision operands, turned into float32 a tile at a time"


@functools.cache
def method_for(device: torch.device, dtype: torch.dtype) -> Method:
    if dtype in (torch.float32, torch.float64):
        return Method.PLAIN
    if device.type == "cuda" and _has_wide_products(device, dtype):
        return Method.WIDE
    features = torch.cpu.get_capabilities()
    native = device.type != "cpu" or features.get("avx512_bf16") or features.get("amx_bf16")
    # float16 results would overflow or underflow before the upstream gradient is known.
    return Method.ROUNDED if native and dtype == torch.bfloat16 else Method.UPCAST


def _has_wide_products(device: torch.device, dtype: torch.dtype) -> bool:
    """That depends on the GPU, its BLAS and torch's version, and some give wrong values without an
    error. So it is tried, on integers whose sums float32 holds exactly and half precision does not.
    """
    numbers = torch.arange(32 * 40, device=device).view(32, 40) * 7 % 61
    a, b = numbers[:, :16].t(), numbers[:, 16:]
    exact = (a[:, :, None] * b).sum(1)
    first = torch.full(exact.shape, torch.nan, dtype=torch.float32, device=device)
    second = exact.float()
    try:
        wide_product(first, a.to(dtype), b.to(dtype), add=False)
        wide_product(second, a.to(dtype), b.to(dtype), add=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return bool(((first == exact) & (second == 2 * exact)).all())


def wide_product(total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    if add:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        torch.mm(a, b, out_dtype=total.dtype, out=total)


def large_empty(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    fresh = like.new_empty(shape, dtype=dtype)
    if fresh.is_cpu and backends.why_unavailable("cpu", fresh.device) is None:
        from fastctc.backends import cpu

        cpu.ask_for_huge_pages(fresh)
    return fresh


def padded_stride(classes: int) -> int:
    """A row stride that suits the BLAS and the row kernels, and spreads rows over cache sets."""
    stride = classes + -classes % 32
    return stride if stride % 512 else stride + 32


def _runs(rows: int, width: int) -> Iterator[slice]:
    step = max(_MIN_TILE_ROWS, _TILE_ELEMENTS // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


class Products:
    """Products whose operands are rounded to `dtype`. A "matrix" is `(V, D)`, from `matrix`."""

    def __init__(self, device: torch.device, dtype: torch.dtype) -> None:
        self.dtype = dtype
        self.method = method_for(device, dtype)
        self.real = torch.float64 if dtype == torch.float64 else torch.float32
        # Of chunks and of whatever else goes into a product.
        self.working = self.real if self.method is Method.UPCAST else dtype
        # With AMX, torch reads a left operand's rows up to a multiple of 32 elements, and
        # multiplies the surplus by zero. A NaN in stale padding, or in the next row, would spread.
        self.overreads = self.method is Method.ROUNDED and device.type == "cpu"

    def operand(self, x: Tensor) -> Tensor:
        return x if x.dtype == self.dtype == self.working else x.to(self.dtype).to(self.working)

    def zero_padded(self, x: Tensor) -> Tensor:
        """`x`, with its rows extended as far as a product may read."""
        surplus = -x.shape[-1] % 32 if self.overreads else 0
        return F.pad(x, (0, surplus)) if surplus else x

    def matrix(self, weight: Tensor) -> Tensor:
        if self.method is Method.UPCAST:
            return weight
        rows, width = weight.shape
        if self.method is Method.WIDE and weight.stride(0) == 1 and weight.stride(1) % 8:
            # A transposed (D, 50,002), say, would cost cuBLAS its aligned kernels.
            padded = weight.new_empty(width, rows + -rows % 8, dtype=self.dtype)
            return padded[:, :rows].t().copy_(weight)
        return weight.to(self.dtype)

    def _aligned(self, size: int) -> list[slice]:
        """cuBLAS documents its fastest kernels for contiguous extents of whole 16 bytes, not only
        such strides. So a long extent's last few elements get a product of their own."""
        body = size - size % 8
        split = self.method is Method.WIDE and _MIN_TILE_ROWS <= body < size
        return [slice(body), slice(body, size)] if split else [_WHOLE]

    def _tiles(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        if self.method is not Method.UPCAST:
            yield from ((run, matrix[run]) for run in self._aligned(len(matrix)))
            return
        room = None
        for run in _runs(*matrix.shape):
            tile = matrix[run].to(self.dtype)
            room = tile.float() if room is None else room[: len(tile)].copy_(tile)
            yield run, room

    def widen(self, x: Tensor, matrix: Tensor, bias: Tensor | None, chunk: Tensor) -> None:
        """`chunk = x @ matrix.T + bias`."""
        for run, tile in self._tiles(matrix):
            if bias is None:
                torch.mm(x, tile.t(), out=chunk[:, run])
            else:
                torch.addmm(bias[run], x, tile.t(), out=chunk[:, run])

    def narrow(self, chunk: Tensor, matrix: Tensor, total: Tensor | None = None) -> Tensor:
        """`chunk @ matrix`, as a real tensor: `total`, if that is given and real."""
        if total is None or total.dtype != self.real:
            total = chunk.new_empty(chunk.shape[0], matrix.shape[1], dtype=self.real)
        for i, (run, tile) in enumerate(self._tiles(matrix)):
            self.multiply(total, chunk[:, run], tile, add=i > 0)
        return total

    def multiply(self, total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
        """`total = a @ b`, or with `add`, `total += a @ b`. `total` is real, or like the others."""
        by_rows = self._aligned(a.shape[0]) if a.stride(0) == 1 else [_WHOLE]
        by_columns = self._aligned(b.shape[1])
        if by_rows == by_columns == [_WHOLE]:
            return self._multiply(total, a, b, add)
        for rows in by_rows:
            for columns in by_columns:
                self._multiply(total[rows, columns], a[rows], b[:, columns], add)

    def _multiply(self, total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
        if total.dtype == a.dtype:
            total.addmm_(a, b) if add else torch.mm(a, b, out=total)
        elif self.method is Method.WIDE:
            wide_product(total, a, b, add)
        else:
            for run in _runs(*total.shape):
                total[run].add_(a[run] @ b) if add else total[run].copy_(a[run] @ b)

    def column_sums(self, chunk: Tensor) -> Tensor:
        # On a CPU, asking for float32 would copy the chunk.
        return chunk.sum(0, dtype=None if chunk.is_cpu else self.real)


class Accumulator:
    """A weight's gradient, as a sum of products. Only the sum is rounded to `dtype`.

    It takes its memory at the first product, by when a chunk may have given up its own.
    """

    def __init__(self, products: Products, weight: Tensor, dtype: torch.dtype, terms: int) -> None:
        self._products, self._weight, self._dtype = products, weight, dtype
        self._direct = terms <= 1 and dtype == products.working
        self._room: Tensor | None = None

    def add(self, a: Tensor, b: Tensor) -> None:
        (rows, width), started = self._weight.shape, self._room is not None
        if self._room is None:
            # Rows as wide as a vocabulary are worth aligning, even for a copy at the end.
            stride = padded_stride(width) if width % 8 and width > rows else width
            dtype = self._dtype if self._direct else self._products.real
            self._room = large_empty(self._weight, rows, stride, dtype=dtype)
        self._products.multiply(self._room[:, :width], a, b, add=started)

    def result(self) -> Tensor:
        """Ends the sum."""
        room, shape, self._room = self._room, self._weight.shape, None
        if room is None:
            return self._weight.new_zeros(shape, dtype=self._dtype)
        if room.dtype == self._dtype and room.shape == shape:
            return room
        if room.dtype == self._dtype and room.is_cpu:  # on a GPU it would take many launches
            return _close_up(room, shape[1])
        return large_empty(room, *shape, dtype=self._dtype).copy_(room[:, : shape[1]])


def _close_up(padded: Tensor, width: int) -> Tensor:
    """`padded[:, :width].contiguous()` in the same memory. Rows only move toward its start."""
    rows, step = len(padded), max(1, _CACHED_ELEMENTS // width)
    dense = padded.view(-1)[: rows * width].view(rows, width)
    for start in range(0, rows, step):
        dense[start : start + step] = padded[start : start + step, :width].clone()
    return padded.resize_(rows, width)
