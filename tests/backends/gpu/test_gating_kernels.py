"""The gating kernels on a full GPU, and in a captured graph."""

import pytest
import torch

from devtools import simulated_gpu
from devtools.cases.conv import (
    assert_matches,
    assert_same_bits,
    depthwise_case,
    expected,
    glu_case,
    ours,
    run,
    upstream_for,
)
from gpu_cases import capture, never_waiting, on_both_backends

SILU = dict(padding="causal", activation="silu")


def documents(batch, time):
    """Of about 100 frames, and every fifth is padding."""
    runs = (torch.rand(batch, time) < 0.01).cumsum(1)
    return runs.masked_fill(runs % 5 == 4, -1)


@pytest.mark.parametrize("size", [4, 31])
@pytest.mark.parametrize("kind", ["glu", "packed", "stream"])
@on_both_backends
def test_a_full_gpu_gives_the_right_bits_every_time(device, kind, size):
    """Each block takes several tiles and most begin inside a sample, so a missing barrier shows."""
    batch, time, channels = (2, 270, 16) if simulated_gpu.is_active() else (25, 520, 2048)
    shape, half = (batch, time, channels, size), dict(dtype=torch.bfloat16)
    options = dict(lengths=[0 if b == 7 else time - 9 * b for b in range(batch)])
    if kind == "glu":
        case = glu_case(*shape, **half)
    elif kind == "packed":
        case, options = depthwise_case(*shape, **half), SILU | dict(seq_idx=documents(batch, time))
    else:
        case = depthwise_case(*shape, gate=True, input_gate=True, state=size - 1, **half)
        options |= SILU | dict(residual=True)
    first = run(case, device, **options)
    assert_matches(first, expected(case, device=device, **options), tolerance=1e-5)
    for _ in range(3):
        assert_same_bits(run(case, device, **options), first)


@pytest.mark.parametrize("size", [4, 7])
@on_both_backends
def test_a_captured_graph_follows_the_documents(device, size):
    case = depthwise_case(2, 300, 16, size)
    tensors = {name: x.to(device).requires_grad_() for name, x in case.items()}
    upstream = upstream_for(case).to(device)
    seq_idx = torch.zeros(2, 300, dtype=torch.int32, device=device)

    def step():
        out = ours(**tensors, seq_idx=seq_idx, **SILU)
        grads = torch.autograd.grad(out, list(tensors.values()), upstream)
        return dict(zip(["out", *tensors], [out.detach(), *grads], strict=True))

    graph, results = capture(step, device)
    with never_waiting():
        step()
    seq_idx.copy_(later := documents(2, 300))
    graph.replay()
    results = {name: result.cpu() for name, result in results.items()}
    assert_matches(results, expected(case, seq_idx=later, **SILU))
