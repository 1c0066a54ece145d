"""Values and gradients against float64, on every backend."""

import math
from dataclasses import replace

import pytest
import torch
from hypothesis import given, settings
from hypothesis import strategies as st

import fastctc
from devtools.cases.ctc import (
    assert_matches,
    bfloat16_roundings,
    by_hand,
    expected,
    is_interpreted,
    make_case,
    run,
    sum_over_paths,
)

DTYPES = [torch.float32, torch.bfloat16, torch.float16]


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize("from_logits", [False, True])
def test_equals_torch_and_never_uses_padding(device, reduction, from_logits):
    case = make_case(3, 14, 11, 4, blank=10)
    case = case if from_logits else case.normalised()
    upstream = torch.randn(3 if reduction == "none" else ())
    options = dict(blank=10, reduction=reduction, from_logits=from_logits, upstream=upstream)
    loss, grad = run(case.poisoned(), device, **options)
    assert_matches((loss, grad), expected(case, **options))
    assert case.padding().any()
    assert (grad[case.padding()] == 0).all()


def test_random_problems(device):
    slow = is_interpreted()

    @settings(max_examples=25 if slow else 150)
    @given(st.data())
    def check(data):
        def integer(low, high):
            return data.draw(st.integers(low, high))

        batch, time, width = integer(1, 3), integer(1, 12 if slow else 70), integer(2, 40)
        size, blank = integer(0, time + 1), integer(0, width - 1)
        dtype = data.draw(st.sampled_from(DTYPES))
        case = make_case(batch, time, width, size, blank=blank, dtype=dtype, seed=integer(0, 999))
        case.input_lengths = torch.tensor([integer(1, time) for _ in range(batch)])
        case.target_lengths = torch.tensor([integer(0, size) for _ in range(batch)])
        case.x *= data.draw(st.sampled_from([1, 0.125, 2]))
        options = dict(
            blank=blank,
            reduction=data.draw(st.sampled_from(["none", "sum", "mean"])),
            zero_infinity=data.draw(st.booleans()),
            from_logits=True,
        )
        given_case = case.concatenated() if data.draw(st.booleans()) else case.poisoned()
        actual = run(given_case, device, **options)
        assert_matches(actual, expected(case, **options), roundings=bfloat16_roundings())

    check()


@pytest.mark.parametrize("target", [[], [1], [1, 1], [2, 1, 2], [1, 1, 2], [1, 2, 1, 2, 1]])
def test_equals_the_sum_over_all_paths(device, target):
    x = torch.randn(5, 1, 3)  # not normalised, so only the true derivative can match
    exact = x.double().requires_grad_()
    loss = sum_over_paths(exact[:, 0], target)
    wanted = loss.detach(), torch.autograd.grad(loss, exact)[0]
    assert_matches(run(by_hand(x, [target]), device, reduction="sum", exact_grad=True), wanted)


def test_uniform_logits_give_the_known_answer(device):
    case = by_hand(torch.zeros(50, 1, 9), [range(1, 8)]).to(device)
    answer = 50 * math.log(9) - math.log(math.comb(57, 14))
    assert answer == pytest.approx(80.18968316, abs=1e-8)
    loss = fastctc.ctc_loss(*case, reduction="sum", from_logits=True)
    assert loss.item() == pytest.approx(answer, rel=2e-7)


@pytest.mark.long
def test_every_target_length_around_the_vector_widths(device):
    """With T from L up, the band of reachable states is at its narrowest."""
    targets = [[1 + i % 5 for i in range(size)] for size in range(50) for _ in range(3)]
    frames = [max(len(target) + (0, 1, 19)[b % 3], 1) for b, target in enumerate(targets)]
    case = by_hand(torch.randn(max(frames), len(targets), 6), targets, frames)
    options = dict(reduction="none", from_logits=True)
    assert_matches(run(case, device, **options), expected(case, **options))


def test_many_labels_with_and_without_repeats(device):
    distinct = (torch.randperm(149)[:70] + 1).tolist()
    case = by_hand(torch.randn(76, 2, 150), [distinct, [3, 4, 5] * 21 + [7, 7, 4]])
    assert_matches(run(case, device, from_logits=True), expected(case, from_logits=True))


@pytest.mark.parametrize("scale", [30, 3000])
def test_sharp_logits_that_disagree_with_the_target(device, scale):
    """Per-frame scaling would underflow here, and float32 log space would lose the gradient."""
    case = make_case(2, 30, 8, 9)
    case.x *= scale
    assert_matches(run(case, device, from_logits=True), expected(case, from_logits=True))


@pytest.mark.long
@pytest.mark.parametrize("pattern", ["early", "late", "two peaks"])
def test_alignments_far_from_the_diagonal(device, pattern):
    """The posterior races along an edge of the lattice, or is split between both edges."""
    size, time = 300, 1000
    target = [1 + i % 7 for i in range(size)]
    x = torch.zeros(time, 1, 8)
    x[..., 0] = 12
    for start in {"early": [0], "late": [time - size], "two peaks": [0, time - size]}[pattern]:
        x[torch.arange(size) + start, 0, torch.tensor(target)] = 13
    case = by_hand(x, [target])
    assert_matches(run(case, device, from_logits=True), expected(case, from_logits=True))


def test_a_small_loss_keeps_its_digits(device):
    """Logits near 1,000, whose log-sum-exp has no room for a loss of 0.003."""
    target = [1, 2, 3, 4, 5]
    path = torch.tensor([label for label in target for label in (label, 0, 0, 0)])
    x = torch.randn(20, 1, 3000) + 1000
    x[torch.arange(20), 0, path] = 1017.5
    case, options = by_hand(x, [target]), dict(reduction="sum", from_logits=True)
    (loss, grad), (true_loss, true_grad) = run(case, device, **options), expected(case, **options)
    assert 0.001 < true_loss < 0.01
    assert loss.item() == pytest.approx(true_loss.item(), rel=1e-3)
    assert (grad - true_grad).abs().max() < 3e-7 < true_grad.abs().max() / 100


@pytest.mark.parametrize("mask", [-math.inf, -1e30, torch.finfo(torch.float32).min])
@pytest.mark.parametrize("from_logits", [False, True])
def test_masks_that_leave_an_alignment(device, mask, from_logits):
    case = by_hand(torch.randn(24, 1, 6), [[1, 2, 2, 3]])
    hidden = torch.zeros(24, 1, 6, dtype=torch.bool)
    hidden[:9, 0, 2] = hidden[12:, 0, 1] = hidden[5, 0, 0] = hidden[:, 0, 5] = True
    options = dict(from_logits=from_logits)
    wanted = expected(case.with_x(case.x.masked_fill(hidden, -1e4)), **options)
    masked = case.with_x(case.x.masked_fill(hidden, mask))
    loss, grad = run(masked, device, exact_grad=False, **options)
    assert_matches((loss, grad), wanted)
    assert (grad[hidden] == 0).all()


@pytest.mark.parametrize("zero_infinity", [False, True])
@pytest.mark.parametrize("from_logits", [False, True])
def test_impossible_targets(device, zero_infinity, from_logits):
    """Too long; no room between repeats; a label always masked; a frame wholly masked; fine."""
    x = torch.randn(5, 5, 4)
    x[:, 2, 2] = x[1, 3] = -math.inf
    case = by_hand(x, [[1, 2, 3, 1, 2, 3], [1, 1, 1], [1, 2], [1], [1, 2]], [4, 4, 4, 4, 5])
    options = dict(reduction="none", zero_infinity=zero_infinity, from_logits=from_logits)
    loss, grad = run(case, device, exact_grad=False, **options)
    assert loss[:4].tolist() == [0 if zero_infinity else math.inf] * 4
    assert (grad[:4, :4] == 0 if zero_infinity else grad[:4, :4].isnan()).all()
    assert (grad[4, :4] == 0).all()
    assert_matches((loss[4:], grad[:, 4:]), expected(by_hand(x[:, 4:], [[1, 2]]), **options))


@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("from_logits", [False, True])
def test_nan_in_what_counts_comes_out(device, value, from_logits):
    x = torch.randn(6, 5, 20)
    x[0, 0, 0] = x[5, 1, 1] = x[2, 2, 0] = x[3, 3, 19 if from_logits else 2] = value
    case = by_hand(x, [[1, 2], [1, 2], [1, 2] * 4, [1, 2], [1, 2]])
    loss, grad = run(case, device, reduction="none", zero_infinity=True, from_logits=from_logits)
    assert loss.isnan().tolist() == [True] * 4 + [False]
    assert grad[:, :4].isnan().all()
    assert grad[:, 4].isfinite().all()


@pytest.mark.parametrize(
    ("reduction", "normalizer"),
    [("none", None), ("sum", None), ("mean", None), ("sum", 2.5), ("mean", torch.tensor(7))],
)
def test_weights_and_normalizer(device, reduction, normalizer):
    case = make_case(4, 10, 6, 3)
    weight = torch.tensor([0.25, 0, 0.5, -0.125])
    exact = case.x.double().requires_grad_()
    losses = weight * torch.nn.functional.ctc_loss(
        exact.log_softmax(-1), *list(case)[1:], reduction="none"
    )
    if reduction == "mean":
        losses = losses / case.target_lengths.clamp(min=1)
    divisor = normalizer or (weight.abs().sum() if reduction == "mean" else 1)
    loss = losses if reduction == "none" else losses.sum() / divisor
    wanted = loss.detach(), torch.autograd.grad(loss.sum(), exact)[0]

    case.x[:, 1], case.targets[1], case.input_lengths[1] = math.nan, 99, 1  # all masked
    options = dict(reduction=reduction, sample_weight=weight, normalizer=normalizer)
    for form in (case, case.concatenated()):
        actual = run(form, device, from_logits=True, **options)
        assert_matches(actual, wanted)
        assert (actual[1][:, 1] == 0).all()


@pytest.mark.parametrize(
    "options",
    [
        {"normalizer": 0},
        {"normalizer": torch.tensor(0.0), "reduction": "sum"},
        {"sample_weight": torch.zeros(2)},
    ],
)
def test_a_zero_divisor_gives_zeros(device, options):
    loss, grad = run(by_hand(torch.randn(3, 2, 4), [[1], [1, 1, 1]]), device, **options)
    assert loss == 0
    assert (grad == 0).all()


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_an_empty_batch(device, reduction):
    case = make_case(0, 5, 4, 2, ragged=False)
    for form in (case, case.concatenated()):
        loss, grad = run(form, device, reduction=reduction, from_logits=True)
        assert loss.tolist() == ([] if reduction == "none" else 0)
        assert grad.shape == (5, 0, 4)


def test_a_batch_larger_than_any_block(device):
    case = make_case(140, 1, 3, 1).concatenated()
    weight = torch.rand(140)
    loss = fastctc.ctc_loss(*case.to(device), sample_weight=weight.to(device))
    losses, _ = expected(case, reduction="none")
    assert loss.item() == pytest.approx(float((losses * weight).sum() / weight.sum()), abs=1e-6)


def test_an_impossible_target_with_more_labels_than_there_are_columns(device):
    case = by_hand(torch.randn(3, 2, 50), [range(1, 41), [7, 8, 9]])
    options = dict(reduction="none", from_logits=True)
    assert_matches(run(case, device, **options), expected(case, **options))


def test_only_the_blank(device):
    loss, grad = run(by_hand(torch.randn(3, 1, 1), [[]]), device, from_logits=True)
    assert loss == 0
    assert (grad == 0).all()


def test_the_loss_is_the_same_without_a_gradient(device):
    case = make_case(2, 21, 7, 6)
    loss, _ = run(case, device, reduction="none", from_logits=True)
    plain = fastctc.ctc_loss(*case.to(device), reduction="none", from_logits=True)
    assert torch.equal(plain.cpu(), loss)


def test_inputs_are_left_alone(device):
    case = make_case(2, 6, 5, 2).to(device)
    before = replace(case, **{name: tensor.clone() for name, tensor in vars(case).items()})
    run(case, device, from_logits=True)
    assert all(torch.equal(a, b) for a, b in zip(case, before, strict=True))


def test_float64_runs_on_the_reference(calls):
    case = make_case(3, 30, 7, 8, dtype=torch.float64)
    loss, grad = run(case, from_logits=True)
    assert loss.dtype == grad.dtype == torch.float64
    torch.testing.assert_close((loss, grad), expected(case, from_logits=True), rtol=0, atol=1e-13)
    assert {backend for backend, _ in calls} == {"reference"}
