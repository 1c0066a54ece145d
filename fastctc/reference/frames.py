"""The fused output layers' kernels in plain PyTorch."""

from math import inf

import torch
from torch import Tensor

from fastctc.backends.heads import FrameChunk
from fastctc.reference.rows import frame_runs, widen


def frame_chunk(p: FrameChunk) -> None:
    width = p.logits.shape[1]
    for rows in frame_runs(p.logits[None]):
        b, t = p.frames[rows] // p.factor.shape[1], p.frames[rows] % p.factor.shape[1]
        g = widen(p.factor[b, t, None])
        # Unused columns go to one past the last class, which is then dropped.
        columns = p.columns[b].long().where((p.columns[b] >= 0) & (g != 0), width)

        def spread(x: Tensor, values: Tensor, columns: Tensor = columns) -> Tensor:
            return torch.cat([x, x[:, :1]], 1).scatter_(1, columns, widen(values))[:, :width]

        x = spread(widen(p.logits[rows]), p.label_logits[b, t])
        softmax = x.softmax(1)
        if p.excess is not None and p.label_stats is not None:
            label_top, label_sum = widen(p.label_stats[b, t]).unbind(1)
            excess = (x.logsumexp(1) - label_top - label_sum).where(label_sum != -inf, 0)
            p.excess[b, t] = excess.where(g[:, 0] != 0, 0).to(p.excess.dtype)
        if p.mode in ("gradient", "feedback"):
            posterior = spread(torch.zeros_like(x), p.posterior[b, t])
            grad = (g * (softmax - posterior)).where(g != 0, 0)
        if p.feedback is not None:
            d = widen(p.feedback[rows])
            p.feedback[rows] = grad + softmax * (d - (softmax * d).sum(1, keepdim=True))
        if p.mode != "loss":
            p.logits[rows] = grad if p.mode == "gradient" else softmax


def rescale(source: Tensor, factor: Tensor, sink: Tensor) -> None:
    source, sink = source.view(1, -1, 1), sink.view(1, -1, 1)
    for run in frame_runs(source):
        sink[:, run] = (widen(source[:, run]) * factor).where(factor != 0, 0)
