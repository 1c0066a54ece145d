"""What the fused heads do to a chunk of CTC logits, and to a gradient that forward has formed."""

from math import nan
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives import frame_runs, widen

CHUNK_MODES = ("loss", "softmax", "gradient", "feedback")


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


def ctc_chunk(chunk: CtcChunk) -> None:
    lattice = chunk.lattice
    batch, time, _ = lattice.label_logits.shape
    count, classes = chunk.logits.shape
    upstream = lattice.scale.new_ones(()) if chunk.upstream is None else chunk.upstream
    upstream = upstream.expand(batch)
    bias = 0 if chunk.bias is None else chunk.bias
    rows = chunk.rows
    if isinstance(rows, int):
        rows = torch.arange(rows, rows + count, device=lattice.frames.device)

    for run in frame_runs(chunk.logits[None]):
        sample = rows[run] // time
        frame = rows[run] % time
        counts = (frame < lattice.frames[sample]) & (upstream[sample] != 0)
        scale = widen(lattice.scale[sample])
        factor = (scale * upstream[sample]).where(counts & (scale != 0), 0)[:, None]
        columns = lattice.columns[sample].long()
        columns = columns.where((columns >= 0) & (factor != 0), classes)

        x = widen(chunk.logits[run]) + bias
        x = _with_columns(x, columns, lattice.label_logits[sample, frame])
        softmax = x.softmax(1)
        is_spoilt = counts & ~(x < torch.inf).all(1)
        factor = factor.masked_fill(is_spoilt[:, None], nan)

        if chunk.excess is not None:
            label_top, label_sum = widen(lattice.stats[sample, frame]).unbind(1)
            excess = scale * (x.logsumexp(1) - label_top - label_sum)
            excess = excess.where(counts & (scale.abs() > 0), 0).masked_fill(is_spoilt, nan)
            chunk.excess[sample, frame] = excess.to(chunk.excess.dtype)
        if chunk.mode in ("gradient", "feedback"):
            posterior = torch.zeros_like(x)
            if lattice.posterior is not None:
                posterior = _with_columns(posterior, columns, lattice.posterior[sample, frame])
            grad = (factor * (softmax - posterior)).where(factor != 0, 0)
        if chunk.feedback is not None:
            by_softmax = widen(chunk.feedback[run])
            expected = (softmax * by_softmax).sum(1, keepdim=True)
            chunk.feedback[run] = grad + softmax * (by_softmax - expected)
        if chunk.mode != "loss":
            chunk.logits[run] = grad if chunk.mode == "gradient" else softmax


def _with_columns(x: Tensor, columns: Tensor, values: Tensor) -> Tensor:
    """`x` with the `values` in those `columns`. A column one past the last class is dropped."""
    one_wider = torch.cat([x, x[:, :1]], 1)
    return one_wider.scatter_(1, columns, widen(values))[:, : x.shape[1]]


def rescale(source: Tensor, factor: Tensor, sink: Tensor) -> None:
    """`sink = source * factor`, or zeros if that real () is zero. `sink` may be `source`."""
    source = source.view(1, -1, 1)
    sink = sink.view(1, -1, 1)
    for run in frame_runs(source):
        sink[:, run] = (widen(source[:, run]) * factor).where(factor != 0, 0)
