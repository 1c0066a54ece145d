"""What a backend provides. fastctc/_primitives says what each of these computes."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import result_dtype
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.cells import CellGradient, CellRows
from fastctc._primitives.chunks import CtcChunk
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.divergence import DivergenceGradient, DivergenceProblem
from fastctc._primitives.joiner import JoinerCells, JoinerGradient, JoinerScores
from fastctc._primitives.lattice import (
    PLANES,
    ColumnsProblem,
    CtcColumns,
    CtcProblem,
    CtcResults,
    max_columns,
)
from fastctc._primitives.rows import RowGradient
from fastctc._primitives.subsample import SubsampleGradients, SubsampleProblem
from fastctc._primitives.tokens import (
    TokenChunk,
    TokenCount,
    TokenGradient,
    TokenProblem,
    TokenResults,
    Tokens,
    TokenTotal,
    add_weights,
)
from fastctc._primitives.transducer import TransducerProblem, TransducerResults


class ClassRange(NamedTuple):
    """Where the classes of a backend's rows lie among all, which other ranks may have a part of."""

    first: int
    total: int
    widest: int  # the most that any rank has, by which all of them plan their chunks


class Backend:
    """A backend declares a kernel by defining it. Each has the name and the arguments of its
    reference in fastctc/_primitives.

    The methods are made of those kernels and of torch's ops. A backend may replace them with
    kernels of its own, as the C++ backend does for all of them.

    Some return a flag. It is true if the backend has seen that all lengths and labels are valid,
    which saves the caller from checking them.
    """

    align: Callable[[AlignProblem, Alignment], None]
    conv_forward: Callable[[ConvProblem, ConvResults], None]
    conv_backward: Callable[[ConvProblem, Tensor | None, Tensor, ConvGradients], None]
    subsample_forward: Callable[[SubsampleProblem, Tensor], None]
    subsample_backward: Callable[[SubsampleProblem, Tensor, SubsampleGradients], None]
    ctc_forward: Callable[[CtcProblem, CtcResults], bool]
    ctc_labels: Callable[[ColumnsProblem, CtcColumns], None]
    label_layer: Callable[[CtcColumns, Tensor, Tensor | None, LabelLayer], None]
    dead_frames: Callable[[Tensor, Tensor | None, Tensor | None, Tensor], None]
    ctc_chunk: Callable[[CtcChunk], None]
    row_gradient: Callable[[RowGradient], None]
    token_loss: Callable[[TokenProblem, TokenResults], None]
    token_gradient: Callable[[TokenGradient], None]
    divergence: Callable[[DivergenceProblem], None]
    divergence_gradient: Callable[[DivergenceGradient], None]
    rescale: Callable[[Tensor, Tensor, Tensor], None]
    cell_scores: Callable[[CellRows, Tensor], None]
    cell_gradient: Callable[[CellGradient], None]
    transducer_lattice: Callable[[TransducerProblem, TransducerResults], None]
    joiner_rows: Callable[[JoinerCells, Tensor], None]
    joiner_scores: Callable[[JoinerScores], None]
    joiner_gradient: Callable[[JoinerGradient], None]

    # Whether the token kernels take (N, V) for (1, N, V), which saves a small call one view.
    takes_one_sample = False

    def class_range(self, classes: int) -> ClassRange:
        """For rows of so many. Only sharded.py replaces this method and the next two."""
        return tuple.__new__(ClassRange, (0, classes, classes))  # which takes half as long

    def sum_of_shards(self, values: Tensor) -> Tensor:
        return values

    def largest_of_shards(self, values: Tensor) -> Tensor:
        return values

    def token_total(
        self, problem: TokenProblem, normalizer: Tensor | None, reduction: str
    ) -> TokenTotal:
        """`token_loss`, reduced."""
        each = self.by_token(problem)
        # torch's sums are in a fixed order and use the whole device, for millions of tokens too.
        if normalizer is not None:
            divisor = normalizer.clone()
        elif reduction != "mean":
            divisor = None
        elif problem.tokens.token_weight is None and problem.tokens.weight is None:
            divisor = each.weight.sum()
        else:
            divisor = add_weights(each.weight)
        loss = each.loss if reduction == "none" else self.total(each.loss, divisor)
        return TokenTotal(loss, divisor, each.labels, each.terms, all_valid=False)

    def by_token(self, problem: TokenProblem) -> TokenResults:
        """`token_loss`, into new tensors."""
        count = problem.tokens.target.shape[0]
        out = _results_beside(problem.x.new_empty(count, dtype=result_dtype(problem.x)))
        self.token_loss(problem, out)
        return out

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        """Their sum over the divisor, or zero if the divisor is zero."""
        total = losses.sum()
        if divisor is None:
            return total
        return total.div_(divisor).masked_fill_(divisor == 0, 0)

    def token_chunk(self, chunk: TokenChunk) -> None:
        """`token_loss`, and then `token_gradient` in place."""
        problem = chunk.problem._replace(x=chunk.problem.x[None])
        each = _results_beside(chunk.losses)
        self.token_loss(problem, each)
        if not chunk.with_gradient:
            return
        gradient = TokenGradient(
            x=problem.x,
            grad=problem.x,
            labels=each.labels,
            terms=each.terms,
            class_weight=problem.tokens.weight if problem.options.smoothing else None,
            upstream=chunk.upstream,
            divisor=chunk.divisor,
            options=problem.options,
            of_stats=problem.stats_upstream is not None,
        )
        self.token_gradient(gradient)

    def count_tokens(
        self, tokens: Tokens, ignore_index: int, classes: int, total_as: torch.dtype | None
    ) -> TokenCount:
        """`total_as` is the dtype of the total weight, or None if that is not wanted."""
        live = tokens.counting(ignore_index)
        total_weight = None if total_as is None else tokens.total_weight(live, total_as)
        return TokenCount(live, total_weight, all_valid=False)

    def label_columns(
        self, problem: ColumnsProblem, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[LabelLayer, bool]:
        """`ctc_labels`, and then `label_layer`. If the layer's weight and offsets do not have
        `dtype`, the caller has to round them to it."""
        batch, time, classes = problem.shape
        longest = problem.options.longest
        columns = max_columns(time, classes, longest)
        found = CtcColumns(
            frames=weight.new_empty(batch, dtype=torch.int32),
            sizes=weight.new_empty(batch, dtype=torch.int32),
            columns=weight.new_empty(batch, columns, dtype=torch.int32),
            places=weight.new_empty(batch, PLANES, longest + 1, dtype=torch.int32),
        )
        self.ctc_labels(problem, found)
        layer = LabelLayer(
            columns=found.columns,
            weight=weight.new_empty(batch, columns, weight.shape[1], dtype=dtype),
            offsets=weight.new_empty(batch, 1, columns, dtype=dtype),
            targets=weight.new_empty(batch, longest, dtype=torch.int64),
            sizes=weight.new_empty(batch, dtype=torch.int64),
        )
        self.label_layer(found, weight, bias, layer)
        return layer, False


def _results_beside(losses: Tensor) -> TokenResults:
    return TokenResults(
        loss=losses,
        labels=torch.empty_like(losses, dtype=torch.int32),
        weight=torch.empty_like(losses),
        terms=losses.new_empty(losses.shape[0], 4),
    )


KERNELS = tuple(Backend.__annotations__)
# The methods that a GPU's backend may replace with kernels of its own.
COMPOSITES = ("token_total", "total", "token_chunk")


class _ShapesOnly(Backend):
    """Its kernels do nothing, so an op only allocates, which gives the shapes of its results. There
    are no values to check, so it calls them all valid."""

    def __init__(self) -> None:
        for kernel in KERNELS:
            setattr(self, kernel, lambda *_: True)

    def token_total(
        self, problem: TokenProblem, normalizer: Tensor | None, reduction: str
    ) -> TokenTotal:
        return super().token_total(problem, normalizer, reduction)._replace(all_valid=True)


SHAPES_ONLY: Backend = _ShapesOnly()
