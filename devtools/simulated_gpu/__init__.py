"""Two simulated `cuda` devices, which run the Python that only a GPU's tensors reach.

Their tensors are CPU tensors that say otherwise. This is not hardware, and says nothing of speed,
memory, streams, NCCL or cuBLAS. docs/testing.md has what it catches, and how to use it.

Importing this module changes nothing. A process starts on the devices when it is given
`environment()`, and so do the processes that it starts.
"""

import importlib.util
import os
import platform
import sys
from pathlib import Path

HERE = Path(__file__).resolve().parent
VARIABLE = "SIMULATED_GPU"
NAME = "simulated GPU"
# What a launch of a Triton kernel does. In the first two the C++ CPU kernels give the values.
TRITON_MODES = {
    "specialise": "Triton chooses the kernel's variant, and stops there",
    "compile": "Triton compiles the kernel, and loads and launches it on a stub driver",
    "interpret": "Triton's interpreter runs the kernel",
}


def is_active() -> bool:
    return VARIABLE in os.environ


def why_unavailable() -> str | None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64"):
        return "the simulated GPU needs x86-64 Linux"
    return None if importlib.util.find_spec("triton") else "the simulated GPU needs Triton"


def environment(triton: str = "specialise", current: int = 0) -> dict[str, str]:
    """The variables of a process whose current device starts as `cuda:{current}`."""
    paths = [str(HERE / "startup")]
    if inherited := os.environ.get("PYTHONPATH"):
        paths.append(inherited)
    return {
        VARIABLE: f"{triton},{current}",
        "PYTHONPATH": os.pathsep.join(paths),
        "TRITON_INTERPRET": "1" if triton == "interpret" else "0",
        "CUDA_VISIBLE_DEVICES": "",
        "GLOO_SOCKET_IFNAME": "lo",
        "OMP_NUM_THREADS": "1",
    }


def install() -> None:
    """For the rest of the process, whose variables must include `environment()`."""
    from devtools.interpreter import fixes as interpreter_fixes
    from devtools.simulated_gpu import compiler, kernels, rules, runtime, tensors
    from devtools.simulated_gpu.state import state

    state.triton, current = os.environ[VARIABLE].split(",")
    state.current = int(current)
    compiler.install()
    tensors.install()
    runtime.install()
    kernels.install()
    rules.install()
    if state.triton == "interpret":
        interpreter_fixes.install()
