"""Builds driver.c, and puts it in the place of NVIDIA's driver."""

import ctypes
import functools
import hashlib
import os
import subprocess

from filelock import FileLock

from devtools.simulated_gpu import HERE

OUT_OF_MEMORY, NO_BINARY, ILLEGAL_ADDRESS = 2, 209, 700
_SONAME = "libcuda.so.1"


class Stub(ctypes.Structure):
    _fields_ = (
        *((name, ctypes.c_int64) for name in ("loads", "launches", "load_error", "launch_error")),
        ("kernel", ctypes.c_int64),
        *((name, ctypes.c_int64 * 3) for name in ("grid", "block")),
        *((name, ctypes.c_int64) for name in ("shared_bytes", "stream", "attributes", "size")),
        ("arguments", ctypes.c_ubyte * 1024),
    )

    def last_launch(self):
        numbers = ("kernel", "shared_bytes", "stream", "attributes")
        return {name: getattr(self, name) for name in numbers} | dict(
            grid=self.grid[:], block=self.block[:], arguments=bytes(self.arguments)[: self.size]
        )


@functools.cache
def stub():
    source = HERE / "driver.c"
    digest = hashlib.sha256(source.read_bytes()).hexdigest()[:16]
    folder = HERE.parents[1] / "build" / "simulated_gpu" / digest
    folder.mkdir(parents=True, exist_ok=True)
    with FileLock(folder / "lock"):
        if not (folder / _SONAME).exists():
            command = ["gcc", "-shared", "-fPIC", f"-Wl,-soname,{_SONAME}", source, "-o", _SONAME]
            subprocess.run(command, cwd=folder, check=True)
    os.environ["TRITON_LIBCUDA_PATH"] = str(folder)
    # Once it is loaded, it is what any other library gets by that name.
    return Stub.in_dll(ctypes.CDLL(str(folder / _SONAME)), "stub")
