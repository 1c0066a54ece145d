"""The CUDA C++ backend."""

import importlib
from typing import Any

import torch
from torch import Tensor

from fastctc.backends import conv_native, native
from fastctc.backends.conv_interface import ConvGradients, ConvProblem, ConvResults
from fastctc.backends.heads import FrameChunk, TokenGradient, TokenProblem, TokenResults
from fastctc.backends.interface import (
    CtcColumns,
    CtcProblem,
    CtcResults,
    KernelLoadError,
    RowGradient,
    empty_ctc_columns,
)


def _module() -> Any:
    return importlib.import_module("fastctc._cuda")


def _why_not_built() -> str:
    """What the build had to say, which it leaves in the module that is always built."""
    try:
        return str(importlib.import_module("fastctc._cpu").why_no_cuda)
    except ImportError:
        return ""


def why_unavailable(device: torch.device) -> str | None:
    if reason := _why_not_built():
        return f"it was not built: {reason}"
    if not torch.cuda.is_available() or torch.version.hip:
        return "torch finds no NVIDIA GPU"
    if device.type != "cuda":
        return "it takes CUDA tensors"
    try:
        with torch.cuda.device(device.index):
            _module().probe(torch.cuda.current_device())
    except (ImportError, RuntimeError) as error:  # often a driver older than the compiler
        return f"its module does not load ({error})"
    return None


def _enqueue(function: str, device: torch.device, *args: Any) -> None:
    with torch.cuda.device(device):
        queue = (device.index, torch.cuda.current_stream(device).cuda_stream)
        module = _module()
        try:
            getattr(module, function)(queue, *args)
        except module.LoadError as error:
            raise KernelLoadError(str(error)) from None


def conv_forward(p: ConvProblem, out: ConvResults) -> None:
    _enqueue("conv_forward", p.x.device, conv_native.forward_params(p, out))


def conv_backward(p: ConvProblem, stats: Tensor, upstream: Tensor, grads: ConvGradients) -> None:
    params = conv_native.backward_params(p, stats, upstream, grads)
    _enqueue("conv_backward", p.x.device, params, stats.new_empty)


def ctc_forward(p: CtcProblem, out: CtcResults) -> bool:
    _enqueue("ctc_forward", p.x.device, native.ctc_forward_params(p, out), out.frames.new_empty)
    return False


def row_gradient(p: RowGradient) -> None:
    _enqueue("row_gradient", p.x.device, native.row_gradient_params(p))


def ctc_columns(p: CtcProblem) -> tuple[CtcColumns, bool]:
    out = empty_ctc_columns(p, planes=4)  # kPlanes in csrc/cuda/launch.cuh
    _enqueue("ctc_labels", p.x.device, *native.ctc_labels_params(p, out))
    return out, False


def token_loss(p: TokenProblem, out: TokenResults) -> bool:
    _enqueue("token_loss", p.x.device, native.token_loss_params(p, out))
    return False


def token_gradient(p: TokenGradient) -> None:
    _enqueue("token_gradient", p.x.device, native.token_gradient_params(p))


def frame_chunk(p: FrameChunk) -> None:
    _enqueue("frame_chunk", p.logits.device, native.frame_chunk_params(p))


def rescale(source: Tensor, factor: Tensor, sink: Tensor) -> None:
    _enqueue("rescale", source.device, native.rescale_params(source, factor, sink))
