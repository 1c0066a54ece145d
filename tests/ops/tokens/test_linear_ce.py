"""`linear_cross_entropy` beside float64, and the linear driver under it."""

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastctc
from devtools.cases.ctc import UNIT_ROUNDOFF, bfloat16_roundings
from devtools.cases.heads import Watcher
from devtools.cases.tokens import (
    assert_all_close,
    assert_as_accurate,
    expected_linear,
    make_layer,
    make_tokens,
    run_linear,
    torch_linear_ce,
)
from fastctc._linear import selection

OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap", "logit_scale"]
HALVES = [torch.bfloat16, torch.float16]


@settings(max_examples=16)
@given(
    names=st.sets(st.sampled_from(OPTIONS)),
    reduction=st.sampled_from(["none", "sum", "mean"]),
    classes=st.integers(2, 70),
    rows=st.sampled_from([4, 100]),
    bias=st.booleans(),
)
def test_any_combination_of_options(device, chunk_rows, names, reduction, classes, rows, bias):
    chunk_rows(rows)
    target, options = make_tokens((2, 6), classes, *names)
    layer = make_layer((2, 6), 5, classes, spread=2)[: 2 + bias]
    options |= dict(reduction=reduction, upstream=torch.randn(2, 6) if reduction == "none" else 0.7)
    wanted = expected_linear(layer, target, **options)
    assert_all_close(run_linear(layer, target, device, **options), wanted)


@pytest.mark.parametrize("shape", [(), (5,), (2, 1, 3), (0,), (2, 0)])
def test_any_leading_dimensions(device, shape):
    layer, target = make_layer(shape, 4, 9), torch.randint(9, shape)
    for reduction in ("none", "sum"):
        wanted = expected_linear(layer, target, reduction=reduction)
        assert_all_close(run_linear(layer, target, device, reduction=reduction), wanted)


def test_strided_arguments_and_a_wide_vocabulary(device, chunk_rows):
    chunk_rows(4)
    x, weight, bias = make_layer((2, 5), 12, 4_203)
    target, options = make_tokens((2, 5), 4_203, "normalizer")
    layer = (x[:, :-1, ::2], weight.t().contiguous().t()[:, ::2], bias.repeat(2)[::2])
    wanted = expected_linear(layer, target[:, 1:], **options)
    assert_all_close(run_linear(layer, target[:, 1:], device, **options), wanted)


@pytest.mark.parametrize("skip", [True, False], ids=["skipped", "zeroed"])
@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_what_is_masked_is_never_used(device, chunk_rows, monkeypatch, reduction, skip):
    """Rows are zeroed during graph capture, where the host cannot wait to learn which count."""
    monkeypatch.setattr(selection, "can_skip", lambda *args: skip)
    chunk_rows(8)
    target, options = make_tokens((20,), 9, *OPTIONS)
    x, *rest = make_layer((20,), 4, 9)
    masked = (target == -100) | ~options["mask"] | (options["token_weight"] == 0)
    options |= dict(reduction=reduction)
    wanted = expected_linear((x, *rest), target, **options)
    wild = target.where(~masked | (target == -100), -7)
    actual = run_linear((x.masked_fill(masked[:, None], torch.nan), *rest), wild, device, **options)
    assert_all_close(actual, wanted)
    assert not actual[1][masked].any()


def test_nan_comes_out_unless_its_upstream_gradient_is_zero(device):
    x, *rest = make_layer((3,), 4, 9)
    target, poisoned = torch.arange(3), (x.index_fill(0, torch.tensor(1), torch.nan), *rest)
    loss, dx, dw, db = run_linear(poisoned, target, device)
    assert all(t.isnan().all() for t in (loss, dx[1], dw, db))
    assert not any(grad.any() for grad in run_linear(poisoned, target, device, upstream=0.0)[1:])
    options = dict(reduction="none", upstream=torch.tensor([0.5, 0, 2]))
    wanted = expected_linear((x, *rest), target, **options)
    assert_all_close(run_linear(poisoned, target, device, **options)[1:], wanted[1:])


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
@pytest.mark.parametrize(
    "nothing", [dict(ignore_index=2), dict(weight=torch.tensor([1.0, 1, 0])), dict(normalizer=0)]
)
@pytest.mark.filterwarnings("error")
def test_a_zero_divisor_gives_zeros(device, nothing, dtype):
    results = run_linear(make_layer((4,), 5, 3, dtype), torch.full((4,), 2), device, **nothing)
    assert not any(result.any() for result in results)


@pytest.mark.parametrize(
    ("reduction", "frozen", "products"),
    [("mean", [], 3), ("none", [], 4), ("sum", [1], 2), ("sum", [0], 2), ("none", [0, 1], 2)],
)
def test_products_are_made_only_for_rows_that_count_and_gradients_that_are_needed(
    skipping, chunk_rows, reduction, frozen, products
):
    chunk_rows(16)
    x, weight, bias = (
        t.requires_grad_(i not in frozen) for i, t in enumerate(make_layer((100,), 8, 50))
    )
    mask, target = torch.arange(100) % 5 < 2, torch.randint(50, (100,))
    with Watcher() as watcher:
        options = dict(linear_bias=bias, mask=mask, reduction=reduction)
        fastctc.linear_cross_entropy(x, weight, target, **options).sum().backward()
    assert watcher.multiplications == products * 40 * 8 * 50
    with Watcher() as watcher, torch.no_grad():
        fastctc.autograd.LinearCrossEntropyFunction.apply(x, weight, target, bias)
        fastctc.linear_cross_entropy(x, weight, target, **options)
    assert watcher.multiplications == 140 * 8 * 50


@pytest.mark.parametrize("dtype", HALVES)
@pytest.mark.parametrize("rows", [8, 64])
@pytest.mark.parametrize("half_products", ["WIDE"], indirect=True)  # whose chunks are in dtype
def test_half_precision_on_every_backend(device, half_products, chunk_rows, dtype, rows):
    chunk_rows(rows)
    target, options = make_tokens((24,), 300, *OPTIONS)
    layer, options["upstream"] = make_layer((24,), 8, 300, dtype, spread=2), 300.0
    wanted = expected_linear(layer, target, **options)
    actual = run_linear(layer, target, device, **options)
    assert [result.dtype for result in actual] == [torch.float32, *[dtype] * 3]
    assert_all_close(actual, wanted, 2 * UNIT_ROUNDOFF[dtype] * bfloat16_roundings())


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(
    ("dtype", "scale"), [(torch.bfloat16, 0.37), (torch.float16, 65_536), (torch.float16, 1)]
)
def test_many_chunks_are_as_accurate_as_none(half_products, chunk_rows, dtype, scale, reduction):
    """In float16 softmax / N is below the smallest normal number here, until the scale acts."""
    chunk_rows(64)
    layer, (target, _) = make_layer((8_192,), 16, 260, dtype, spread=2), make_tokens((8_192,), 260)
    upstream = scale if reduction == "mean" else scale * torch.rand(8_192) / 8_192
    options = dict(reduction=reduction, upstream=upstream)
    wanted = expected_linear(layer, target, **options)
    unfused = run_linear(layer, target, op=torch_linear_ce, **options)
    assert_as_accurate(run_linear(layer, target, **options), unfused, wanted)


@pytest.mark.parametrize(
    "options",
    [
        dict(token_weight=torch.full((32,), 3e4), reduction="sum", upstream=1e-5),
        dict(token_weight=torch.full((32,), 1e-12), reduction="sum", upstream=1e12),
        dict(weight=torch.full((50,), 1e4), normalizer=1e-3, upstream=1e-7),
        dict(z_loss=50.0, upstream=1e-2),
        dict(z_loss=50.0, softcap=30.0, upstream=1e-2),
        dict(logit_scale=1e-4, upstream=1e4),
    ],
)
def test_a_float16_chunk_neither_overflows_nor_underflows(half_products, options):
    layer, target = make_layer((32,), 8, 50, torch.float16, spread=3), torch.randint(50, (32,))
    assert_all_close(
        run_linear(layer, target, **options), expected_linear(layer, target, **options), 4e-3
    )


@pytest.mark.parametrize("dtype", HALVES)
def test_autocast(half_products, chunk_rows, dtype):
    chunk_rows(16)
    layer, (target, _) = make_layer((64,), 32, 300, spread=2), make_tokens((64,), 300)
    options = dict(upstream=1024.0)
    with torch.autocast("cpu", dtype):
        actual = run_linear(layer, target, **options)
        unfused = run_linear(layer, target, op=torch_linear_ce, **options)
    rounded = [tensor.to(dtype) for tensor in layer]
    assert_as_accurate(actual[1:], unfused[1:], expected_linear(rounded, target, **options)[1:])
    assert actual[0] == run_linear(rounded, target)[0]


def test_a_single_bfloat16_chunk_needs_no_accumulator(half_products, chunk_rows):
    chunk_rows(16)
    layer, target = make_layer((40,), 32, 600, torch.bfloat16), torch.randint(600, (40,))
    with Watcher() as watcher:
        run_linear(layer[:2], target)
    float32 = [size for size, dtype in watcher.tensors if dtype == torch.float32]
    assert (max(float32) < 600 * 32) == (half_products.name != "UPCAST")


def test_a_weight_whose_offsets_pass_32_bits():
    room = torch.empty(2**31 + 64, dtype=torch.float16)  # of which few pages are touched
    x, weight, _ = make_layer((3,), 4, 5, torch.float16)
    layer = (x, room.as_strided((5, 4), (2**29 + 1, 1)).copy_(weight))
    target = torch.tensor([4, 0, 3])
    assert_all_close(run_linear(layer, target), expected_linear(layer, target), 1e-3)
