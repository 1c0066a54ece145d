"""The C++ backend."""

import functools
import os
from typing import Any

import torch
from torch import Tensor
from torch import get_num_threads as _threads

from fastctc import _cpu
from fastctc._primitives import ctc_head
from fastctc._primitives.align import Alignment, AlignProblem
from fastctc._primitives.lattice import ColumnsProblem, max_columns
from fastctc._primitives.tokens import TokenChunk, TokenGradient, TokenProblem, TokenResults, Tokens
from fastctc._torch.memory import allocator
from fastctc.backends.native import Native, columns_fields, token_fields

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
_REAL, _LONG = torch.float32, torch.int64
SUPPORTED = _cpu.supported_kernels()
_DEFAULT = next(name for name in reversed(INSTRUCTION_SETS) if name in SUPPORTED)


@functools.cache
def kernels() -> Any:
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

    def call(self, kernel: str, like: Tensor, *arguments: Any) -> Any:
        return getattr(kernels(), kernel)(_threads(), *arguments)

    def align(self, p: AlignProblem, out: Alignment) -> None:
        *problem, wildcard = p
        fields = (*problem, p.targets.shape[1], wildcard is not None, wildcard or 0, *out)
        self.call("align", p.x, fields, allocator(p.x))

    def token_loss(self, p: TokenProblem, out: TokenResults) -> None:
        self.call("token_total", p.x, (token_fields(p, *out), None, None, None))

    def token_total(self, p: TokenProblem, normalizer: Tensor | None, reduction: str) -> Any:
        new, (count,), each, total, divisor = allocator(p.x), p.tokens[0].shape, None, None, None
        labels, terms = new((count,), (1,), torch.int32), new((count, 4), (4, 1), _REAL)
        if reduction == "none":
            loss = each = new((count,), (1,), _REAL)
        else:
            loss = total = new((), (), _REAL)
        if reduction == "mean" or normalizer is not None:
            divisor = new((), (), _REAL)
        fields = (token_fields(p, each, None, labels, terms), normalizer, total, divisor)
        return loss, divisor, labels, terms, kernels().token_total(_threads(), fields)

    def token_gradient(self, p: TokenGradient) -> None:
        kernels().token_gradient(_threads(), p)

    def total(self, losses: Tensor, divisor: Tensor | None) -> Tensor:
        total: Tensor = allocator(losses)((), (), _REAL)
        self.call("total", total, (losses, losses.shape[0], divisor, total))
        return total

    def token_chunk(self, chunk: TokenChunk) -> None:
        fields = token_fields(chunk.problem, chunk.losses, None, None, None)
        self.call("token_chunk", chunk.losses, (fields, *chunk[2:]))

    def count_tokens(self, tokens: Tokens, ignore_index: int, classes: int, total_as: Any) -> Any:
        new, count = allocator(tokens.target), tokens.target.shape[0]
        live, total = new((count,), (1,), torch.bool), total_as and new((), (), total_as)
        fields = ((*tokens, ignore_index), count, classes, live, total)
        found = self.call("count_tokens", live, fields)
        return None if found == count else live, total, found >= 0

    def label_columns(self, p: ColumnsProblem, weight: Tensor, bias: Any, dtype: Any) -> Any:
        (batch, time, classes), longest = p.shape, p.options.longest
        new, width = allocator(weight), max_columns(time, classes, longest)
        columns, sizes = new((batch, width), (width, 1), torch.int32), new((batch,), (1,), _LONG)
        offsets = new((batch, 1, width), (width, width, 1), _REAL)
        targets = new((batch, longest), (longest, 1), _LONG)
        results = (None if bias is None else bias.float().contiguous(), offsets, targets, sizes)
        valid = self.call("label_columns", weight, columns_fields(p, columns), results)
        return ctc_head.LabelLayer(columns, weight[columns], offsets, targets, sizes), valid


backend = Cpu()
