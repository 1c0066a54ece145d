"""What a backend provides. fastctc/_primitives says what each of these computes."""

from collections.abc import Callable

import torch
from torch import Tensor

from fastctc._primitives import lattice, result_dtype
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.chunks import CtcChunk
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.lattice import ColumnsProblem, CtcColumns, CtcProblem
from fastctc._primitives.rows import RowGradient
from fastctc._primitives.tokens import (
    TokenChunk,
    TokenGradient,
    TokenProblem,
    TokenResults,
    Tokens,
    add_weights,
)


class KernelError(RuntimeError):
    """A kernel cannot be compiled or loaded, or has failed its check. It has not changed its
    inputs, so another backend may run it. Running out of memory, and a fault inside a kernel, are
    other errors."""


class Backend:
    """A backend declares a kernel by defining it. The methods below are made of those kernels and
    torch's ops; the C++ backend has each as one call. Whatever returns a flag says by it whether it
    saw that all lengths and labels are valid, which saves checking them."""

    align: Callable[[AlignProblem, Alignment], None]
    conv_forward: Callable[[ConvProblem, ConvResults], None]
    conv_backward: Callable[[ConvProblem, Tensor | None, Tensor, ConvGradients], None]
    ctc_forward: Callable[[CtcProblem, lattice.CtcResults], bool]
    ctc_labels: Callable[[ColumnsProblem, CtcColumns], None]
    label_layer: Callable[[CtcColumns, Tensor, Tensor | None, LabelLayer], None]
    dead_frames: Callable[[Tensor, Tensor | None, Tensor | None, Tensor], None]
    ctc_chunk: Callable[[CtcChunk], None]
    row_gradient: Callable[[RowGradient], None]
    token_loss: Callable[[TokenProblem, TokenResults], None]
    token_gradient: Callable[[TokenGradient], None]
    rescale: Callable[[Tensor, Tensor, Tensor], None]

    takes_one_sample = False  # whether the token kernels take (N, V) for (1, N, V), saving a view

    def token_total(
        self, p: TokenProblem, normalizer: Tensor | None, reduction: str
    ) -> tuple[Tensor, Tensor | None, Tensor, Tensor, bool]:
        """`token_loss`, reduced: the loss, its divisor if it has one, the labels and the terms."""
        losses, weights, labels, terms = self._by_token(p)
        # torch's sums are in a fixed order and use the whole device, for millions of tokens too.
        divisor = None if normalizer is None else normalizer.clone()
        if reduction == "mean" and normalizer is None:
            is_count = p.tokens.token_weight is None and p.tokens.weight is None
            divisor = weights.sum() if is_count else add_weights(weights)
        loss = losses if reduction == "none" else self.total(losses, divisor)
        return loss, divisor, labels, terms, self is SHAPES_ONLY

    def _by_token(self, p: TokenProblem) -> TokenResults:
        """`token_loss`, into new tensors."""
        count = p.tokens.target.shape[0]
        losses = p.x.new_empty(count, dtype=result_dtype(p.x))
        labels = torch.empty_like(losses, dtype=torch.int32)
        out = TokenResults(losses, torch.empty_like(losses), labels, losses.new_empty(count, 4))
        self.token_loss(p, out)
        return out

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        """Their sum over the divisor, or zero where that is."""
        total = losses.sum()
        return total if divisor is None else total.div_(divisor).masked_fill_(divisor == 0, 0)

    def token_chunk(self, chunk: TokenChunk) -> None:
        p, losses = chunk.problem, chunk.losses
        x, labels = p.x[None], torch.empty_like(losses, dtype=torch.int32)
        out = TokenResults(losses, torch.empty_like(losses), labels, losses.new_empty(len(p.x), 4))
        self.token_loss(p._replace(x=x), out)
        if chunk.with_gradient:
            weight = p.tokens.weight if p.options.smoothing else None
            saved, of_stats = (labels, out.terms, weight), p.stats_upstream is not None
            self.token_gradient(
                TokenGradient(x, x, *saved, chunk.upstream, chunk.divisor, p.options, of_stats)
            )

    def count_tokens(
        self, tokens: Tokens, ignore_index: int, classes: int, total_as: torch.dtype | None
    ) -> tuple[Tensor | None, Tensor | None, bool]:
        """Which tokens count, or None if it saw that all do, and if asked their total weight."""
        live = tokens.counting(ignore_index)
        return live, None if total_as is None else tokens.total_weight(live, total_as), False

    def label_columns(
        self, p: ColumnsProblem, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[LabelLayer, bool]:
        """Its weight and offsets are then to be rounded to `dtype`, unless they have it."""
        (batch, time, width), longest, new = p.shape, p.options.longest, weight.new_empty
        most = lattice.max_columns(time, width, longest)
        shapes = [(), (), (most,), (lattice.PLANES, longest + 1)]
        found = CtcColumns(*(new(batch, *shape, dtype=torch.int32) for shape in shapes))
        self.ctc_labels(p, found)
        layer = new(batch, most, weight.shape[1], dtype=dtype), new(batch, 1, most, dtype=dtype)
        labels = new(batch, longest, dtype=torch.int64), new(batch, dtype=torch.int64)
        self.label_layer(found, weight, bias, out := LabelLayer(found.columns, *layer, *labels))
        return out, False


KERNELS = tuple(Backend.__annotations__)
# The methods that a GPU's backend may replace with kernels of its own.
COMPOSITES = ("token_total", "total", "token_chunk")

# An op on this backend only allocates, which gives the shapes of its results.
SHAPES_ONLY = Backend()
vars(SHAPES_ONLY).update(dict.fromkeys(KERNELS, lambda *_: True))
