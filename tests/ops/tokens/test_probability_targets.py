"""`cross_entropy` and `linear_cross_entropy` with probabilities as targets."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.distillation import in_float64
from devtools.cases.tokens import (
    assert_all_close,
    differentiate,
    make_layer,
    make_tokens,
    run_ce,
    run_linear,
)

EVERY_OPTION = ("weight", "token_weight", "mask", "label_smoothing", "z_loss", "softcap")


def by_hand(
    logits, target, weight, token_weight, mask, label_smoothing, z_loss, softcap, reduction
):
    logits = softcap * torch.tanh(logits / softcap)
    options = dict(reduction="none", label_smoothing=label_smoothing)
    losses = F.cross_entropy(logits.movedim(-1, 1), target.movedim(-1, 1), weight, **options)
    losses = token_weight * mask * (losses + z_loss * logits.logsumexp(-1) ** 2)
    return losses if reduction == "none" else losses.sum() / (token_weight * mask).sum()


@pytest.mark.parametrize("shape", [(7,), (5, 530), (3, 21, 4)])
@pytest.mark.parametrize("reduction", ["none", "sum", "mean"])
def test_it_is_torchs_loss_on_our_kernels(device, calls, shape, reduction):
    x, target = 3 * torch.randn(shape), torch.rand(shape)
    weight = torch.rand(shape[len(shape) > 1])
    options = dict(weight=weight, label_smoothing=0.1, reduction=reduction)
    wanted = run_ce(x.double(), target.double(), op=F.cross_entropy, **in_float64(options))
    assert_all_close(run_ce(x, target, device, **options), wanted)
    assert {"divergence", "divergence_gradient"} <= {name for _, name in calls}


@pytest.mark.parametrize("reduction", ["none", "mean"])
def test_every_option_in_a_head(device, chunk_rows, reduction):
    chunk_rows(8)
    layer = make_layer((3, 9), 6, 50)
    target = torch.randn(3, 9, 50).softmax(-1)
    options = make_tokens((3, 9), 50, *EVERY_OPTION)[1] | dict(reduction=reduction)

    def plain(x, matrix, target, linear_bias, **options):
        return by_hand(-0.7 * F.linear(x, matrix, linear_bias), target, **options)

    wanted = run_linear(
        [t.double() for t in layer], target.double(), op=plain, **in_float64(options)
    )
    target[~options["mask"]] = math.nan
    assert_all_close(run_linear(layer, target, device, logit_scale=-0.7, **options), wanted)


def test_a_confident_row_and_classes_without_probability(device):
    x, labels = torch.randn(3, 40), torch.tensor([5, 0, 39])
    x[range(3), labels] = 25
    x[:, 7] = -math.inf
    wanted = run_ce(x.double(), labels, op=F.cross_entropy)
    assert_all_close(run_ce(x, F.one_hot(labels, 40).float(), device), wanted, 1e-5)


def test_counts_as_targets_do_not_overflow_float16(half_products):
    layer = make_layer((12,), 8, 30, torch.float16)
    target = torch.zeros(12, 30).index_fill(1, torch.tensor(3), 300)
    wanted = run_linear([tensor.double() for tensor in layer], target.double())
    assert_all_close(run_linear(layer, target), wanted, 3e-3)


def test_a_head_gives_probabilities_the_gradient_that_they_ask_for():
    x, weight, _ = make_layer((5,), 6, 9)
    inputs = [x, weight, torch.rand(5, 9)]

    def plain(x, weight, target):
        return F.cross_entropy(2 * F.linear(x, weight), target)

    wanted = differentiate(plain, [tensor.double() for tensor in inputs])
    assert_all_close(differentiate(fastctc.linear_cross_entropy, inputs, logit_scale=2), wanted)


def test_the_heads_module_does_not_call_its_layer(monkeypatch):
    module = fastctc.LinearCrossEntropyLoss(6, 9)
    x, target = torch.randn(5, 6), torch.rand(5, 9)
    wanted = F.cross_entropy(module.linear(x), target)
    monkeypatch.setattr(F, "linear", None)
    torch.testing.assert_close(module(x, target), wanted)


@pytest.mark.parametrize("fused", [False, True])
def test_under_torch_compile(fused):
    layer = make_layer((5,), 6, 9)[:2]
    target = torch.rand(5, 9)

    def loss(x, weight):
        if fused:
            return fastctc.linear_cross_entropy(x, weight, target)
        return fastctc.cross_entropy(F.linear(x, weight), target)

    compiled = torch.compile(loss, backend="aot_eager", fullgraph=True)
    assert_all_close(differentiate(compiled, layer), differentiate(loss, layer))


@pytest.mark.parametrize("weights", [[torch.inf, 1], [3e38, -3e38]])
def test_a_total_weight_that_overflows_gives_nan_and_not_zeros(device, weights):
    found = run_ce(9 * torch.eye(2), torch.eye(2), device, token_weight=torch.tensor(weights))
    assert all(tensor.isnan().all() for tensor in found)
