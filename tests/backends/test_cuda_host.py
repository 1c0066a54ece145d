"""The host run of the CUDA sources: that it catches faults, and what else it lets us check."""

import contextlib
import ctypes
import os
import re
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace

import pytest
import torch

import fastctc
from devtools import cuda_host
from devtools.cases.ctc import assert_matches, expected, make_case, run
from fastctc.backends import cuda
from subprocesses import environment

CALL = cuda.Cuda.call  # the real one, which the `device` fixture replaces
LIMIT = "CUDA error in fastctc's test: invalid configuration argument"


def outcome(fault, order="forward", sanitize=False):
    env = os.environ | {"CUDA_HOST_ORDER": order, "ASAN_OPTIONS": "detect_leaks=0"}
    command = [cuda_host.faults_program(sanitize), fault]
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    return (done.stdout if done.returncode == 0 else done.stderr).strip()


@pytest.mark.parametrize(
    ("fault", "forward", "reverse"),
    [
        ("none", "right", "right"),
        ("no barrier before reading a lower warp", "right", "wrong"),
        ("no barrier before reading a higher lane", "wrong", "right"),
        ("unwritten shared memory", "wrong", "wrong"),
    ],
)
def test_faults_that_show_in_the_result(fault, forward, reverse):
    assert (outcome(fault), outcome(fault, "reverse")) == (forward, reverse)


@pytest.mark.parametrize(
    ("fault", "error"),
    [
        ("too many threads", LIMIT),
        ("past the kernel's launch bounds", LIMIT),
        ("too many blocks", LIMIT),
        ("too much shared memory", LIMIT),
        ("write past shared memory", "a write past shared memory"),
        ("exit before a barrier", "a barrier is not reached by all threads"),
        ("shuffle by half a warp", "the lanes of a warp wait in different places"),
    ],
)
def test_faults_that_fail_the_launch(fault, error):
    assert outcome(fault).endswith(error)


@pytest.mark.parametrize(
    ("fault", "report"),
    [
        ("none", "^right$"),
        ("write past global memory", "heap-buffer-overflow"),
        ("write past a piece of scratch", "use-after-poison"),
        ("read past shared memory", "use-after-poison"),
        ("misaligned pack", "misaligned address"),
    ],
)
def test_faults_that_the_sanitizers_report(fault, report):
    assert re.search(report, outcome(fault, sanitize=True))


@pytest.mark.release
def test_the_suite_under_the_sanitizers():
    """Every test of the host run again, with AddressSanitizer on torch's memory too."""
    cuda_host.module_path(sanitize=True)
    tests = Path(__file__).parents[1] / "ops"
    files = [*tests.glob("ctc/test_ctc_*.py"), tests / "common/test_rows.py"]
    files += [tests / "tokens/test_ce_conformance.py", *tests.glob("*/test_linear_*.py")]
    files += [tests / f"conv/test_conv_{name}.py" for name in ("conformance", "gating", "reports")]
    files += [Path(__file__).with_name("test_conv_kernels.py")]
    files += tests.parent.glob("contract/test_*.py")
    command = [sys.executable, "-m", "pytest", "-q", "-s", "--tier=all", "-k", "cuda-forward"]
    command += files
    env = environment(**cuda_host.sanitizer_variables())
    done = subprocess.run(command, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout[-3000:] + done.stderr[-6000:]
    assert int(re.search(r"(\d+) passed", done.stdout)[1]) > 100


@pytest.mark.parametrize("device", ["cuda-forward"], indirect=True)
def test_every_launch_is_on_torchs_device_and_stream(device, monkeypatch):
    log = (ctypes.c_int64 * 4).in_dll(ctypes.CDLL(cuda_host.module().__file__), "cuda_host_log")
    log[:] = [0, 0, 1, 0xABC0]
    gpu, current = SimpleNamespace(get_device=lambda: 1), [0]

    @contextlib.contextmanager
    def on_device(index):
        current.append(index)
        try:
            yield
        finally:
            current.pop()

    monkeypatch.setattr(torch.cuda, "device", on_device)
    monkeypatch.setattr(cuda, "current_device", lambda: current[-1])
    monkeypatch.setattr(cuda, "current_stream", {1: 0xABC0, 7: 0xABC0}.get)
    monkeypatch.setattr(cuda, "_module", cuda_host.module)
    monkeypatch.setattr(cuda.Cuda, "call", lambda self, name, _, *a: CALL(self, name, gpu, *a))
    run(make_case(2, 6, 5, 2), from_logits=True)
    assert log[:2] == [6, 6]

    gpu.get_device = lambda: 7
    with pytest.raises(RuntimeError, match=r"CUDA error in fastctc's .* invalid device ordinal"):
        run(make_case(2, 6, 5, 2))


@pytest.mark.parametrize("device", ["cuda-forward", "cuda-reverse"], indirect=True)
def test_targets_that_end_around_the_edge_of_a_tile(device):
    case = make_case(4, 1100, 40, 1025)
    case.input_lengths, case.target_lengths = torch.tensor(
        [[560, 561, 562, 1100], [511, 512, 513, 1025]]
    )
    case.targets[:, 512] = case.targets[:, 511]  # a repeat across the edge
    options = dict(reduction="none", from_logits=True)
    loss, grad = run(case, device, **options)
    assert loss.isfinite().all()
    assert_matches((loss, grad), expected(case, **options))
    assert torch.equal(fastctc.ctc_loss(*case, **options), loss)
