"""`distillation_loss` beside float64."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.distillation import BETAS, expected_distillation, run_distillation
from devtools.cases.tokens import assert_all_close, differentiate, make_tokens

for_each_beta = pytest.mark.parametrize("beta", BETAS)
for_each_kind = pytest.mark.parametrize("beta", [0.0, 0.3, 1.0])


def assert_each_row_is_close(actual, wanted, tolerance=1e-5):
    """So that a small loss or gradient cannot hide behind a large one."""
    for ours, exact in zip(actual, wanted, strict=True):
        errors = (ours.double() - exact).reshape(len(exact), -1).norm(dim=1)
        assert (errors <= tolerance * exact.reshape(len(exact), -1).norm(dim=1)).all(), errors


@for_each_beta
@pytest.mark.parametrize("classes", [2, 37, 1_100])
def test_every_beta(device, beta, classes):
    x, teacher = 3 * torch.randn(2, 6, classes)
    options = dict(beta=beta, temperature=1.7, reduction="none", upstream=torch.randn(6))
    wanted = expected_distillation(x, teacher, **options)
    assert_all_close(run_distillation(x, teacher, device, **options), wanted)


def test_a_closed_form():
    """For two classes at odds of 3 to 1 and 1 to 1."""
    x, teacher = torch.tensor([[0.0, 0.0]]), torch.tensor([[math.log(3), 0.0]])
    forward = 0.75 * math.log(1.5) + 0.25 * math.log(0.5)
    reverse = 0.5 * math.log(2 / 3) + 0.5 * math.log(2)
    of_teacher = 0.75 * math.log(0.75 / 0.55) + 0.25 * math.log(0.25 / 0.45)
    of_student = 0.5 * math.log(0.5 / 0.55) + 0.5 * math.log(0.5 / 0.45)
    for beta, wanted in [(0, forward), (1, reverse), (0.2, 0.2 * of_teacher + 0.8 * of_student)]:
        assert fastctc.distillation_loss(x, teacher, beta=beta).item() == pytest.approx(wanted)


@for_each_beta
@pytest.mark.parametrize("temperature", [1.0, 0.7])
@pytest.mark.parametrize("distance", [1e-3, 1e-4])
def test_a_student_close_to_its_teacher(device, beta, temperature, distance):
    teacher = 3 * torch.randn(4, 700) + 5
    x = teacher + distance * torch.randn(4, 700)
    options = dict(beta=beta, temperature=temperature, reduction="none")
    wanted = expected_distillation(x, teacher, **options)
    # At the smallest beta and distance, float64 itself has only a few digits left.
    tolerance = 1e-5 if beta != 0.001 else 1e-3
    assert_each_row_is_close(run_distillation(x, teacher, device, **options), wanted, tolerance)


@for_each_kind
def test_a_student_that_is_its_teacher_has_nothing_to_learn(device, beta):
    x = 5 * torch.randn(3, 130)
    loss, gradient = run_distillation(x, x.clone(), device, beta=beta, temperature=0.9)
    assert loss.abs() < 1e-15
    assert gradient.abs().max() < 1e-15


@for_each_kind
def test_confident_and_flat_rows(device, beta):
    x, teacher = torch.randn(2, 6, 90)
    x[0, 3] = teacher[0, 3] = 22  # both are sure, and agree
    x[1, 3] = teacher[1, 80] = 22  # both are sure, and differ
    x[2, 89] = 22
    teacher[3, 0] = 22
    x[4] = 7
    x[5] = -300 + x[5]
    teacher[5] = 40
    options = dict(beta=beta, reduction="none")
    wanted = expected_distillation(x, teacher, **options)
    assert_each_row_is_close(run_distillation(x, teacher, device, **options), wanted, 2e-5)


@for_each_kind
@pytest.mark.parametrize("filling", [-math.inf, torch.finfo(torch.float32).min])
def test_classes_that_neither_has_are_left_out(device, beta, filling):
    x, teacher = torch.randn(2, 5, 600)
    is_kept = torch.rand(600) < 0.5
    is_kept[:520] = False  # a whole block
    loss, gradient = expected_distillation(x[:, is_kept], teacher[:, is_kept], beta=beta)
    x[:, ~is_kept] = teacher[:, ~is_kept] = filling
    ours, by_x = run_distillation(x, teacher, device, beta=beta)
    assert_all_close([ours, by_x[:, is_kept]], [loss, gradient])
    assert not by_x[:, ~is_kept].any()


@for_each_kind
@pytest.mark.parametrize("side", [0, 1])
def test_a_class_that_only_one_lacks(device, beta, side):
    logits = torch.randn(2, 3, 20)
    logits[side, :, 4] = -1e3
    wanted = expected_distillation(*logits, beta=beta)
    logits[side, :, 4] = -math.inf
    found = run_distillation(*logits, device, beta=beta)
    if beta == side:  # the other one expects what this one rules out
        assert found[0] == math.inf
    else:
        assert_all_close(found, wanted)


@for_each_kind
@pytest.mark.parametrize("value", [math.nan, math.inf])
@pytest.mark.parametrize("side", [0, 1])
def test_a_bad_logit_spoils_only_its_own_token(device, beta, value, side):
    logits = torch.randn(2, 3, 40)
    logits[side, 1, 7] = value
    losses, gradient = run_distillation(*logits, device, beta=beta, reduction="none")
    assert losses.isnan().tolist() == [False, True, False]
    assert gradient.isnan().any(1).tolist() == [False, True, False]


@for_each_kind
@pytest.mark.parametrize("teachers", [torch.bfloat16, torch.float16, torch.float32, torch.float64])
def test_bfloat16_beside_any_teacher(device, beta, teachers):
    x, teacher = torch.randn(5, 131).bfloat16(), torch.randn(5, 131).to(teachers)
    loss, gradient = run_distillation(x, teacher, device, beta=beta)
    wanted = expected_distillation(x, teacher, beta=beta)
    assert (loss.dtype, gradient.dtype) == (torch.float32, torch.bfloat16)
    assert_all_close([loss], wanted[:1])
    assert_all_close([gradient], wanted[1:], 2**-8)


@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
@pytest.mark.parametrize(("hard_weight", "temperature"), [(0, 2), (0.4, 1), (0.4, 2), (1, 0.5)])
def test_masks_weights_and_hard_labels(device, reduction, hard_weight, temperature):
    x, teacher = 2 * torch.randn(2, 3, 7, 45)
    target, options = make_tokens((3, 7), 45, "mask", "token_weight")
    options["token_weight"] -= 0.3 * (options["token_weight"] != 0)
    options |= dict(target=target, reduction=reduction, beta=0.3)
    options |= dict(hard_weight=hard_weight, temperature=temperature)
    wanted = expected_distillation(x, teacher, **options)
    is_unused = ~options["mask"] | (target == -100)
    options["token_weight"][is_unused] = math.nan
    is_unused |= options["token_weight"] == 0
    x[is_unused] = teacher[is_unused] = math.nan
    assert_all_close(run_distillation(x, teacher, device, **options), wanted)


def test_only_hard_labels_is_cross_entropy_whatever_the_teacher(device):
    x, target = torch.randn(6, 11), torch.arange(6)
    teacher = torch.randn(6, 11).index_fill(1, target, -math.inf)
    found = run_distillation(x, teacher, device, target=target, hard_weight=1, beta=1)
    assert_all_close(found, differentiate(F.cross_entropy, [x.double()], target=target))


@pytest.mark.parametrize(
    ("shape", "dim"), [((33,), 0), ((3, 33, 5), 1), ((33, 4), 0), ((2, 33, 3, 4), 1), ((0, 5), 1)]
)
def test_layouts(device, shape, dim):
    x = torch.randn(shape)
    teacher = torch.randn(*shape[:-1], shape[-1] + 3)[..., 1:-2]
    options = dict(dim=dim, reduction="none", beta=0.5)
    wanted = expected_distillation(x, teacher, **options)
    assert_all_close(run_distillation(x, teacher, device, **options), wanted)


@pytest.mark.parametrize("options", [dict(mask=torch.zeros(4)), dict(normalizer=0)], ids=str)
def test_nothing_to_divide_by_gives_zeros(device, options):
    found = run_distillation(*torch.randn(2, 4, 9), device, **options)
    assert not any(tensor.any() for tensor in found)


def test_the_teacher_is_a_constant():
    x, teacher = (torch.randn(4, 9, requires_grad=True) for _ in range(2))
    fastctc.distillation_loss(x, teacher).backward()
    assert x.grad is not None
    assert teacher.grad is None


def test_cr_ctc_as_icefall_has_it(device):
    """Two views of each utterance are each other's teachers, in all frames that are no padding."""
    lengths = torch.tensor([9, 6, 9, 6])
    is_frame = torch.arange(9) < lengths[:, None]

    def plain(logits, is_frame):
        log_probs = logits.log_softmax(-1)
        swapped = log_probs.detach().roll(2, 0)
        by_class = F.kl_div(log_probs, swapped, reduction="none", log_target=True)
        return by_class.masked_fill(~is_frame[..., None], 0).sum()

    def fused(logits, is_frame):
        return fastctc.distillation_loss(logits, logits.roll(2, 0), mask=is_frame, reduction="sum")

    logits = torch.randn(4, 9, 50)
    wanted = differentiate(plain, [logits.double()], is_frame=is_frame)
    assert_all_close(differentiate(fused, [logits], device, is_frame=is_frame), wanted)


def test_the_module():
    x, teacher = torch.randn(2, 3, 8, 5)
    target, options = make_tokens((3, 5), 8, "mask", "token_weight", "normalizer")
    settings = dict(beta=0.5, temperature=2.0, dim=1, hard_weight=0.2, reduction="sum")
    module = fastctc.DistillationLoss(**settings)
    wanted = fastctc.distillation_loss(x, teacher, target=target, **options, **settings)
    assert module(x, teacher, target=target, **options) == wanted
    assert "temperature=2.0" in repr(module)


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        (dict(beta=1.5), "beta must be between 0 and 1"),
        (dict(temperature=0), "temperature must be positive"),
        (dict(hard_weight=0.5), "needs a target"),
        (dict(teacher=torch.ones(4, 8)), r"shape of the student's logits, \(4, 9\), not \(4, 8\)"),
        (dict(teacher=torch.ones(4, 9).long()), "teacher must be float32"),
        (dict(target=torch.ones(5).long()), "a label for each token"),
        (dict(target=torch.tensor([0, 1, 9, 2])), "target is 9 at index 2"),
        (dict(mask=torch.ones(9)), "mask must have an entry a token"),
        (dict(dim=2), "dim is 2"),
        (dict(reduction="batchmean"), "reduction must be"),
    ],
)
def test_bad_arguments(changes, message):
    with pytest.raises((ValueError, TypeError), match=message):
        fastctc.distillation_loss(torch.ones(4, 9), **dict(teacher=torch.ones(4, 9)) | changes)
