"""The C++ backend. The tuples built here list the fields of the structs in csrc/params.h."""

import os
from typing import TypeAlias

import torch
from torch import Tensor

from fastctc import _cpu
from fastctc.backends.interface import (
    KERNEL_DTYPES,
    REDUCTIONS,
    Labels,
    empty_gradient,
    empty_labels,
    empty_lattice,
    empty_loss,
    empty_stats,
)

Fields: TypeAlias = tuple["int | Fields", ...]

INSTRUCTION_SETS = ("baseline", "avx2", "avx512")
SUPPORTED = _cpu.supported_kernels()
# AVX-512 is opt-in until it has passed the tests on a processor that has it.
_DEFAULT = "avx2" if "avx2" in SUPPORTED else "baseline"


def kernels() -> _cpu.Kernels:
    name = os.environ.get("FASTCTC_CPU_ISA") or _DEFAULT
    if name in SUPPORTED:
        return SUPPORTED[name]
    if name in INSTRUCTION_SETS:
        raise RuntimeError(f"FASTCTC_CPU_ISA is {name!r}, which this processor does not support")
    raise ValueError(f"FASTCTC_CPU_ISA must be one of {', '.join(INSTRUCTION_SETS)}, not {name!r}")


def _address(tensor: Tensor | None) -> int:
    return 0 if tensor is None else tensor.data_ptr()


def _rows(x: Tensor) -> Fields:
    return (x.data_ptr(), KERNEL_DTYPES.index(x.dtype), *x.shape, *x.stride())


def _labels(labels: Labels) -> Fields:
    return (*map(Tensor.data_ptr, labels), labels.columns.shape[1], labels.places.shape[1] - 1)


def row_stats(x: Tensor, frames: Tensor) -> Tensor:
    stats = empty_stats(x)
    kernels().row_stats((_rows(x), frames.data_ptr(), stats.data_ptr()), torch.get_num_threads())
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
    grad = empty_gradient(x)
    params = (
        _rows(x),
        _rows(grad),
        frames.data_ptr(),
        _address(stats),
        scale.data_ptr(),
        upstream.data_ptr(),
        upstream.stride(0) if upstream.dim() else 0,
        columns.data_ptr(),
        posterior.data_ptr(),
        columns.shape[1],
        dense,
    )
    kernels().row_gradient(params, torch.get_num_threads())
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
    labels = empty_labels(x, longest)
    params = (
        _labels(labels),
        targets.data_ptr(),
        targets.shape[-1],
        targets.dim() == 2,
        input_lengths.data_ptr(),
        target_lengths.data_ptr(),
        _address(weight),
        *x.shape,
        blank,
    )
    _cpu.ctc_labels(params)
    return labels


def ctc_lattice(
    x: Tensor, stats: Tensor | None, labels: Labels, need_posterior: bool
) -> tuple[Tensor, Tensor | None]:
    nll, posterior = empty_lattice(x, labels, need_posterior)
    params = (_rows(x), _labels(labels), _address(stats), nll.data_ptr(), _address(posterior))
    isa, threads = kernels(), torch.get_num_threads()
    scratch = x.new_empty(isa.ctc_lattice_scratch(params, threads), dtype=torch.uint8)
    isa.ctc_lattice(params, scratch.data_ptr(), threads)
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
    loss, scale = empty_loss(nll, reduction, real)
    params = (
        nll.data_ptr(),
        sizes.data_ptr(),
        _address(weight),
        _address(normalizer),
        nll.shape[0],
        REDUCTIONS.index(reduction),
        zero_infinity,
        loss.data_ptr(),
        scale.data_ptr(),
    )
    _cpu.ctc_reduce(params)
    return loss, scale
