"""What test_graphs.py leaves out of the convolutions: dropout, many tiles and bad lengths."""

import pytest
import torch

import fastctc
from devtools import simulated_gpu
from devtools.cases.conv import (
    assert_matches,
    assert_same_bits,
    causal,
    depthwise_case,
    expected,
    gate_case,
    ours,
    packed,
    run,
    torchs,
    upstream_for,
)
from gpu_cases import capture, never_waiting, on_both_backends

CASE = gate_case(3, 200, 64, 31)


def leaves(case, device):
    return {k: v.to(device).requires_grad_() for k, v in case.items()}


def step(tensors, upstream, lengths):
    out = ours(**tensors, lengths=lengths, activation="gelu", dropout_p=0.5)
    grads = torch.autograd.grad(out, list(tensors.values()), upstream)
    return dict(zip(["out", *tensors], [out.detach(), *grads], strict=True))


def check_step(results, case, lengths):
    results = {name: result.cpu() for name, result in results.items()}
    factor = 2 * (results["out"] != 0)
    options = dict(lengths=lengths, activation="gelu")
    assert_matches(results, expected(case, op=lambda **kw: torchs(**kw) * factor, **options))


@pytest.mark.parametrize("on_host", [False, True])
@on_both_backends
def test_no_synchronisation(device, on_host):
    lengths, place = [200, 130, 7], "cpu" if on_host else device
    arguments = (
        leaves(CASE, device),
        upstream_for(CASE).to(device),
        torch.tensor(lengths, device=place),
    )
    step(*arguments)
    with never_waiting():
        results = step(*arguments)
    check_step(results, CASE, lengths)


@pytest.mark.parametrize("on_host", [False, True])
@on_both_backends
def test_no_synchronisation_for_packed_rows_with_float32_parameters(device, on_host):
    case, seq_idx = depthwise_case(2, 40, 16, 4), packed([9, 31], [2, 30, -8]).int()
    case["x"] = case["x"].half()
    tensors, upstream = leaves(case, device), upstream_for(case).to(device)
    given = seq_idx if on_host else seq_idx.to(device)

    def causal_step():
        x, weight, bias = tensors.values()
        out = fastctc.causal_conv1d_fn(x.mT, weight[:, 0], bias, given, activation="silu").mT
        return out.detach(), *torch.autograd.grad(out, [x, weight, bias], upstream)

    causal_step()
    with never_waiting():
        results = causal_step()
    actual = {name: result.cpu() for name, result in zip(["out", *case], results, strict=True)}
    assert_matches(actual, expected(case, seq_idx=seq_idx, padding="causal", activation="silu"))


@on_both_backends
def test_a_captured_graph_keeps_frames_adjacent(device):
    case = depthwise_case(2, 600, 24, 4, dtype=torch.bfloat16)
    tensors = leaves(case | {"x": case["x"].mT.contiguous().mT}, device)
    upstream = upstream_for(case).mT.contiguous().mT.to(device)

    def causal_step():
        out = causal(**tensors, activation="silu")
        return out.detach(), *torch.autograd.grad(out, list(tensors.values()), upstream)

    graph, results = capture(causal_step, device)
    second = depthwise_case(2, 600, 24, 4, dtype=torch.bfloat16, seed=1)
    for name, value in second.items():
        tensors[name].detach().copy_(value)
    graph.replay()
    assert all(result.mT.is_contiguous() for result in results[:2])
    actual = {name: result.cpu() for name, result in zip(["out", *case], results, strict=True)}
    assert_matches(actual, expected(second, padding="causal", activation="silu"))


@on_both_backends
def test_a_captured_graph_follows_its_inputs_and_draws_fresh_masks(device):
    tensors, lengths = leaves(CASE, device), torch.tensor([200, 130, 7], device=device)
    arguments = (tensors, upstream_for(CASE).to(device), lengths)
    graph, results = capture(lambda: step(*arguments), device)
    second, masks = gate_case(3, 200, 64, 31, seed=1), []
    for name, value in second.items():
        tensors[name].detach().copy_(value)
    lengths.copy_(torch.tensor([64, 0, 199]))
    for _ in range(2):
        graph.replay()
        check_step(results, second, [64, 0, 199])
        masks.append(results["out"] == 0)
    assert not torch.equal(*masks)


@pytest.mark.parametrize(
    ("make", "size", "dtype"),
    [
        (depthwise_case, 31, torch.bfloat16),
        (gate_case, 31, torch.bfloat16),
        pytest.param(gate_case, 31, torch.float32, marks=pytest.mark.release),
        pytest.param(gate_case, 65, torch.bfloat16, marks=pytest.mark.release),
    ],
)
@on_both_backends
def test_a_full_gpu_gives_the_right_bits_every_time(device, make, size, dtype):
    """Each block takes several tiles and most begin inside a sample, so a missing barrier shows."""
    batch, time, channels = (2, 270, 16) if simulated_gpu.is_active() else (25, 520, 2048)
    case = make(batch, time, channels, size, dtype=dtype)
    lengths = [0 if b == 7 else time - 9 * b for b in range(batch)]
    first = run(case, device, lengths=lengths)
    assert_matches(first, expected(case, device=device, lengths=lengths), tolerance=1e-5)
    for _ in range(3):
        assert_same_bits(run(case, device, lengths=lengths), first)


@on_both_backends
def test_a_bad_length_gives_nan_or_with_debugging_an_error(device, monkeypatch):
    tensors, lengths = leaves(CASE, device), torch.tensor([200, 10**8, 7], device=device)
    assert ours(**tensors, lengths=lengths).isnan().any(2).any(1).tolist() == [False, True, False]
    monkeypatch.setenv("FASTCTC_DEBUG", "1")
    with pytest.raises(ValueError, match="lengths is 100000000 for sample 1"):
        ours(**tensors, lengths=lengths)
