"""The stored passes. Each is a small file of its own, so processes need no lock to share them.

A file is named by a digest of all that its pass holds for, and contains that digest. One that
cannot be read or written, or is damaged, only means that the check runs again.
"""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import sys
from pathlib import Path

import torch

from fastctc._sources import source_digest

# For each backend, the files that its kernels and their launchers come from.
_SOURCES = {"triton": "kernels/**/*.py", "cuda": "_cuda.*"}


def is_stored(device: int, backend: str, variant: str) -> bool:
    path = _path(device, backend, variant)
    try:
        return path.read_bytes() == path.name.encode()
    except OSError:
        return False


def store(device: int, backend: str, variant: str) -> None:
    path = _path(device, backend, variant)
    with contextlib.suppress(OSError):
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(path.name.encode())


def _path(device: int, backend: str, variant: str) -> Path:
    subject = (setup(device), backend, source_digest(_SOURCES[backend]), variant)
    return _folder() / "checked" / hashlib.sha256(repr(subject).encode()).hexdigest()


def _folder() -> Path:
    users_cache = os.environ.get("XDG_CACHE_HOME") or "~/.cache"
    folder = os.environ.get("FASTCTC_CACHE_DIR") or os.path.join(users_cache, "fastctc")
    return Path(os.path.expanduser(folder))


def setup(device: int) -> str:
    """The GPU, and the software that a kernel's results depend on."""
    major, minor = torch.cuda.get_device_capability(device)
    gpu = f"{torch.cuda.get_device_name(device)} ({major}.{minor})"
    triton = getattr(sys.modules.get("triton"), "__version__", "absent")
    return f"{gpu}, driver {_driver_version()}, torch {torch.__version__}, Triton {triton}"


@functools.cache
def _driver_version() -> str:
    """NVIDIA's library knows it. AMD's driver is a part of the operating system."""
    version = ctypes.create_string_buffer(80)
    with contextlib.suppress(OSError):
        library = ctypes.CDLL("libnvidia-ml.so.1")
        if library.nvmlInit_v2() == 0:
            library.nvmlSystemGetDriverVersion(version, len(version))
            library.nvmlShutdown()
    return version.value.decode() or platform.release()
