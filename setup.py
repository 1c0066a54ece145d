"""Builds the native modules with CMake and Ninja. Neither links nor includes torch."""

import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext

ROOT = Path(__file__).resolve().parent
CPU = Extension("fastctc._cpu", sources=[])
CUDA = Extension("fastctc._cuda", sources=[], optional=True)


def find_nvcc() -> str | None:
    home = os.environ.get("CUDA_HOME")
    in_home = home and shutil.which("nvcc", path=str(Path(home, "bin")))
    return os.environ.get("CUDACXX") or in_home or shutil.which("nvcc")


def output_of(*command: str) -> str:
    try:
        return subprocess.run(command, capture_output=True, text=True, timeout=30).stdout
    except (OSError, subprocess.TimeoutExpired):
        return ""


def cuda_architectures(nvcc: str, chosen: str) -> str:
    """In CMake's form, where a bare number means machine code and PTX."""
    if chosen:
        names = re.split(r"[;, ]+", re.sub(r"\.|\+PTX|sm_", "", chosen))
        if not all(re.fullmatch(r"\d{2,3}[af]?", name) for name in names):
            raise SystemExit(f"FASTCTC_CUDA_ARCHS must be like '80;90' or 'none', not {chosen!r}")
        return ";".join(names)
    gpus = output_of("nvidia-smi", "--query-gpu=compute_cap", "--format=csv,noheader")
    known = re.findall(r"compute_(\d+)", output_of(nvcc, "--list-gpu-arch"))
    local = set(gpus.replace(".", "").split())
    return ";".join(name for name in known if name in local) or "80-real;90"


class CMakeBuild(build_ext):
    def build_extensions(self) -> None:
        why_no_cuda = self.try_cuda()
        if why_no_cuda:
            self.warn(f"fastctc is built without its CUDA C++ backend: {why_no_cuda}")
        reason = re.sub(r"[^\w .,:/'()=+-]", " ", why_no_cuda)
        self.cmake(CPU, WHY_NO_CUDA=reason, TEST_BUILDS="ON" if self.editable_mode else "OFF")

    def try_cuda(self) -> str:
        """Builds the CUDA module, or returns why not. Triton serves GPUs without it."""
        Path(self.get_ext_fullpath(CUDA.name)).unlink(missing_ok=True)
        nvcc, chosen = find_nvcc(), os.environ.get("FASTCTC_CUDA_ARCHS", "").strip()
        if chosen == "none":
            return "FASTCTC_CUDA_ARCHS was 'none'"
        if nvcc is None:
            return "nvcc was not found at install time"
        architectures = cuda_architectures(nvcc, chosen)
        try:
            self.cmake(CUDA, CMAKE_CUDA_COMPILER=nvcc, CMAKE_CUDA_ARCHITECTURES=architectures)
        except subprocess.CalledProcessError as failure:
            first = re.search(r"(?m)^.*(fatal|error:).*$", failure.output)
            detail = f" ({first[0].strip()[-200:]})" if first else ""
            return f"{nvcc} could not compile it{detail}. 'pip install -v' shows the whole log"
        return ""

    def cmake(self, ext: Extension, **variables: object) -> None:
        target = ext.name.rpartition(".")[2]
        # pip builds each time in another folder. With the tree at a fixed place beside the
        # sources, and their paths made relative, ccache still knows what it has compiled.
        tree = ROOT / "build" / "cmake" / target
        os.environ.setdefault("CCACHE_BASEDIR", str(ROOT))
        # What an earlier build left names tools in a build environment that is gone.
        shutil.rmtree(tree, ignore_errors=True)
        variables |= {
            "MODULE": target,
            "CMAKE_BUILD_TYPE": "Release",
            "CMAKE_LIBRARY_OUTPUT_DIRECTORY": Path(self.get_ext_fullpath(ext.name))
            .resolve()
            .parent,
            "Python_EXECUTABLE": sys.executable,
            "pybind11_DIR": pybind11.get_cmake_dir(),
        }
        configure = [f"-S{ROOT}", f"-B{tree}", "-GNinja"]
        configure += [f"-D{name}={value}" for name, value in variables.items()]
        for arguments in (configure, ["--build", str(tree)]):
            done = subprocess.run(
                ["cmake", *arguments], stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
            )
            print(done.stdout, flush=True)
            done.check_returncode()


setup(ext_modules=[CPU, CUDA], cmdclass={"build_ext": CMakeBuild})
