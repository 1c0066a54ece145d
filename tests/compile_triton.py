"""Compiles what the Triton launchers launch, for a GPU that need not be there.

    python tests/compile_triton.py cuda:90 [case ...]

prints a JSON record of each launch. Nothing runs: the tensors are on the CPU, and Triton
specialises on them exactly as it would in a launch.
"""

import json
import re
import subprocess
import sys
import tempfile
from types import SimpleNamespace

import torch
import triton
from triton.backends.compiler import GPUTarget

from fastctc.backends import triton as backend
from fastctc.backends.interface import CtcProblem, RowGradient, empty_ctc_results, empty_gradient
from fastctc.kernels import ctc_labels, ctc_lattice, ctc_reduce, rows

F32, BF16, F16 = torch.float32, torch.bfloat16, torch.float16
# B, T, V, L, and how the call differs from a padded float32 "mean" from logits
CASES = {
    "char": (2, 300, 32, 200, {}),
    "owsm": (2, 9, 50_002, 5, {"dtype": BF16, "padded": False, "weighted": True}),
    "ones": (1, 1, 1, 1, {"dtype": F16, "reduction": "none", "from_logits": False}),
    "tiled": (2, 5_001, 5, 5_000, {"dense": False, "from_logits": False, "reduction": "sum"}),
    "widest": (2, 1_600, 500, 1_500, {"dtype": F16, "normalized": True}),
    "strided": (3, 40, 77, 9, {"strides": (1 << 31, 1, 40), "grad": False}),
}


def call(
    batch,
    time,
    width,
    size,
    *,
    dtype=F32,
    padded=True,
    weighted=False,
    normalized=False,
    reduction="mean",
    from_logits=True,
    dense=True,
    grad=True,
    strides=None,
):
    x = torch.empty(time, batch, width, dtype=dtype).transpose(0, 1)
    if strides:
        x = torch.empty_strided(x.shape, strides, dtype=dtype)
    targets = torch.empty((batch, size) if padded else (batch * size,), dtype=torch.int64)
    lengths = torch.empty(batch, dtype=torch.int64)
    weight = torch.empty(batch) if weighted else None
    normalizer = torch.empty(()) if normalized else None
    options = (0, size, reduction, weighted, from_logits, grad)
    problem = CtcProblem(x, targets, lengths, lengths, weight, normalizer, *options)
    loss, scale, frames, stats, columns, posterior = results = empty_ctc_results(problem)
    backend.ctc_forward(problem, results)
    stats = stats if from_logits else None
    saved = (frames, scale, loss, columns, posterior)
    backend.row_gradient(RowGradient(x, empty_gradient(x), stats, *saved, dense))


def describe(kernel):
    if "ptx" not in kernel.asm:
        code = kernel.asm["amdgcn"]
        return {
            "spilled": int(re.search(r"vgpr_spill_count:\s*(\d+)", code)[1]),
            "atomics": "atomic" in code,
        }
    with tempfile.NamedTemporaryFile(suffix=".cubin") as cubin:
        cubin.write(kernel.asm["cubin"])
        cubin.flush()
        command = [triton.knobs.nvidia.cuobjdump.path, "-res-usage", cubin.name]
        usage = subprocess.run(command, capture_output=True, text=True, check=True).stdout
    ptx = kernel.asm["ptx"]
    return {
        "registers": int(re.search(r"REG:(\d+)", usage)[1]),
        "spilled": sum(map(int, re.findall(r"(?:STACK|LOCAL):(\d+)", usage))),
        "atomics": bool(re.search(r"\b(atom|red)\.", ptx)),
        "wide_loads": bool(re.search(r"ld\.global\S*\.v4\.b32", ptx)),
        "wide_stores": bool(re.search(r"st\.global\S*\.v4\.b32", ptx)),
    }


def main(target, *cases):
    vendor, arch = target.split(":")
    gpu = GPUTarget("cuda", int(arch), 32) if vendor == "cuda" else GPUTarget("hip", arch, 64)
    driver = SimpleNamespace(
        get_current_device=lambda: 0, get_current_stream=lambda _: 0, get_current_target=lambda: gpu
    )
    triton.runtime.driver.set_active(driver)
    records = []

    def compile_only(kernel, grid, *args, **settings):
        compiled = kernel.warmup(*args, grid=grid, **settings)
        threads = compiled.metadata.num_warps * gpu.warp_size
        launch = {"threads": threads, "shared": compiled.metadata.shared}
        records.append({"case": case, "kernel": compiled.name, **launch, **describe(compiled)})

    for module in (ctc_labels, ctc_lattice, ctc_reduce, rows):
        module.launch = compile_only
    for case in cases or CASES:
        *shape, options = CASES[case]
        call(*shape, **options)
    print(json.dumps(records))


if __name__ == "__main__":
    main(*sys.argv[1:])
