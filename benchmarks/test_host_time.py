"""What a call on a GPU costs the host. stub_host.py has the method: no GPU takes part."""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest

from benchmarks.record import Record, Target
from benchmarks.workloads import Row, cpu, on_rows
from devtools import simulated_gpu

OPS = ["ctc_loss", "conv_gate", "depthwise_conv1d"]


def medians(op: str, seconds: float) -> tuple[float, float, int]:
    """Our seconds, eager's, and our launches."""
    paths = str(Path(__file__).parents[1])
    env = os.environ | dict(PYTHONPATH=paths, TRITON_INTERPRET="0", CUDA_VISIBLE_DEVICES="")
    command = [sys.executable, "-m", "benchmarks.stub_host", op, str(seconds)]
    found = json.loads(subprocess.check_output(command, env=env))
    assert found["launches"] >= 2, "Triton's kernels were not launched"
    ours, eager = map(statistics.median, found["times"].values())
    return ours, eager, found["launches"]


@pytest.mark.parametrize("op", OPS)
@on_rows(cpu("host-time"))
def test_host_time(report: Record, row: Row, op: str) -> None:
    if reason := simulated_gpu.why_unavailable():
        pytest.skip(reason)
    report.title = f"host time of {op}, on a stub driver"
    ours, eager, launches = medians(op, 0 if row.tiny else 3)
    report.judge(Target("host time / eager's", ours / eager, 1.6, 1, at_most=True))
    report(f"{1e6 * ours:.0f} µs for {launches} launches; eager {1e6 * eager:.0f} µs")
