"""The convolutions' promises that only a GPU can test."""

import pytest
import torch

from conv_cases import (
    assert_matches,
    assert_same_bits,
    depthwise_case,
    expected,
    gate_case,
    ours,
    run,
    torchs,
    upstream_for,
)

pytestmark = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")

on_both_backends = pytest.mark.parametrize("device", ["triton", "cuda-gpu"], indirect=True)
CASE = gate_case(3, 200, 64, 31)


def leaves(case):
    return {k: v.cuda().requires_grad_() for k, v in case.items()}


def step(tensors, upstream, lengths):
    out = ours(**tensors, lengths=lengths, activation="gelu", dropout_p=0.5)
    grads = torch.autograd.grad(out, list(tensors.values()), upstream)
    return dict(zip(["out", *tensors], [out.detach(), *grads], strict=True))


def check_step(results, case, lengths):
    results = {name: result.cpu() for name, result in results.items()}
    factor = 2 * (results["out"] != 0)
    options = dict(lengths=lengths, activation="gelu")
    assert_matches(results, expected(case, op=lambda **kw: torchs(**kw) * factor, **options))


def test_triton_is_the_automatic_choice(calls):
    run(CASE, "cuda")
    assert calls == [("triton", "conv_forward"), ("triton", "conv_backward")]


@pytest.mark.parametrize("place", ["cpu", "cuda"])
@on_both_backends
def test_no_synchronisation(device, place):
    lengths = [200, 130, 7]
    arguments = (leaves(CASE), upstream_for(CASE).cuda(), torch.tensor(lengths, device=place))
    step(*arguments)
    torch.cuda.set_sync_debug_mode("error")
    try:
        results = step(*arguments)
    finally:
        torch.cuda.set_sync_debug_mode("default")
    check_step(results, CASE, lengths)


@on_both_backends
def test_a_captured_graph_follows_its_inputs_and_draws_fresh_masks(device):
    tensors, lengths = leaves(CASE), torch.tensor([200, 130, 7], device="cuda")
    arguments = (tensors, upstream_for(CASE).cuda(), lengths)
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        step(*arguments)
    with torch.cuda.graph(graph, stream=stream):
        results = step(*arguments)
    second, masks = gate_case(3, 200, 64, 31, seed=1), []
    for name, value in second.items():
        tensors[name].detach().copy_(value)
    lengths.copy_(torch.tensor([64, 0, 199]))
    for _ in range(2):
        graph.replay()
        check_step(results, second, [64, 0, 199])
        masks.append(results["out"] == 0)
    assert not torch.equal(*masks)


@pytest.mark.parametrize("make", [depthwise_case, gate_case])
@on_both_backends
def test_a_full_gpu_gives_the_right_bits_every_time(device, make):
    """Enough tiles that each block takes several, where a missing barrier would show."""
    case, lengths = make(24, 376, 2048, 31, dtype=torch.bfloat16), [376 - 9 * b for b in range(24)]
    first = run(case, device, lengths=lengths)
    assert_matches(first, expected(case, device=device, lengths=lengths), device, tolerance=1e-5)
    for _ in range(3):
        assert_same_bits(run(case, device, lengths=lengths), first)


@on_both_backends
def test_a_bad_length_gives_nan_or_with_debugging_an_error(device, monkeypatch):
    tensors, lengths = leaves(CASE), torch.tensor([200, 10**8, 7], device="cuda")
    assert ours(**tensors, lengths=lengths).isnan().any(2).any(1).tolist() == [False, True, False]
    monkeypatch.setenv("FASTCTC_DEBUG", "1")
    with pytest.raises(ValueError, match="lengths is 100000000 for sample 1"):
        ours(**tensors, lengths=lengths)
