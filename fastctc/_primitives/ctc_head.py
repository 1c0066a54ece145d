"""The small steps of a fused CTC head. On a GPU each would take torch about seven launches."""

from math import inf
from typing import NamedTuple

import torch
from torch import Tensor

from fastctc._primitives.lattice import CtcColumns


class LabelLayer(NamedTuple):
    """What poses a `CtcProblem` on the label columns alone."""

    columns: Tensor  # as in CtcResults
    weight: Tensor  # (B, U, D): each column's row of the weight. An unused one has the last row.
    offsets: Tensor  # (B, 1, U): each column's bias, and -inf for one that is unused
    targets: Tensor  # int64 (B, longest): each label's column
    sizes: Tensor  # as in CtcColumns, but int64


def label_layer(found: CtcColumns, weight: Tensor, bias: Tensor | None, out: LabelLayer) -> None:
    """`weight` and `bias` have any strides and dtypes."""
    columns = found.columns
    out.weight[:] = weight[columns]
    out.offsets[:, 0] = 0 if bias is None else bias[columns]
    out.offsets.masked_fill_(columns[:, None] < 0, -inf)
    # The places of a target that has no alignment are undefined, and any valid label will do.
    out.targets[:] = found.places[:, 0, 1:].clamp(0, columns.shape[1] - 1)
    out.sizes[:] = found.sizes


def dead_frames(frames: Tensor, upstream: Tensor | None, fed: Tensor | None, dead: Tensor) -> None:
    """Marks in the `(B, T)` mask `dead` the frames that get no gradient: they do not count, as in
    `CtcChunk`, and are all zero in `fed`, which is `(B, T, D)` with any strides."""
    if upstream is not None:
        frames = frames * upstream.bool()
    torch.ge(torch.arange(dead.shape[1], device=dead.device), frames[:, None], out=dead)
    if fed is not None:
        dead.masked_fill_(fed.any(-1), False)
