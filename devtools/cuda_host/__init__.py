"""Builds the CUDA backend's sources for the CPU, with the headers here in place of CUDA's."""

import contextlib
import ctypes
import functools
import hashlib
import os
import platform
import shutil
import subprocess
import sys
import sysconfig
from collections.abc import Callable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from types import ModuleType

import pytest
from filelock import FileLock

from devtools.modules import load_file
from fastctc.backends import cpu

HERE = Path(__file__).parent
CSRC = HERE.parents[1] / "csrc"
KERNELS = sorted(CSRC.glob("cuda/*/*.cu"))
SANITIZERS = ["-fsanitize=address,undefined", "-fno-sanitize-recover=all", "-g1"]

# The CUDA runtime's error codes.
OUT_OF_MEMORY = 2
NO_KERNEL_IMAGE = 209
CAPTURE_UNSUPPORTED = 900


@functools.cache
def _require_toolchain() -> None:
    if (sys.platform, platform.machine()) != ("linux", "x86_64") or not shutil.which("g++"):
        pytest.skip("the host run needs g++ on x86-64 Linux")
    if int(subprocess.check_output(["g++", "-dumpversion"]).split(b".")[0]) < 12:
        pytest.skip("the host run needs g++ 12 or later, for _Float16")


def unique_name(source: Path) -> str:
    """For what is built from it. Two families may have files of the same name."""
    return f"{source.parent.name}-{source.name}"


def _build(
    name: str, sources: Sequence[Path], flags: Sequence[str], link_flags: Sequence[str] = ()
) -> Path:
    """Compiles into build/, once for each state of the sources."""
    _require_toolchain()
    digest = hashlib.sha256(repr((name, flags, sys.version)).encode())
    for path in sorted([*CSRC.rglob("*.*"), *HERE.glob("*.h"), *HERE.glob("*.c*")]):
        digest.update(path.read_bytes())
    folder = CSRC.parent / "build" / "cuda_host" / digest.hexdigest()[:16]
    folder.mkdir(parents=True, exist_ok=True)
    compiler = ["g++", "-std=c++17", "-O2", "-fPIC", "-fvisibility=hidden", "-fcf-protection=none"]
    compiler += ["-fno-strict-aliasing", f"-I{HERE}", f"-I{CSRC}", *flags]

    def compile_one(source: Path) -> Path:
        output = folder / f"{unique_name(source)}.o"
        subprocess.run([*compiler, "-x", "c++", "-c", source, "-o", output], check=True)
        return output

    with FileLock(folder / "lock"), ThreadPoolExecutor(os.cpu_count()) as pool:
        if not (folder / name).exists():
            objects = pool.map(compile_one, [*sources, HERE / "scheduler.cpp"])
            subprocess.run([*compiler, *link_flags, *objects, "-o", folder / "new"], check=True)
            (folder / "new").rename(folder / name)
    return folder / name


def module_path(sanitize: bool) -> Path:
    import pybind11

    flags = [f"-isystem{path}" for path in (pybind11.get_include(), sysconfig.get_path("include"))]
    sources = [CSRC / "bindings" / "cuda_module.cpp", *KERNELS]
    if sanitize:
        flags += SANITIZERS
    elif "avx2" in cpu.SUPPORTED:  # nvcc fuses products and sums, so one of the two builds does
        flags += ["-mfma", "-ffp-contract=fast"]
    return _build("_cuda.so", sources, flags, ["-shared"])


@functools.cache
def module() -> ModuleType:
    """What `fastctc._cuda` is, for CPU tensors. Under AddressSanitizer, it is built for that."""
    path = module_path(sanitize="libasan" in os.environ.get("LD_PRELOAD", ""))
    return load_file("cuda_host._cuda", path)


def module_file() -> Path:
    file = module().__file__
    assert file is not None
    return Path(file)


def caller() -> Callable[..., None]:
    """A replacement for `Cuda.call`, which runs the kernel on CPU tensors."""
    host = module()

    def call(backend: object, kernel: str, like: object, arguments: object) -> None:
        device = 0
        stream = 0
        getattr(host, kernel)(device, stream, arguments)

    return call


def _variable(name: str) -> ctypes.c_int64:
    return ctypes.c_int64.in_dll(ctypes.CDLL(str(module_file())), f"cuda_host_{name}")


def unload_kernels() -> None:
    _variable("unload").value = 1


@contextlib.contextmanager
def refusing_to_load(error: int) -> Iterator[None]:
    """In the block, a kernel that is not loaded yet gives this error."""
    _variable("load_error").value = error
    try:
        yield
    finally:
        _variable("load_error").value = 0


@contextlib.contextmanager
def ignoring_launches() -> Iterator[None]:
    """In the block, a launch is only checked against the limits."""
    ignore = ctypes.CFUNCTYPE(None)(lambda: None)
    _variable("taker").value = ctypes.cast(ignore, ctypes.c_void_p).value or 0
    try:
        yield
    finally:
        _variable("taker").value = 0


@contextlib.contextmanager
def with_shared_memory(size: int) -> Iterator[None]:
    """In the block, the device says that a block can have this many bytes."""
    limit = _variable("block_shared")
    before = limit.value
    limit.value = size
    try:
        yield
    finally:
        limit.value = before


def faults_program(sanitize: bool) -> Path:
    return _build("faults", [HERE / "faults.cu"], SANITIZERS if sanitize else [])


def sanitizer_variables() -> dict[str, str]:
    """For a Python process that loads the sanitized module, and has torch's memory checked."""
    _require_toolchain()
    libraries = [
        subprocess.check_output(["g++", f"-print-file-name={name}"], text=True).strip()
        for name in ("libasan.so", "libstdc++.so")  # the first must find the second's __cxa_throw
    ]
    options = "detect_leaks=0:detect_stack_use_after_return=0:allocator_may_return_null=1"
    return {"LD_PRELOAD": " ".join(libraries), "ASAN_OPTIONS": options}
