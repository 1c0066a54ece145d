"""Tools for the tests in the folders named gpu, which run on a GPU or on the simulated one."""

import contextlib
import sys

import pytest
import torch

import fastctc
from devtools import cuda_host, simulated_gpu
from devtools.cases.heads import Call
from devtools.cases.ops import AUTOGRAD_OPS
from devtools.cases.tokens import assert_all_close, differentiate
from devtools.modules import kernel_modules
from fastctc._core.examples import Maker
from fastctc._ops.ctc import label_values
from fastctc._verify import gate
from fastctc.backends import cuda

on_both_backends = pytest.mark.parametrize("device", ["triton", "cuda-gpu"], indirect=True)
for_every_op = pytest.mark.parametrize("op", AUTOGRAD_OPS)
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
        graph = torch.cuda.CUDAGraph()
        stream = torch.cuda.Stream()
        stream.wait_stream(torch.cuda.current_stream())
        with torch.cuda.stream(stream):
            step()
        with torch.cuda.graph(graph, stream=stream):
            return graph, step()


def example(name, sizes=None, seed=0, dtype=torch.float32, plain=False):
    """A `Call` of an op in the table, or of its plain equivalent, on the host. It is tiny unless
    `sizes` says otherwise. Its options are the arguments that get no gradient."""
    op = AUTOGRAD_OPS[name]
    options = op.example(Maker("cpu", dtype, seed), *(sizes or op.sizes[0]).values())
    inputs = {key: options.pop(key) for key in op.differentiable if key in options}
    function = op.plain if plain else getattr(fastctc, name)
    names = list(inputs)

    def by_position(*tensors, **options):
        return function(**dict(zip(names, tensors, strict=True)), **options)

    return Call(by_position, list(inputs.values()), options)


def small_tensors(call):
    """Its labels, lengths, masks and the like, which may be on the host."""
    options = {name: value for name, value in call.options.items() if "teacher" not in name}
    return {name: value for name, value in options.items() if torch.is_tensor(value)}


def assert_matches_plain(results, name, call):
    """The results of `step_of`, beside the op's plain equivalent in float64."""
    inputs = [x.cpu().double() for x in call.inputs]
    exact = moved(call._replace(op=example(name, plain=True).op), "cpu")
    assert_all_close([result.cpu() for result in results], differentiate(exact, inputs), 1e-5)


def moved(call, device, on_host=()):
    """A `Call` whose tensors are on `device`, but for the options named in `on_host`."""
    options = {
        name: value.to(device) if torch.is_tensor(value) and name not in on_host else value
        for name, value in call.options.items()
    }
    return call._replace(inputs=[x.to(device) for x in call.inputs], options=options)


def step_of(call, leaves=None):
    leaves = leaves or call.leaves()

    def step():
        loss = call(*leaves)
        return [loss.detach(), *torch.autograd.grad(loss, leaves)]

    return step


def forget_checks():
    """As in a new process, but for the stored passes."""
    gate.trusted.clear()
    gate.only_loaded.clear()
    label_values._loaded.clear()
    if "fastctc.kernels.common.launch" in sys.modules:
        sys.modules["fastctc.kernels.common.launch"]._variants.clear()
    if cuda.why_unavailable(torch.device("cuda")) is None:
        cuda._module().forget_checks()


def unload_kernels():
    """As in a new process, where that can be done: real CUDA C++ kernels stay loaded."""
    for module in kernel_modules():
        for member in vars(module).values():
            getattr(member, "device_caches", {}).clear()
    if "fastctc.kernels.common.launch" in sys.modules:
        sys.modules["fastctc.kernels.common.launch"]._variants.clear()
    label_values._loaded.clear()
    if simulated_gpu.is_active():
        cuda_host.unload_kernels()
