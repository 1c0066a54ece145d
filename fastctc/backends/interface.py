"""What every backend provides, and the layout of what it is given and fills in.

`x` is always a `(B, T, V)` tensor with any strides; other tensors are contiguous and on its device.
"Real" tensors have `result_dtype(x)`. Entries for frames that do not count are left undefined.

Results are allocated here and not by the backends, because they need one layout on all of them:
activation checkpointing may compute them again on another.
"""

import functools
from typing import NamedTuple, Protocol

import torch
from torch import Tensor

from fastctc.backends.conv_interface import ConvGradients, ConvProblem, ConvResults
from fastctc.backends.heads import FrameChunk, TokenGradient, TokenProblem, TokenResults

# In the order of the enums in csrc/params.h.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
REDUCTIONS = ("none", "sum", "mean")


class CtcProblem(NamedTuple):
    """Shapes have been checked, values not: a sample with a bad length or label gets NaN."""

    x: Tensor
    targets: Tensor  # int64 (B, S), or (S,) if concatenated
    input_lengths: Tensor  # int64 (B,)
    target_lengths: Tensor  # int64 (B,)
    weight: Tensor | None  # real (B,)
    normalizer: Tensor | None  # real ()
    blank: int
    longest: int  # no valid target is longer; at most S
    reduction: str
    zero_infinity: bool
    from_logits: bool
    need_grad: bool


class CtcResults(NamedTuple):
    """The loss, and what `row_gradient` needs. U is `min(V, longest + 1, T + 1)`."""

    # Real (B,) or ().
    loss: Tensor
    # Real (B,): the loss's derivative by each negative log-likelihood. Zero for a sample that is
    # masked or dropped, and otherwise NaN for one whose loss is not finite.
    scale: Tensor
    # int32 (B,): the frames that count: none for a masked sample, and all T for a bad length.
    frames: Tensor
    # Real (B, T, 2), empty unless from_logits: each row's maximum m (at least the lowest finite
    # number) and log(sum(exp(x - m))). Their sum would lose the digits of a small loss.
    stats: Tensor
    # int32 (B, U): the blank, the other distinct labels as they first appear, then -1. A target
    # longer than its frames has only the blank.
    columns: Tensor
    # Real (B, T, U), empty unless need_grad: the posterior of each column, where scale is a number.
    posterior: Tensor


class CtcColumns(NamedTuple):
    """The first step of `ctc_forward`, which needs only the shape and device of `x`."""

    frames: Tensor  # as in CtcResults
    sizes: Tensor  # int32 (B,): target lengths; 0 for a masked sample, -1 for one with a bad value
    columns: Tensor  # as in CtcResults
    # int32 (B, planes, longest + 1). Plane 0 has the column of each of blank, label 0, label 1, ...
    # where the target fits its frames. The rest is the backend's own.
    places: Tensor


class RowGradient(NamedTuple):
    """`grad = upstream * scale * (p - posterior)`, from the fields of `CtcResults`.

    `p` is the softmax of `x`, or `exp(x)` without `stats`, or zero unless `dense`. Frames that do
    not count, and samples where either factor is zero, get zeros; a NaN factor gives NaN whatever
    is in `posterior`.
    """

    x: Tensor
    grad: Tensor  # from `empty_gradient`
    stats: Tensor | None
    frames: Tensor
    scale: Tensor
    upstream: Tensor  # real (), or (B,) with any stride
    columns: Tensor
    posterior: Tensor
    dense: bool


class KernelLoadError(RuntimeError):
    """A kernel cannot be compiled or loaded. The primitive has not changed its inputs, so another
    backend may run it. Running out of memory, and a fault inside a kernel, are other errors."""


class Backend(Protocol):
    def conv_forward(self, problem: ConvProblem, out: ConvResults) -> None:
        """Fills `out`."""

    def conv_backward(
        self, problem: ConvProblem, stats: Tensor, upstream: Tensor, grads: ConvGradients
    ) -> None:
        """Fills those of `grads` that are given. `upstream` is like `x`, with any strides."""

    def ctc_forward(self, problem: CtcProblem, out: CtcResults) -> bool:
        """Fills `out` in four steps: labels, the rows' stats, the lattice and the reduction.

        Returns whether it saw that all lengths and labels are valid, which saves checking them.
        """

    def row_gradient(self, problem: RowGradient) -> None:
        """Fills `problem.grad`."""

    def ctc_columns(self, problem: CtcProblem) -> tuple[CtcColumns, bool]:
        """Also returns whether it saw that all lengths and labels are valid."""

    def token_loss(self, problem: TokenProblem, out: TokenResults) -> bool:
        """Fills `out`, and returns whether it saw that all labels are valid."""

    def token_gradient(self, problem: TokenGradient) -> None:
        """Fills `problem.grad`."""

    def frame_chunk(self, problem: FrameChunk) -> None:
        """Rewrites the chunk."""

    def rescale(self, source: Tensor, factor: Tensor, sink: Tensor) -> None:
        """`sink = source * factor`, or zeros if that real () is zero. `sink` may be `source`."""


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def max_columns(problem: CtcProblem) -> int:
    _, time, width = problem.x.shape
    sizes = (width, problem.longest + 1, time + 1)
    symbolic = set(map(type, sizes)) != {int}  # where min() would make torch.compile pick a side
    return functools.reduce(torch.sym_min, sizes) if symbolic else min(sizes)


def empty_ctc_columns(problem: CtcProblem, planes: int) -> CtcColumns:
    batch = problem.x.shape[0]
    shapes = [(), (), (max_columns(problem),), (planes, problem.longest + 1)]
    return CtcColumns(*(problem.x.new_empty(batch, *shape, dtype=torch.int32) for shape in shapes))


def empty_ctc_results(problem: CtcProblem) -> CtcResults:
    x = problem.x
    batch, time, _ = x.shape
    columns = max_columns(problem)
    scale = x.new_empty(batch, dtype=result_dtype(x))
    frames = x.new_empty(batch, dtype=torch.int32)
    return CtcResults(
        scale.new_empty(batch if problem.reduction == "none" else ()),
        scale,
        frames,
        scale.new_empty(batch, time, 2) if problem.from_logits else scale.new_empty(0),
        frames.new_empty(batch, columns),
        scale.new_empty(batch, time, columns) if problem.need_grad else scale.new_empty(0),
    )


def empty_token_results(x: Tensor) -> TokenResults:
    count = x.shape[0] * x.shape[1]
    loss = x.new_empty(count, dtype=result_dtype(x))
    labels = x.new_empty(count, dtype=torch.int32)
    return TokenResults(loss, loss.new_empty(count), labels, loss.new_empty(count, 4))


def empty_gradient(x: Tensor) -> Tensor:
    """Dense, with contiguous rows in the order of `x`'s, so that autograd need not copy it."""
    batch, time, width = x.shape
    if x.stride(0) < x.stride(1):
        return x.new_empty_strided((batch, time, width), (width, batch * width, 1))
    return x.new_empty(batch, time, width)
