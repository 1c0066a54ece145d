"""The CUDA sources as nvcc compiles them, and the real module as far as it goes without a GPU."""

import contextlib
import importlib
import re
import shutil
import subprocess
from types import SimpleNamespace

import pytest
import torch

import fastctc
from devtools.cuda_host import CSRC, KERNELS
from fastctc import _cpu
from fastctc.backends import availability, cuda

ROW_KERNELS = r"\d(stats|gradient|token_loss|token_gradient|ctc_chunk)_kernel"
CONV_KERNELS = r"\d((conv|short|gated)_(for|back)ward|norm_stats|frame_sums)_kernel"


@pytest.mark.release
@pytest.mark.skipif(not shutil.which("nvcc"), reason="needs nvcc")
@pytest.mark.parametrize("arch", ["sm_80", "sm_90"])
def test_no_spills_no_atomics_and_wide_accesses(tmp_path, arch):
    flags = ["-std=c++17", "-O3", f"-I{CSRC}", f"-arch={arch}", "-Xptxas", "-v"]
    log = ptx = ""
    for family in {source.parent for source in KERNELS}:  # two families may share a file's name
        folder = tmp_path / family.name
        folder.mkdir()
        sources = family.glob("*.cu")
        command = ["nvcc", *flags, "--Werror=all-warnings", "-cubin", "--keep", *sources]
        done = subprocess.run(command, cwd=folder, capture_output=True, text=True, check=True)
        log += done.stderr
        ptx += "".join(path.read_text() for path in folder.glob("*.ptx"))
    kernels = dict(re.findall(r"\.entry (\w+)(.*?)\n}", ptx, re.DOTALL))

    usage = re.findall(r"(\d+) bytes stack frame, (\d+) bytes spill stores, (\d+) bytes spill", log)
    assert len(usage) >= len(kernels) > 0
    assert set(usage) == {("0", "0", "0")}
    assert not re.search(r"\b(atom|red)\.", ptx)
    rows = {name: code for name, code in kernels.items() if re.search(ROW_KERNELS, name)}
    # Three dtypes and a warp or a block to a row, for four kernels of CTC and six over tokens.
    assert len(rows) == 3 * 2 * (4 + 6)
    for name, code in rows.items():
        assert re.search(r"ld\.global\S*\.v4\.[ubf]32", code), name
        only_reads = re.search("stats_k|token_loss_k", name)
        assert only_reads or re.search(r"st\.global\S*\.v4\.[ubf]32", code), name
    convs = {name: code for name, code in kernels.items() if re.search(CONV_KERNELS, name)}
    # The tilings or variants of each kernel, for elements of 32 and of 16 bits.
    assert len(convs) == (2 + 3 + 1 + 3 + 4 * 2) * 2
    for name, code in convs.items():
        assert re.search(r"ld\.global\S*\.v4\.[ubf]32", code), name
        only_sums = re.search("stats_k|frame_sums_k", name)  # two numbers for a frame
        assert only_sums or re.search(r"st\.global\S*\.v4\.[ubf]32", code), name


@pytest.mark.skipif(bool(_cpu.why_no_cuda), reason=_cpu.why_no_cuda)
def test_the_real_module_turns_errors_into_exceptions():
    with pytest.raises(RuntimeError, match="CUDA error in fastctc's choice of device: "):
        importlib.import_module("fastctc._cuda").probe(1000)


@pytest.fixture
def a_gpu(monkeypatch):
    """Pretends that torch has a GPU and that the module was built."""
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "current_device", lambda: 0)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(torch.version, "hip", None)
    monkeypatch.setattr(_cpu, "why_no_cuda", "")
    monkeypatch.setattr(cuda, "_module", lambda: SimpleNamespace(probe=lambda device: None))
    monkeypatch.setattr(availability, "_why_no_triton", lambda device: None)


def test_cuda_comes_after_triton(a_gpu, fresh_choice):
    assert fastctc.available_backends("cuda") == ["triton", "cuda", "reference"]


def test_cuda_takes_over_without_triton(a_gpu, fresh_choice, monkeypatch):
    monkeypatch.setattr(availability, "_why_no_triton", lambda device: "not installed")
    with pytest.warns(RuntimeWarning, match=r"to its cuda backend \(triton: not installed\)"):
        assert fastctc.available_backends("cuda") == ["cuda", "reference"]


def test_an_old_driver_or_a_missing_compiler_is_the_reason(a_gpu, fresh_choice, monkeypatch):
    def probe(device):
        raise RuntimeError("CUDA driver version is insufficient")

    monkeypatch.setattr(cuda, "_module", lambda: SimpleNamespace(probe=probe))
    assert fastctc.available_backends("cuda") == ["triton", "reference"]
    assert "driver version is insufficient" in cuda.why_unavailable(torch.device("cuda"))
    monkeypatch.setattr(_cpu, "why_no_cuda", "nvcc was not found")
    assert cuda.why_unavailable(torch.device("cuda")) == "it was not built: nvcc was not found"
