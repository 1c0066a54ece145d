"""What the C++ and the CUDA C++ backend share.

A compiled function takes its arguments as one of the primitives' named tuples, or as a dict. It
reads them by name, and raises if they are not exactly those that csrc/bindings/ lists for it.
"""

from collections.abc import Mapping
from typing import TypeAlias

from torch import Tensor

from fastctc._primitives.chunks import CtcChunk
from fastctc._primitives.conv import ConvGradients, ConvProblem, ConvResults
from fastctc._primitives.dropout import dropout_rule
from fastctc._primitives.lattice import ColumnsProblem, CtcColumns
from fastctc._primitives.rows import RowGradient
from fastctc._primitives.tokens import TokenGradient, TokenProblem, TokenResults
from fastctc._torch.memory import allocator
from fastctc.backends.base import Backend

Arguments: TypeAlias = Mapping[str, object] | tuple[object, ...]


def _with_contiguous_rows(result: Tensor) -> Tensor:
    """The convolution's kernels write no other layout, so any other gets a temporary."""
    return result if result.stride()[2] == 1 else result.new_empty(result.shape)


class Native(Backend):
    def call(self, kernel: str, like: Tensor, arguments: Arguments) -> None:
        """Runs the module's function of that name, on the device of `like`."""
        raise NotImplementedError

    def conv_forward(self, problem: ConvProblem, out: ConvResults) -> None:
        rows = _with_contiguous_rows(out.out)
        arguments = {
            "problem": problem,
            "dropout": dropout_rule(problem.dropout_p),
            "out": out if rows is out.out else out._replace(out=rows),
            "allocator": allocator(problem.x),
        }
        self.call("conv_forward", problem.x, arguments)
        if rows is not out.out:
            out.out.copy_(rows)

    def conv_backward(
        self, problem: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
    ) -> None:
        rows = None if grads.x is None else _with_contiguous_rows(grads.x)
        arguments = {
            "problem": problem,
            "dropout": dropout_rule(problem.dropout_p),
            "stats": stats,
            "upstream": upstream,
            "grads": grads if rows is grads.x else grads._replace(x=rows),
            "allocator": allocator(problem.x),
        }
        self.call("conv_backward", problem.x, arguments)
        if rows is not None and grads.x is not None and rows is not grads.x:
            grads.x.copy_(rows)

    def ctc_labels(self, problem: ColumnsProblem, out: CtcColumns) -> None:
        self.call("ctc_labels", out.columns, {"problem": problem, "out": out})

    def ctc_chunk(self, chunk: CtcChunk) -> None:
        self.call("ctc_chunk", chunk.logits, chunk)

    def row_gradient(self, problem: RowGradient) -> None:
        self.call("row_gradient", problem.x, problem)

    def token_loss(self, problem: TokenProblem, out: TokenResults) -> None:
        self.call("token_loss", problem.x, {"problem": problem, "out": out})

    def token_gradient(self, problem: TokenGradient) -> None:
        self.call("token_gradient", problem.x, problem)

    def rescale(self, source: Tensor, factor: Tensor, sink: Tensor) -> None:
        arguments = {"source": source, "factor": factor, "sink": sink, "elements": source.numel()}
        self.call("rescale", source, arguments)
