"""With 16 rows or more that are narrow or transposed, the C++ kernels give each row a lane."""

import pytest
import torch
from cpu_builds import on_each_cpu_build
from hypothesis import given, settings
from hypothesis import strategies as st

import fastctc
from devtools.cases.ctc import plain_op
from devtools.cases.distillation import (
    expected_distillation,
    expected_head,
    run_distillation,
    run_head,
)
from devtools.cases.tokens import assert_all_close, expected_ce, make_layer, run_ce

pytestmark = on_each_cpu_build
counts = st.sampled_from([16, 21, 128, 139, 300])
widths = st.sampled_from([2, 7, 8, 17, 32, 45, 95, 96, 200])


def transposed(x):
    return x.t().contiguous().t()


@settings(max_examples=25)
@given(
    count=counts,
    classes=widths,
    beta=st.sampled_from([0.0, 0.3, 1.0]),
    hard_weight=st.sampled_from([0.0, 0.4, 1.0]),
    layouts=st.tuples(*[st.sampled_from([torch.clone, transposed])] * 2),
    dtype=st.sampled_from([torch.float32, torch.bfloat16]),
)
def test_divergences(device, count, classes, beta, hard_weight, layouts, dtype):
    x, teacher = 4 * torch.randn(2, count, classes)
    teacher = teacher.to(dtype)
    target = torch.randint(classes - 1, (count,))
    target[1::5] = -100
    if classes > 2:
        x[:, -1] = teacher[:, -1] = -torch.inf
    options = dict(beta=beta, temperature=1.3, target=target, hard_weight=hard_weight)
    options |= dict(reduction="none", upstream=torch.randn(count))
    wanted = expected_distillation(x.clamp(min=-200), teacher.clamp(min=-200), **options)
    x[1::5] = teacher[1::5] = torch.nan
    found = run_distillation(layouts[0](x), layouts[1](teacher), device, **options)
    assert_all_close(found, wanted)
    assert not found[1][1::5].any()


@pytest.mark.parametrize("beta", [0.0, 0.5, 1.0])
@pytest.mark.parametrize("case", ["close", "confident"])
def test_a_small_divergence_keeps_its_digits(device, beta, case):
    teacher = 3 * torch.randn(40, 50)
    x = teacher + 1e-3 * torch.randn(40, 50)
    if case == "confident":
        x, teacher = torch.randn(2, 40, 50)
        x[:, 37] = teacher[:, 37] = 16
    options = dict(beta=beta, reduction="none")
    found = run_distillation(x, teacher, device, **options)
    for ours, exact in zip(found, expected_distillation(x, teacher, **options), strict=True):
        errors = (ours - exact).reshape(40, -1).norm(dim=1)
        assert (errors <= 1e-5 * exact.reshape(40, -1).norm(dim=1)).all()


def test_nan_stays_in_its_row(device):
    x, teacher = torch.randn(2, 20, 9)
    x[3, 4] = teacher[11, 8] = torch.nan
    for result in run_distillation(x, teacher, device, reduction="none"):
        assert result.isnan().reshape(20, -1).all(1).nonzero().flatten().tolist() == [3, 11]
        assert result.isnan().reshape(20, -1).any(1).sum() == 2


@pytest.mark.parametrize("classes", [5, 43])
def test_a_head_writes_its_gradient_over_capped_logits(device, classes):
    layer = make_layer((150,), 4, classes)
    options = dict(teacher_input=torch.randn(150, classes), beta=0.5, softcap=3.0)
    options |= dict(teacher_softcap=2.0, logit_scale=1.5, mask=torch.rand(150) < 0.8)
    assert_all_close(run_head(layer, device, **options), expected_head(layer, **options))


@pytest.mark.parametrize(
    ("classes", "layout"), [(3, torch.clone), (41, torch.clone), (700, transposed)]
)
def test_probabilities(device, classes, layout):
    x, target = 3 * torch.randn(140, classes), torch.randn(140, classes).softmax(1)
    options = dict(weight=torch.rand(classes), label_smoothing=0.1, z_loss=0.01)
    wanted = expected_ce(x, target.double(), **options)
    assert_all_close(run_ce(layout(x), target, device, **options), wanted)


@settings(max_examples=15)
@given(count=counts, classes=widths, layout=st.sampled_from([torch.clone, transposed]))
def test_statistics(device, count, classes, layout):
    x = (4 * torch.randn(count, classes)).round()  # which makes ties
    x[2, -1] = 30  # whose entropy is tiny
    x[4, 0] = -torch.inf
    target = torch.randint(1, classes, (count,))
    target[5] = -100
    _, wanted = plain_op("cross_entropy")(x.double(), target, return_stats=True)
    x[5] = torch.nan
    _, found = fastctc.cross_entropy(layout(x), target, return_stats=True)
    assert torch.equal(found.argmax, wanted.argmax)
    torch.testing.assert_close(found.entropy, wanted.entropy.float(), rtol=1e-5, atol=1e-14)
    for name in ("log_probs", "logsumexp", "mean_logit"):
        torch.testing.assert_close(getattr(found, name), getattr(wanted, name).float())
