"""Which frames a CTC head computes. The others are padding, or belong to a masked sample."""

import torch
from torch import Tensor

from fastctc._linear.arguments import GradientDtypes, Layer
from fastctc._linear.products import Products
from fastctc._linear.selection import (
    ALL_ROWS,
    Selection,
    is_worth_a_wait,
    select_for_kernel,
    select_rows,
)
from fastctc._primitives import frame_mask
from fastctc._primitives.chunks import Lattice
from fastctc._primitives.lattice import CtcLabels
from fastctc._torch.devices import is_capturing, to_device


def lengths_on_host(hidden: Tensor, labels: CtcLabels) -> Tensor | None:
    """The input lengths, if the host has them while `hidden` is elsewhere."""
    if labels.input_lengths.is_cpu and not hidden.is_cpu:
        return labels.input_lengths
    return None


def select_frames(
    products: Products,
    layer: Layer,
    dtypes: GradientDtypes,
    lattice: Lattice,
    *,
    may_wait: bool = True,
    upstream: Tensor | None = None,
    other_upstream: Tensor | None = None,
    host_lengths: Tensor | None = None,
    only_padding: bool = False,
) -> Selection:
    """The frames that get a gradient. The others are skipped, or zeroed if the host would have to
    wait to find them and that is not worth it.

    Args:
        dtypes: those of the layer's gradients.
        may_wait: if false, the host never waits.
        upstream: the gradient by the loss. A sample where it is zero gets none from the loss.
        other_upstream: `(B, T, ...)`, the gradient by a second result. A frame where it is not zero
            gets one whether it counts or not.
        host_lengths: from `lengths_on_host`. Padding is then skipped without a wait.
        only_padding: nothing but padding has to be left out.
    """
    frames = lattice.frames
    batch, time, _ = lattice.label_logits.shape
    if frames.is_cpu:
        counting = frames if upstream is None else frames * upstream.bool()
        if _are_all_full(counting, time):
            return ALL_ROWS

    if host_lengths is not None and is_capturing(frames.device):  # a replay may have others
        host_lengths = None
    picked = None
    if host_lengths is not None:
        if not _are_all_full(host_lengths, time):
            unpadded = frame_mask(host_lengths, time).flatten().nonzero()[:, 0]
            picked = to_device("rows", unpadded, frames.device)
        if only_padding:
            return Selection(picked)

    is_unused = frames.new_empty(batch, time, dtype=torch.bool)
    products.backend.dead_frames(frames, upstream, other_upstream, is_unused)
    if frames.is_cpu and other_upstream is None:
        return select_for_kernel(products, layer, dtypes, ~is_unused)
    waits = may_wait and host_lengths is None and is_worth_a_wait(products, layer, dtypes)
    if frames.is_cpu or waits:
        return select_rows(~is_unused, waits)
    zeroed = is_unused.view(-1, 1)
    if picked is not None:
        zeroed = zeroed.index_select(0, picked)
    return Selection(picked, zeroed)


def _are_all_full(lengths: Tensor, time: int) -> bool:
    shortest: int = min(lengths.tolist(), default=time)
    return shortest >= time
