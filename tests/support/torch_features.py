"""Marks for the tests of features that only some releases of torch have."""

import pytest
import torch

needs_jit_trace = pytest.mark.skipif(
    not hasattr(torch.jit, "trace"), reason="this torch has no torch.jit.trace"
)
needs_jit_script = pytest.mark.skipif(
    not hasattr(torch.jit, "script"), reason="this torch has no torch.jit.script"
)
