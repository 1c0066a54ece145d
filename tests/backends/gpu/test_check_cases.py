"""`fastctc check` on a GPU: its rows take training's paths, and TF32 fails none of them."""

import pytest
import torch

import fastctc
from devtools.cases.ops import AUTOGRAD_OPS
from fastctc._check.cases import Case, cases
from fastctc._check.runs import run_of
from fastctc._core.examples import Maker
from fastctc._linear.head import Head
from fastctc._linear.layer import OutputLayer
from gpu_cases import kernel_modules, only_simulated

HEADS = [name for name, op in AUTOGRAD_OPS.items() if isinstance(op, Head)]


def test_each_op_is_checked_in_each_dtype(gpu):
    found = {(case.op, case.dtype) for case in cases(gpu, tiny=False) if case.op in AUTOGRAD_OPS}
    dtypes = (torch.float32, torch.bfloat16, torch.float16)
    assert found == {(op, dtype) for op in AUTOGRAD_OPS for dtype in dtypes}


@pytest.mark.release
@only_simulated
def test_the_rows_take_the_paths_of_training(gpu, monkeypatch):
    from fastctc.kernels.common import launch

    def watched(kernel, grid, *args, **settings):
        given = dict(zip(kernel.arg_names, args, strict=False))
        if given.get("segments", 1) > 1:
            paths.add("segments")
        if given.get("share", 1) > 1:
            paths.add((case.op, "halo"))
        if given.get("seed") is not None:
            paths.add("dropout")

    def chunks(layer):
        if layer.plan.chunks > 1:
            paths.add((case.op, "second chunk"))
        return real_chunks(layer)

    paths, real_chunks = set(), OutputLayer.chunks
    monkeypatch.setattr(OutputLayer, "chunks", chunks)
    for module in set(kernel_modules()) - {launch}:
        monkeypatch.setattr(module, "launch", watched)
    for case in cases(gpu, tiny=False):
        with fastctc.use_backend("triton"):
            run_of(case, Maker(gpu, case.dtype)).ours()
    halos = {(op, "halo") for op in ("conv_gate", "glu_conv1d", "depthwise_conv1d")}
    second = {(op, "second chunk") for op in ("linear_cross_entropy", "linear_ctc_loss")}
    assert paths >= {"segments", "dropout", *halos, *second}


@pytest.mark.parametrize("op", HEADS)
def test_tf32_is_no_mismatch_but_hides_none(gpu, monkeypatch, matmul, op):
    matmul.fp32_precision = "tf32"
    sizes = {
        name: 64 if name == "D" else 4 * size for name, size in AUTOGRAD_OPS[op].sizes[0].items()
    }
    case = Case(op, sizes, torch.float32)
    errors = run_of(case, Maker(gpu, case.dtype)).errors(repeats=1)
    assert errors.verdict == "ok"
    assert errors.gradient > 1e-5 or torch.cuda.get_device_capability(gpu) < (8, 0)

    def scaled(linear_weight, **arguments):
        return real(linear_weight=1.05 * linear_weight, **arguments)

    real = getattr(fastctc, op)
    monkeypatch.setattr(fastctc, op, scaled)
    assert run_of(case, Maker(gpu, case.dtype)).errors(repeats=1).verdict == "MISMATCH"
