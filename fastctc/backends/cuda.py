"""The CUDA C++ backend."""

import functools
import importlib
from typing import Any

import torch
from torch import Tensor

from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.lattice import CtcColumns, CtcProblem, CtcResults, segment_frames
from fastctc._torch.memory import allocator
from fastctc._torch.private import current_device, current_stream
from fastctc.backends.base import KernelError
from fastctc.backends.native import Native, ctc_fields


@functools.cache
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


class Cuda(Native):
    def call(self, kernel: str, like: Tensor, *arguments: Any) -> Any:
        index, module = like.get_device(), _module()
        if index != current_device():
            with torch.cuda.device(index):
                return self.call(kernel, like, *arguments)
        try:
            return getattr(module, kernel)((index, current_stream(index)), *arguments)
        except module.LoadError as error:
            raise KernelError(str(error)) from None

    def ctc_forward(self, p: CtcProblem, out: CtcResults) -> bool:
        fields = ctc_fields(p.x, p, out, out.columns)
        segment = segment_frames(p, out.columns.shape[1])
        self.call("ctc_forward", p.x, fields, segment, allocator(p.x))
        return False

    def label_layer(self, found: CtcColumns, weight: Tensor, bias: Any, out: LabelLayer) -> None:
        inputs = (found.columns, found.places, found.sizes, weight, bias)
        sizes = (out.targets.shape[1], found.places.stride(0))
        self.call("label_layer", weight, (*inputs, *out[1:], *sizes))

    def dead_frames(self, frames: Tensor, upstream: Any, fed: Any, dead: Tensor) -> None:
        self.call("dead_frames", dead, (frames, upstream, fed, dead, *dead.shape))


backend = Cuda()
