"""Triton's maxima and minima treat NaN in the same way in the tests and on a GPU."""

import subprocess
import sys
from math import nan

import pytest
import torch

from devtools import simulated_gpu
from subprocesses import environment

triton = pytest.importorskip("triton")
tl = triton.language

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"
PAIRS = [[1.0, 2.0], [nan, 3.0], [4.0, nan], [nan, nan]]


@triton.jit
def _elementwise_kernel(pairs, smaller, larger, RULE: tl.constexpr):
    rows = tl.arange(0, 4)
    first = tl.load(pairs + 2 * rows)
    second = tl.load(pairs + 2 * rows + 1)
    tl.store(smaller + rows, tl.minimum(first, second, propagate_nan=RULE))
    tl.store(larger + rows, tl.maximum(first, second, propagate_nan=RULE))


@triton.jit
def _reducing_kernel(pairs, smaller, larger):
    rows = tl.arange(0, 4)
    both = tl.load(pairs + 2 * rows[:, None] + tl.arange(0, 2)[None, :])
    tl.store(smaller + rows, tl.min(both, 1))
    tl.store(larger + rows, tl.max(both, 1))


def assert_extremes(kernel, smaller, larger, **constants):
    found = torch.zeros(2, len(PAIRS), device=DEVICE)
    kernel[(1,)](torch.tensor(PAIRS, device=DEVICE), *found, **constants)
    torch.testing.assert_close(found.cpu(), torch.tensor([smaller, larger]), equal_nan=True)


def test_maximum_and_minimum_drop_nan():
    rule = tl.PropagateNan.NONE
    assert_extremes(_elementwise_kernel, [1, 3, 4, nan], [2, 3, 4, nan], RULE=rule)


def test_they_keep_nan_when_asked_to():
    rule = tl.PropagateNan.ALL
    assert_extremes(_elementwise_kernel, [1, nan, nan, nan], [2, nan, nan, nan], RULE=rule)


@pytest.mark.filterwarnings("ignore:All-NaN")
def test_the_reductions_drop_nan():
    assert_extremes(_reducing_kernel, [1, 3, 4, nan], [2, 3, 4, nan])


def test_the_simulated_gpu_has_the_same_rules():
    if reason := simulated_gpu.why_unavailable():
        pytest.skip(reason)
    # Without conftest.py, which would set the rules itself.
    options = ["--noconftest", "-p", "no:cacheprovider", "-k", "not simulated"]
    command = [sys.executable, simulated_gpu.HERE, "--triton=interpret", "-m", "pytest", __file__]
    done = subprocess.run([*command, *options], env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "3 passed" in done.stdout
