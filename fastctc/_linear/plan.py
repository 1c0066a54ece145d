"""How a layer's rows are cut into chunks."""

from collections.abc import Iterator
from typing import NamedTuple

from fastctc._linear.memory import WHOLE, padded_stride, round_up
from fastctc._linear.products import Products

# Every chunk reads the weight twice and updates its gradient, whatever its size. A chunk may have
# this many rows, to hide that, and more where the vocabulary is so small that they fit the bytes.
CPU_ROWS = 1024
CPU_BYTES = 16 << 20
GPU_ROWS = 2560
GPU_BYTES = 256 << 20


class ChunkPlan(NamedTuple):
    """Layers that are given the same plan go through their rows in step."""

    rows: int
    rows_per_chunk: int
    chunks: int

    @staticmethod
    def lone(rows: int) -> "ChunkPlan":
        """All rows at once, however many they are."""
        return ChunkPlan(rows, max(rows, 1), min(rows, 1))

    def spans(self) -> Iterator[slice]:
        """Each chunk's rows. A lone chunk has `WHOLE`, for which no views are made."""
        if self.chunks == 1:
            yield WHOLE
            return
        for start in range(0, self.rows, self.rows_per_chunk):
            yield slice(start, min(start + self.rows_per_chunk, self.rows))


def logits_bytes(products: Products, classes: int) -> int:
    """What one row of a layer's chunk takes."""
    return padded_stride(classes) * products.working_dtype.itemsize


def plan_chunks(
    rows: int, row_bytes: int, on_cpu: bool, lone_chunk_saves: int = 0, layers: int = 1
) -> ChunkPlan:
    """Chunks of about equal size.

    Args:
        row_bytes: what a row takes in the chunks of all the layers that will share the plan.
        lone_chunk_saves: the bytes that are saved elsewhere if there is only one chunk. That may
            then be larger by as much.
        layers: how many will share the plan. Together they hold as many rows as one would.
    """
    if on_cpu:
        limit = max(_divide_up(CPU_ROWS, layers), CPU_BYTES // row_bytes)
    else:
        limit = max(_divide_up(GPU_ROWS, layers), GPU_BYTES // row_bytes)
    if (rows - limit) * row_bytes <= lone_chunk_saves:
        return ChunkPlan.lone(rows)
    even_share = _divide_up(rows, _divide_up(rows, limit))
    rows_per_chunk = min(round_up(even_share, 64), limit)
    return ChunkPlan(rows, rows_per_chunk, _divide_up(rows, rows_per_chunk))


def _divide_up(dividend: int, divisor: int) -> int:
    return -(-dividend // divisor)
