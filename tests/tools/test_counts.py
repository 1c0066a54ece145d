"""The GPU backends keep their counts, and the counter counts rightly. No test here is timed."""

import shutil
import subprocess

import numpy as np
import pytest

from benchmarks.counts.command import main, measure
from benchmarks.counts.targets import BACKENDS, ROWS
from devtools import simulated_gpu

REASON = simulated_gpu.why_unavailable()
pytestmark = pytest.mark.skipif(REASON is not None, reason=str(REASON))

ROOM = 1.1  # for the instructions that another release of a compiler chooses
QUICK = ["launches", "waits", "weight-copies", "scratch", "compiled"]
QUICK += ["token-launches", "token-waits"]
# The ops that have no target keep the launches that they have.
LAUNCHES = {"cross_entropy": 7, "linear_cross_entropy": 19, "depthwise_conv1d": 3, "conv_gate": 6}
LAUNCHES |= {"glu_conv1d": 3}
# This misses its must, as the command and docs/benchmarks.md say. It may not get worse.
MISSES = {("conv-gate", "triton", "bytes an element"): 29}


@pytest.fixture(autouse=True)
def compiling(monkeypatch):
    monkeypatch.delenv("TRITON_INTERPRET", raising=False)


def held(rows, backend):
    """The counts by their labels, which all have to meet their targets."""
    values = {}
    for found in measure(rows, [backend]):
        if found["skipped"]:
            pytest.skip(found["skipped"])
        for target in found["targets"]:
            values[target.label] = target.value
            if target.must is not None and target.label.startswith("instructions"):
                target = target._replace(must=ROOM * target.must)
            if (key := (found["row"], backend, target.label)) in MISSES:
                assert target.status() == "MISSED", "it is met now: update MISSES and the docs"
                target = target._replace(must=MISSES[key])
            assert target.status() != "MISSED", "\n".join([str(target), *found["details"]])
            # Otherwise the counter has missed the work.
            assert target.value > 0 or not target.must, target
    return values


@pytest.mark.parametrize("backend", BACKENDS)
def test_the_counts_of_a_step(backend):
    values = held(QUICK, backend)
    assert all(2 <= values[op] <= most for op, most in LAUNCHES.items()), values
    assert values["host waits in a large token head"] == 1
    if backend == "triton":
        assert values["linear_cross_entropy"] <= 15


def is_slow(row, backend):
    return (
        backend == "cuda" or "conv" in row or row in ("transducer", "sweep-barriers", "occupancy")
    )


@pytest.mark.parametrize(
    ("row", "backend"),
    [
        pytest.param(row, backend, marks=[pytest.mark.release] * is_slow(row, backend))
        for row in ROWS
        if row not in [*QUICK, "host-time"]
        for backend in ROWS[row].judged
        if ROWS[row].targets
    ],
)
def test_the_counts_of_machine_code(row, backend):
    assert held([row], backend).keys() >= ROWS[row].targets.keys()


def test_the_command_prints_each_count_beside_its_target(capsys):
    assert main(["wai*", "--backend", "triton"]) == 0
    header, line = capsys.readouterr().out.splitlines()
    assert header.split() == ["row", "backend", "count", "found", "must", "aim"]
    assert " ".join(line.split()) == "waits triton host waits in linear_ctc_loss 0 0 must met"
    with pytest.raises(SystemExit):
        main(["nothing"])
    assert "no row matches 'nothing'" in capsys.readouterr().err


SOURCE = """
extern "C" __global__ void turn(float* x, int rounds) {
  __shared__ float row[64];
  float value = x[threadIdx.x];
#pragma unroll 1
  for (int i = 0; i < rounds; ++i) {
    row[threadIdx.x] = value;
    __syncthreads();
    value = 2 * row[(threadIdx.x + 1) % 64] + 1;
    __syncthreads();
  }
  if (threadIdx.x < 8) x[threadIdx.x] = value;
}
"""


@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
def test_the_interpreter_on_a_kernel_whose_counts_are_known(tmp_path):
    from devtools.machine_code.code import read_kernel
    from devtools.machine_code.machine import Launch, execute

    (tmp_path / "turn.cu").write_text(SOURCE)
    subprocess.run(["nvcc", "-arch=sm_90", "-cubin", "turn.cu"], cwd=tmp_path, check=True)
    kernel = read_kernel((tmp_path / "turn.cubin").read_bytes(), "turn")

    def run(rounds):
        x = np.arange(64, dtype=np.float32)
        arguments = np.array([x.ctypes.data, rounds], np.int64).tobytes()[:12]
        done = execute(Launch(kernel, (1, 1, 1), (64, 1, 1), 0, arguments), {x.ctypes.data: 256})
        assert x[:8].tolist() == [(i + rounds + 1) * 2**rounds - 1 for i in range(8)]
        assert x[8:].tolist() == list(range(8, 64))
        assert (done.loaded.requested.total(), done.stored.requested.total()) == (256, 32)
        return done

    three = run(3)
    five = run(5)
    more = five.opcodes() - three.opcodes()
    assert (more["BAR"], more["LDS"], more["STS"], more["LDG"]) == (8, 4, 4, 0)  # of two warps
    assert more.total() == (five.instructions - three.instructions).sum()
    assert not five.float64.any()
