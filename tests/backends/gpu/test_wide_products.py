"""Half-precision products with float32 results are used only where they are right."""

import pytest
import torch

from ce_cases import assert_all_close, expected_linear, make_layer, run_linear
from fastctc._linear import products

REAL = products.wide_product
FAULTS = {
    "doubled": lambda total, a, b, add: REAL(total, 2 * a, b, add),
    "never adds": lambda total, a, b, add: REAL(total, a, b, False),
    "always adds": lambda total, a, b, add: REAL(total, a, b, True),
    "rounded": lambda total, a, b, add: total.add_(a @ b) if add else total.copy_(a @ b),
    "does nothing": lambda total, a, b, add: None,
}


@pytest.fixture(autouse=True)
def _fresh_method():
    products.method_for.cache_clear()
    yield
    products.method_for.cache_clear()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_this_gpu_has_them(gpu, dtype):
    assert products.method_for(gpu, dtype) is products.Method.WIDE


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("fault", FAULTS)
def test_wrong_ones_are_not_used(gpu, monkeypatch, chunk_rows, fault, dtype):
    monkeypatch.setattr(products, "wide_product", FAULTS[fault])
    chunk_rows(8)
    layer, target = make_layer((64,), 8, 30, dtype), torch.randint(30, (64,))
    assert_all_close(run_linear(layer, target, gpu), expected_linear(layer, target), 1e-2)
    assert products.method_for(gpu, dtype) is not products.Method.WIDE
