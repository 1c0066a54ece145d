"""`linear_log_probs` with K targets for each token."""

import math

import pytest
import torch
import torch.nn.functional as F

import fastctc
from devtools.cases.tokens import assert_all_close, differentiate, make_layer, run_linear


def ours(x, weight, target, **options):
    stats = fastctc.linear_log_probs(x, weight, target, entropy=True, **options)
    return stats.log_probs, stats.logsumexp, stats.entropy


def by_hand(x, weight, target, linear_bias, mask=None, softcap=None, temperature=1.0):
    logits = F.linear(x, weight, linear_bias)
    logits = (softcap * torch.tanh(logits / softcap) if softcap else logits) / temperature
    log_p = logits.log_softmax(-1)
    counts = (target != -100) & (True if mask is None else mask[..., None])
    entropy = -(log_p.exp() * log_p).sum(-1)
    log_probs = log_p.gather(-1, target.clamp(min=0)) * counts
    return log_probs, logits.logsumexp(-1) * counts.any(-1), entropy * counts.any(-1)


def assert_right(layer, target, device, tolerance=3e-6, **options):
    wanted = run_linear([tensor.double() for tensor in layer], target, op=by_hand, **options)
    assert_all_close(run_linear(layer, target, device, op=ours, **options), wanted, tolerance)


@pytest.mark.parametrize("picks", [1, 6])
@pytest.mark.parametrize("options", [{}, dict(softcap=2.5, temperature=0.8)], ids=str)
def test_repeated_ignored_and_masked_targets(device, chunk_rows, picks, options):
    chunk_rows(8)
    target = torch.randint(9, (3, 9, picks)).masked_fill(torch.rand(3, 9, picks) < 0.2, -100)
    target[0, 0] = -100
    upstream = (torch.randn(3, 9, picks), torch.randn(3, 9), torch.randn(3, 9))
    options = options | dict(mask=torch.rand(3, 9) < 0.8, upstream=upstream)
    assert_right(make_layer((3, 9), 6, 41, spread=2), target, device, **options)


def test_a_confident_target_keeps_its_digits(device):
    logits = torch.randn(4, 30)
    logits[:, 7] = 24
    layer = (logits, torch.eye(30), torch.zeros(30))
    target = torch.tensor([3, 7, 11]).expand(4, 3)
    upstream = (torch.tensor([0.0, 1.0, 0.0]).expand(4, 3), torch.zeros(4), torch.zeros(4))
    wanted = run_linear([t.double() for t in layer], target, op=by_hand, upstream=upstream)
    found = run_linear(layer, target, device, op=ours, upstream=upstream)
    assert_all_close([found[0][:, 1], found[3]], [wanted[0][:, 1], wanted[3]], 1e-5)


def test_distillation_from_a_teachers_top_k_in_bfloat16(half_products):
    layer = make_layer((20,), 16, 200, torch.bfloat16, spread=3)
    values, target = (F.linear(*layer).float() + 0.3 * torch.randn(20, 200)).topk(8)
    upstream = (-values.softmax(1), torch.zeros(20), torch.zeros(20))
    assert_right(layer, target, "cpu", 5e-2, upstream=upstream)


def test_a_target_without_probability(device):
    x, weight, bias = make_layer((2,), 6, 9)
    bias[4] = -math.inf
    target = torch.tensor([[4, 1], [4, 4]])
    found = ours(x.to(device), weight.to(device), target, linear_bias=bias.to(device))[0]
    torch.testing.assert_close(
        found.cpu(), F.linear(x, weight, bias).log_softmax(1).gather(1, target)
    )


def test_a_hooked_module_and_torch_compile_give_the_same():
    module = fastctc.LinearLogProbs(6, 9, entropy=True)
    x, target = torch.randn(5, 6), torch.randint(9, (5, 3)).index_fill(1, torch.tensor(0), -100)

    def run(x):
        return module(x, target, mask=torch.arange(5) > 0)[:2]

    wanted = differentiate(run, [x])
    compiled = torch.compile(run, backend="aot_eager", fullgraph=True)
    assert_all_close(differentiate(compiled, [x]), wanted)
    module.linear.register_forward_hook(lambda *_: None)
    assert_all_close(differentiate(run, [x]), wanted)


@pytest.mark.parametrize(
    ("target", "message"),
    [
        (torch.tensor([[0, 1], [2, 9]]), r"target is 9 at index \(1, 1\)"),
        (torch.ones(2, 0).long(), "one more dimension"),
        (torch.ones(3, 2).long(), "one more dimension"),
    ],
)
def test_bad_targets(target, message):
    with pytest.raises(ValueError, match=message):
        ours(*make_layer((2,), 6, 9)[:2], target)
