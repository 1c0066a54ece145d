"""CTC's two `torch.library` ops, which put a backend's primitives together.

They are opaque to torch.compile, and private: only `CTCLossFunction` makes their checks.
"""

import os

import torch
from torch import Tensor

from fastctc._ctc.values import check_values
from fastctc._library import define
from fastctc.backends import resolve
from fastctc.backends.interface import column_count, empty_gradient, result_dtype

# The loss, and for backward: scale, frames, stats, columns and posterior.
Forward = tuple[Tensor, Tensor, Tensor, Tensor, Tensor, Tensor]


def _to_device(value: Tensor, device: torch.device) -> Tensor:
    if value.device != device:
        upload = value.is_cpu and device.type == "cuda"
        # An upload need not wait for the GPU, but pinned memory would be read after the caller is
        # free to change it. Its clone is pageable, and that is read before `to` returns.
        source = value.clone() if upload and value.is_pinned() else value
        value = source.to(device, non_blocking=upload)
    return value.contiguous()


def _forward(
    x: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    blank: int,
    longest: int,
    reduction: str,
    zero_infinity: bool,
    from_logits: bool,
    need_grad: bool,
    requested_backend: str,
) -> Forward:
    device = x.device
    backend = resolve(requested_backend, device, x.dtype)
    if x.is_cpu or os.environ.get("FASTCTC_DEBUG", "0") not in ("", "0"):
        targets, input_lengths = targets.cpu(), input_lengths.cpu()
        target_lengths, weight = target_lengths.cpu(), None if weight is None else weight.cpu()
    check_values(x, targets, input_lengths, target_lengths, weight)
    weight = None if weight is None else _to_device(weight, device)
    normalizer = None if normalizer is None else _to_device(normalizer, device)

    labels = backend.ctc_labels(
        x,
        _to_device(targets, device),
        _to_device(input_lengths, device),
        _to_device(target_lengths, device),
        weight,
        blank,
        longest,
    )
    stats = backend.row_stats(x, labels.frames) if from_logits else None
    nll, posterior = backend.ctc_lattice(x, stats, labels, need_grad)
    loss, scale = backend.ctc_reduce(
        nll, labels.sizes, weight, normalizer, reduction, zero_infinity, result_dtype(x)
    )
    return (
        loss,
        scale,
        labels.frames,
        scale.new_empty(0) if stats is None else stats,
        labels.columns,
        scale.new_empty(0) if posterior is None else posterior,
    )


def _forward_shapes(
    x: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    blank: int,
    longest: int,
    reduction: str,
    zero_infinity: bool,
    from_logits: bool,
    need_grad: bool,
    requested_backend: str,
) -> Forward:
    batch, time, width = x.shape
    columns, real = column_count(width, longest), result_dtype(x)
    return (
        x.new_empty((batch,) if reduction == "none" else (), dtype=real),
        x.new_empty(batch, dtype=real),
        x.new_empty(batch, dtype=torch.int32),
        x.new_empty((batch, time, 2) if from_logits else (0,), dtype=real),
        x.new_empty(batch, columns, dtype=torch.int32),
        x.new_empty((batch, time, columns) if need_grad else (0,), dtype=real),
    )


def _backward(
    x: Tensor,
    upstream: Tensor,
    scale: Tensor,
    frames: Tensor,
    stats: Tensor | None,
    columns: Tensor,
    posterior: Tensor,
    dense: bool,
    requested_backend: str,
) -> Tensor:
    # Saved-tensor hooks may give tensors back with other strides.
    return resolve(requested_backend, x.device, x.dtype).row_gradient(
        x,
        None if stats is None else stats.contiguous(),
        frames.contiguous(),
        scale.contiguous(),
        upstream,
        columns.contiguous(),
        posterior.contiguous(),
        dense,
    )


ctc_forward = define("_ctc_forward", _forward, _forward_shapes)
ctc_backward = define("_ctc_backward", _backward, lambda x, *_: empty_gradient(x))
