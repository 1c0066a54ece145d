"""The CUDA C++ backend."""

import functools
import importlib
from types import ModuleType

import torch
from torch import Tensor

from fastctc._primitives.ctc_head import LabelLayer
from fastctc._primitives.lattice import CtcColumns, CtcProblem, CtcResults, segment_frames
from fastctc._torch.memory import allocator
from fastctc._torch.private import current_device, current_stream
from fastctc._verify.gate import KernelError
from fastctc.backends.native import Arguments, Native


@functools.cache
def _module() -> ModuleType:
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
    def call(self, kernel: str, like: Tensor, arguments: Arguments) -> None:
        device = like.get_device()
        if device != current_device():
            with torch.cuda.device(device):
                return self.call(kernel, like, arguments)
        module = _module()
        try:
            getattr(module, kernel)(device, current_stream(device), arguments)
        except module.LoadError as error:
            raise KernelError(str(error)) from None

    def ctc_forward(self, problem: CtcProblem, out: CtcResults) -> bool:
        arguments = {
            "problem": problem,
            "out": out,
            "segment_frames": segment_frames(problem, out.columns.shape[1]),
            "allocator": allocator(problem.x),
        }
        self.call("ctc_forward", problem.x, arguments)
        return False

    def label_layer(
        self, found: CtcColumns, weight: Tensor, bias: Tensor | None, out: LabelLayer
    ) -> None:
        arguments = {"found": found, "weight": weight, "bias": bias, "out": out}
        self.call("label_layer", weight, arguments)

    def dead_frames(
        self, frames: Tensor, upstream: Tensor | None, fed: Tensor | None, dead: Tensor
    ) -> None:
        arguments = {"frames": frames, "upstream": upstream, "fed": fed, "dead": dead}
        self.call("dead_frames", dead, arguments)


backend = Cuda()
