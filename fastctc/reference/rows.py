"""The rows primitive in plain PyTorch."""

from collections.abc import Iterator

import torch
from torch import Tensor

from fastctc.backends.interface import RowGradient

_CHUNK_ELEMENTS = 1 << 18


def widen(x: Tensor) -> Tensor:
    """`x` in the widest dtype that its device has."""
    return x.to(torch.float32 if x.device.type == "mps" else torch.float64)


def counts(frames: Tensor, time: int) -> Tensor:
    """`(B, T)`: whether each frame counts."""
    return torch.arange(time, device=frames.device) < frames[:, None]


def frame_runs(x: Tensor) -> Iterator[slice]:
    """Runs of frames, so that no temporary is as large as `x`."""
    batch, time, width = x.shape
    step = max(1, _CHUNK_ELEMENTS // max(1, batch * width))
    return (slice(start, start + step) for start in range(0, time, step))


def row_stats(x: Tensor, stats: Tensor) -> None:
    for t in frame_runs(x):
        rows = widen(x[:, t])
        top = rows.amax(-1, keepdim=True).clamp(min=torch.finfo(stats.dtype).min)
        stats[:, t] = torch.cat([top, (rows - top).exp().sum(-1, keepdim=True).log()], -1)


def row_gradient(problem: RowGradient) -> None:
    x, grad, stats, frames, scale, upstream, columns, posterior, dense = problem
    factor = (widen(scale) * upstream)[:, None, None]
    live = counts(frames, x.shape[1]) & ((scale != 0) & (upstream != 0))[:, None]
    columns = columns[:, None].long()
    for t in frame_runs(x):
        rows = widen(x[:, t])
        if stats is not None:
            rows = rows - stats[:, t, :1] - stats[:, t, 1:]
        p = rows.exp() if dense else torch.zeros_like(rows)
        # Unused columns add zero to class 0, which no order of additions can change.
        occupancy = widen(posterior[:, t]).where(columns >= 0, 0)
        p.scatter_add_(2, columns.clamp(min=0).expand_as(occupancy), -occupancy)
        grad[:, t] = (factor * p).where(live[:, t, None], 0)
