"""Half-precision products with float32 results are used only where they are right."""

import contextlib

import pytest
import torch

from devtools.cases.tokens import assert_all_close, expected_linear, make_layer, run_linear
from fastctc._linear import methods

REAL = methods.wide_product
FAULTS = {
    "doubled": lambda total, a, b, add: REAL(total, 2 * a, b, add),
    "never adds": lambda total, a, b, add: REAL(total, a, b, False),
    "always adds": lambda total, a, b, add: REAL(total, a, b, True),
    "rounded": lambda total, a, b, add: total.add_(a @ b) if add else total.copy_(a @ b),
    "does nothing": lambda total, a, b, add: None,
}


@pytest.fixture(autouse=True)
def _fresh_method():
    methods.method_for.cache_clear()
    yield
    methods.method_for.cache_clear()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_this_gpu_has_them(gpu, dtype):
    assert methods.method_for(gpu, dtype) is methods.Method.WIDE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_ones_are_not_used(gpu, monkeypatch, chunk_rows, fault, dtype):
    monkeypatch.setattr(methods, "wide_product", FAULTS[fault])
    chunk_rows(8)
    layer, target = make_layer((64,), 8, 30, dtype), torch.randint(30, (64,))
    slower = pytest.warns(RuntimeWarning, match="take slower float32 products on cuda")
    with slower if dtype is torch.float16 else contextlib.nullcontext():
        assert_all_close(run_linear(layer, target, gpu), expected_linear(layer, target), 1e-2)
    assert methods.method_for(gpu, dtype) is not methods.Method.WIDE


@pytest.mark.filterwarnings("error")
@pytest.mark.parametrize("after_a_call", [False, True])
def test_allow_fp16_accumulation_keeps_them(gpu, matmul, chunk_rows, after_a_call):
    chunk_rows(8)
    layer, target = make_layer((64,), 8, 30, torch.float16), torch.randint(30, (64,))
    if after_a_call:
        run_linear(layer, target, gpu)
    matmul.allow_fp16_accumulation = True
    assert_all_close(run_linear(layer, target, gpu), expected_linear(layer, target), 1e-2)
    assert methods.method_for(gpu, torch.float16) is methods.Method.WIDE
    assert matmul.allow_fp16_accumulation
