"""A mean divides by the weights' sizes. The oracles are spelt out, so that they test the plain
equivalents too."""

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.ctc import assert_matches, expected, make_case, run
from devtools.cases.heads import make_head, run_head
from devtools.cases.tokens import (
    assert_all_close,
    differentiate,
    expected_ce,
    make_layer,
    make_tokens,
    run_ce,
    run_linear,
)

# Their plain sums are negative, zero, and zero but for rounding.
WEIGHTS = {
    "mostly negative": lambda count: torch.tensor([1.0, -1, -1, -1]).repeat(count // 4),
    "cancelling": lambda count: torch.tensor([1.0, -1]).repeat(count // 2),
    "advantages": lambda count: F.layer_norm(torch.randn(count), (count,)),
}
signed = pytest.mark.parametrize("make_weights", WEIGHTS.values(), ids=WEIGHTS)


def token_mean(logits, target, token_weight, weight=None):
    losses = F.cross_entropy(logits, target, weight, reduction="none")
    shares = token_weight.abs() * (1 if weight is None else weight[target.clamp(min=0)])
    return (token_weight * losses).sum() / shares[target != -100].sum()


def sample_mean(logits, targets, input_lengths, target_lengths, sample_weight):
    labels = (targets, input_lengths, target_lengths)
    losses = F.ctc_loss(logits.log_softmax(-1), *labels, reduction="none")
    return (sample_weight * losses / target_lengths.clamp(min=1)).sum() / sample_weight.abs().sum()


@signed
@pytest.mark.parametrize("classes", [3, 300])  # a CPU has kernels for narrow and for wide rows
def test_cross_entropy(device, make_weights, classes):
    x, token_weight = torch.randn(40, classes), make_weights(40)
    target, options = make_tokens((40,), classes, "weight")
    exact = dict(token_weight=token_weight.double(), weight=options["weight"].double())
    wanted = differentiate(token_mean, [x.double()], target=target, **exact)

    assert_all_close(run_ce(x, target, device, token_weight=token_weight, **options), wanted, 1e-5)
    assert_all_close(expected_ce(x, target, **exact), wanted, 1e-12)


@signed
def test_linear_cross_entropy(device, make_weights):
    def mean(x, matrix, bias):
        return token_mean(F.linear(x, matrix, bias), target, token_weight.double())

    layer, token_weight = make_layer((16,), 4, 20), make_weights(16)
    target = torch.randint(20, (16,))
    wanted = differentiate(mean, [tensor.double() for tensor in layer])
    assert_all_close(run_linear(layer, target, device, token_weight=token_weight), wanted, 1e-5)


@signed
def test_probability_targets(make_weights):
    def mean(logits):
        losses = F.cross_entropy(logits, target.double(), reduction="none")
        return (token_weight * losses).sum() / token_weight.double().abs().sum()

    x, target, token_weight = torch.randn(8, 5), torch.randn(8, 5).softmax(-1), make_weights(8)
    wanted = differentiate(mean, [x.double()])
    assert_all_close(run_ce(x, target, token_weight=token_weight), wanted, 1e-5)


def test_total_weight_keeps_the_sign_of_class_weights_only():
    target, token_weight = torch.tensor([0, 1, 1, -100]), torch.tensor([-2.0, 3, -5, -7])
    weight = torch.tensor([1.0, -0.5])
    assert fastctc.total_weight(target, token_weight=token_weight) == 10
    assert fastctc.total_weight(target, token_weight=token_weight, weight=weight) == -2


def test_negative_class_weights_are_as_in_torch(device):
    x, target = torch.randn(6, 3), torch.tensor([0, 1, 2, 0, 0, 1])
    weight = torch.tensor([2.0, -0.5, 1])
    wanted = differentiate(F.cross_entropy, [x.double()], target=target, weight=weight.double())
    assert_all_close(run_ce(x, target, device, weight=weight), wanted)


@signed
def test_ctc_loss(device, make_weights):
    case, sample_weight = make_case(4, 8, 6, 3), make_weights(4)
    exact = case.with_x(case.x.double())
    wanted = run(exact, op=sample_mean, sample_weight=sample_weight.double())
    options = dict(sample_weight=sample_weight, from_logits=True)
    assert_matches(run(case, device, **options), wanted, tolerance=1e-5)
    assert_matches(expected(case, **options), wanted, tolerance=1e-12)


@signed
@pytest.mark.parametrize("out", [None, 2], ids=["loss", "conditioned"])
def test_fused_ctc_heads(device, make_weights, out):
    head, labels = make_head(4, 6, 3, 7, 2, out)
    sample_weight = make_weights(4)
    given = [labels[name] for name in ("targets", "input_lengths", "target_lengths")]
    logits = F.linear(*(tensor.double() for tensor in head[:3])).transpose(0, 1)
    wanted = sample_mean(logits, *given, sample_weight.double())
    loss, *_ = run_head(head, device, sample_weight=sample_weight, **labels)
    assert loss.item() == pytest.approx(wanted.item(), rel=1e-5, abs=1e-5)
