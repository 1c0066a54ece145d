"""The hardware and the versions that figures were measured on."""

import importlib.metadata
import os
import platform
import re
import subprocess
from pathlib import Path

import torch

import fastctc

_PACKAGES = [
    "triton",
    "liger-kernel",
    "cut-cross-entropy",
    "causal-conv1d",
    "transformers",
    "trl",
    "espnet",
    "optax",
    "jax",
]


def _output(*command: str) -> str | None:
    try:
        done = subprocess.run(command, capture_output=True, text=True, cwd=Path(__file__).parent)
    except OSError:
        return None
    return done.stdout.strip().partition("\n")[0] if done.returncode == 0 else None


def commit() -> str | None:
    return _output("git", "rev-parse", "--short", "HEAD")


def _processor() -> str:
    info = Path("/proc/cpuinfo")
    name = info.exists() and re.search(r"model name\s*: (.*)", info.read_text())
    return name[1] if name else platform.processor() or platform.machine()


def describe(device: torch.device) -> dict[str, str | int]:
    backend = fastctc.available_backends(device)[0]
    if backend == "cpu":
        from fastctc.backends import cpu

        backend += f" ({cpu.kernels().name})"
    memory = os.sysconf("SC_PAGE_SIZE") * os.sysconf("SC_PHYS_PAGES")
    facts: dict[str, str | int | None] = {
        "device": _processor(),
        "threads": torch.get_num_threads(),
    }
    if device.type == "cuda":
        memory = torch.cuda.get_device_properties(device).total_memory
        facts = facts | {"device": torch.cuda.get_device_name(device), "host": facts["device"]}
        facts["driver"] = _output(
            "nvidia-smi", "--query-gpu=driver_version", "--format=csv,noheader"
        )
        facts |= {"CUDA": torch.version.cuda, "cuDNN": torch.backends.cudnn.version()}
    facts |= {"memory": f"{memory / 2**30:.0f} GiB", "system": platform.system()}
    facts |= {"automatic backend": backend, "fastctc": fastctc.__version__}
    facts |= {"Python": platform.python_version(), "torch": str(torch.__version__)}
    facts["c++"] = _output("c++", "--version")
    for name in _PACKAGES:
        facts[name] = next((d.version for d in importlib.metadata.distributions(name=name)), None)
    return {name: value for name, value in facts.items() if value is not None}
