"""`torch.compile` on the simulated devices.

Dynamo is the real one, and traces forward and backward on fake `cuda` tensors. AOTAutograd and
Inductor would need a GPU, so Dynamo's graph runs as it is. With `mode="reduce-overhead"`, each of
fastctc's inner ops that Inductor would keep in a CUDA graph, forward and backward, gets one warm-up
call and is then captured.
"""

import ctypes
import itertools
from collections.abc import Callable, Sequence
from pathlib import Path

import torch
import torch._dynamo  # which must see torch's functions before they are replaced
from torch._C._autograd import DeviceType
from torch._dynamo.backends import debugging, registry
from torch._subclasses import FakeTensorMode, fake_tensor
from torch.fx import GraphModule

from devtools.simulated_gpu.override import override
from devtools.simulated_gpu.state import state, tensors_in


def _graphed(op: Callable[..., object]) -> Callable[..., object]:
    """The node holds the outer op. rules.py sees the inner ones, which Inductor would hold."""
    calls = itertools.count()

    def switch(on: bool) -> Callable[..., None]:
        def hook(*_: object) -> None:
            state.graphed = on

        return hook

    def run(*args: object) -> object:
        is_warm = next(calls) > 0
        state.graphed = is_warm
        try:
            results = op(*args)
        finally:
            state.graphed = False
        for backward in {result.grad_fn for result in tensors_in(results) if result.grad_fn}:
            backward.register_prehook(switch(is_warm))
            backward.register_hook(switch(False))
        return results

    return run


def _compile(
    inductor: torch._TorchCompileInductorWrapper,
    module: GraphModule,
    inputs: Sequence[object],
    **_: object,
) -> Callable[..., object]:
    if inductor.config.get("triton.cudagraphs"):
        for part in module.modules():
            assert isinstance(part, GraphModule)
            for node in part.graph.nodes:
                if getattr(node.target, "namespace", None) == "fastctc":
                    node.target = _graphed(node.target)
            part.recompile()
    return module.forward


def _allow_fake_cuda_tensors() -> None:
    """Autograd asks a tensor's device for its stream. The meta device's answers need no GPU."""
    library = ctypes.CDLL(str(Path(torch.__file__).parent / "lib" / "libc10.so"))
    guards = (ctypes.c_void_p * 16).in_dll(library, "_ZN3c104impl26device_guard_impl_registryE")
    guards[DeviceType.CUDA.value] = guards[DeviceType.Meta.value]
    override(FakeTensorMode, avoid_device_init=True)
    override(fake_tensor, init_gpu_context=lambda device: None)
    # Dynamo notes this stream, and would be told of the meta device's.
    stream = torch.Stream(stream_id=0, device_index=0, device_type=DeviceType.CUDA.value)
    override(torch.accelerator, current_stream=lambda device=None: stream)


def install() -> None:
    override(torch._TorchCompileInductorWrapper, __call__=_compile, reset=lambda inductor: None)
    registry._COMPILER_FNS["aot_eager"] = debugging.eager
    _allow_fake_cuda_tensors()
