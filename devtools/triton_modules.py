"""Finds the modules of the Triton backend, for tools that replace their `launch`."""

import sys


def kernel_modules():
    """Those of the Triton backend that are imported and launch a kernel."""
    modules = (m for name, m in list(sys.modules.items()) if name.startswith("fastctc.kernels."))
    return [module for module in modules if hasattr(module, "launch")]
