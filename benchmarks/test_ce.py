"""`cross_entropy` beside its peers: `pytest benchmarks`. A workload fails below its "must"."""

import importlib.util

import pytest
import torch
import torch.nn.functional as F

import fastctc
from ce_cases import assert_all_close, torch_ce
from ctc_cases import UNIT_ROUNDOFF
from measure import MIB, compare, gradient_step, on_backend, peak_bytes, with_other_backends

GPU = torch.cuda.is_available()


def make_inputs(tokens, classes, device, dtype=torch.float32):
    torch.manual_seed(0)
    x = torch.randn(tokens, classes, device=device, dtype=dtype)
    return x, torch.randint(classes, (tokens,), device=device), torch.rand(tokens, device=device)


def contenders(x, target, weight):
    def ours(x):
        return fastctc.cross_entropy(x, target, token_weight=weight, normalizer=1)

    def eager(x):
        return (F.cross_entropy(x.float(), target, reduction="none") * weight).sum()

    steps = with_other_backends(gradient_step(ours, [x]), x.device)
    rows = slice(0, 256)  # the sum's rows do not depend on each other
    exact = gradient_step(
        lambda x: torch_ce(x, target[rows], token_weight=weight[rows], reduction="sum"),
        [x[rows].double()],
    )()
    for step in steps.values():
        loss, grad = step()
        torch.testing.assert_close(loss, eager(x))
        assert_all_close([grad[rows]], exact[1:], UNIT_ROUNDOFF.get(x.dtype, 3e-6))
    compiled = torch.compile(eager, dynamic=False)
    return steps | {"eager": gradient_step(eager, [x]), "compile": gradient_step(compiled, [x])}


def test_ce_gpt(benchmark, report):
    def verdict(s):
        eager, compiled = s["eager"] / s["fastctc"], s["compile"] / s["fastctc"]
        return f"{eager:.1f}x eager (must 3, aim 8), {compiled:.1f}x compile (must 1.5)"

    device = torch.device("cpu")
    steps = contenders(*make_inputs(2_048, 50_257, device))
    seconds, _ = compare(benchmark, report, "ce-gpt", steps, device, verdict)
    assert seconds["fastctc"] <= min(seconds["eager"] / 3, seconds["compile"] / 1.5)


@pytest.mark.skipif(not GPU, reason="needs a GPU")
@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
@pytest.mark.parametrize("classes", [128_256, 50_257])
def test_ce_llama(benchmark, report, classes, dtype):
    device = torch.device("cuda")
    x, target, weight = make_inputs(8_192, classes, device, dtype)
    steps, room = contenders(x, target, weight), torch.empty_like(x)
    if importlib.util.find_spec(
        "liger_kernel"
    ):  # it has no token weights, and overwrites its input
        from liger_kernel.transformers.functional import liger_cross_entropy

        steps["liger"] = gradient_step(lambda x: liger_cross_entropy(x, target), [x.clone()])
    peers = [name for name in steps if "fastctc" not in name]
    steps["copy"] = lambda: room.copy_(x)

    def ratios(s):  # ours is two reads and a write, and a copy one of each
        return min(s[name] for name in peers) / s["fastctc"], 1.5 * s["copy"] / s["fastctc"]

    def verdict(s):
        return "{:.2f}x the peer (must 1), {:.0%} of copy bandwidth (must 85%)".format(*ratios(s))

    seconds, _ = compare(benchmark, report, f"ce-llama V={classes} {dtype}", steps, device, verdict)
    assert ratios(seconds)[0] >= 1
    assert ratios(seconds)[1] >= 0.85


@pytest.mark.parametrize("in_place", [False, True])
@pytest.mark.parametrize("device", ["cpu", *["cuda"] * GPU])
def test_nothing_vocabulary_wide_is_allocated(report, device, in_place):
    """Ten times the vocabulary adds only the gradient, and with `inplace_backward` nothing."""
    device = torch.device(device)
    for backend in fastctc.available_backends(device):
        extra = []
        for classes in (5_025, 50_257):
            x, target, weight = make_inputs(2_048, classes, device)
            loss = fastctc.CrossEntropyLoss(inplace_backward=in_place)
            step = gradient_step(lambda x, f=loss, y=target, w=weight: f(x, y, token_weight=w), [x])
            extra.append(peak_bytes(on_backend(backend, step), device) - (not in_place) * x.nbytes)
        beyond = "with inplace_backward" if in_place else "beyond the gradient"
        report(f"ce-gpt-{device} on {backend}: {extra[1] / MIB:.1f} MiB {beyond}")
        assert extra[1] <= extra[0] + 2 * MIB
