"""The simulated GPU refuses what a real one would. Otherwise the tests on it would prove little."""

import pytest
import torch

import fastctc
from gpu_cases import capture, never_waiting, on_both_backends, only_simulated, unload_kernels

pytestmark = only_simulated


def test_results_views_and_gradients_stay_on_their_device(gpu):
    host = torch.ones(2, 3, requires_grad=True)
    x = host.to(gpu)
    for tensor in (x, x[0], x * 2, x.new_zeros(1), torch.empty_like(x), x.data, x.long()):
        assert (tensor.device, tensor.is_cuda, tensor.is_cpu) == (gpu, True, False)
    grads = torch.autograd.grad(x[:, 1:].sum(), [x, host])
    assert [grad.device for grad in grads] == [gpu, host.device]
    assert x.cpu().is_cpu


@pytest.mark.parametrize(
    "mix",
    [
        lambda x: x + torch.arange(3),
        lambda x: x.to("cuda:0") + x.to("cuda:1"),
        lambda x: torch.ones(3)[x.long()],
        lambda x: torch.zeros(()).add_(x.sum()),
        lambda x: torch.cat([x, x.cpu()]),
    ],
)
def test_mixed_devices(gpu, mix):
    with pytest.raises(RuntimeError, match="on the same device"):
        mix(torch.ones(3, device=gpu))


@pytest.mark.parametrize(
    "look",
    [
        lambda x: x.tolist(),
        lambda x: x.cpu(),
        lambda x: bool(x[0]),
        lambda x: x.nonzero(),
        lambda x: x[x > 0],
        lambda x: x.copy_(torch.ones(3)),
        lambda x: torch.tensor([1], device=x.device),
    ],
)
def test_the_host_waiting(gpu, look):
    x = torch.ones(3, device=gpu)
    with never_waiting(), pytest.raises(RuntimeError, match="synchronizing"):
        look(x)
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        capture(lambda: look(x), gpu)


@on_both_backends
def test_a_kernel_that_first_loads_in_a_capture(device):
    def step():
        unload_kernels()
        fastctc.cross_entropy(x, target)

    x, target = torch.ones(2, 3, device=device), torch.arange(2, device=device)
    with pytest.raises(RuntimeError, match="when stream is capturing"):
        capture(step, device)


@pytest.mark.parametrize("name", ["triton", "cuda"])
def test_a_kernel_that_is_given_the_hosts_memory(gpu, name):
    x = torch.ones(3, device=gpu)
    with pytest.raises(RuntimeError, match="was given memory of the devices"):
        fastctc.backends.load(name).rescale(x, torch.ones(()), x)
