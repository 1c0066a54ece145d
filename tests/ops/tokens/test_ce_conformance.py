"""`cross_entropy` beside float64, on every backend."""

import math

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st

import fastctc
from devtools.cases.ctc import assert_matches, bfloat16_roundings
from devtools.cases.tokens import (
    assert_all_close,
    expected_ce,
    expected_linear,
    make_tokens,
    run_ce,
    run_linear,
)

OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap"]
DTYPES = [torch.float32, torch.bfloat16, torch.float16]


def check(device, x, target, **options):
    wanted = expected_ce(x, target, **options)
    assert_matches(run_ce(x, target, device, **options), wanted, roundings=bfloat16_roundings())


@settings(max_examples=30)
@given(
    names=st.sets(st.sampled_from(OPTIONS)),
    reduction=st.sampled_from(["none", "sum", "mean"]),
    dtype=st.sampled_from(DTYPES),
    classes=st.integers(2, 70),
    in_place=st.booleans(),
)
def test_any_combination_of_options(device, names, reduction, dtype, classes, in_place):
    target, options = make_tokens((3, 5), classes, *names)
    x = (2 * torch.randn(3, 5, classes)).to(dtype)
    upstream = torch.randn(3, 5) if reduction == "none" else 0.7
    options |= dict(dim=-1, reduction=reduction, upstream=upstream)
    wanted = expected_ce(x, target, **options)
    actual = run_ce(x, target, device, inplace_backward=in_place, **options)
    assert (actual[0].dtype, actual[1].dtype) == (torch.float32, dtype)
    assert_matches(actual, wanted, roundings=bfloat16_roundings())


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("names", [[], OPTIONS], ids=["plain", "options"])
def test_wide_rows_at_every_alignment(device, dtype, names):
    """An odd width starts each row elsewhere in a pack, and the slice puts x out of step."""
    target, options = make_tokens((8,), 8_301, *names)
    target[:2] = torch.tensor([0, 8_300])
    x = (3 * torch.randn(8, 8_304)).to(device, dtype)[:, 1:-2]
    wanted = expected_ce(x, target, **options)
    for in_place in (False, True):
        actual = run_ce(x, target, device, inplace_backward=in_place, **options)
        assert_matches(actual, wanted, roundings=bfloat16_roundings())


def test_every_tail(device):
    for classes in (1, 3, 4, 7, 8, 9, 15, 16, 17, 511, 512, 513, 529):
        target, options = make_tokens(
            (3,), classes, "weight", "label_smoothing", "softcap", "z_loss"
        )
        check(device, torch.randn(3, classes), target.fill_(classes - 1), **options)


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize(
    ("shape", "dim"),
    [((4, 6, 5), 1), ((2, 19, 3, 4), 1), ((2, 3, 4, 5), -1), ((9, 2, 3), 0), ((2, 3, 5, 2, 2), 2)],
)
def test_the_classes_in_any_dimension(device, shape, dim, in_place):
    x = torch.randn(shape)
    target, options = make_tokens(x.select(dim, 0).shape, shape[dim], *OPTIONS)
    options |= dict(dim=dim, reduction="none", upstream=torch.randn(target.shape))
    wanted = expected_ce(x, target, **options)
    assert_matches(run_ce(x, target, device, inplace_backward=in_place, **options), wanted)


@pytest.mark.parametrize("shape", [(7,), (5, 7), (2, 7, 3), (2, 7, 3, 2)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_it_is_torchs(device, shape, reduction):
    x, target = torch.randn(shape), torch.randint(7, shape[:1] + shape[2:] if shape[1:] else ())
    options = dict(weight=torch.rand(7), ignore_index=9, reduction=reduction, label_smoothing=0.2)
    target.view(-1)[1::3] = 9
    exact = options | dict(weight=options["weight"].double())
    wanted = run_ce(x.double(), target, op=F.cross_entropy, **exact)
    assert_all_close(run_ce(x, target, device, **options), wanted)


def test_strided_arguments(device):
    target, options = make_tokens((3, 6), 11, *OPTIONS)
    x = torch.randn(3, 6, 11)
    options["weight"] = options["weight"].repeat_interleave(2)[::2]
    shifted = {k: v[:, 1:] if k in ("mask", "token_weight") else v for k, v in options.items()}
    check(device, x[:, :-1], target[:, 1:], dim=-1, **shifted)
    check(device, torch.randn(4, 3, 3, 11)[:3, ::2, :2], target[:, :4].view(3, 2, 2), dim=-1)
    check(device, x[:1, :1].expand(3, 6, 11), target, dim=-1, inplace_backward=True, **options)


def test_offsets_past_32_bits(device):
    """The pages in between are never touched."""
    torch.use_deterministic_algorithms(False)  # which would fill them
    room = torch.empty(2**31 + 64, dtype=torch.bfloat16, device=device)
    for strides in [(2**31 + 3, 1), (1, 2**29 + 1)]:
        x = room.as_strided((2, 5), strides).copy_(torch.randn(2, 5))
        wanted = expected_ce(x, torch.tensor([4, 1]))
        actual = run_ce(x, torch.tensor([4, 1]), device, inplace_backward=True)
        assert_matches(actual, wanted, roundings=bfloat16_roundings())


def test_what_is_masked_is_never_used(device):
    target, options = make_tokens((40,), 9, *OPTIONS)
    x, upstream = torch.randn(40, 9), torch.randn(40)
    masked = (target == -100) | ~options["mask"] | (options["token_weight"] == 0)
    poisoned = dict(options, token_weight=options["token_weight"].where(options["mask"], torch.nan))
    wild = target.where(~masked | (target == -100), 10**15)
    for more in (dict(), dict(reduction="none", upstream=upstream)):
        wanted = expected_ce(x, target, **options, **more)
        more["upstream"] = upstream.masked_fill(masked, torch.nan) if more else None
        loss, grad = run_ce(
            x.masked_fill(masked[:, None], torch.nan), wild, device, **poisoned, **more
        )
        assert_matches((loss, grad), wanted)
        assert not grad[masked].any()


@pytest.mark.parametrize("bad", [torch.nan, torch.inf])
def test_nan_that_counts_comes_out_unless_its_upstream_gradient_is_zero(device, bad):
    x = torch.randn(3, 40)
    x[:2, 33] = bad
    upstream = torch.tensor([1.0, 0.0, 1.0])
    loss, grad = run_ce(x, torch.tensor([1, 2, 3]), device, reduction="none", upstream=upstream)
    assert loss.isnan().tolist() == [True, True, False]
    assert grad[0].isnan().all()
    assert not grad[1].any()
    assert grad[2].isfinite().all()


@pytest.mark.parametrize("names", [[], ["z_loss"], ["softcap"], ["label_smoothing"]])
def test_minus_infinity_masks_a_class(device, names):
    x = torch.randn(3, 600)
    x[:, :520] = -torch.inf
    options = make_tokens((3,), 600, *names)[1] | dict(reduction="none")
    target = torch.tensor([599, 520, 3])
    assert_all_close(run_ce(x, target, device, **options), expected_ce(x, target, **options))


@pytest.mark.parametrize("weights", [[torch.inf, 1], [3e38, -3e38]])
@pytest.mark.parametrize("name", ["token_weight", "weight"])
def test_a_total_weight_that_overflows_gives_nan_and_not_zeros(device, name, weights):
    x, target = 9 * torch.eye(2), torch.arange(2)
    given = torch.tensor(weights)
    options = {name: given if name == "token_weight" else given.abs()}
    found = run_ce(x, target, device, **options)
    found += run_linear([x, torch.eye(2)], target, device, **options)
    assert all(tensor.isnan().all() for tensor in found)
    assert fastctc.total_weight(target, **options).isnan()


@pytest.mark.parametrize(
    "nothing",
    [
        dict(ignore_index=2),
        dict(mask=torch.zeros(4, dtype=torch.bool)),
        dict(token_weight=torch.zeros(4)),
        dict(weight=torch.tensor([1.0, 1.0, 0.0]), label_smoothing=0.1),
        dict(normalizer=0),
        dict(normalizer=torch.zeros(()), reduction="sum"),
    ],
)
@pytest.mark.filterwarnings("error")
def test_a_zero_divisor_gives_zeros(device, nothing):
    loss, grad = run_ce(torch.randn(4, 3), torch.full((4,), 2), device, **nothing)
    assert loss == 0
    assert not grad.any()


@pytest.mark.parametrize("shape", [(0, 5), (2, 0, 5), (0, 3, 5)])
def test_no_tokens(device, shape):
    loss, grad = run_ce(
        torch.empty(shape), torch.empty(shape[:-1], dtype=torch.long), device, dim=-1
    )
    assert (loss.item(), grad.shape) == (0, shape)


@pytest.mark.parametrize("reduction", ["sum", "mean"])
def test_a_normalizer_replaces_the_divisor(device, reduction):
    target, options = make_tokens((9,), 5, "token_weight", "weight")
    for normalizer in (0.25, torch.tensor(7)):
        check(
            device, torch.randn(9, 5), target, reduction=reduction, normalizer=normalizer, **options
        )


@pytest.mark.parametrize("options", [{}, {"softcap": 50.0}, {"softcap": 1e4}])
def test_a_confident_model_keeps_its_digits(device, options):
    x, target = torch.randn(6, 3_000), torch.arange(6)
    x[target, target] = 22
    loss, grad = run_ce(x, target, device, reduction="none", **options)
    wanted = expected_ce(x, target, reduction="none", **options)
    assert wanted[0].max() < 1e-4
    assert_all_close((loss, grad), wanted, tolerance=1e-5)


@pytest.mark.parametrize("scale", [1.0, -0.5, 0.0])
def test_the_softcap_over_its_whole_range(device, scale):
    x, target = torch.zeros(201, 19), torch.full((201,), 9)
    x[:, 9] = torch.linspace(-4.5, 4.5, 201) ** 3 * 3
    options = dict(softcap=30.0, logit_scale=scale, reduction="none")
    wanted = expected_linear([x, torch.eye(19)], target, **options)
    actual = run_linear([x, torch.eye(19)], target, device, **options)
    torch.testing.assert_close(actual[0].double(), wanted[0], rtol=1e-5, atol=1e-15)
    torch.testing.assert_close(actual[1].double(), wanted[1], rtol=1e-5, atol=3e-7)


def test_a_common_offset_costs_no_digits(device):
    target, options = make_tokens((5,), 700, "weight", "label_smoothing")
    check(device, torch.randn(5, 700) + 4096, target, **options)


def test_uniform_logits(device):
    loss, _ = run_ce(
        torch.zeros(2, 1000), torch.tensor([0, 5]), device, label_smoothing=0.3, z_loss=1
    )
    assert loss.item() == pytest.approx(math.log(1000) + math.log(1000) ** 2, rel=1e-6)


def test_float16_takes_the_loss_scale_before_it_is_rounded(device):
    """Unscaled, softmax / N would be zero in float16."""
    target, _ = make_tokens((4,), 2_000)
    check(device, torch.randn(4, 2_000).half(), target, normalizer=2.0**20, upstream=2.0**26)


def test_a_bad_label_that_nobody_checks_gives_nan(device, monkeypatch):
    """As on a GPU, whose values are not copied to the host."""
    monkeypatch.setattr("fastctc._ops.tokens.cross_entropy.check_labels", lambda *args: None)
    x, target = torch.randn(4, 5), torch.tensor([5, 1, -1, 2**40])
    loss, grad = run_ce(x, target, device, weight=torch.rand(5), reduction="none")
    assert loss.isnan().tolist() == [True, False, True, True]
    assert grad.isnan().all(1).tolist() == [True, False, True, True]
    assert fastctc.cross_entropy(x.to(device), target.to(device)).isnan()
