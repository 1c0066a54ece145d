"""The Triton backend."""

import torch
import triton
from torch import Tensor

from fastctc.backends.conv_interface import ConvGradients, ConvProblem, ConvResults
from fastctc.backends.heads import TokenProblem, TokenResults
from fastctc.backends.interface import (
    CtcColumns,
    CtcProblem,
    CtcResults,
    KernelLoadError,
    RowGradient,
    empty_ctc_columns,
)
from fastctc.kernels import conv, launch, rows, tokens
from fastctc.kernels.ctc_labels import ctc_labels
from fastctc.kernels.ctc_lattice import ctc_lattice
from fastctc.kernels.ctc_reduce import ctc_reduce
from fastctc.kernels.frames import frame_chunk as frame_chunk
from fastctc.kernels.rescale import probe
from fastctc.kernels.rescale import rescale as rescale
from fastctc.kernels.tokens import token_gradient as token_gradient

_OLDEST = (3, 6)


def why_unavailable(device: torch.device) -> str | None:
    if tuple(map(int, triton.__version__.split(".")[:2])) < _OLDEST:
        return f"Triton {triton.__version__} is older than {_OLDEST[0]}.{_OLDEST[1]}"
    if device.type == "cpu" and not launch.INTERPRETED:
        return "TRITON_INTERPRET=1 must be set before Triton is imported"
    return None if launch.INTERPRETED else _why_no_launch(device)


def _why_no_launch(device: torch.device) -> str | None:
    try:  # the first use compiles Triton's module for the driver, which needs a C compiler
        with torch.cuda.device(device.index):
            target = triton.runtime.driver.active.get_current_target()
    except Exception as error:
        return f"Triton cannot start ({type(error).__name__}: {error})"
    if target.backend == "cuda" and target.arch < 70:
        return f"Triton does not support sm_{target.arch}"
    # That module may have come from a cache, so only loading a kernel shows that all works.
    try:
        probe(device)
    except KernelLoadError as error:
        return str(error)
    return None


def conv_forward(p: ConvProblem, out: ConvResults) -> None:
    conv.conv_forward(p, out)


def conv_backward(p: ConvProblem, stats: Tensor, upstream: Tensor, grads: ConvGradients) -> None:
    conv.conv_backward(p, stats, upstream, grads)


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    batch, time, width = p.x.shape
    sizes, places = torch.empty_like(out.frames), out.frames.new_empty(batch, 3, p.longest + 1)
    labels = (out.frames, sizes, out.columns, places)
    nll = p.x.new_empty(batch, dtype=torch.float64)
    stats = out.stats if p.from_logits else None

    ctc_labels(
        p.targets, p.input_lengths, p.target_lengths, p.weight, *labels, time, width, p.blank
    )
    if stats is not None:
        rows.row_stats(p.x, out.frames, stats)
    ctc_lattice(p.x, stats, *labels, nll, out.posterior if p.need_grad else None)
    ctc_reduce(
        nll, sizes, p.weight, p.normalizer, out.loss, out.scale, p.reduction, p.zero_infinity
    )
    return False


def row_gradient(p: RowGradient) -> None:
    rows.row_gradient(*p)


def ctc_columns(p: CtcProblem) -> tuple[CtcColumns, bool]:
    out = empty_ctc_columns(p, planes=3)
    _, time, width = p.x.shape
    ctc_labels(p.targets, p.input_lengths, p.target_lengths, p.weight, *out, time, width, p.blank)
    return out, False


def token_loss(p: TokenProblem, out: TokenResults) -> bool:
    tokens.token_loss(p, out)
    return False
