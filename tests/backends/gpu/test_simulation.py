"""The simulated GPU refuses what a real one would. Otherwise the tests on it would prove little."""

import pytest
import torch
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.simulated_gpu.state import state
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


def test_the_ops_take_their_eager_path_unless_a_mode_watches(gpu):
    def node():
        loss = fastctc.cross_entropy(x, torch.arange(2, device=gpu))
        return type(loss.grad_fn).__name__

    x = torch.ones(2, 3, device=gpu, requires_grad=True)
    assert node() == "CrossEntropyFunctionBackward"
    with FlopCounterMode(display=False):
        assert "_cross_entropy_forward" in node()


@pytest.mark.parametrize("mode", ["specialise", "compile"])
def test_a_direct_launch_in_the_wrong_place(gpu, monkeypatch, mode):
    from fastctc.kernels.common import launch, rescale

    monkeypatch.setattr(state, "triton", mode)
    unload_kernels()
    x, other = torch.ones(3, device=gpu), torch.ones(3, device=f"cuda:{1 - gpu.index}")
    rescale.rescale(x, x, x)
    monkeypatch.setattr(launch, "_launch_and_remember", None)
    with pytest.raises(RuntimeError, match="away from its memory"):
        rescale.rescale(x, other, x)
    monkeypatch.setattr(launch, "current_stream", lambda device: 0)
    with pytest.raises(RuntimeError, match="does not start on the current stream"):
        rescale.rescale(x, x, x)
    unload_kernels()


@pytest.mark.parametrize("on_host", [False, True])
def test_compile_captures_both_directions_after_a_warm_up(gpu, monkeypatch, on_host):
    def noting(real):
        return lambda *args: capturing.append(state.tape is not None) or real(*args)

    backend, capturing = fastctc.backends.load("triton"), []
    for name in ("token_loss", "token_gradient"):
        monkeypatch.setattr(backend, name, noting(getattr(backend, name)))
    torch._dynamo.reset()
    compiled = torch.compile(fastctc.cross_entropy, fullgraph=True, mode="reduce-overhead")
    x = torch.ones(2, 3, device=gpu, requires_grad=True)
    for _ in range(2):
        compiled(x, torch.arange(2, device="cpu" if on_host else gpu)).backward()
    assert capturing == [False, False, not on_host, True]
