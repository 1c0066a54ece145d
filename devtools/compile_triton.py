"""Compiles what the Triton launchers launch, for a GPU that need not be there.

    python -m devtools.compile_triton cuda:90 [case ...]

prints a JSON record of each launch. Nothing runs: the tensors are on the CPU, and Triton
specialises on them exactly as it would in a launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace
from unittest import mock

import torch
import triton
from triton.backends.compiler import GPUTarget
from triton.compiler import CompiledKernel

import fastctc
from devtools.cases.launches import CONV_CASES, CTC_CASES, HEAD_CASES, TRANSDUCER_CASES
from devtools.modules import kernel_modules
from fastctc.backends import availability
from fastctc.kernels.common.launch import Setting, options_for

CASES = CTC_CASES | HEAD_CASES | TRANSDUCER_CASES | CONV_CASES
# A convolution takes seconds to compile, so by default only sm_90 gets more than these.
EVERYWHERE = ["conv-gate", "glu", "causal", "causal-packed", "along-time", "subsample"]


def _number(pattern: str, text: str) -> int:
    found = re.search(pattern, text)
    assert found, pattern
    return int(found[1])


def describe(kernel: CompiledKernel) -> dict[str, int | bool]:
    """What the machine code says of a kernel."""
    if "ptx" not in kernel.asm:
        code = kernel.asm["amdgcn"]
        return {"spilled": _number(r"vgpr_spill_count:\s*(\d+)", code), "atomics": "atomic" in code}
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "registers": _number(r"REG:(\d+)", usage),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", ptx)),
        "wide_stores": bool(re.search(r"st\.global\S*\.v4\.b32", ptx)),
    }


def pretend_to_have(gpu: GPUTarget) -> None:
    """For the rest of the process, Triton compiles for this GPU, and fastctc finds it usable."""
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    triton.runtime.driver.set_active(driver)
    torch.version.hip = "7.0" if gpu.backend == "hip" else None
    mock.patch.object(availability, "why_unavailable", return_value=None).start()


def compile_case(case: str, gpu: GPUTarget) -> list[dict[str, object]]:
    """A record of each launch that the case makes."""
    records: list[dict[str, object]] = []

    def compile_only(
        kernel: triton.JITFunction, grid: tuple[int, ...], *args: object, **settings: Setting
    ) -> None:
        options = options_for(settings, rocm=gpu.backend == "hip")
        compiled = kernel.warmup(*args, grid=grid, **options)
        record = {
            "case": case,
            "kernel": compiled.name,
            "threads": compiled.metadata.num_warps * gpu.warp_size,
            "shared": compiled.metadata.shared,
            "hash": compiled.hash,
        }
        records.append(record | describe(compiled))

    for module in kernel_modules():
        vars(module)["launch"] = compile_only
    with fastctc.use_backend("triton"):
        CASES[case]()
    return records


def main(target: str, *cases: str) -> None:
    vendor, arch = target.split(":")
    gpu = GPUTarget("cuda", int(arch), 32) if vendor == "cuda" else GPUTarget("hip", arch, 64)
    pretend_to_have(gpu)
    if not cases:
        convolutions = CONV_CASES if arch == "90" else EVERYWHERE
        cases = (*CTC_CASES, *HEAD_CASES, *TRANSDUCER_CASES, *convolutions)
    print(json.dumps([record for case in cases for record in compile_case(case, gpu)]))


if __name__ == "__main__":
    main(*sys.argv[1:])
