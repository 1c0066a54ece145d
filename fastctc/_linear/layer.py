"""An output layer's forward and backward passes, a chunk of rows at a time.

Every head has this loop, with its own step in the middle:

    for chunk in layer.chunks():      # chunk.logits = rows @ weight.T + bias
        ...                           # note the losses; write the gradient over chunk.logits
        layer.backpropagate(chunk)    # add to the gradients of the rows, the weight and the bias
    return layer.gradients()

The step may be several, with anything in between, such as an exchange between ranks. Two layers
that are given one `ChunkPlan` can be zipped. Rows that are made on demand need a `RowSource`.
"""

from collections.abc import Iterator
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._linear.accumulator import Accumulator
from fastctc._linear.arguments import GradientDtypes, Layer, PartlyFrozen
from fastctc._linear.memory import WHOLE, large_empty, padded_stride
from fastctc._linear.plan import ChunkPlan, logits_bytes, plan_chunks
from fastctc._linear.products import Products
from fastctc._linear.rows import RowSource, TensorRows
from fastctc._linear.selection import Selection


class Chunk(NamedTuple):
    span: slice  # which of the source's rows it has
    rows: Tensor  # (n, D)
    logits: Tensor  # (n, V), in memory that the next chunk reuses; a lone chunk's is its own


class OutputLayer:
    """`F.linear(rows, weight, bias)` and its gradients.

    Args:
        weight_dtype: that of the weight's gradient, or None for no gradient. So is `bias_dtype`.
        plan: the chunks. By default they are planned for this layer alone.
        frozen_columns: how many of the weight's first columns its gradient leaves out.
        defer_bias: the caller adds `deferred_bias` to each chunk, which is faster if its kernel can
            do that on the way: a product would fill the chunk with the bias and read that back.
    """

    def __init__(
        self,
        products: Products,
        source: RowSource,
        weight: Tensor,
        bias: Tensor | None,
        *,
        weight_dtype: torch.dtype | None = None,
        bias_dtype: torch.dtype | None = None,
        plan: ChunkPlan | None = None,
        frozen_columns: int = 0,
        defer_bias: bool = False,
    ) -> None:
        self.products = products
        self.source = source
        self._matrix = products.matrix(weight)
        self._classes = weight.shape[0]
        self._frozen_columns = frozen_columns

        self._bias = None if bias is None else products.operand(bias).contiguous()
        self.deferred_bias = None
        if defer_bias and not products.reads_past_rows:  # oneDNN adds it for free, before rounding
            self.deferred_bias = self._bias
            self._bias = None

        self.plan = plan or self._plan_alone(weight_dtype)
        self._weight_gradient = None
        if weight_dtype is not None:
            trained = weight[:, frozen_columns:] if frozen_columns else weight
            self._weight_gradient = Accumulator(products, trained, weight_dtype, self.plan.chunks)
        self._bias_dtype = bias_dtype
        self._bias_gradient: Tensor | None = None

    def chunks(self) -> Iterator[Chunk]:
        if self.plan.chunks == 1:
            # No variable here holds these logits, so the caller can free them early.
            yield self._project(WHOLE, self.empty_chunk())
        elif self.plan.chunks > 1:
            room = self.empty_chunk()
            for span in self.plan.spans():
                yield self._project(span, room[: span.stop - span.start])

    def lone_chunk(self, logits: Tensor) -> Chunk:
        """In place of `chunks`, for all rows, whose logits or their gradient are at hand."""
        return Chunk(WHOLE, self.source.produce(WHOLE), logits)

    def backpropagate(self, chunk: Chunk) -> None:
        """Takes a chunk whose logits have become the gradient by them."""
        span, rows, by_logits = chunk
        if self.source.needs_gradient:
            room = self.source.room_for_gradient(span)
            self.source.take_gradient(
                span, self.products.project_back(by_logits, self._matrix, room)
            )
        if self._weight_gradient is not None:
            if self._frozen_columns:
                rows = rows[:, self._frozen_columns :].contiguous()
            self._weight_gradient.add(by_logits.t(), rows)
        if self._bias_dtype is not None:
            sums = self.products.column_sums(by_logits, self._bias_dtype, self.plan.chunks)
            if self._bias_gradient is None:
                self._bias_gradient = sums
            else:
                self._bias_gradient.add_(sums)

    def gradients(self) -> Tensors:
        """Those of the source, and then those of the weight and the bias."""
        of_weight = None if self._weight_gradient is None else self._weight_gradient.result()
        of_bias = self._bias_gradient
        if self._bias_dtype is not None:
            if of_bias is None:  # there were no rows
                of_bias = self._matrix.new_zeros(self._classes)
            if of_bias.dtype is not self._bias_dtype:
                of_bias = of_bias.to(self._bias_dtype)
        return *self.source.gradients(), of_weight, of_bias

    def empty_chunk(self) -> Tensor:
        """Memory for the largest chunk's logits, with aligned and padded rows."""
        stride = padded_stride(self._classes)
        dtype = self.products.working_dtype
        padded = large_empty(self._matrix, self.plan.rows_per_chunk, stride, dtype=dtype)
        if stride == self._classes:
            return padded
        if self.products.reads_past_rows:
            padded[:, self._classes :].zero_()
        return padded.narrow(1, 0, self._classes)

    def _project(self, span: slice, logits: Tensor) -> Chunk:
        rows = self.source.produce(span)
        self.products.project(rows, self._matrix, self._bias, logits)
        return Chunk(span, rows, logits)

    def _plan_alone(self, weight_dtype: torch.dtype | None) -> ChunkPlan:
        products = self.products
        classes = products.backend.class_range(self._classes).widest
        saving = 0
        # With a single chunk, a half-precision gradient needs no float32 accumulator.
        is_half = weight_dtype is products.working_dtype is not products.sum_dtype
        if is_half and not self._frozen_columns:
            saving = 4 * classes * self._matrix.shape[1]
        row_bytes = logits_bytes(products, classes)
        return plan_chunks(self.source.count, row_bytes, self._matrix.is_cpu, saving)


def output_layer(
    products: Products,
    layer: Layer,
    dtypes: GradientDtypes,
    selection: Selection,
    plan: ChunkPlan | None = None,
    defer_bias: bool = False,
) -> OutputLayer:
    """The usual one: `F.linear(*layer)` for the selected rows of its input."""
    input_dtype, weight_dtype, bias_dtype = dtypes
    return OutputLayer(
        products,
        TensorRows(products, layer.input, selection, input_dtype),
        layer.linear_weight,
        layer.linear_bias,
        weight_dtype=weight_dtype,
        bias_dtype=bias_dtype,
        plan=plan,
        frozen_columns=layer.frozen_columns if type(layer) is PartlyFrozen else 0,
        defer_bias=defer_bias,
    )
