"""The backends by name, and why one cannot run on a device. Each is imported only when needed."""

import functools
import importlib
import os
from pathlib import Path

import torch

from fastctc.backends.base import Backend

NAMES = ("cpu", "triton", "cuda", "reference")
# The better one first. CUDA C++ comes after Triton until it has passed the tests on a GPU.
GPU_NAMES = ("triton", "cuda")


def check_name(source: str, name: str) -> None:
    """`source` is the argument or the variable that gave the name."""
    if name not in NAMES:
        raise ValueError(f"{source} must be one of {', '.join(NAMES)}, not {name!r}")


@functools.cache
def load(name: str) -> Backend:
    backend: Backend = importlib.import_module(f"fastctc.backends.{name}").backend
    return backend


@functools.cache
def why_unavailable(name: str, device: torch.device) -> str | None:
    if name == "reference":
        return None
    if name == "cpu":
        return _why_no_cpu(device)
    if name == "cuda":
        from fastctc.backends import cuda

        return cuda.why_unavailable(device)
    return _why_no_triton(device)


def _why_no_cpu(device: torch.device) -> str | None:
    if device.type != "cpu":
        return "it takes CPU tensors"
    try:
        importlib.import_module("fastctc._cpu")
    except ModuleNotFoundError:
        return (
            f"there is no compiled module in {Path(__file__).parents[1]}. If that is a clone, it "
            "may be hiding the installed package: start Python in another folder, or run "
            "`pip install -e .` in the clone"
        )
    except ImportError as error:
        return f"the compiled module does not load ({error}); install fastctc again"
    return None


def _why_no_triton(device: torch.device) -> str | None:
    if device.type not in ("cpu", "cuda"):
        return "it takes GPU tensors (CUDA or ROCm)"
    if device.type == "cuda" and not torch.cuda.is_available():
        return "torch finds no GPU"
    if device.type == "cpu" and os.environ.get("TRITON_INTERPRET", "0") in ("", "0"):
        return "it takes GPU tensors, or CPU tensors under TRITON_INTERPRET=1"
    try:
        from fastctc.backends import triton
    except Exception as error:  # a broken Triton can raise anything
        return f"Triton does not load ({type(error).__name__}: {error})"
    return triton.why_unavailable(device)
