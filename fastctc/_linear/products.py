"""torch's matrix products, arranged so that half precision is fast and sums stay in float32."""

from collections.abc import Iterable, Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from fastctc._linear import methods
from fastctc._linear.copies import Copies
from fastctc._linear.memory import WHOLE, part, round_up
from fastctc._linear.methods import Method
from fastctc.backends.base import Backend

_TILE_ELEMENTS = 1 << 21
_MIN_TILE_ROWS = 256
_ALIGNMENT = 8  # half-precision elements in 16 bytes, which cuBLAS's fastest kernels load at once

# An enum's attributes are slow enough to show in a tiny call.
_WIDE = Method.WIDE
_ROUNDED = Method.ROUNDED
_UPCAST = Method.UPCAST

# On AMD's AVX-512 cores (only AMD has SSE4a), MKL's float32 products run at about half the speed of
# oneDNN's, which torch offers as convolutions of width 1.
CONVOLUTIONS_ARE_FASTER = torch.backends.mkldnn.is_available() and all(
    map(torch.cpu.get_capabilities().get, ("sse4a", "avx512_f"))
)
# A convolution rearranges its weight, and its result has to be copied. Each of a product's three
# sizes must be this large to repay that, and their product must repay a fixed cost.
_LEAST_CONVOLVED = 256
_LEAST_MULTIPLY_ADDS = 1 << 28


def convolves_faster(rows: Tensor) -> bool:
    """Whether `linear_by_convolution` beats `F.linear` on these rows."""
    return CONVOLUTIONS_ARE_FASTER and rows.is_cpu and rows.dtype is torch.float32


def linear_by_convolution(x: Tensor, weight: Tensor, bias: Tensor | None) -> Tensor:
    """`F.linear` for `(B, T, D)` input."""
    image = x.unsqueeze(1).permute(0, 3, 1, 2)  # channels last, as the result then is
    return F.conv2d(image, weight[:, :, None, None], bias).permute(0, 2, 3, 1).squeeze(1)


class Products:
    """The products of one pass of a head, and the backend of the kernels between them.

    A "matrix" is a weight of shape `(V, D)`, as the method `matrix` returns it.

    Attributes:
        operand_dtype: what operands are rounded to, as `F.linear` would round them.
        working_dtype: that of chunks, and of whatever else goes into a product. It is float32 where
            the device has no fast products in `operand_dtype`.
        sum_dtype: that of losses and gradients: float32, or float64 for float64 operands.
        reads_past_rows: whether rows must be followed by zeros. With AMX, torch reads a left
            operand's rows up to a multiple of 32 elements, and multiplies the surplus by zero. A
            NaN in stale padding, or in the next row, would spread.
    """

    def __init__(
        self,
        backend: Backend,
        device: torch.device,
        operand_dtype: torch.dtype,
        copies: Copies | None = None,
    ) -> None:
        method = methods.method_for(device, operand_dtype)
        self.backend = backend
        self.operand_dtype = operand_dtype
        self.sum_dtype = torch.float64 if operand_dtype is torch.float64 else torch.float32
        self.working_dtype = self.sum_dtype if method is _UPCAST else operand_dtype
        self.reads_past_rows = method is _ROUNDED and device.type == "cpu"
        self._method = method
        self._copies = copies

    def operand(self, tensor: Tensor) -> Tensor:
        """`tensor`, rounded to the operands' dtype and held in the working one."""
        if tensor.dtype is self.operand_dtype is self.working_dtype:
            return tensor
        return tensor.to(self.operand_dtype).to(self.working_dtype)

    def zero_padded(self, tensor: Tensor) -> Tensor:
        """`tensor`, with its rows extended as far as a product may read."""
        if not self.reads_past_rows:
            return tensor
        surplus = -tensor.shape[-1] % 32
        return F.pad(tensor, (0, surplus)) if surplus else tensor

    def left_operand(self, rows: Tensor) -> Tensor:
        """`(n, D)` rows from `operand`, laid out for a product."""
        if rows.is_cpu and rows.stride(0) == 1 and not self.reads_past_rows:
            return rows  # the BLAS takes a transpose as it is
        padded = self.zero_padded(rows).contiguous()
        return padded[:, : rows.shape[1]] if self.reads_past_rows else padded

    def matrix(self, weight: Tensor, transposed: bool = False) -> Tensor:
        """`weight` or its transpose. It is a view unless it has to be cast or padded."""
        view = weight.t() if transposed else weight
        if self._method is _UPCAST:  # which casts a tile at a time
            return view
        # A transposed (D, 50,002), say, would cost cuBLAS its aligned kernels.
        is_misaligned = (
            self._method is _WIDE and view.stride(0) == 1 and view.stride(1) % _ALIGNMENT != 0
        )
        if weight.dtype is self.operand_dtype and not is_misaligned:
            return view

        def copy() -> Tensor:
            if not is_misaligned:
                return view.to(self.operand_dtype)
            classes, width = view.shape
            padded = view.new_empty(width, round_up(classes, _ALIGNMENT), dtype=self.operand_dtype)
            return padded[:, :classes].t().copy_(view)

        if self._copies is None:
            return copy()
        return self._copies.get(weight, (self.operand_dtype, transposed), copy)

    def project(self, rows: Tensor, matrix: Tensor, bias: Tensor | None, chunk: Tensor) -> None:
        """`chunk = rows @ matrix.T + bias`."""
        convolves = _is_worth_convolving(rows, matrix)
        for classes, tile in self._tiles(matrix, convolves):
            out = part(chunk, WHOLE, classes)
            if convolves:
                out.copy_(_convolve(rows, tile, None if bias is None else bias[classes]))
            elif bias is None:
                torch.mm(rows, tile.t(), out=out)
            else:
                torch.addmm(part(bias, classes), rows, tile.t(), out=out)

    def project_back(self, chunk: Tensor, matrix: Tensor, out: Tensor | None = None) -> Tensor:
        """`chunk @ matrix` in `sum_dtype`. It goes into `out` if that has this dtype."""
        if out is None or out.dtype != self.sum_dtype:
            out = chunk.new_empty(chunk.shape[0], matrix.shape[1], dtype=self.sum_dtype)
        convolves = _is_worth_convolving(chunk, matrix)
        for index, (classes, tile) in enumerate(self._tiles(matrix, convolves)):
            columns = part(chunk, WHOLE, classes)
            if not convolves:
                self.multiply(out, columns, tile, add=index > 0)
            elif index == 0:
                out.copy_(_convolve_back(columns, tile))
            else:
                out.add_(_convolve_back(columns, tile))
        return out

    def multiply(self, total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
        """`total = left @ right`, or with `add`, `total += left @ right`. `total` has either
        `sum_dtype` or the operands' dtype."""
        if self._method is _WIDE:
            _multiply_aligned(total, left, right, add)
        elif total.dtype is left.dtype:
            methods.product(total, left, right, add)
        else:
            _multiply_by_tiles(total, left, right, add)

    def column_sums(self, chunk: Tensor, dtype: torch.dtype, terms: int) -> Tensor:
        """One of the `terms` of a sum that is wanted in `dtype`. torch adds in float32 even where
        the result is in half precision."""
        if terms == 1 and dtype is chunk.dtype:
            return chunk.sum(0)
        if self.reads_past_rows:  # on a CPU, asking for float32 would copy the chunk
            return chunk.sum(0).float()
        return chunk.sum(0, dtype=self.sum_dtype)

    def _tiles(self, matrix: Tensor, convolves: bool) -> Iterable[tuple[slice, Tensor]]:
        """Each run of classes that gets a product of its own, with its part of the matrix."""
        if self._method is _WIDE:
            return [(classes, part(matrix, classes)) for classes in _aligned_runs(matrix.shape[0])]
        if self._method is _UPCAST:
            return self._upcast_tiles(matrix)
        if convolves:  # whose results are temporaries
            return ((classes, matrix[classes]) for classes in _tile_runs(*matrix.shape))
        return ((WHOLE, matrix),)

    def _upcast_tiles(self, matrix: Tensor) -> Iterator[tuple[slice, Tensor]]:
        upcast = None  # each tile reuses the memory of the first
        for classes in _tile_runs(*matrix.shape):
            tile = matrix[classes].to(self.operand_dtype)
            upcast = tile.float() if upcast is None else upcast[: len(tile)].copy_(tile)
            yield classes, upcast


def _is_worth_convolving(left: Tensor, matrix: Tensor) -> bool:
    if not convolves_faster(left) or min(len(left), *matrix.shape) < _LEAST_CONVOLVED:
        return False
    return len(left) * matrix.numel() >= _LEAST_MULTIPLY_ADDS


def _convolve(rows: Tensor, tile: Tensor, bias: Tensor | None) -> Tensor:
    """`rows @ tile.T + bias`."""
    return linear_by_convolution(rows[None], tile, bias)[0]


def _convolve_back(columns: Tensor, tile: Tensor) -> Tensor:
    """`columns @ tile`, with no transposed copy of the tile."""
    image = columns.contiguous()[None, None].permute(0, 3, 1, 2)
    return F.conv_transpose2d(image, tile[:, :, None, None])[0, :, 0].t()


def _tile_runs(rows: int, width: int) -> Iterator[slice]:
    step = max(_MIN_TILE_ROWS, _TILE_ELEMENTS // max(width, 1))
    return (slice(start, start + step) for start in range(0, rows, step))


def _aligned_runs(size: int) -> list[slice]:
    """cuBLAS documents its fastest kernels for contiguous extents of whole 16 bytes, not only such
    strides. So a long extent's last few elements get a product of their own."""
    body = size - size % _ALIGNMENT
    if _MIN_TILE_ROWS <= body < size:
        return [slice(body), slice(body, size)]
    return [WHOLE]


def _multiply_aligned(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    multiply = methods.product if total.dtype is left.dtype else methods.wide_product
    row_runs = _aligned_runs(left.shape[0]) if left.stride(0) == 1 else [WHOLE]
    for rows in row_runs:
        for columns in _aligned_runs(right.shape[1]):
            out = part(total, rows, columns)
            with methods.float32_sums(left.dtype):
                multiply(out, part(left, rows), part(right, WHOLE, columns), add)


def _multiply_by_tiles(total: Tensor, left: Tensor, right: Tensor, add: bool) -> None:
    """The rounded products are temporaries, which this keeps small."""
    for rows in _tile_runs(*total.shape):
        if add:
            total[rows].add_(left[rows] @ right)
        else:
            total[rows].copy_(left[rows] @ right)
