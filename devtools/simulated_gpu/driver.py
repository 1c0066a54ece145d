"""Builds driver.c, and puts it in the place of NVIDIA's driver."""

import ctypes
import functools
import hashlib
import os
import subprocess

from filelock import FileLock

from devtools.simulated_gpu import HERE
from devtools.simulated_gpu.state import TritonLaunch

# The driver's error codes.
OUT_OF_MEMORY = 2
NO_BINARY = 209
ILLEGAL_ADDRESS = 700

_SONAME = "libcuda.so.1"


class Stub(ctypes.Structure):
    """The variable `stub` of driver.c."""

    _fields_ = (
        ("loads", ctypes.c_int64),
        ("launches", ctypes.c_int64),
        ("load_error", ctypes.c_int64),
        ("launch_error", ctypes.c_int64),
        ("kernel", ctypes.c_int64),
        ("grid", ctypes.c_int64 * 3),
        ("block", ctypes.c_int64 * 3),
        ("shared_bytes", ctypes.c_int64),
        ("stream", ctypes.c_int64),
        ("attributes", ctypes.c_int64),
        ("size", ctypes.c_int64),
        ("arguments", ctypes.c_ubyte * 1024),
    )

    def last_launch(self) -> TritonLaunch:
        return TritonLaunch(
            kernel=self.kernel,
            grid=list(self.grid),
            block=list(self.block),
            shared_bytes=self.shared_bytes,
            stream=self.stream,
            attributes=self.attributes,
            arguments=bytes(self.arguments)[: self.size],
        )


@functools.cache
def stub() -> Stub:
    source = HERE / "driver.c"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    folder = HERE.parents[1] / "build" / "simulated_gpu" / digest
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / _SONAME).exists():
            command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{_SONAME}"]
            subprocess.run([*command, source, "-o", _SONAME], cwd=folder, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    # Once it is loaded, it is what any other library gets by that name.
    return Stub.in_dll(ctypes.CDLL(str(folder / _SONAME)), "stub")
