"""What the fused heads do to a chunk of CTC logits, and to a gradient that was formed early."""

from math import nan
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_runs, widen

CHUNK_MODES = ("loss", "softmax", "gradient", "feedback")  # in the order of csrc/row_params.h


class Lattice(NamedTuple):
    """What the lattice found on the label columns alone. `CtcResults` describes the fields."""

    frames: Tensor
    scale: Tensor
    columns: Tensor
    label_logits: Tensor  # real (B, T, U), of values that the dtype of a chunk holds exactly
    stats: Tensor  # of those
    posterior: Tensor | None


class CtcChunk(NamedTuple):
    """Some frames' logits, to be rewritten in place.

    A frame counts if it is among its sample's `frames` and `upstream` is not zero. Its factor g is
    then `scale * upstream`, or NaN if its softmax p is, and otherwise zero. The logits first get
    their `bias`. Where g is not zero, `label_logits` stand in for the label columns, so that the
    lattice and p see the same rounding.

    - "loss": only `excess` is filled.
    - "softmax": logits become p.
    - "gradient": logits become `g * (p - posterior)`; zeros where g is zero, NaN where it is NaN.
    - "feedback": logits become p. `feedback`, a gradient d by p, becomes that gradient plus
      `p * (d - sum(p * d))`.
    """

    logits: Tensor  # (n, V), whose rows are aligned and padded to 16 elements
    mode: str
    rows: Tensor | int  # int64 (n,): each row's b * T + t; or the first, if they are consecutive
    bias: Tensor | None  # (V,), of the logits' dtype
    lattice: Lattice
    upstream: Tensor | None = None  # real (), or (B,) with any stride; None is 1
    # Real (B, T), filled for these rows: `scale` times the log-sum-exp of all classes less that of
    # the label columns. That is for a frame that counts, NaN if its p is, and a `scale` that is a
    # number. The rest is zero.
    excess: Tensor | None = None
    feedback: Tensor | None = None  # laid out as logits
    scratch: Tensor | None = None  # real (n, U), with feedback


def ctc_chunk(p: CtcChunk) -> None:
    frames, scales, all_columns, label_logits, stats, posteriors = p.lattice
    (batch, time, _), width = label_logits.shape, p.logits.shape[1]
    upstream = (scales.new_ones(()) if p.upstream is None else p.upstream).expand(batch)
    rows, bias = p.rows, 0 if p.bias is None else p.bias
    if isinstance(rows, int):
        rows = torch.arange(rows, rows + len(p.logits), device=frames.device)
    for run in frame_runs(p.logits[None]):
        b, t = rows[run] // time, rows[run] % time
        counts, scale = (t < frames[b]) & (upstream[b] != 0), widen(scales[b])
        g = (scale * upstream[b]).where(counts & (scale != 0), 0)[:, None]
        # Unused columns go to one past the last class, which is then dropped.
        columns = all_columns[b].long().where((all_columns[b] >= 0) & (g != 0), width)

        def spread(x: Tensor, values: Tensor, columns: Tensor = columns) -> Tensor:
            return torch.cat([x, x[:, :1]], 1).scatter_(1, columns, widen(values))[:, :width]

        x = spread(widen(p.logits[run]) + bias, label_logits[b, t])
        softmax, spoilt = x.softmax(1), counts & ~(x < torch.inf).all(1)
        g = g.masked_fill(spoilt[:, None], nan)
        if p.excess is not None:
            label_top, label_sum = widen(stats[b, t]).unbind(1)
            excess = scale * (x.logsumexp(1) - label_top - label_sum)
            excess = excess.where(counts & (scale.abs() > 0), 0).masked_fill(spoilt, nan)
            p.excess[b, t] = excess.to(p.excess.dtype)
        if p.mode in ("gradient", "feedback"):
            posterior = 0 if posteriors is None else spread(torch.zeros_like(x), posteriors[b, t])
            grad = (g * (softmax - posterior)).where(g != 0, 0)
        if p.feedback is not None:
            d = widen(p.feedback[run])
            p.feedback[run] = grad + softmax * (d - (softmax * d).sum(1, keepdim=True))
        if p.mode != "loss":
            p.logits[run] = grad if p.mode == "gradient" else softmax


def rescale(source: Tensor, factor: Tensor, sink: Tensor) -> None:
    """`sink = source * factor`, or zeros if that real () is zero. `sink` may be `source`."""
    source, sink = source.view(1, -1, 1), sink.view(1, -1, 1)
    for run in frame_runs(source):
        sink[:, run] = (widen(source[:, run]) * factor).where(factor != 0, 0)
