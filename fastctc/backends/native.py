"""The adapter to the C++ and CUDA C++ kernels: tuples of the fields in csrc/*params.h."""

from typing import Any

from torch import Tensor

from fastctc._primitives import REDUCTIONS
from fastctc._primitives.chunks import CHUNK_MODES, CtcChunk
from fastctc._primitives.conv import ACTIVATIONS, ConvGradients, ConvProblem, ConvResults
from fastctc._primitives.lattice import ColumnsProblem, CtcColumns, CtcProblem, CtcResults
from fastctc._primitives.rows import DENSE_FRAMES, RowGradient
from fastctc._primitives.tokens import TokenGradient, TokenProblem, TokenResults
from fastctc._torch.memory import allocator
from fastctc.backends.base import Backend

_CODES = {name: code for code, name in enumerate(ACTIVATIONS)}


def ctc_fields(x: Any, p: CtcProblem | ColumnsProblem, out: Any, columns: Tensor) -> Any:
    (targets, *others), (blank, longest, reduction, zero_infinity) = p.labels, p.options
    options = (blank, longest, REDUCTIONS.index(reduction), zero_infinity)
    labels = (targets, targets.shape[-1], targets.dim() == 2, *others)
    return x, *labels, *options, *out, columns.shape[1]


def columns_fields(p: ColumnsProblem, columns: Tensor) -> Any:
    only_shape = (None, None, *p.shape, 0, 0, 0)
    return ctc_fields(only_shape, p, (None, None, None, None, columns, None), columns)


def token_fields(p: TokenProblem, *out: Tensor | None) -> Any:
    return p.x, (*p.tokens, p.ignore_index), p.options, *out, p.stats, p.stats_upstream


def _conv_fields(p: ConvProblem, stats: Tensor | None) -> Any:
    tensors = (p.x, p.gate, p.norm_weight, p.norm_bias, p.weight, p.bias, p.lengths, p.seed)
    options = (p.weight.shape[2], p.left, p.residual, _CODES[p.activation], p.eps)
    gating = (_CODES[p.input_activation], _CODES[p.output_activation], p.full_output)
    more = (stats, p.input_gate, p.initial_state, p.seq_idx, *gating)
    return *tensors, *options, *p.dropout(), *more


def _with_contiguous_rows(result: Tensor) -> Tensor:
    """The convolution's kernels write no other layout, so that gets a temporary."""
    return result if result.stride()[2] == 1 else result.new_empty(result.shape)


class Native(Backend):
    def call(self, kernel: str, like: Tensor, *arguments: Any) -> Any:
        """Runs the module's function of that name, on the device of `like`."""
        raise NotImplementedError

    def conv_forward(self, p: ConvProblem, out: ConvResults) -> None:
        rows = _with_contiguous_rows(out.out)
        fields = (_conv_fields(p, out.stats), rows, out.lengths)
        self.call("conv_forward", p.x, fields, allocator(p.x))
        if rows is not out.out:
            out.out.copy_(rows)

    def conv_backward(
        self, p: ConvProblem, stats: Tensor | None, upstream: Tensor, grads: ConvGradients
    ) -> None:
        rows = None if grads.x is None else _with_contiguous_rows(grads.x)
        fields = (_conv_fields(p, stats), upstream, rows, *grads[1:])
        self.call("conv_backward", p.x, fields, allocator(p.x))
        if rows is not None and grads.x is not None and rows is not grads.x:
            grads.x.copy_(rows)

    def ctc_forward(self, p: CtcProblem, out: CtcResults) -> Any:
        return self.call("ctc_forward", p.x, ctc_fields(p.x, p, out, out.columns), allocator(p.x))

    def ctc_labels(self, p: ColumnsProblem, out: CtcColumns) -> None:
        results = (*out, out.columns.shape[1], p.options.longest)
        self.call("ctc_labels", out.columns, columns_fields(p, out.columns), results)

    def ctc_chunk(self, p: CtcChunk) -> None:
        _, time, width = p.lattice.label_logits.shape
        rows = (None, p.rows) if isinstance(p.rows, int) else (p.rows, 0)
        inputs = (p.logits, p.bias, p.feedback, CHUNK_MODES.index(p.mode), *rows, *p.lattice)
        self.call("ctc_chunk", p.logits, (*inputs, p.upstream, p.excess, p.scratch, time, width))

    def row_gradient(self, p: RowGradient) -> None:
        x, grad, *others, dense, time_major = p
        # csrc/bindings.h swaps B and T in a tensor that is alone in a tuple.
        rows = ((x,), (grad,)) if time_major else (x, grad)
        fields = (*rows, *others, DENSE_FRAMES.index(dense), p.columns.shape[1])
        self.call("row_gradient", x, fields)

    def token_loss(self, p: TokenProblem, out: TokenResults) -> None:
        self.call("token_loss", p.x, token_fields(p, *out))

    def token_gradient(self, p: TokenGradient) -> None:
        self.call("token_gradient", p.x, p)

    def rescale(self, source: Tensor, factor: Tensor, sink: Tensor) -> None:
        self.call("rescale", source, (source, source, sink, sink, source.numel(), factor))
