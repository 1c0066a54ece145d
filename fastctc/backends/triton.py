"""The Triton backend: allocates each primitive's results, and calls its launcher."""

import torch
import triton
from torch import Tensor

from fastctc.backends import interface
from fastctc.backends.interface import Labels
from fastctc.kernels import ctc_labels as labels_kernel
from fastctc.kernels import ctc_lattice as lattice_kernel
from fastctc.kernels import ctc_reduce as reduce_kernel
from fastctc.kernels import launch, rows

_OLDEST = (3, 6)


def why_unavailable(device_type: str) -> str | None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    if device_type == "cpu" and not launch.INTERPRETED:
        return "TRITON_INTERPRET=1 must be set before Triton is imported"
    return None


def row_stats(x: Tensor, frames: Tensor) -> Tensor:
    stats = interface.empty_stats(x)
    rows.row_stats(x, frames, stats)
    return stats


def row_gradient(
    x: Tensor,
    stats: Tensor | None,
    frames: Tensor,
    scale: Tensor,
    upstream: Tensor,
    columns: Tensor,
    posterior: Tensor,
    dense: bool,
) -> Tensor:
    grad = interface.empty_gradient(x)
    rows.row_gradient(x, grad, stats, frames, scale, upstream, columns, posterior, dense)
    return grad


def ctc_labels(
    x: Tensor,
    targets: Tensor,
    input_lengths: Tensor,
    target_lengths: Tensor,
    weight: Tensor | None,
    blank: int,
    longest: int,
) -> Labels:
    labels = interface.empty_labels(x, longest, 3)
    _, time, width = x.shape
    labels_kernel.ctc_labels(
        targets, input_lengths, target_lengths, weight, *labels, time, width, blank
    )
    return labels


def ctc_lattice(
    x: Tensor, stats: Tensor | None, labels: Labels, need_posterior: bool
) -> tuple[Tensor, Tensor | None]:
    nll, posterior = interface.empty_lattice(x, labels, need_posterior)
    lattice_kernel.ctc_lattice(x, stats, *labels, nll, posterior)
    return nll, posterior


def ctc_reduce(
    nll: Tensor,
    sizes: Tensor,
    weight: Tensor | None,
    normalizer: Tensor | None,
    reduction: str,
    zero_infinity: bool,
    real: torch.dtype,
) -> tuple[Tensor, Tensor]:
    loss, scale = interface.empty_loss(nll, reduction, real)
    reduce_kernel.ctc_reduce(nll, sizes, weight, normalizer, loss, scale, reduction, zero_infinity)
    return loss, scale
