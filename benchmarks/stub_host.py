"""Times the host's side of a GPU's forward and backward pass, on a machine that has no GPU.

    python -m benchmarks.stub_host OP SECONDS

Triton compiles, loads and launches the real kernels, on a driver that computes nothing. The tensors
are in the CPU's memory, and all but the lengths deny it, so that the op takes a GPU's branches.
The peer is eager PyTorch on CPU tensors that are so small that it is all host time too.
This changes torch for the rest of the process. It prints each contender's seconds as JSON.
"""

import functools
import json
import os
import sys
from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

import fastctc
from benchmarks.contenders import Step, gradient_step
from benchmarks.measure import race
from benchmarks.test_conv import DROPOUT_P, Layer, transposed
from devtools.simulated_gpu import driver
from fastctc._torch import memory
from fastctc.backends import availability, choice

CPU = torch.device("cpu")
HALF = torch.bfloat16


def ctc_steps() -> tuple[Step, Step, Sequence[Tensor]]:
    x = torch.randn(4, 2, 8, dtype=HALF)
    targets = torch.tensor([[1, 2], [3, 4]])
    lengths = torch.tensor([4, 4]), torch.tensor([2, 2])
    ours = gradient_step(lambda x: fastctc.ctc_loss(x, targets, *lengths, from_logits=True), [x])
    eager = gradient_step(
        lambda x: F.ctc_loss(x.log_softmax(-1, torch.float32), targets, *lengths), [x]
    )
    return ours, eager, lengths


def conv_steps(gated: bool) -> tuple[Step, Step, Sequence[Tensor]]:
    """Eager gets one channel in float32. With more, or in half precision, torch's CPU convolution
    loops over the channels or sets up oneDNN, and a GPU has neither cost."""
    ours = Layer(gated, (2, 4, 16, 3), CPU, HALF)
    eager = Layer(gated, (1, 4, 1, 3), CPU, torch.float)
    if gated:
        op = functools.partial(fastctc.conv_gate, activation="gelu", dropout_p=DROPOUT_P)
    else:
        op = functools.partial(fastctc.depthwise_conv1d, residual=True)
    return ours.step(op), eager.step(eager.plain(transposed)), ()


def pretend(on_host: Sequence[Tensor]) -> driver.Stub:
    os.environ["FASTCTC_VERIFY"] = "0"  # no kernel could pass on this driver
    stub: driver.Stub = driver.stub()
    vars(torch.cuda).update(
        is_available=lambda: True,
        current_device=lambda: 0,
        get_device_capability=lambda device=None: (9, 0),
    )
    from fastctc.kernels.common import launch

    # The real three are C functions too. These give 0 for all that is asked here.
    vars(launch).update(current_device=int, current_stream=abs)
    vars(memory).update(current_device=int)
    vars(torch._C).update(_cuda_getCurrentRawStream=abs)
    torch.Tensor.get_device = torch.Tensor.storage_offset  # type: ignore[assignment,method-assign]
    torch.Tensor.is_cpu = False
    torch.Tensor.is_cuda = True
    for x in on_host:
        x.is_cpu = True
        x.is_cuda = False
    vars(memory).update(empty_on_cuda=vars(memory)["empty_on_cpu"])
    vars(availability).update(why_unavailable=lambda name, device: None)
    choice._PREFERRED["cpu"] = choice._PREFERRED["cuda"]
    return stub


def main(op: str, seconds: str) -> None:
    torch.set_num_threads(1)
    ours, eager, on_host = ctc_steps() if op == "ctc_loss" else conv_steps(op == "conv_gate")
    stub = pretend(on_host)
    ours()
    eager()
    before = stub.launches
    ours()
    launches = stub.launches - before
    times = race({"fastctc": ours, "eager": eager}, CPU, budget=float(seconds))
    print(json.dumps({"launches": launches, "times": times}))


if __name__ == "__main__":
    main(*sys.argv[1:])
