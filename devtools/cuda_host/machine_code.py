"""Takes the CUDA backend's launches from its host build, and finds nvcc's code for them."""

import contextlib
import ctypes
import functools
import shutil
import subprocess
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import TypeAlias

import pytest
from filelock import FileLock

from devtools import cuda_host
from devtools.machine_code.code import Kernel, kernel_names, read_kernel

_TAKER = "cuda_host_taker"
_Size = ctypes.POINTER(ctypes.c_uint * 3)
_SizePointer: TypeAlias = "ctypes._Pointer[ctypes.Array[ctypes.c_uint]]"
_Taker = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, _Size, _Size, ctypes.c_size_t, ctypes.c_void_p, ctypes.c_size_t
)


@functools.cache
def _symbols(path: Path) -> list[tuple[int, str]]:
    """Offsets and names. These are demangled, as the two compilers mangle differently."""
    listing = subprocess.check_output(["nm", "-C", "--defined-only", path], text=True)
    fields = (line.split(" ", 2) for line in listing.splitlines())
    return [(int(offset, 16), name) for offset, _, name in fields]


@functools.cache
def kernel_named(name: str) -> Kernel:
    """The cubin is kept in the host build's folder, which is new when the sources change."""
    if not shutil.which("nvcc"):
        pytest.skip("there is no nvcc")
    folder = cuda_host.module_file().parent

    def defines_it(source: Path) -> bool:
        symbols = _symbols(folder / f"{cuda_host.unique_name(source)}.o")
        return any(name == symbol for _, symbol in symbols)

    (source,) = filter(defines_it, cuda_host.KERNELS)
    output = folder / f"{cuda_host.unique_name(source)}.cubin"
    with FileLock(f"{output}.lock"):
        if not output.exists():
            flags = ["-std=c++17", "-O3", f"-I{cuda_host.CSRC}", "-arch=sm_90", "-cubin"]
            subprocess.run(["nvcc", *flags, source, "-o", f"{output}.new"], check=True)
            Path(f"{output}.new").rename(output)
    cubin = output.read_bytes()
    mangled = kernel_names(cubin)
    plain = subprocess.check_output(["c++filt", *mangled], text=True).splitlines()
    return read_kernel(cubin, mangled[plain.index(name)])


@contextlib.contextmanager
def taking_launches(take: Callable[..., None]) -> Iterator[None]:
    """`take` gets a kernel's name, its grid, block and shared bytes, and its arguments."""
    path = cuda_host.module_file()
    taker = ctypes.c_void_p.in_dll(ctypes.CDLL(str(path)), _TAKER)
    errors: list[BaseException] = []
    base = ctypes.addressof(taker) - next(at for at, name in _symbols(path) if name == _TAKER)
    names = {base + at: name for at, name in _symbols(path)}

    @_Taker
    def callback(
        kernel: int, grid: _SizePointer, block: _SizePointer, shared: int, params: int, size: int
    ) -> None:
        if errors:
            return
        try:
            arguments = ctypes.string_at(params, size)
            take(names[kernel], tuple(grid.contents), tuple(block.contents), shared, arguments)
        except BaseException as error:  # ctypes would only print it
            errors.append(error)

    taker.value = ctypes.cast(callback, ctypes.c_void_p).value
    try:
        yield
    finally:
        taker.value = None
        if errors:
            raise errors[0]
