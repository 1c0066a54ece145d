"""The primitives that every backend provides, and the layout of what they exchange.

`x` is always a `(B, T, V)` tensor with any strides; other tensors are contiguous and on its device.
"Real" tensors have `result_dtype(x)`. Entries for frames that do not count are left undefined.

What backward needs has one layout on all backends, because activation checkpointing may compute it
again on another.
"""

from typing import NamedTuple, Protocol

import torch
from torch import Tensor

# In the order of the enums in csrc/params.h.
KERNEL_DTYPES = (torch.float32, torch.bfloat16, torch.float16)
REDUCTIONS = ("none", "sum", "mean")


class Labels(NamedTuple):
    """A batch's targets, ready for the lattice. All are int32."""

    frames: Tensor  # (B,): the frames that count, between 0 and T; none for a masked sample
    sizes: Tensor  # (B,): target lengths; 0 for a masked sample, -1 for one with a bad value
    columns: Tensor  # (B, U): the blank, the other distinct labels as they first appear, then -1
    places: Tensor  # (B, ..., longest + 1): where each label is in columns, in the backend's way


class Backend(Protocol):
    def row_stats(self, x: Tensor, frames: Tensor) -> Tensor:
        """Real `(B, T, 2)`: each row's maximum `m` (at least the lowest finite number) and
        `log(sum(exp(x - m)))`. Their sum would lose the digits that a small loss is made of."""

    def row_gradient(
        self,
        x: Tensor,
        stats: Tensor | None,
        frames: Tensor,
        scale: Tensor,
        upstream: Tensor,
        columns: Tensor,
        posterior: Tensor,
        dense: bool,
    ) -> Tensor:
        """`upstream * scale * (p - posterior)`, laid out by `empty_gradient`.

        `p` is the softmax of `x`, or `exp(x)` without `stats`, or zero unless `dense`. `upstream`
        is one number or `(B,)` with any stride. Frames that do not count, and samples where either
        factor is zero, get zeros; a NaN factor gives NaN without a look at `posterior`.
        """

    def ctc_labels(
        self,
        x: Tensor,
        targets: Tensor,
        input_lengths: Tensor,
        target_lengths: Tensor,
        weight: Tensor | None,
        blank: int,
        longest: int,
    ) -> Labels:
        """Reads int64 targets and lengths, trusting none of their values."""

    def ctc_lattice(
        self, x: Tensor, stats: Tensor | None, labels: Labels, need_posterior: bool
    ) -> tuple[Tensor, Tensor | None]:
        """Each sample's negative log-likelihood, `(B,)` in at least real precision, and the real
        `(B, T, U)` posterior of its columns, which is defined where the former is finite."""

    def ctc_reduce(
        self,
        nll: Tensor,
        sizes: Tensor,
        weight: Tensor | None,
        normalizer: Tensor | None,
        reduction: str,
        zero_infinity: bool,
        real: torch.dtype,
    ) -> tuple[Tensor, Tensor]:
        """The loss, and `scale`: its derivative by each `nll`, or NaN for one that is not finite
        and not dropped."""


def result_dtype(x: Tensor) -> torch.dtype:
    return torch.float64 if x.dtype == torch.float64 else torch.float32


def column_count(width: int, longest: int) -> int:
    """U: room for the blank and the distinct labels of any target."""
    return torch.sym_min(width, longest + 1)  # type: ignore[no-any-return]


def empty_labels(x: Tensor, longest: int, *planes: int) -> Labels:
    batch, _, width = x.shape
    frames = x.new_empty(batch, dtype=torch.int32)
    return Labels(
        frames,
        frames.new_empty(batch),
        frames.new_empty(batch, column_count(width, longest)),
        frames.new_empty(batch, *planes, longest + 1),
    )


def empty_gradient(x: Tensor) -> Tensor:
    """Dense, with contiguous rows in the order that `x` has them, so that autograd need not copy."""
    batch, time, width = x.shape
    if x.stride(0) < x.stride(1):
        return x.new_empty_strided((batch, time, width), (width, batch * width, 1))
    return x.new_empty(batch, time, width)


def empty_stats(x: Tensor) -> Tensor:
    batch, time, _ = x.shape
    return x.new_empty(batch, time, 2, dtype=result_dtype(x))


def empty_lattice(x: Tensor, labels: Labels, need_posterior: bool) -> tuple[Tensor, Tensor | None]:
    batch, time, _ = x.shape
    nll = x.new_empty(batch, dtype=torch.float64)
    if not need_posterior:
        return nll, None
    return nll, x.new_empty(batch, time, labels.columns.shape[1], dtype=result_dtype(x))


def empty_loss(nll: Tensor, reduction: str, real: torch.dtype) -> tuple[Tensor, Tensor]:
    scale = torch.empty_like(nll, dtype=real)
    return scale.new_empty(nll.shape if reduction == "none" else ()), scale
