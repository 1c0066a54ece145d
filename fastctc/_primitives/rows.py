"""The rows primitive: the log-sum-exp of vocabulary-wide rows, and their gradient in CTC."""

from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_mask, frame_runs, widen

DENSE_FRAMES = ("none", "all", "normalised")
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
    for run in frame_runs(x):
        rows = widen(x[:, run])
        top = rows.amax(-1, keepdim=True).clamp(min=torch.finfo(stats.dtype).min)
        log_sum = (rows - top).exp().sum(-1, keepdim=True).log()
        stats[:, run] = torch.cat([top, log_sum], -1)


def row_gradient(problem: RowGradient) -> None:
    x = problem.x
    grad = problem.grad
    if problem.time_major:
        x = x.transpose(0, 1)
        grad = grad.transpose(0, 1)
    factor = (widen(problem.scale) * problem.upstream)[:, None, None]
    has_gradient = (problem.scale != 0) & (problem.upstream != 0)
    live = frame_mask(problem.frames, x.shape[1]) & has_gradient[:, None]
    columns = problem.columns[:, None].long()
    for run in frame_runs(x):
        rows = widen(x[:, run])
        if problem.stats is not None:
            rows = rows - problem.stats[:, run, :1] - problem.stats[:, run, 1:]
        probabilities = torch.zeros_like(rows) if problem.dense == "none" else rows.exp()
        if problem.dense == "normalised":
            is_normalised = (probabilities.sum(-1, keepdim=True) - 1).abs() <= NORMALISED_WITHIN
            probabilities = probabilities.where(is_normalised, 0)
        # Unused columns add zero to class 0, which no order of additions can change.
        occupancy = widen(problem.posterior[:, run]).where(columns >= 0, 0)
        probabilities.scatter_add_(2, columns.clamp(min=0).expand_as(occupancy), -occupancy)
        grad[:, run] = (factor * probabilities).where(live[:, run, None], 0)
