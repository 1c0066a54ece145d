"""Builds the native modules with CMake and Ninja. Neither links nor includes torch."""

import subprocess
import sys
from pathlib import Path

import pybind11
from setuptools import Extension, setup
from setuptools.command.build_ext import build_ext


class CMakeBuild(build_ext):
    def build_extension(self, ext: Extension) -> None:
        target = ext.name.rpartition(".")[2]
        tree = Path(self.build_temp).resolve() / target
        output = Path(self.get_ext_fullpath(ext.name)).resolve().parent
        # A cache left by an earlier build names tools in a build environment that is gone.
        (tree / "CMakeCache.txt").unlink(missing_ok=True)
        configure = [
            f"-S{Path(__file__).resolve().parent}",
            f"-B{tree}",
            "-GNinja",
            "-DCMAKE_BUILD_TYPE=Release",
            f"-DCMAKE_LIBRARY_OUTPUT_DIRECTORY={output}",
            f"-DPython_EXECUTABLE={sys.executable}",
            f"-Dpybind11_DIR={pybind11.get_cmake_dir()}",
        ]
        subprocess.run(["cmake", *configure], check=True)
        subprocess.run(["cmake", "--build", str(tree), "--target", target], check=True)


setup(ext_modules=[Extension("fastctc._cpu", sources=[])], cmdclass={"build_ext": CMakeBuild})
