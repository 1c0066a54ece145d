"""The `device` fixture's names for the C++ kernels' instruction sets that this machine runs."""

import pytest

from fastctc.backends import cpu

CPU_BUILDS = [f"cpu-{isa}" for isa in cpu.SUPPORTED]
on_each_cpu_build = pytest.mark.parametrize("device", CPU_BUILDS, indirect=True)
