"""A kernel that cannot be compiled or loaded, from Triton's real compiler and launcher."""

import warnings

import pytest
import torch

import fastctc
from devtools import cuda_host
from devtools.cases.tokens import assert_all_close, expected_ce, run_ce
from devtools.simulated_gpu import driver
from devtools.simulated_gpu.state import state
from gpu_cases import only_simulated, unload_kernels

pytestmark = only_simulated
X, TARGET = torch.randn(3, 5, generator=torch.Generator().manual_seed(0)), torch.arange(3)


@pytest.fixture
def stub(monkeypatch, fresh_choice):
    monkeypatch.setattr(state, "triton", "compile")
    unload_kernels()
    yield driver.stub()
    driver.stub().load_error = driver.stub().launch_error = 0
    unload_kernels()


def warnings_of_two_steps(device):
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        for _ in range(2):
            assert_all_close(run_ce(X, TARGET, device), expected_ce(X, TARGET))
    return [str(warning.message) for warning in caught]


def test_triton_launches_without_a_warning(gpu, stub, monkeypatch, tmp_path):
    """Triton 3.9 warns if it is not told whether to fuse products and sums."""
    assert fastctc.available_backends(gpu)[0] == "triton"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    launches = stub.launches
    assert warnings_of_two_steps(gpu) == []
    assert stub.launches == launches + 6


@pytest.mark.parametrize("late", [False, True], ids=["at once", "after the choice"])
def test_a_driver_that_refuses_the_kernel(gpu, stub, calls, late):
    if late:
        assert fastctc.available_backends(gpu)[0] == "triton"
    stub.load_error = driver.NO_BINARY
    (warning,) = warnings_of_two_steps(gpu)
    assert "falls back to its cuda backend (triton: " in warning
    assert "no kernel image" in warning
    assert calls[-4:] == [("cuda", "token_loss"), ("cuda", "token_gradient")] * 2
    assert fastctc.available_backends(gpu)[0] == "cuda"
    assert ("triton" in fastctc.available_backends(gpu)) == late


def test_a_failure_in_backward(gpu, stub, calls):
    x = X.to(gpu).requires_grad_()
    loss = fastctc.cross_entropy(x * 1, TARGET, inplace_backward=True)
    stub.load_error = driver.NO_BINARY
    with pytest.warns(RuntimeWarning, match="cannot compile or load _token_gradient_kernel"):
        loss.backward()
    assert calls[-1] == ("cuda", "token_gradient")
    assert_all_close([loss.detach().cpu(), x.grad.cpu()], expected_ce(X, TARGET))


def test_a_broken_c_compiler_once_the_driver_module_is_there(gpu, stub, monkeypatch, tmp_path):
    import triton

    triton.runtime.driver.active.get_current_target()
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("CC", "false")
    needs_it = triton.__version__.startswith("3.6.")  # later releases compile no more C
    found = warnings_of_two_steps(gpu)
    assert ["CalledProcessError" in warning for warning in found] == [True] * needs_it
    assert fastctc.available_backends(gpu)[0] == ("cuda" if needs_it else "triton")


def test_a_compiler_that_fails(gpu, stub, monkeypatch, tmp_path):
    assert fastctc.available_backends(gpu)[0] == "triton"
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    monkeypatch.setenv("TRITON_OVERRIDE_ARCH", "sm_none")
    (warning,) = warnings_of_two_steps(gpu)
    assert "cannot compile or load _token_loss_kernel" in warning


def test_both_backends_refused(gpu, stub, calls):
    assert fastctc.available_backends(gpu) == ["triton", "cuda", "reference"]
    stub.load_error = driver.NO_BINARY
    with cuda_host.refusing_to_load(cuda_host.NO_KERNEL_IMAGE):
        first, second = warnings_of_two_steps(gpu)
    assert "to its cuda backend" in first
    assert "to its slow reference backend" in second
    assert "cuda: CUDA error in fastctc's cross-entropy: no kernel image" in second
    assert calls[-1] == ("reference", "token_gradient")


def test_a_named_backend_does_not_fall_back(gpu, stub):
    assert fastctc.available_backends(gpu)[0] == "triton"
    stub.load_error = driver.NO_BINARY
    with fastctc.use_backend("triton"), pytest.raises(RuntimeError, match="no kernel image"):
        run_ce(X, TARGET, gpu)


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize(
    ("step", "error", "message"),
    [
        ("load_error", driver.OUT_OF_MEMORY, "out of memory"),
        ("launch_error", driver.OUT_OF_MEMORY, "out of memory"),
        ("launch_error", driver.ILLEGAL_ADDRESS, "illegal memory access"),
    ],
)
def test_other_errors_are_raised(gpu, stub, step, error, message):
    setattr(stub, step, error)
    with pytest.raises(RuntimeError, match=message):
        run_ce(X, TARGET, gpu)
    setattr(stub, step, 0)
    assert fastctc.available_backends(gpu)[0] == "triton"


@pytest.mark.filterwarnings("error")
def test_an_earlier_kernels_fault_is_raised(gpu, stub, monkeypatch):
    """After one, CUDA gives its error for every call, a load included."""

    def synchronize():
        raise RuntimeError("CUDA error: an illegal memory access was encountered")

    stub.load_error = driver.ILLEGAL_ADDRESS
    monkeypatch.setattr(torch.cuda, "synchronize", synchronize)
    with pytest.raises(RuntimeError, match="illegal memory access"):
        run_ce(X, TARGET, gpu)


def test_the_cuda_backend_raises_when_memory_runs_out(gpu, stub):
    stub.load_error = driver.NO_BINARY
    warnings_of_two_steps(gpu)
    cuda_host.unload_kernels()
    refusal = cuda_host.refusing_to_load(cuda_host.OUT_OF_MEMORY)
    with refusal, pytest.raises(RuntimeError, match="out of memory"):
        run_ce(X, TARGET, gpu)
