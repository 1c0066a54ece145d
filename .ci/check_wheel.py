"""Checks the fastctc wheel that is installed beside this Python, with no compiler on the path."""

import argparse
import os
import shutil
import subprocess
import sys
import sysconfig
import tempfile

COMPILERS = ("cc", "c++", "gcc", "g++", "clang", "clang++", "nvcc")
# With a second OpenMP runtime the results would still be right, but two pools of spinning threads
# would compete for the cores.
ONE_OPENMP = r"""
import ctypes, pathlib, re
import fastctc._cpu

torch.set_num_threads(3)
logits = torch.randn(512, 4096, requires_grad=True)
fastctc.cross_entropy(logits.tanh(), torch.randint(4096, (512,))).backward()

maps = pathlib.Path("/proc/self/maps").read_text()
loaded = set(re.findall(r"(?m)/.*/lib[gi]?omp[^/\n]*$", maps))
torchs = pathlib.Path(torch.__file__).resolve().parent / "lib" / "libgomp.so.1"
assert loaded == {str(torchs)}, f"torch's should be the only OpenMP runtime: {sorted(loaded)}"
module = ctypes.CDLL(fastctc._cpu.__file__)  # which finds the symbols of its libraries too
assert hasattr(module, "omp_get_max_threads"), "the module was built without OpenMP"
assert module.omp_get_max_threads() == 3, "the module does not follow torch.set_num_threads"
print("the only OpenMP runtime is", *loaded)
"""
# setup.py carries on when nvcc fails. The module loads without a driver.
HAS_CUDA = """
import fastctc._cpu
assert not fastctc._cpu.why_no_cuda, fastctc._cpu.why_no_cuda
import fastctc._cuda
print("it loads")
"""


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cuda", action="store_true", help="it must have the CUDA C++ backend")
    args = parser.parse_args()
    scripts = sysconfig.get_path("scripts")
    if found := [name for name in COMPILERS if shutil.which(name, path=scripts)]:
        parser.error(f"{scripts} has {found[0]}: use a virtual environment")

    checks = {
        f"import {names}": [sys.executable, "-c", f"import {names}{ONE_OPENMP}"]
        for names in ("fastctc, torch", "torch, fastctc")
    }
    if args.cuda:
        checks["the CUDA C++ backend"] = [sys.executable, "-c", HAS_CUDA]
    checks["fastctc check"] = ["fastctc", "check"]
    # Nothing else is inherited, so no variable can name a compiler or a clone.
    variables = {
        "PATH": scripts,
        "LD_LIBRARY_PATH": os.environ.get("LD_LIBRARY_PATH", ""),  # some Pythons need it to start
        "FASTCTC_BACKEND": "cpu",  # or the reference could pass in its place
        "CUDA_VISIBLE_DEVICES": "",
        "PYTHONWARNINGS": "ignore:Failed to initialize NumPy",
    }
    with tempfile.TemporaryDirectory() as folder:
        for name, command in checks.items():
            print(f"{name}: ", end="", flush=True)
            if subprocess.run(command, cwd=folder, env=variables).returncode:
                sys.exit(f"The wheel failed at: {name}")


if __name__ == "__main__":
    main()
