"""Finds and loads the modules that the tools reach into."""

import importlib.util
import sys
from pathlib import Path
from types import ModuleType


def load_file(name: str, path: Path) -> ModuleType:
    """Runs one file as a module, without importing a package that it may lie in."""
    spec = importlib.util.spec_from_file_location(name, path)
    assert spec is not None
    assert spec.loader is not None
    module = importlib.util.module_from_spec(spec)
    spec.loader.exec_module(module)
    return module


def triton_modules() -> list[ModuleType]:
    """The modules of the Triton backend that are imported."""
    imported = list(sys.modules.items())
    return [module for name, module in imported if name.startswith("fastctc.kernels.")]


def kernel_modules() -> list[ModuleType]:
    """Those that launch a kernel, for the tools that replace their `launch`."""
    return [module for module in triton_modules() if hasattr(module, "launch")]
