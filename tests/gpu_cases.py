"""Tools for the tests in gpu/, which run on a GPU or on the simulated one."""

import contextlib
import sys

import pytest
import torch

import cuda_host
import simulated_gpu

on_both_backends = pytest.mark.parametrize("device", ["triton", "cuda-gpu"], indirect=True)
only_simulated = pytest.mark.skipif(not simulated_gpu.is_active(), reason="needs the simulated GPU")


@contextlib.contextmanager
def never_waiting():
    torch.cuda.set_sync_debug_mode("error")
    try:
        yield
    finally:
        torch.cuda.set_sync_debug_mode("default")


def capture(step, device):
    """A graph of `step` after one warm-up call, and the results that a replay fills in."""
    with torch.cuda.device(device):
        graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            return graph, step()


def moved(call, device, on_host=()):
    """A `Call` whose tensors are on `device`, but for the options named in `on_host`."""
    options = {
        name: value.to(device) if torch.is_tensor(value) and name not in on_host else value
        for name, value in call.options.items()
    }
    return call._replace(inputs=[x.to(device) for x in call.inputs], options=options)


def step_of(call):
    leaves = call.leaves()

    def step():
        loss = call(*leaves)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    return step


def unload_kernels():
    """As in a new process, where that can be done: real CUDA C++ kernels stay loaded."""
    for name, module in list(sys.modules.items()):
        for member in vars(module).values() if name.startswith("fastctc.kernels.") else ():
            getattr(member, "device_caches", {}).clear()
    if "fastctc._ctc.capture" in sys.modules:
        sys.modules["fastctc._ctc.capture"]._loaded.clear()
    if simulated_gpu.is_active():
        cuda_host.unload_kernels()
