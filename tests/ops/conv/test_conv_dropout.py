"""The dropout inside `conv_gate`."""

import pytest
import torch
from torch.utils.checkpoint import checkpoint

import fastctc
from devtools.cases.conv import (
    assert_matches,
    assert_same_bits,
    expected,
    gate_case,
    ours,
    run,
    torchs,
)
from fastctc._primitives.dropout import draws

CASE = gate_case(2, 11, 12, 3)


def mask_of(shape, p, device="cpu"):
    """With a = 1, a zero weight and a bias of 1, the result is dropout's factor."""
    case = gate_case(*shape, 1)
    case = {
        k: torch.zeros_like(v) if k == "weight" else torch.ones_like(v) for k, v in case.items()
    }
    return ours(**{k: v.to(device) for k, v in case.items()}, dropout_p=p).cpu()


def test_every_backend_drops_the_same_elements(device):
    shape = (2, 130, 37)
    torch.manual_seed(5)
    factor = mask_of(shape, 0.25, device)
    torch.manual_seed(5)
    kept = draws(torch.randint(1 << 62, (), device=device).cpu(), shape) >= 1 << 22
    assert torch.equal(factor, kept * torch.tensor(4 / 3))


def test_backward_uses_forwards_mask(device):
    options = dict(activation="silu", lengths=[11, 7])
    actual = run(CASE, device, dropout_p=0.3, **options)
    kept = actual["out"] != 0
    assert 0.6 < kept[0].float().mean() < 0.8
    wanted = expected(CASE, op=lambda **kw: torchs(**kw) * kept / 0.7, **options)
    assert_matches(actual, wanted)


@pytest.mark.parametrize("p", [0.01, 0.1, 0.5, 0.9])
def test_rate_scale_and_independence(p):
    factor = mask_of((4, 300, 512), p)
    assert factor.unique().tolist() == [0, pytest.approx(1 / (1 - p))]
    # Standardised, a sum of n of these over sqrt(n) is close to N(0, 1), and so for products.
    z = ((factor == 0).double() - p) / (p * (1 - p)) ** 0.5
    again = ((mask_of(z.shape, p) == 0).double() - p) / (p * (1 - p)) ** 0.5
    pairs = [z * z.roll(step, dim) for dim in range(3) for step in (1, 3)]
    for values in (z, z * again, *pairs):
        assert values.sum().abs() < 4.5 * values.numel() ** 0.5
    for dims in ((0, 1), (0, 2)):  # no channel or frame has a rate of its own
        assert z.sum(dims).var() / (z.numel() / len(z.sum(dims))) == pytest.approx(1, abs=0.3)


def test_everything_dropped(device):
    assert not any(result.any() for result in run(CASE, device, dropout_p=1.0).values())


def test_a_fresh_mask_each_call_and_the_same_after_seeding(device):
    case = {k: v.to(device) for k, v in CASE.items()}
    torch.manual_seed(3)
    first, second = (ours(**case, dropout_p=0.5) for _ in range(2))
    torch.manual_seed(3)
    assert torch.equal(ours(**case, dropout_p=0.5), first)
    assert not torch.equal(first == 0, second == 0)


def test_the_mask_does_not_depend_on_strides_or_threads(threads):
    case, results = gate_case(3, 200, 40, 3), []
    for count, x in [(1, case["x"]), (3, case["x"].transpose(0, 1).contiguous().transpose(0, 1))]:
        threads(count)
        torch.manual_seed(3)
        results.append(ours(**case | {"x": x}, dropout_p=0.5))
    assert torch.equal(*results)


def test_without_dropout_the_generator_is_left_alone():
    before = torch.get_rng_state()
    ours(**CASE)
    assert torch.equal(torch.get_rng_state(), before)


@pytest.mark.parametrize("reentrant", [False, True])
def test_checkpointing_replays_the_mask(device, reentrant):
    module = fastctc.ConvGate(24, 3, dropout_p=0.5, device=device)
    results = []
    for call in (module, lambda x: checkpoint(module, x, use_reentrant=reentrant)):
        torch.manual_seed(3)
        module.zero_grad()
        x = CASE["x"].to(device, copy=True).requires_grad_()
        call(x).square().sum().backward()
        results.append([x.grad, *(parameter.grad for parameter in module.parameters())])
    assert_same_bits(*results)


def test_a_checkpoint_may_be_computed_again_on_another_backend(calls):
    def op(**case):
        with fastctc.use_backend("reference"):
            return checkpoint(ours, use_reentrant=False, **case)

    torch.manual_seed(3)
    mixed = run(CASE, op=op, dropout_p=0.5)
    assert [backend for backend, _ in calls] == ["reference", "cpu", "reference"]
    torch.manual_seed(3)
    assert_matches(mixed, expected(CASE, op=ours, dropout_p=0.5))


def test_the_module_drops_only_in_training():
    module = fastctc.ConvGate(24, 3, dropout_p=0.5)
    assert (module(CASE["x"]) == 0).any()
    assert module.eval()(CASE["x"]).all()


def test_backward_under_torch_func_has_the_mask_of_its_forward_pass():
    """It computes the forward pass again. The result is linear in the gate, x's first half."""
    channels = len(CASE["weight"])

    def loss(x):
        out = ours(**CASE | {"x": x}, dropout_p=0.5)
        return out.sum(), out

    x = CASE["x"].expand(2, -1, -1, -1)
    grad, out = torch.vmap(torch.func.grad(loss, has_aux=True), randomness="different")(x)
    torch.testing.assert_close((grad * x)[..., :channels], out)
    assert not torch.equal(out[0] == 0, out[1] == 0)
