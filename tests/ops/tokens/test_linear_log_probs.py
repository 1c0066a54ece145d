"""`linear_log_probs` and `return_stats` beside float64."""

import pickle
from math import inf, log, nan

import pytest
import torch
import torch.nn.functional as F
from hypothesis import given, settings
from hypothesis import strategies as st
from torch.utils.flop_counter import FlopCounterMode

import fastctc
from devtools.cases.ctc import UNIT_ROUNDOFF
from devtools.cases.tokens import assert_all_close, differentiate, make_layer, make_tokens

TRAINED = ("log_probs", "logsumexp", "entropy")
OPTIONS = ["weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap", "normalizer"]


def by_definition(z, target, counts):
    """Of float64 logits. It shares no code with the op's own plain form."""
    log_p, finite = z.log_softmax(-1), z > -inf
    entropy = -(log_p.exp() * log_p.where(finite, 0)).sum(-1)
    picked = log_p.gather(-1, target.clamp(min=0)[..., None])[..., 0]
    found = [x.where(counts, 0) for x in (picked, entropy, z.logsumexp(-1), z.mean(-1))]
    return fastctc.TokenStats(*found[:2], z.argmax(-1).where(counts, -1), *found[2:])


def exact(x, weight, target, linear_bias, mask=None, logit_scale=1, softcap=None, temperature=1):
    z = logit_scale * F.linear(x, weight, linear_bias)
    z = (softcap * torch.tanh(z / softcap) if softcap else z) / temperature
    return by_definition(z, target, (target != -100) if mask is None else (target != -100) & mask)


def ours(*arguments, **options):
    return fastctc.linear_log_probs(*arguments, entropy=True, **options)


def run(op, layer, target, device="cpu", used=TRAINED, **options):
    """The statistics, and then the gradients of those that are `used`."""
    found = []

    def call(x, weight, bias, *, target, **options):
        found.append(op(x, weight, target, linear_bias=bias, **options))
        return tuple(getattr(found[0], name) for name in used)

    upstream = tuple(
        torch.linspace(i - 1.2, 2, target.numel()).view(target.shape) for i in range(3)
    )
    grads = differentiate(call, layer, device, upstream[: len(used)], target=target, **options)
    return fastctc.TokenStats(*(x.detach().cpu() for x in found[0])), grads[len(used) :]


def assert_stats(actual, wanted, rtol=1e-5, atol=2e-6):
    assert actual.argmax.dtype == torch.int64
    assert {x.dtype for x in actual} == {torch.int64, torch.float32}
    for name, x, y in zip(actual._fields, actual, wanted, strict=True):
        torch.testing.assert_close(
            x.cpu().to(y.dtype), y, rtol=rtol, atol=atol, msg=lambda m, name=name: f"{name}: {m}"
        )


def compare(layer, target, device, **options):
    stats, grads = run(ours, layer, target, device, **options)
    wanted, wanted_grads = run(exact, [x.double() for x in layer], target, **options)
    assert_stats(stats, wanted)
    assert_all_close(grads, wanted_grads, 1e-5)


def with_logits(logits, bias=None):
    """A layer whose products are exact, and whose weight's gradient is that of these logits."""
    bias = torch.zeros(logits.shape[1]) if bias is None else bias
    return torch.eye(len(logits), dtype=logits.dtype), logits.T.contiguous(), bias.to(logits.dtype)


@settings(max_examples=12)
@given(
    names=st.sets(st.sampled_from(["mask", "softcap", "logit_scale"])),
    temperature=st.sampled_from([1.0, 0.6]),
    used=st.sets(st.sampled_from(TRAINED), min_size=1),
    classes=st.integers(2, 70),
    rows=st.sampled_from([4, 100]),
)
def test_any_combination_of_options(device, chunk_rows, names, temperature, used, classes, rows):
    chunk_rows(rows)
    target, options = make_tokens((2, 9), classes, *names)
    layer = make_layer((2, 9), 5, classes, spread=2)
    compare(layer, target, device, used=sorted(used), temperature=temperature, **options)


@pytest.mark.parametrize("classes", [1, 7, 1_031, 9_001])
def test_wide_rows_whose_top_keeps_rising(device, classes):
    logits = torch.randn(4, classes)
    logits[0] += torch.linspace(-30, 30, classes)
    logits[1] -= torch.linspace(-30, 30, classes)
    compare(with_logits(logits), torch.randint(classes, (4,)), device)


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("kind", ["confident", "flat", "masked", "lowest"])
def test_entropy_and_its_gradient(device, dtype, kind):
    """Each row is judged by itself, so that a confident one must keep its digits."""
    classes, bias = 4_203, torch.zeros(4_203)
    logits = torch.randn(4, classes) * (0.1 if kind == "flat" else 2)
    target = torch.tensor([3, 2_100, classes - 1, 9])
    if kind == "confident":
        logits[range(4), target] = torch.tensor([16.0, 20, 25, 30])
    if kind in ("masked", "lowest"):
        bias[torch.rand(classes) < 0.5] = -inf if kind == "masked" else torch.finfo(dtype).min
        bias[10:1_200], bias[target] = bias.min(), 0
    layer = with_logits(logits.to(dtype), bias)
    stats, (_, grad, _) = run(ours, layer, target, device, used=["entropy"])
    wanted, (_, exact_grad, _) = run(exact, [x.double() for x in layer], target, used=["entropy"])
    torch.testing.assert_close(stats.entropy.double(), wanted.entropy, rtol=1e-4, atol=0)
    assert_stats(stats, wanted)
    errors = (grad - exact_grad).norm(dim=0) / exact_grad.norm(dim=0)
    assert errors.max() < (1e-4 if dtype == torch.float32 else 2 * UNIT_ROUNDOFF[dtype])
    assert not grad[bias != 0].any()


def test_a_uniform_row(device):
    layer = with_logits(torch.full((1, 600), 7.0))
    stats, (_, grad, _) = run(ours, layer, torch.tensor([5]), device, used=["entropy"])
    assert (stats.entropy.item(), stats.argmax.item()) == (pytest.approx(log(600)), 0)
    assert not grad.any()


@pytest.mark.parametrize("classes", [20, 9_003])
def test_ties_go_to_the_lowest_class_wherever_they_are(device, classes):
    """The rows start at every alignment."""
    places = [0, 1, 6, 9, classes // 2, classes // 2 + 1, classes - 2, classes - 1]
    logits = torch.randn(len(places), classes).bfloat16()
    for row in range(len(places)):
        logits[row, places[row:]] = 9
    target = torch.zeros(len(places), dtype=torch.int64, device=device)
    _, stats = fastctc.cross_entropy(logits.to(device), target, return_stats=True)
    assert stats.argmax.tolist() == places


@pytest.mark.parametrize("value", [nan, inf])
def test_a_logit_that_is_not_a_number_shows_in_its_token_alone(device, value):
    logits, target = torch.randn(3, 700), torch.tensor([1, 2, -100])
    logits[1:, 600] = value
    _, stats = fastctc.cross_entropy(logits.to(device), target.to(device), return_stats=True)
    for found in (stats.log_probs, stats.entropy, stats.logsumexp):
        assert found.isfinite().tolist() == [True, False, True]
    assert 0 <= stats.argmax[1] < 700


@settings(max_examples=12)
@given(
    names=st.sets(st.sampled_from(OPTIONS)),
    reduction=st.sampled_from(["sum", "mean", "none"]),
    classes=st.integers(2, 70),
    layout=st.sampled_from(["linear", "last", "second"]),
)
def test_return_stats_changes_nothing_else(device, chunk_rows, names, reduction, classes, layout):
    chunk_rows(4)
    target, options = make_tokens((2, 9), classes, *names - {"normalizer" * (reduction == "none")})
    layer, found = make_layer((2, 9), 5, classes, spread=2), []

    def loss(x, matrix, bias, *, target, **options):
        if layout == "linear":
            result = fastctc.linear_cross_entropy(x, matrix, target, linear_bias=bias, **options)
        else:
            dim = -1 if layout == "last" else 1
            logits = F.linear(x, matrix, bias).movedim(-1, dim).contiguous()
            result = fastctc.cross_entropy(logits, target, dim=dim, **options)
        found.append(result)
        return result[0] if options.get("return_stats") else result

    options |= dict(target=target, reduction=reduction)
    actual = differentiate(loss, layer, device, return_stats=True, **options)
    assert_all_close(actual, [x.double() for x in differentiate(loss, layer, device, **options)])
    mask = options.get("mask", True) & (options.get("token_weight", torch.ones(2, 9)) != 0)
    x, weight, bias = (x.double() for x in layer)
    assert_stats(found[0][1], exact(x, weight, target, bias, mask, softcap=options.get("softcap")))
    assert not any(x.requires_grad for x in found[0][1])


def test_tokens_have_statistics_when_the_divisor_is_zero(device):
    layer, target = make_layer((4,), 5, 9), torch.arange(4)
    x, weight, bias = (x.to(device).requires_grad_() for x in layer)
    options = dict(linear_bias=bias, normalizer=0, return_stats=True)
    loss, stats = fastctc.linear_cross_entropy(x, weight, target.to(device), **options)
    assert_stats(stats, exact(layer[0].double(), layer[1].double(), target, layer[2].double()))
    assert not any(x.any() for x in (loss, *torch.autograd.grad(loss, (x, weight, bias))))


@pytest.mark.parametrize("count", [0, 3])
def test_no_token_counts(device, count):
    layer = [x.fill_(nan) for x in make_layer((count,), 5, 9)]
    target = torch.full((count,), -100, device=device)
    fused, grads = run(ours, layer, target, device)
    _, unfused = fastctc.cross_entropy(layer[0].to(device), target, return_stats=True)
    for stats in (fused, unfused):
        assert stats.argmax.tolist() == [-1] * count
        assert not any(x.any() for x in (*stats[:2], *stats[3:], *grads))


def test_only_what_is_documented_has_a_gradient_and_entropy_is_asked_for():
    x, weight, _ = make_layer((3,), 4, 5)
    arguments = (x.requires_grad_(), weight, torch.arange(3))
    assert [x.requires_grad for x in ours(*arguments)] == [True, True, False, True, False]
    stats = fastctc.linear_log_probs(*arguments)
    assert stats.entropy is None
    assert pickle.loads(pickle.dumps(type(stats))) is fastctc.TokenStats


def test_masked_tokens_and_statistics_cost_no_products(skipping):
    x, weight, _ = make_layer((8,), 4, 10)
    target, product = torch.arange(8).where(torch.arange(8) < 5, -100), 2 * 4 * 10
    x, weight = x.requires_grad_(), weight.requires_grad_()
    with FlopCounterMode(display=False) as counter:
        stats = ours(x, weight, target)
        (stats.log_probs + stats.entropy)[:3].sum().backward()
    assert counter.get_total_flops() == product * (5 + 3 * 3)
    with FlopCounterMode(display=False) as counter:
        fastctc.linear_cross_entropy(x, weight, target, return_stats=True)[0].backward()
    assert counter.get_total_flops() == product * 3 * 5


@pytest.mark.parametrize("hooked", [False, True])
def test_the_module(calls, hooked):
    options = dict(logit_scale=0.8, softcap=3.0, temperature=0.7)
    module = fastctc.LinearLogProbs(5, 11, bias=True, entropy=True, **options)
    if hooked:
        module.linear.register_forward_hook(lambda module, args, logits: 2 * logits)
    (target, masks), x = make_tokens((2, 6), 11, "mask"), torch.randn(2, 6, 5)
    weight, bias = ((1 + hooked) * p.detach().double() for p in module.parameters())
    stats = pickle.loads(pickle.dumps(module)) if not hooked else module
    assert_stats(
        stats(x, target, **masks), exact(x.double(), weight, target, bias, **masks, **options)
    )
    assert bool(calls) != hooked
    assert "temperature=0.7" in repr(module)


def test_the_loss_modules_return_statistics():
    head, x, target = fastctc.LinearCrossEntropyLoss(4, 6), torch.randn(3, 4), torch.arange(3)
    loss, stats = head(x, target, return_stats=True)
    torch.testing.assert_close(loss, -stats.log_probs.mean())
    unfused = fastctc.CrossEntropyLoss()(head.linear(x), target, return_stats=True)
    torch.testing.assert_close(unfused, (loss, stats))


@pytest.mark.parametrize(
    ("options", "error", "message"),
    [
        (dict(temperature=0), ValueError, "temperature must be positive"),
        (dict(temperature=torch.ones(())), TypeError, "temperature must be a number"),
        (dict(entropy="yes"), TypeError, "entropy must be True or False"),
        (dict(softcap=0.0), ValueError, "softcap must be positive"),
        (dict(mask=torch.ones(2)), ValueError, "mask must have an entry a token"),
        (dict(target=torch.tensor([0, 5, 1])), ValueError, "target is 5 at index 1"),
        (dict(target=torch.zeros(3)), TypeError, "class indices"),
        (dict(target=torch.arange(2)), ValueError, r"target must have shape \(3,\)"),
    ],
)
def test_bad_arguments(options, error, message):
    x, weight, _ = make_layer((3,), 4, 5)
    with pytest.raises(error, match=message):
        fastctc.linear_log_probs(x, weight, **dict(target=torch.arange(3)) | options)


def test_what_cannot_return_statistics_says_so():
    logits, target = torch.randn(3, 5), torch.arange(3)
    with pytest.raises(ValueError, match="return_stats needs class indices"):
        fastctc.cross_entropy(logits, logits.softmax(1), return_stats=True)
    with pytest.raises(TypeError, match="return_stats must be True or False"):
        fastctc.linear_cross_entropy(logits, torch.eye(5), target, return_stats="no")
    defaults = (None, -100, "mean", 0.0, 1, None, None, None, 0.0, None, False)
    with pytest.raises(ValueError, match="not for subclasses"):
        type("Own", (fastctc.autograd.CrossEntropyFunction,), {}).apply(
            logits, target, *defaults, True
        )
    with pytest.raises(TypeError, match="cannot be subclassed"):
        type("Own", (fastctc.autograd.LinearLogProbsFunction,), {}).apply(
            logits, torch.eye(5), target
        )
