"""The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient in CTC."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_mask, frame_runs, widen

DENSE_FRAMES = ("none", "all", "normalised")  # DenseFrames in csrc/params.h
NORMALISED_WITHIN = 2**-5  # how far from 1 a normalised frame's probabilities may add up to


class RowGradient(NamedTuple):
    """`grad = upstream * scale * (p - posterior)`, from the fields of `CtcResults`.

    `p` is the softmax of `x`, or `exp(x)` without `stats`. It is zero outside the `dense` frames.
    Frames that do not count, and samples where either factor is zero, get zeros; a NaN factor gives
    NaN whatever is in `posterior`.
    """

    x: Tensor
    grad: Tensor  # from `empty_gradient`
    stats: Tensor | None
    frames: Tensor
    scale: Tensor
    upstream: Tensor  # real (), or (B,) with any stride
    columns: Tensor
    posterior: Tensor
    dense: str  # one of DENSE_FRAMES; "all" with `stats`
    time_major: bool = False  # `x` and `grad` are (T, B, V), which spares a small call two views


def row_stats(x: Tensor, stats: Tensor) -> None:
    for t in frame_runs(x):
        rows = widen(x[:, t])
        top = rows.amax(-1, keepdim=True).clamp(min=torch.finfo(stats.dtype).min)
        stats[:, t] = torch.cat([top, (rows - top).exp().sum(-1, keepdim=True).log()], -1)


def row_gradient(problem: RowGradient) -> None:
    x, grad, stats, frames, scale, upstream, columns, posterior, dense, time_major = problem
    x, grad = (x.transpose(0, 1), grad.transpose(0, 1)) if time_major else (x, grad)
    factor = (widen(scale) * upstream)[:, None, None]
    live = frame_mask(frames, x.shape[1]) & ((scale != 0) & (upstream != 0))[:, None]
    columns = columns[:, None].long()
    for t in frame_runs(x):
        rows = widen(x[:, t])
        if stats is not None:
            rows = rows - stats[:, t, :1] - stats[:, t, 1:]
        p = torch.zeros_like(rows) if dense == "none" else rows.exp()
        if dense == "normalised":
            p = p.where((p.sum(-1, keepdim=True) - 1).abs() <= NORMALISED_WITHIN, 0)
        # Unused columns add zero to class 0, which no order of additions can change.
        occupancy = widen(posterior[:, t]).where(columns >= 0, 0)
        p.scatter_add_(2, columns.clamp(min=0).expand_as(occupancy), -occupancy)
        grad[:, t] = (factor * p).where(live[:, t, None], 0)
