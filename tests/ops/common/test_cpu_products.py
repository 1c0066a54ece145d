"""Which rows a CPU's products take, and which of torch's ops computes them."""

import pytest
import torch
from torch.profiler import profile
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.heads import expected_head, make_head, run_head
from devtools.cases.tokens import assert_all_close, expected_linear, make_layer, run_linear
from fastctc._linear import products


def rows_computed(input, weight, target):
    with FlopCounterMode(display=False) as counter:
        fastctc.linear_cross_entropy(input.requires_grad_(), weight.requires_grad_(), target)
    return counter.get_total_flops() // (3 * 2 * weight.numel())


@pytest.mark.parametrize(("classes", "rows"), [(20, 400), (4_000, 300)])
def test_rows_are_skipped_only_where_that_saves_more_than_it_costs(classes, rows):
    target = torch.randint(classes, (400,))
    target[::4] = -100
    assert rows_computed(torch.randn(400, 64), torch.randn(classes, 64), target) == rows


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize("spoiled", ["input", "weight", "rounding"])
def test_an_unused_row_that_is_computed_does_no_harm(reduction, spoiled):
    input, weight, bias = make_layer((20,), 4, 9)
    target = torch.arange(20) % 9
    target[3] = -100
    if spoiled == "weight":
        weight[2, 1] = torch.inf
    else:
        input[3] = torch.nan if spoiled == "input" else 1e6
    with torch.autocast("cpu", torch.float16, enabled=spoiled == "rounding"):
        _, of_input, of_weight, _ = run_linear((input, weight, bias), target, reduction=reduction)
    assert not of_input[3].any()
    assert spoiled == "weight" or of_weight.isfinite().all()


@pytest.fixture
def convolving(monkeypatch):
    """As on AMD's AVX-512 cores, from 16 rows on and with several tiles of classes."""
    monkeypatch.setattr(products, "CONVOLUTIONS_ARE_FASTER", True)
    monkeypatch.setattr(products, "_LEAST_CONVOLVED", 16)
    monkeypatch.setattr(products, "_LEAST_MULTIPLY_ADDS", 0)
    monkeypatch.setattr(products, "_TILE_ELEMENTS", 1)


def convolutions(events):
    return sum(event.name == "aten::convolution" for event in events.events())


@pytest.mark.parametrize("dtype", [torch.float32, torch.float16])
def test_a_token_head_on_convolutions(convolving, chunk_rows, threads, dtype):
    threads(2)  # with one, torch would not use oneDNN
    chunk_rows(64)
    layer = [tensor.to(dtype) for tensor in make_layer((128,), 24, 601)]
    target = torch.randint(601, (128,))
    with profile() as events:
        found = run_linear(layer, target)
    assert convolutions(events) == 2 * 3 * 2  # chunks, tiles and products
    assert_all_close(found, expected_linear(layer, target), 3e-6 if dtype.itemsize == 4 else 1e-3)


def test_convolutions_count_as_the_products_that_they_are(convolving):
    target = torch.randint(601, (40,))
    assert rows_computed(torch.randn(40, 24), torch.randn(601, 24), target) == 40


@pytest.mark.parametrize("out", [None, 24], ids=["linear_ctc_loss", "self_conditioned_ctc"])
def test_a_ctc_head_on_convolutions(convolving, out):
    head, labels = make_head(3, 20, 24, 300, 4, out)
    with profile() as events:
        found = run_head(head, **labels)
    assert convolutions(events)
    assert_all_close(found, expected_head(head, **labels))
