"""The GPU kernels' machine code has no races, and the check for them finds those that there are."""

import ast
import json
import re
import shutil
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest

from devtools import simulated_gpu
from subprocesses import environment

ROOT = Path(__file__).parents[2]
REASON = simulated_gpu.why_unavailable()
pytestmark = pytest.mark.skipif(REASON is not None, reason=str(REASON))
needs_nvcc = pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")

TOLERANCE = 0.02  # of a result's norm, which allows for bfloat16


def run_cases(*arguments):
    command = [sys.executable, simulated_gpu.HERE, "-m", "devtools.race_check", *arguments]
    output = subprocess.check_output(command, cwd=ROOT, env=environment(), text=True)
    return [json.loads(line) for line in output.splitlines()]


def triton_kernels():
    """The names of the Triton functions that no other one uses, which must be those launched."""
    functions = [
        node
        for path in (ROOT / "kernels").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text()))
        if isinstance(node, ast.FunctionDef)
        and any("triton.jit" in ast.unparse(decorator) for decorator in node.decorator_list)
    ]
    used = {
        node.id if isinstance(node, ast.Name) else node.attr
        for function in functions
        for node in ast.walk(function)
        if isinstance(node, ast.Name | ast.Attribute)
    }
    return [function.name for function in functions if function.name not in used]


def cuda_kernels():
    sources = "\n".join(path.read_text() for path in (ROOT / "csrc").rglob("*.cu*"))
    return re.findall(r"__global__[^{]*?(\w+)\([^()]*\)\s*\{", sources)


@pytest.mark.release
@pytest.mark.parametrize(
    ("backend", "kernels"),
    [("triton", triton_kernels), pytest.param("cuda", cuda_kernels, marks=needs_nvcc)],
    ids=["triton", "cuda"],
)
def test_no_kernel_has_a_race(backend, kernels):
    cases = run_cases(backend)
    for case in cases:
        assert not case["races"], case["case"]
        assert case["error"] < TOLERANCE, case["case"]
    ran = {name.partition("<")[0] for case in cases for name in case["kernels"]}
    if backend == "cuda":
        ran -= {*triton_kernels()}  # which it runs where it has none of its own
    # As lists, so that a kernel cannot hide behind another of the same name.
    assert sorted(ran) == sorted(kernels()), "add a line to CASES, in race_check.py"


@pytest.mark.release
@pytest.mark.parametrize(
    ("name", "kernel", "space"),
    [("ctc", "_sweep_kernel", "shared"), ("glu", "_conv_forward_kernel", "global")],
)
def test_a_kernel_has_races_without_its_barriers(name, kernel, space):
    (case,) = run_cases("triton", name, "--without-barriers")
    assert (kernel, space) in {(race["kernel"], race["space"]) for race in case["races"]}


# Each of these has one fault if FAULT is 1. Two blocks of two warps run it on 256 floats.
PREAMBLE = """
#include <cuda_pipeline_primitives.h>
extern "C" __global__ void kernel(float* all) {
  __shared__ __align__(16) float row[64];
  const int i = threadIdx.x, across = (i + 32) % 64;
  float* x = all + 128 * blockIdx.x;
"""
FAULTS = {
    "a read of shared memory too early": (
        "row[i] = x[i]; if (!FAULT) __syncthreads(); x[i] = row[across];",
        ("shared", "warps"),
    ),
    "a write to shared memory too early": (
        """row[i] = x[i]; __syncthreads(); x[i] = row[across];
           if (!FAULT) __syncthreads();
           row[i] = i; __syncthreads(); x[64 + i] = row[across];""",
        ("shared", "warps"),
    ),
    "two writes of different values": (
        "row[i % 32] = FAULT ? i : i % 32; __syncthreads(); x[i] = row[0];",
        ("shared", "warps"),
    ),
    "a copy that is not waited for": (
        """__pipeline_memcpy_async(row + i, x + i, 4); __pipeline_commit();
           __pipeline_wait_prior(FAULT); __syncthreads(); x[64 + i] = row[across];""",
        ("shared", "warps"),
    ),
    "a read of global memory too early": (
        "x[i] = i; if (!FAULT) __syncthreads(); x[64 + i] = x[across];",
        ("global", "warps"),
    ),
    "a warp that is not synchronised": (
        "x[i] = i; if (!FAULT) __syncwarp(); x[64 + i] = x[i ^ 1];",
        ("global", "threads"),
    ),
    "one byte of another thread's write": (
        "x[i] = i; if (!FAULT) __syncthreads(); x[64 + i] = ((char*)x)[4 * across + 3];",
        ("global", "warps"),
    ),
    "another block's write": (
        "x[i] = i; __syncthreads(); x[64 + i] = (FAULT ? all : x)[across];",
        ("global", "blocks"),
    ),
}


def races_of(body, folder):
    from devtools.machine_code.code import read_kernel
    from devtools.machine_code.machine import Launch, execute
    from devtools.machine_code.observer import observing
    from devtools.machine_code.races import RaceFinder

    (folder / "kernel.cu").write_text(PREAMBLE + body + "}")
    subprocess.run(["nvcc", "-arch=sm_90", "-cubin", "kernel.cu"], cwd=folder, check=True)
    kernel = read_kernel((folder / "kernel.cubin").read_bytes(), "kernel")
    values = np.arange(256, dtype=np.float32)
    launch = Launch(kernel, (2, 1, 1), (64, 1, 1), 0, np.int64(values.ctypes.data).tobytes())
    finder = RaceFinder()
    with observing(finder):
        execute(launch, {values.ctypes.data: values.nbytes})
    return {(race.space, race.between) for race in finder.races}


@pytest.mark.release
@needs_nvcc
@pytest.mark.parametrize("fault", FAULTS)
def test_one_fault_makes_a_race(fault, tmp_path):
    body, race = FAULTS[fault]
    assert not races_of(body.replace("FAULT", "0"), tmp_path)
    assert races_of(body.replace("FAULT", "1"), tmp_path) == {race}
