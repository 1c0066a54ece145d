"""The CPU's lattice with a sample in each lane, which a batch of 32 short samples or more takes."""

import pytest
import torch
from cpu_builds import on_each_cpu_build

import fastctc
from devtools.cases.ctc import Case, assert_matches, expected, make_case, run

pytestmark = on_each_cpu_build


def ragged_case(time, classes, longest, **options):
    """With every length from zero on, so that some samples have no path."""
    case = make_case(45, time, classes, longest, **options)
    case.input_lengths = torch.randint(time + 1, (45,))
    case.target_lengths = torch.randint(longest + 1, (45,))
    case.target_lengths[0] = longest
    return case


def one_by_one(case, device, **options):
    """The losses of the lattice for few samples."""
    x, *labels = case
    samples = [Case(x[:, [b]], *(each[[b]] for each in labels)) for b in range(x.shape[1])]
    return torch.cat([run(sample, device, **options)[0] for sample in samples])


@pytest.mark.parametrize("from_logits", [False, True])
@pytest.mark.parametrize("shape", [(1, 5, 1), (9, 3, 0), (20, 3, 9), (26, 37, 10), (64, 100, 31)])
def test_ragged_batches(device, shape, from_logits):
    case = ragged_case(*shape, blank=2)
    case = case if from_logits else case.normalised()
    options = dict(blank=2, reduction="none", from_logits=from_logits, zero_infinity=True)
    options["upstream"] = torch.randn(45)
    loss, grad = run(case.poisoned(), device, **options)
    assert_matches((loss, grad), expected(case, **options))
    assert not grad[case.padding()].any()


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_half_precision_and_classes_that_are_not_adjacent(device, dtype):
    case = make_case(33, 20, 11, 5, dtype=dtype)
    case = case.with_x(case.x.mT.contiguous().mT)
    options = dict(from_logits=True, reduction="sum")
    assert_matches(run(case, device, **options), expected(case, **options))


def test_probabilities_far_below_float32s_range(device):
    case = make_case(32, 40, 6, 12)
    case = case.with_x(60 * case.x)
    options = dict(from_logits=True, reduction="none")
    assert_matches(run(case, device, **options), expected(case, **options))


def test_a_confident_models_loss_keeps_its_digits(device):
    path = torch.tensor([1, 0, 1, 2])  # the only one
    x = 20 * torch.nn.functional.one_hot(path, 4).float()[:, None].expand(4, 32, 4)
    case = Case(x, torch.tensor([[1, 1, 2]] * 32), torch.full((32,), 4), torch.full((32,), 3))
    options = dict(from_logits=True, reduction="none")
    loss = run(case, device, **options)[0].double()
    torch.testing.assert_close(loss, expected(case, **options)[0], rtol=1e-4, atol=0)


@pytest.mark.parametrize("from_logits", [False, True])
def test_what_is_not_finite_stays_in_its_sample(device, from_logits):
    case = ragged_case(12, 5, 4).normalised()
    for sample, value in enumerate([torch.nan, torch.inf, -torch.inf] * 8):
        case.x[sample % 5, sample, : 1 + sample % 2 * 4] = value
    options = dict(from_logits=from_logits, reduction="none")
    wanted = one_by_one(case, device, **options)
    loss, grad = run(case, device, **options)
    torch.testing.assert_close(loss, wanted, equal_nan=True)
    assert grad[:, wanted.isfinite()].isfinite().all()
    with torch.no_grad():
        torch.testing.assert_close(fastctc.ctc_loss(*case, **options), wanted, equal_nan=True)
