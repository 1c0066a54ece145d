"""Faults that users have reported of other convolutions, and the modules that ours stand in for."""

import pytest
import torch
from torch import nn

import fastctc
from devtools.cases.conv import (
    assert_matches,
    assert_same_bits,
    check,
    depthwise_case,
    expected,
    gate_case,
    poisoned,
    run,
    upstream_for,
)


@pytest.mark.parametrize("make", [depthwise_case, gate_case])
def test_a_short_clip_beside_a_long_one_is_as_if_alone(device, make):
    """espnet/espnet#6660, pytorch/audio#4205: with K 31, its last 15 frames changed."""
    case, lengths = make(2, 50, 8, 31), [50, 20]
    upstream = upstream_for(case)
    upstream[0] = 0  # which leaves the short clip's share of the parameters' gradients
    batched = run(poisoned(case, lengths), device, upstream=upstream, lengths=lengths)
    alone = run(case | {"x": case["x"][1:, :20]}, device, upstream=upstream[1:, :20])
    for name in ("out", "x"):
        assert_same_bits(batched.pop(name)[1:, :20], alone.pop(name))
    assert_matches(batched, alone)


@pytest.mark.parametrize(("size", "time"), [(6, 2), (33, 1), (64, 70), (100, 9), (255, 260)])
def test_long_and_even_kernels_and_input_shorter_than_them(device, size, time):
    """Dao-AILab/causal-conv1d#8: widths above 4 were refused."""
    check(gate_case(1, time, 8, size), device, padding="causal" if size == 33 else "same")


def compare_modules(ours, theirs, case, device):
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours.load_state_dict(theirs.state_dict())
    theirs.load_state_dict(ours.state_dict())
    upstream, results = upstream_for(case), []
    for module, place, dtype in [(ours, device, torch.float32), (theirs, "cpu", torch.float64)]:
        x = case["x"].to(place, dtype, copy=True).requires_grad_()
        out = module.to(place, dtype)(x)
        out.backward(upstream.to(out))
        grads = {name: parameter.grad.cpu() for name, parameter in module.named_parameters()}
        results.append({"out": out.detach().cpu(), "x": x.grad.cpu(), **grads})
    assert_matches(*results)


class ChannelsLast(nn.Conv1d):
    def forward(self, x):
        return super().forward(x.mT).mT


@pytest.mark.filterwarnings("ignore:Using padding='same' with even kernel")
@pytest.mark.parametrize(("size", "bias"), [(7, True), (4, False)])
def test_depthwise_conv1d_stands_in_for_nn_conv1d(device, size, bias):
    theirs = ChannelsLast(12, 12, size, padding="same", groups=12, bias=bias)
    ours = fastctc.DepthwiseConv1d(12, size, bias=bias)
    compare_modules(ours, theirs, depthwise_case(1, 20, 12, size), device)


def test_depthwise_conv1d_starts_as_nn_conv1d_does():
    states = []
    for make in (lambda: fastctc.DepthwiseConv1d(12, 7), lambda: nn.Conv1d(12, 12, 7, groups=12)):
        torch.manual_seed(1)
        states.append(make().state_dict())
    torch.testing.assert_close(*states)


@pytest.fixture(scope="module")
def cgmlp():
    reason = "needs `pip install --no-deps espnet==202511 typeguard`"
    return pytest.importorskip("espnet2.asr.layers.cgmlp", reason=reason)


def test_conv_gate_stands_in_for_espnets_gating_unit(cgmlp, device):
    theirs = cgmlp.ConvolutionalSpatialGatingUnit(48, 31, 0.1, False, "identity").eval()
    ours = fastctc.ConvGate(48, 31, eps=theirs.norm.eps, dropout_p=0.1).eval()
    compare_modules(ours, theirs, gate_case(1, 40, 24, 31), device)


def test_conv_gate_takes_in_the_gelu_of_espnets_cgmlp(cgmlp):
    theirs = cgmlp.ConvolutionalGatingMLP(8, 48, 31, 0.0, False, "identity").double()
    for parameter in theirs.parameters():
        nn.init.normal_(parameter)
    ours = fastctc.ConvGate(48, 31, eps=1e-12, activation="gelu")
    ours.load_state_dict(theirs.csgu.state_dict())
    x = torch.randn(2, 40, 8, dtype=torch.float64)
    out = theirs.channel_proj2(ours(theirs.channel_proj1[0](x).float()).double())
    assert_matches({"out": out}, {"out": theirs(x, None)})


def test_the_modules_pass_on_their_settings():
    case, options = gate_case(2, 9, 6, 4), dict(eps=0.1, padding=(2, 1), activation="silu")
    gate = fastctc.ConvGate(12, 4, dtype=torch.float64, **options)
    gate.norm.load_state_dict({"weight": case["norm_weight"], "bias": case["norm_bias"]})
    gate.conv.load_state_dict({"weight": case["weight"], "bias": case["bias"]})
    wanted = expected(case, lengths=[9, 5], **options)["out"]
    torch.testing.assert_close(gate(case["x"].double(), [9, 5]), wanted)

    case, options = depthwise_case(2, 9, 6, 4), dict(padding="causal", residual=True)
    conv = fastctc.DepthwiseConv1d(6, 4, dtype=torch.float64, **options)
    conv.load_state_dict({"weight": case["weight"], "bias": case["bias"]})
    wanted = expected(case, lengths=[9, 5], **options)["out"]
    torch.testing.assert_close(conv(case["x"].double(), [9, 5]), wanted)
    assert repr(conv) == "DepthwiseConv1d(6, 4, bias=True, padding='causal', residual=True)"
