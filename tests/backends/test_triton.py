"""What is particular to Triton: long targets' tiles, and compiling for real GPUs."""

import contextlib
import importlib.metadata
import json
import subprocess
import sys
from types import SimpleNamespace

import pytest
import torch

import fastctc
from devtools.cases.ctc import assert_matches, by_hand, expected, run
from subprocesses import environment

pytest.importorskip("triton")
from fastctc.backends.triton import why_unavailable
from fastctc.kernels.common import launch
from fastctc.kernels.ctc import lattice

KERNELS = {"labels", "stats", "emissions", "sweep", "posterior", "reduce", "gradient"}
KERNELS |= {"token_loss", "token_gradient", "ctc_chunk", "rescale", "label_layer", "dead_frames"}
KERNELS |= {"token_chunk", "total", "divergence", "divergence_gradient"}
KERNELS |= {"norm_stats", "conv_forward", "conv_backward", "norm_backward", "partials"}
KERNELS |= {"short_forward", "short_backward", "checkpoint", "path", "scores"}
KERNELS |= {"time_forward", "time_backward", "subsample_forward", "subsample_backward"}
KERNELS |= {"cell_scores", "cell_gradient", "arcs", "diagonals", "terms", "small_layer"}
KERNELS |= {"joiner_scores", "joiner_rows", "number_rows", "joiner_gradient"}
TUNED = ("conv-gate", "conv-merge", "glu", "causal", "causal-packed", "lfm2", "along-time")
WIDE_ROWS = ("gpt", "capped", "stats", "owsm head", "gpt head", "llama head", "distillation")
OF_ROWS = {"_token_loss_kernel", "_token_gradient_kernel", "_ctc_chunk_kernel"}
OF_ROWS |= {"_token_chunk_kernel", "_divergence_kernel", "_divergence_gradient_kernel"}


@pytest.mark.parametrize("device", ["triton"], indirect=True)
def test_targets_that_take_several_tiles(device, monkeypatch):
    monkeypatch.setattr(lattice, "MAX_BLOCK", 32)
    monkeypatch.setattr(lattice, "MIN_BLOCK", 32)
    first = [1 + i % 4 for i in range(65)]
    second = [*first[:30], 3, 3]  # a repeat across the edge of a tile
    case = by_hand(torch.randn(71, 3, 5), [first, second, first[:31]], [71, 40, 35])
    options = dict(reduction="none", from_logits=True)
    loss, grad = run(case, device, **options)
    assert_matches((loss, grad), expected(case, **options))
    assert torch.equal(fastctc.ctc_loss(*case.to(device), **options).cpu(), loss)


# The bytes that docs/kernels.md admits, by Triton's release, target and kernel.
KNOWN_SPILLS = {
    ("3.8", "cuda:80", "_joiner_scores_kernel"): 160,
    ("3.8", "cuda:90", "_gradient_kernel"): 8,
    ("3.8", "cuda:100", "_gradient_kernel"): 8,
}


@pytest.mark.release
@pytest.mark.parametrize("target", ["cuda:80", "cuda:90", "cuda:100", "hip:gfx942"])
def test_every_launch_compiles_for_a_real_gpu(target):
    command = [sys.executable, "-m", "devtools.compile_triton", target]
    output = subprocess.check_output(command, env=environment(TRITON_INTERPRET=None), text=True)
    records = json.loads(output.splitlines()[-1])
    assert {record["kernel"].strip("_").removesuffix("_kernel") for record in records} == KERNELS
    release = importlib.metadata.version("triton").rpartition(".")[0]
    for record in records:
        assert record["spilled"] <= KNOWN_SPILLS.get((release, target, record["kernel"]), 0), record
        assert not record["atomics"], record
        assert record["threads"] <= 1024, record
        assert record["shared"] <= 48 << 10, record
    # Neither B, T nor the absence of lengths makes a kernel compile again.
    pairs = [("conv-gate", "conv-shapes"), ("causal", "causal-shapes")]
    pairs += [("transducer", "transducer shapes"), ("subsample", "subsample-shapes")]
    for cases in [*pairs, ("along-time", "along-time-shapes")]:
        first, later = ({r["hash"] for r in records if r["case"] == case} for case in cases)
        assert later <= first
    if target.startswith("cuda"):
        # V = 50,002 in bfloat16: most rows start off a 16-byte boundary.
        owsm = {record["kernel"]: record for record in records if record["case"] == "owsm"}
        assert owsm["_stats_kernel"]["wide_loads"]
        assert owsm["_gradient_kernel"]["wide_loads"]
        assert owsm["_gradient_kernel"]["wide_stores"]
        for record in records:
            if record["case"] in WIDE_ROWS and record["kernel"] in OF_ROWS:
                assert record["wide_loads"], record
                writes = record["kernel"].endswith(("_gradient_kernel", "_token_chunk_kernel"))
                assert record["wide_stores"] or not writes, record
            if record["case"] in TUNED:
                assert record["wide_loads"], record
                assert record["wide_stores"] or "ward" not in record["kernel"], record
                assert record["registers"] * record["threads"] <= 1 << 15, record  # two fit an SM


@pytest.mark.parametrize(("hip", "wanted"), [(None, {"maxnreg": 128}), ("7.0", {})])
def test_rocm_gets_no_register_limit(monkeypatch, hip, wanted):
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr(launch, "_shortcut", None)  # as in a Triton that allows no shortcut
    monkeypatch.setattr(launch, "current_device", lambda: -1)
    monkeypatch.setattr(torch.version, "hip", hip)
    seen, started = [], []

    class Compiled:
        hash = "a stand-in"

        def __getitem__(self, grid):
            return started.append

    def run(x, grid, warmup, **settings):
        seen.append(settings)
        return Compiled()

    kernel = SimpleNamespace(run=run, arg_names=["x"], __name__="kernel")
    for _ in range(2):
        launch.launch(kernel, (1,), torch.ones(1), maxnreg=128)
    assert seen == [wanted | {"enable_fp_fusion": True}] * 2
    assert len(started) == 2


def test_triton_that_cannot_launch_says_so(monkeypatch):
    def no_compiler():
        raise RuntimeError("Failed to find C compiler")

    driver = SimpleNamespace(get_current_target=no_compiler)
    monkeypatch.setattr(torch.cuda, "device", contextlib.nullcontext)
    monkeypatch.setattr(launch, "INTERPRETED", False)
    monkeypatch.setattr("triton.runtime.driver", SimpleNamespace(active=driver))
    assert "Failed to find C compiler" in why_unavailable(torch.device("cuda"))
    driver.get_current_target = lambda: SimpleNamespace(backend="cuda", arch=61)
    assert "sm_61" in why_unavailable(torch.device("cuda"))
