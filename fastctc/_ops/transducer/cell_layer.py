"""A joiner and its output layer, which compute the whole vocabulary in chosen cells."""

import torch
from torch import Tensor

from fastctc._core.op import Tensors
from fastctc._linear.arguments import GradientDtypes
from fastctc._linear.layer import Chunk, OutputLayer
from fastctc._linear.memory import part
from fastctc._linear.plan import logits_bytes, plan_chunks
from fastctc._linear.products import Products
from fastctc._linear.selection import can_skip, outweighs_a_wait
from fastctc._primitives.cells import CellGradient, CellRows, Transcripts
from fastctc._primitives.joiner import Joiner, JoinerCells, JoinerGradient

# Choosing cells takes a CPU about as long as this many multiply-adds do.
WORTH_CHOOSING = 3 * 10**7


class JoinerRows:
    """A `RowSource` that makes the hidden rows of some cells when they are asked for.

    Args:
        dtypes: those of the gradients of the encoder and the predictor.
    """

    def __init__(self, products: Products, rows: JoinerCells, dtypes: GradientDtypes) -> None:
        self._products = products
        self._rows = rows
        self._dtypes = dtypes
        self.count = rows.cells.shape[0]
        self.needs_gradient = any(dtypes)
        if self.needs_gradient:
            self._by_encoder = torch.zeros_like(rows.joiner.encoder)
            self._by_predictor = torch.zeros_like(rows.joiner.predictor)

    def produce(self, span: slice) -> Tensor:
        products = self._products
        rows = self._rows_in(span)
        encoder = rows.joiner.encoder
        shape = (rows.cells.shape[0], encoder.shape[2])
        hidden = encoder.new_empty(shape, dtype=products.operand_dtype)
        products.backend.joiner_rows(rows, hidden)
        return products.left_operand(products.operand(hidden))

    def room_for_gradient(self, span: slice) -> None:
        return None

    def take_gradient(self, span: slice, gradient: Tensor) -> None:
        rows = self._rows_in(span)
        problem = JoinerGradient(rows, gradient, self._by_encoder, self._by_predictor)
        self._products.backend.joiner_gradient(problem)

    def gradients(self) -> Tensors:
        encoder_dtype, predictor_dtype = self._dtypes
        return (
            None if encoder_dtype is None else self._by_encoder.to(encoder_dtype),
            None if predictor_dtype is None else self._by_predictor.to(predictor_dtype),
        )

    def _rows_in(self, span: slice) -> JoinerCells:
        return self._rows._replace(cells=part(self._rows.cells, span))


class CellLayer:
    """Methods take `cells` as `CellRows` has them.

    Attributes:
        may_skip: whether it pays to look for cells to skip. That makes the host wait for a GPU.
    """

    def __init__(
        self,
        products: Products,
        joiner: Joiner,
        weight: Tensor,
        bias: Tensor | None,
        transcripts: Transcripts,
        blank: int,
    ) -> None:
        self.products = products
        self.joiner = joiner
        self.weight = products.matrix(weight)  # cast once, for all rounds
        self.bias = bias
        self.transcripts = transcripts
        self.blank = blank

        batch, time, _ = joiner.encoder.shape
        self.shape = (batch, time, joiner.predictor.shape[1])
        self._cell_count = batch * time * self.shape[2]
        multiply_adds = self._cell_count * weight.numel()
        if weight.is_cpu:
            self.may_skip = multiply_adds >= WORTH_CHOOSING
        else:
            self.may_skip = can_skip(weight.device, outweighs_a_wait(products, 3 * multiply_adds))

    def counting(self) -> Tensor:
        """`(B, T, S)`: whether each cell counts."""
        return self.transcripts.counting(self.shape[1])

    def cells_with(self, needed: Tensor) -> Tensor:
        """The cells in a `(B, T, S)` mask, or all cells where finding those does not pay."""
        if not (self.may_skip or needed.is_cpu):
            return torch.arange(self._cell_count, device=needed.device)
        cells = needed.flatten().nonzero()[:, 0]
        if len(cells) == 0 and self._cell_count and not needed.is_cpu:
            return cells.new_zeros(1)  # this may be a capture's warm-up, which loads the kernels
        return cells

    def write_scores(self, cells: Tensor, scores: Tensor) -> None:
        """Fills in these cells' true scores."""
        for chunk in self._output_layer(cells, (None, None, None, None)).chunks():
            self.products.backend.cell_scores(self._rows_of(chunk, cells), scores)

    def gradients(
        self, cells: Tensor, terms: Tensor, factor: Tensor, dtypes: GradientDtypes
    ) -> Tensors:
        """These cells' part of those of the encoder, the predictor, the weight and the bias."""
        layer = self._output_layer(cells, dtypes)
        for chunk in layer.chunks():
            rows = self._rows_of(chunk, cells)
            problem = CellGradient(rows, terms, factor, clamp=0.0, grad=chunk.logits)
            self.products.backend.cell_gradient(problem)
            layer.backpropagate(chunk)
        return layer.gradients()

    def _output_layer(self, cells: Tensor, dtypes: GradientDtypes) -> OutputLayer:
        products = self.products
        classes, width = self.weight.shape
        # With few classes, a row's hidden values and their gradient take more than its logits.
        hidden_bytes = width * (products.working_dtype.itemsize + products.sum_dtype.itemsize)
        row_bytes = logits_bytes(products, classes) + hidden_bytes
        return OutputLayer(
            products,
            JoinerRows(products, JoinerCells(self.joiner, self.transcripts, cells), dtypes[:2]),
            self.weight,
            self.bias,
            weight_dtype=dtypes[2],
            bias_dtype=dtypes[3],
            plan=plan_chunks(cells.shape[0], row_bytes, cells.is_cpu),
        )

    def _rows_of(self, chunk: Chunk, cells: Tensor) -> CellRows:
        in_chunk = part(cells, chunk.span)
        return CellRows(chunk.logits, in_chunk, self.transcripts, self.blank, from_logits=True)
