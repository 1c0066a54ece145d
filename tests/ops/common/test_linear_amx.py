"""The fused output layers, where a bfloat16 product reads past the end of a row, as on AMX."""

import pytest
import torch

from devtools.cases.heads import Watcher, expected_head, make_head, run_head
from devtools.cases.tokens import (
    assert_all_close,
    expected_linear,
    make_layer,
    make_tokens,
    run_linear,
)

pytestmark = pytest.mark.parametrize("half_products", ["ROUNDED"], indirect=True)
TOLERANCE = 0.03


class Overreading(Watcher):
    """Adds zero times what follows each row of a left operand, up to a multiple of 32 elements.
    New floating-point tensors start as NaN, as stale memory may."""

    def __torch_dispatch__(self, func, types, args=(), kwargs=None):
        result = super().__torch_dispatch__(func, types, args, kwargs)
        name = func.overloadpacket.__name__.rstrip("_")
        if name in ("empty", "new_empty") and result.is_floating_point():
            result.fill_(torch.nan)
        if name in ("matmul", "mm", "addmm", "bmm", "baddbmm"):
            a = args[-2]
            if a.dtype == torch.bfloat16 and a.stride(-1) == 1:
                memory = torch.cat([a.new_empty(0).set_(a.untyped_storage()), a.new_zeros(32)])
                shape, end = (*a.shape[:-1], -a.shape[-1] % 32), a.storage_offset() + a.shape[-1]
                result += (0 * memory.as_strided(shape, a.stride(), end)).sum(-1, keepdim=True)
        return result


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("rows", [64, 200])
def test_stale_memory_stays_out_of_cross_entropy(half_products, chunk_rows, rows, reduction):
    chunk_rows(rows)
    layer, (target, _) = make_layer((150,), 16, 50, torch.bfloat16), make_tokens((150,), 50)
    options = dict(reduction=reduction, upstream=torch.rand(150) if reduction == "none" else 1.0)
    with Overreading():
        actual = run_linear(layer, target, **options)
    assert_all_close(actual, expected_linear(layer, target, **options), TOLERANCE)


@pytest.mark.parametrize("out", [None, 24], ids=["linear", "conditioned"])
@pytest.mark.parametrize("width", [16, 32, 144])
def test_stale_memory_and_padded_frames_stay_out_of_ctc(half_products, width, out):
    head, labels = make_head(2, 100, width, 50, 20, out, dtype=torch.bfloat16)
    labels["input_lengths"] = torch.tensor([100, 70])
    if out:
        labels["upstream"] = (1.0, torch.randn(2, 100, out).bfloat16())
        labels["upstream"][1][1, 70:] = 0
    wanted = expected_head(head, **labels)
    head[0][1, 70:] = torch.nan
    if out:
        wanted[1][1, 70:] = torch.nan
    with Overreading():
        actual = run_head(head, **labels)
    assert_all_close(actual, wanted, TOLERANCE)
