"""torch's matrix products, arranged so that half precision is fast and sums stay in float32."""

import contextlib
import enum
import functools
import threading
import warnings
from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc import backends
from fastctc._linear.copies import Copies
from fastctc.backends.base import Backend

_TILE_ELEMENTS = 1 << 21
_MIN_TILE_ROWS = 256
_CACHED_ELEMENTS = 1 << 18
_HUGE_PAGE = 2 << 20
WHOLE = slice(None)
_settings_lock = threading.Lock()


class Method(enum.Enum):
    PLAIN = "float32 or float64 throughout"
    WIDE = "half-precision operands, with float32 results where they are gradients"
    ROUNDED = "bfloat16 operands and results, which add up in float32"
    UPCAST = "half-precision operands, turned into float32 a tile at a time"


_, _WIDE, _ROUNDED, _UPCAST = Method  # an enum's attributes are slow to read


@functools.cache
def method_for(device: torch.device, dtype: torch.dtype) -> Method:
    if dtype in (torch.float32, torch.float64):
        return Method.PLAIN
    if device.type == "cuda" and _has_wide_products(device, dtype):
        return Method.WIDE
    features = torch.cpu.get_capabilities()
    native = device.type != "cpu" or features.get("avx512_bf16") or features.get("amx_bf16")
    # float16 results would overflow or underflow before the upstream gradient is known.
    if native and dtype == torch.bfloat16:
        return Method.ROUNDED
    if device.type == "cuda":
        warnings.warn(
            f"fastctc's fused output layers take slower float32 products on {device}, because its "
            f"products of {dtype} with float32 results are missing or wrong",
            RuntimeWarning,
            stacklevel=1,
        )
    return Method.UPCAST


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
        with _float32_sums(dtype):
            wide_product(first, a.to(dtype), b.to(dtype), add=False)
            wide_product(second, a.to(dtype), b.to(dtype), add=True)
    except torch.OutOfMemoryError:
        raise
    except (RuntimeError, TypeError):
        return False
    return bool(((first == exact) & (second == 2 * exact)).all())


def _product(total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    torch.addmm(total, a, b, out=total) if add else torch.mm(a, b, out=total)


def wide_product(total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
    if add:
        torch.addmm(total, a, b, out_dtype=total.dtype, out=total)
    else:
        torch.mm(a, b, out_dtype=total.dtype, out=total)


@contextlib.contextmanager
def _float32_sums(dtype: torch.dtype) -> Iterator[None]:
    """torch refuses a float32 result of float16 operands while it may add them in float16. That is
    a setting of the whole process, so another thread's product may meanwhile be more accurate."""
    if dtype is not torch.float16:
        yield
        return
    settings = torch.backends.cuda.matmul
    with _settings_lock:
        was_allowed = settings.allow_fp16_accumulation
        settings.allow_fp16_accumulation = False
        try:
            yield
        finally:
            settings.allow_fp16_accumulation = was_allowed


def large_empty(like: Tensor, *shape: int, dtype: torch.dtype) -> Tensor:
    """Its first touch would cost more in 4 KiB pages than computing what goes there does."""
    fresh = like.new_empty(*shape, dtype=dtype)
    large = fresh.nbytes > _HUGE_PAGE and fresh.is_cpu
    if large and backends.why_unavailable("cpu", fresh.device) is None:
        from fastctc import _cpu

        _cpu.ask_for_huge_pages(fresh.data_ptr(), fresh.nbytes)
    return fresh


def part(x: Tensor, rows: slice, columns: slice = WHOLE) -> Tensor:
    """`x[rows, columns]`. On small tensors a view costs as much as a product."""
    x = x if rows is WHOLE else x[rows]
    return x if columns is WHOLE else x[:, columns]


def padded_stride(classes: int) -> int:
    """A row stride that suits the BLAS and the row kernels, and spreads rows over cache sets."""
    stride = classes + -classes % 32
    return stride if stride % 512 else stride + 32


def _runs(rows: int, width: int) -> Iterator[slice]:
    step = max(_MIN_TILE_ROWS, _TILE_ELEMENTS // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


class Products:
    """Products whose operands are rounded to `dtype`, and the backend of the kernels between them.
    A "matrix" is `(V, D)`, from `matrix`."""

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        dtype: torch.dtype,
        copies: Copies | None = None,
    ) -> None:
        self.copies = copies
        self.backend, self.dtype, method = backend, dtype, method_for(device, dtype)
        self.wide, self.upcasts = method is _WIDE, method is _UPCAST
        self.real = torch.float64 if dtype is torch.float64 else torch.float32
        # Of chunks and of whatever else goes into a product.
        self.working = self.real if self.upcasts else dtype
        # With AMX, torch reads a left operand's rows up to a multiple of 32 elements, and
        # multiplies the surplus by zero. A NaN in stale padding, or in the next row, would spread.
        self.overreads = method is _ROUNDED and device.type == "cpu"

    def operand(self, x: Tensor) -> Tensor:
        return x if x.dtype is self.dtype is self.working else x.to(self.dtype).to(self.working)

    def zero_padded(self, x: Tensor) -> Tensor:
        """`x`, with its rows extended as far as a product may read."""
        surplus = -x.shape[-1] % 32 if self.overreads else 0
        return F.pad(x, (0, surplus)) if surplus else x

    def matrix(self, weight: Tensor, transposed: bool = False) -> Tensor:
        view = weight.t() if transposed else weight
        # A transposed (D, 50,002), say, would cost cuBLAS its aligned kernels.
        pads = self.wide and view.stride(0) == 1 and view.stride(1) % 8
        if self.upcasts or (weight.dtype is self.dtype and not pads):
            return view

        def copy() -> Tensor:
            if not pads:
                return view.to(self.dtype)
            rows, width = view.shape
            return (
                view.new_empty(width, rows + -rows % 8, dtype=self.dtype)[:, :rows].t().copy_(view)
            )

        return (
            copy()
            if self.copies is None
            else self.copies.get(weight, (self.dtype, transposed), copy)
        )

    def _aligned(self, size: int) -> list[slice]:
        """cuBLAS documents its fastest kernels for contiguous extents of whole 16 bytes, not only
        such strides. So a long extent's last few elements get a product of their own."""
        body = size - size % 8
        return [slice(body), slice(body, size)] if _MIN_TILE_ROWS <= body < size else [WHOLE]

    def _tiles(self, matrix: Tensor) -> Iterable[tuple[slice, Tensor]]:
        if self.wide:
            return [(run, part(matrix, run)) for run in self._aligned(matrix.shape[0])]
        return self._upcast_tiles(matrix) if self.upcasts else ((WHOLE, matrix),)

    def _upcast_tiles(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        room = None
        for run in _runs(*matrix.shape):
            tile = matrix[run].to(self.dtype)
            room = tile.float() if room is None else room[: len(tile)].copy_(tile)
            yield run, room

    def widen(self, x: Tensor, matrix: Tensor, bias: Tensor | None, chunk: Tensor) -> None:
        """`chunk = x @ matrix.T + bias`."""
        for run, tile in self._tiles(matrix):
            out = chunk if run is WHOLE else chunk[:, run]
            if bias is None:
                torch.mm(x, tile.t(), out=out)
            else:
                torch.addmm(part(bias, run), x, tile.t(), out=out)

    def narrow(self, chunk: Tensor, matrix: Tensor, total: Tensor | None = None) -> Tensor:
        """`chunk @ matrix`, as a real tensor: `total`, if that is given and real."""
        if total is None or total.dtype != self.real:
            total = chunk.new_empty(chunk.shape[0], matrix.shape[1], dtype=self.real)
        for i, (run, tile) in enumerate(self._tiles(matrix)):
            self.multiply(total, part(chunk, WHOLE, run), tile, add=i > 0)
        return total

    def multiply(self, total: Tensor, a: Tensor, b: Tensor, add: bool) -> None:
        """`total = a @ b`, or with `add`, `total += a @ b`. `total` is real, or like the others."""
        if not self.wide and total.dtype is a.dtype:
            _product(total, a, b, add)
        elif not self.wide:
            for run in _runs(*total.shape):
                total[run].add_(a[run] @ b) if add else total[run].copy_(a[run] @ b)
        else:
            for rows in self._aligned(a.shape[0]) if a.stride(0) == 1 else [WHOLE]:
                for columns in self._aligned(b.shape[1]):
                    pieces = (part(total, rows, columns), part(a, rows), part(b, WHOLE, columns))
                    product = _product if total.dtype is a.dtype else wide_product
                    with _float32_sums(a.dtype):
                        product(*pieces, add)

    def column_sums(self, rows: Tensor, dtype: torch.dtype, terms: int = 1) -> Tensor:
        """One of the `terms` of a sum that is wanted in `dtype`. torch adds in float32 even where
        the result is in half precision."""
        if terms == 1 and dtype is rows.dtype:
            return rows.sum(0)
        if self.overreads:  # asking for float32 would copy them
            return rows.sum(0).float()
        return rows.sum(0, dtype=self.real)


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
        total = self._room if self._room.shape[1] == width else self._room[:, :width]
        self._products.multiply(total, a, b, add=started)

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
