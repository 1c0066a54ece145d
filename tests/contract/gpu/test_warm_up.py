"""One warm-up call loads every kernel that a capture needs, whatever its values."""

import pytest
import torch

import fastctc
from devtools.cases.ctc import make_case, torch_ctc
from devtools.cases.heads import NAMES, Call, fused, linear_ce, make_head, unfused
from devtools.cases.tokens import assert_all_close, differentiate, make_layer, torch_linear_ce
from fastctc._linear import selection
from gpu_cases import (
    assert_matches_plain,
    capture,
    example,
    for_every_op,
    moved,
    on_both_backends,
    small_tensors,
    step_of,
    unload_kernels,
)

pytestmark = on_both_backends


@pytest.fixture(params=["zeroed", "skipped"])
def unused_rows(request, monkeypatch):
    """What a head's warm-up does with the rows that do not count. Only a large one skips them."""
    if request.param == "skipped":
        monkeypatch.setattr(selection, "WORTH_A_WAIT", 0)


def check(call, plain, device, **later):
    """Captures `call`, and replays it with the options in `later`, beside `plain` in float64."""
    unload_kernels()
    static = moved(call, device)
    graph, results = capture(step_of(static), device)
    for name, value in later.items():
        static.options[name].copy_(value)
    graph.replay()
    exact = Call(plain, [x.double() for x in call.inputs], call.options | later)
    assert_all_close([result.cpu() for result in results], differentiate(exact, exact.inputs), 1e-5)


@for_every_op
@pytest.mark.usefixtures("unused_rows")
def test_lengths_and_labels_that_are_all_zero(device, op):
    call = example(op)
    blank = {name: torch.zeros_like(value) for name, value in small_tensors(call).items()}
    static = moved(call._replace(options=call.options | blank), device)
    unload_kernels()
    graph, results = capture(step_of(static), device)
    for name in blank:
        static.options[name].copy_(call.options[name])
    graph.replay()
    assert_matches_plain(results, op, call)


# The warm-up finds the longest target, and a capture allows for all the labels in one. That takes
# a larger block or several tiles and, in the heads, more label columns.
@pytest.mark.parametrize(
    ("batch", "time", "size"), [(2, 40, 16), pytest.param(3, 1_100, 400, marks=pytest.mark.release)]
)
@pytest.mark.parametrize("op", ["ctc_loss", "linear_ctc_loss", "self_conditioned_ctc"])
def test_concatenated_targets(device, op, batch, time, size):
    if op == "ctc_loss":
        x, *labels = make_case(batch, time, 5, size, ragged=False).concatenated()
        options = dict(zip(NAMES, labels, strict=True)) | dict(from_logits=True)
        call, plain = Call(fastctc.ctc_loss, [x], options), torch_ctc
    else:
        out = 3 if op == "self_conditioned_ctc" else None
        head, labels = make_head(batch, time, 4, time, size, out, ragged=False)
        options = labels | dict(targets=labels["targets"].flatten())
        call, plain = Call(fused, head, options), unfused
    sizes = options["target_lengths"].clone()
    sizes[:2] += torch.tensor([3, -3])
    check(call, plain, device, target_lengths=sizes)


@pytest.mark.parametrize(
    "other",
    [
        dict(reduction="sum"),
        dict(zero_infinity=True),
        dict(sample_weight=torch.ones(9)[1:]),
        dict(normalizer=torch.tensor(2.0)),
    ],
    ids=lambda other: next(iter(other)),
)
def test_after_the_same_shapes_with_another_reduction(device, other):
    x, *labels = make_case(8, 260, 260, 33, ragged=False).concatenated()
    options = dict(zip(NAMES, labels, strict=True)) | dict(from_logits=True)
    options["input_lengths"] = torch.full((8,), 50)
    unload_kernels()
    for more in ({}, other):
        call = Call(fastctc.ctc_loss, [x], options | more)
        graph, results = capture(step_of(moved(call, device)), device)
        graph.replay()
        wanted = differentiate(call._replace(op=torch_ctc), [x.double()])
        assert_all_close([result.cpu() for result in results], wanted, 1e-5)


@pytest.mark.release
def test_more_label_columns_than_a_warp_takes(device):
    """Only in the capture. The frames are too few for the targets, which keeps the sweeps short."""
    head, labels = make_head(2, 2_100, 2, 2_100, 1_050, ragged=False, zero_infinity=True)
    labels |= dict(targets=labels["targets"].flatten(), input_lengths=torch.tensor([9, 9]))
    check(Call(fused, head, labels), unfused, device, target_lengths=torch.tensor([3, 2_097]))


def plain_linear_ce(x, matrix, bias, **options):
    return torch_linear_ce(x, matrix, linear_bias=bias, **options)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("counted", "rows"), [(0, 100), (3, 5)], ids=["ignored", "odd chunks"])
@pytest.mark.usefixtures("unused_rows")
def test_few_labels_that_count(device, chunk_rows, reduction, counted, rows):
    chunk_rows(rows)
    target = torch.randint(9, (20,))
    options = dict(token_weight=torch.rand(20), reduction=reduction)
    options["target"] = target.where(torch.arange(20) < counted, -100)
    check(Call(linear_ce, make_layer((20,), 4, 9), options), plain_linear_ce, device, target=target)


@pytest.mark.parametrize("reduction", ["mean", "none"])
@pytest.mark.parametrize(("weights", "rows"), [([0, 0, 0], 100), ([0, 1, 0], 7)])
@pytest.mark.usefixtures("unused_rows")
def test_few_samples_that_count(device, chunk_rows, reduction, weights, rows):
    chunk_rows(rows)
    head, labels = make_head(3, 6, 4, 9, 2, reduction=reduction)
    call = Call(fused, head, labels | dict(sample_weight=torch.tensor(weights).float()))
    check(call, unfused, device, sample_weight=torch.ones(3))


@pytest.mark.parametrize("tokens", [1, 6])
@pytest.mark.usefixtures("unused_rows")
def test_the_row_that_only_loads_kernels_leaves_no_trace(device, tokens):
    layer = [torch.full_like(tensor, torch.nan) for tensor in make_layer((tokens,), 4, 9)]
    results = differentiate(linear_ce, layer, device, target=torch.full((tokens,), -100))
    assert not any(result.any() for result in results)
