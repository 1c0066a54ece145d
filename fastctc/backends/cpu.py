"""The C++ backend."""

import functools
import os

import torch
from torch import Tensor, get_num_threads

from fastctc import _cpu
from fastctc._primitives import ctc_head
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.cells import CellGradient, CellRows
from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.divergence import DivergenceGradient, DivergenceProblem
from fastctc._primitives.joiner import JoinerCells, JoinerGradient, JoinerScores
from fastctc._primitives.lattice import ColumnsProblem, CtcProblem, CtcResults, max_columns
from fastctc._primitives.subsample import SubsampleGradients, SubsampleProblem
from fastctc._primitives.tokens import (
    TokenChunk,
    TokenCount,
    TokenGradient,
    TokenProblem,
    Tokens,
    TokenTotal,
)
from fastctc._primitives.transducer import TransducerProblem, TransducerResults
from fastctc._torch.memory import allocator
from fastctc.backends.native import Arguments, Native

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
SUPPORTED = _cpu.supported_kernels()
_DEFAULT = next(name for name in reversed(INSTRUCTION_SETS) if name in SUPPORTED)


@functools.cache
def kernels() -> _cpu.Kernels:
    """The build for the instruction set in use."""
    name = os.environ.get("FASTCTC_CPU_ISA") or _DEFAULT
    if name in SUPPORTED:
        return SUPPORTED[name]
    if name in INSTRUCTION_SETS:
        raise RuntimeError(f"FASTCTC_CPU_ISA is {name!r}, which this processor does not support")
    raise ValueError(f"FASTCTC_CPU_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {name!r}")


class Cpu(Native):
    takes_one_sample = True
    label_layer = staticmethod(ctc_head.label_layer)
    dead_frames = staticmethod(ctc_head.dead_frames)

    def call(self, kernel: str, like: Tensor, arguments: Arguments) -> None:
        getattr(kernels(), kernel)(get_num_threads(), arguments)

    def align(self, problem: AlignProblem, out: Alignment) -> None:
        arguments = {"problem": problem, "out": out, "allocator": allocator(problem.x)}
        kernels().align(get_num_threads(), arguments)

    def subsample_forward(self, problem: SubsampleProblem, out: Tensor) -> None:
        arguments = {"problem": problem, "out": out.flatten(1, 2), "allocator": allocator(out)}
        kernels().subsample_forward(get_num_threads(), arguments)

    def subsample_backward(
        self, problem: SubsampleProblem, upstream: Tensor, out: SubsampleGradients
    ) -> None:
        arguments = {
            "problem": problem,
            "upstream": upstream.flatten(1, 2),
            "out": out,
            "allocator": allocator(upstream),
        }
        kernels().subsample_backward(get_num_threads(), arguments)

    def ctc_forward(self, problem: CtcProblem, out: CtcResults) -> bool:
        arguments = {"problem": problem, "out": out, "allocator": allocator(problem.x)}
        return kernels().ctc_forward(get_num_threads(), arguments)

    def token_total(
        self, problem: TokenProblem, normalizer: Tensor | None, reduction: str
    ) -> TokenTotal:
        new = allocator(problem.x)
        count = problem.tokens.target.shape[0]
        is_reduced = reduction != "none"
        has_divisor = reduction == "mean" or normalizer is not None
        labels = new((count,), (1,), torch.int32)
        terms = new((count, 4), (4, 1), torch.float32)
        loss = new((), (), torch.float32) if is_reduced else new((count,), (1,), torch.float32)
        divisor = new((), (), torch.float32) if has_divisor else None
        arguments = {
            "problem": problem,
            "normalizer": normalizer,
            "losses": None if is_reduced else loss,
            "labels": labels,
            "terms": terms,
            "total": loss if is_reduced else None,
            "divisor": divisor,
        }
        all_valid = kernels().token_total(get_num_threads(), arguments)
        # The class's own constructor would add 3% to the smallest `cross_entropy`.
        return tuple.__new__(TokenTotal, (loss, divisor, labels, terms, all_valid))

    def token_gradient(self, problem: TokenGradient) -> None:
        kernels().token_gradient(get_num_threads(), problem)

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        total = allocator(losses)((), (), torch.float32)
        kernels().total(get_num_threads(), {"losses": losses, "divisor": divisor, "total": total})
        return total

    def token_chunk(self, chunk: TokenChunk) -> None:
        kernels().token_chunk(get_num_threads(), chunk)

    def count_tokens(
        self, tokens: Tokens, ignore_index: int, classes: int, total_as: torch.dtype | None
    ) -> TokenCount:
        new = allocator(tokens.target)
        count = tokens.target.shape[0]
        live = new((count,), (1,), torch.bool)
        total_weight = None if total_as is None else new((), (), total_as)
        arguments = {
            "tokens": tokens,
            "ignore_index": ignore_index,
            "classes": classes,
            "live": live,
            "total_weight": total_weight,
        }
        counted = kernels().count_tokens(get_num_threads(), arguments)
        return TokenCount(None if counted == count else live, total_weight, counted >= 0)

    def label_columns(
        self, problem: ColumnsProblem, weight: Tensor, bias: Tensor | None, dtype: torch.dtype
    ) -> tuple[LabelLayer, bool]:
        new = allocator(weight)
        batch, time, classes = problem.shape
        longest = problem.options.longest
        width = max_columns(time, classes, longest)
        columns = new((batch, width), (width, 1), torch.int32)
        offsets = new((batch, 1, width), (width, width, 1), torch.float32)
        targets = new((batch, longest), (longest, 1), torch.int64)
        sizes = new((batch,), (1,), torch.int64)
        arguments = {
            "problem": problem,
            "bias": None if bias is None else bias.float().contiguous(),
            "columns": columns,
            "offsets": offsets,
            "targets": targets,
            "sizes": sizes,
        }
        all_valid = kernels().label_columns(get_num_threads(), arguments)
        return LabelLayer(columns, weight[columns], offsets, targets, sizes), all_valid

    def divergence(self, problem: DivergenceProblem) -> None:
        kernels().divergence(get_num_threads(), problem)

    def divergence_gradient(self, problem: DivergenceGradient) -> None:
        kernels().divergence_gradient(get_num_threads(), problem)

    def cell_scores(self, rows: CellRows, scores: Tensor) -> None:
        kernels().cell_scores(get_num_threads(), {"rows": rows, "scores": scores})

    def cell_gradient(self, problem: CellGradient) -> None:
        kernels().cell_gradient(get_num_threads(), problem)

    def transducer_lattice(self, problem: TransducerProblem, out: TransducerResults) -> None:
        arguments = {"problem": problem, "out": out, "allocator": allocator(problem.scores)}
        kernels().transducer_lattice(get_num_threads(), arguments)

    def joiner_rows(self, rows: JoinerCells, out: Tensor) -> None:
        kernels().joiner_rows(get_num_threads(), {"rows": rows, "out": out})

    def joiner_scores(self, problem: JoinerScores) -> None:
        arguments = {"problem": problem, "allocator": allocator(problem.scores)}
        kernels().joiner_scores(get_num_threads(), arguments)

    def joiner_gradient(self, problem: JoinerGradient) -> None:
        kernels().joiner_gradient(get_num_threads(), problem)


backend = Cpu()
