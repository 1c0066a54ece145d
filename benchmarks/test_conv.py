"""The convolutions beside torch: `pytest benchmarks`. A workload fails if it misses its "must"."""

import itertools
from typing import NamedTuple

import pytest
import torch
import torch.nn.functional as F

import fastctc
from conv_cases import assert_matches, depthwise_case, expected, gate_case, ours, run, upstream_for
from measure import MIB, compare, race, with_other_backends

DROPOUT_P = 0.1


class Workload(NamedTuple):
    name: str
    gated: bool  # conv_gate with GELU and dropout, or else depthwise_conv1d with the residual
    shape: tuple[int, int, int, int]  # B, T, C, K
    must: float = 1  # speed, in multiples of eager's and, on a CPU, of compile's
    aim: float = 1

    def case(self, dtype=torch.float32):
        return (gate_case if self.gated else depthwise_case)(*self.shape, dtype=dtype)

    def options(self, dropout_p):
        return {"activation": "gelu", "dropout_p": dropout_p} if self.gated else {"residual": True}


CPU = [
    Workload("conv-gate", True, (4, 376, 2048, 31), 4, 8),
    Workload("conv-merge", False, (4, 376, 2048, 31), 6, 12),
]
GPU = [
    w._replace(name=f"{w.name}-{batch}", shape=(batch, *w.shape[1:]), must=3, aim=3)
    for w, batch in itertools.product(CPU, (4, 32))
]
GPU_MUST_BESIDE_ANY_PEER = 1.5
GRAPH_STEPS = 8
RUNS = [pytest.param(w, "cpu", torch.float32, False, id=f"{w.name}-cpu") for w in CPU]
if torch.cuda.is_available():
    RUNS += [
        pytest.param(
            w, "cuda", getattr(torch, dtype), how != "launched", id=f"{w.name}-{dtype}-{how}"
        )
        for w, dtype, how in itertools.product(
            GPU, ("bfloat16", "float16"), ("launched", f"graph-of-{GRAPH_STEPS}")
        )
    ]
DEVICES = ["cpu", *["cuda"] * torch.cuda.is_available()]


# Three ways to write a depthwise convolution of (B, T, C) in PyTorch. The first is ESPnet's.
def transposed(x, weight, bias):
    return F.conv1d(x.mT, weight, bias, padding=(weight.shape[2] - 1) // 2, groups=len(weight)).mT


def padded_by_hand(x, weight, bias):
    side = (weight.shape[2] - 1) // 2
    return F.conv1d(F.pad(x.mT, (side, side)), weight, bias, groups=len(weight)).mT


def channels_last(x, weight, bias):
    image, padding = x[:, None].permute(0, 3, 1, 2), (0, (weight.shape[2] - 1) // 2)
    return F.conv2d(image, weight[:, None], bias, padding=padding, groups=len(weight))[:, :, 0].mT


def plain(workload, conv):
    def merge(x, weight, bias):
        return x + conv(x, weight, bias)

    def gate(x, norm_weight, norm_bias, weight, bias):
        a, g = F.gelu(x).chunk(2, -1)
        n = F.layer_norm(g, norm_weight.shape, norm_weight, norm_bias)
        return F.dropout(a * conv(n, weight, bias), DROPOUT_P)

    return gate if workload.gated else merge


def fused(workload):
    return lambda **tensors: ours(**tensors, **workload.options(DROPOUT_P))


def steps_of(ops, case, device):
    """For each op, a function that runs it forward and backward."""
    # On a GPU, enough copies of the input that none is still in the L2 cache when its turn comes.
    copies = 1 + 128 * MIB // case["x"].nbytes if device.type == "cuda" else 1
    inputs = itertools.cycle(
        [
            (
                {k: v.to(device, copy=True).requires_grad_() for k, v in case.items()},
                upstream_for(case).to(device),
            )
            for _ in range(copies)
        ]
    )

    def step(op):
        tensors, upstream = next(inputs)
        return torch.autograd.grad(op(**tensors), list(tensors.values()), upstream)

    return {name: lambda op=op: step(op) for name, op in ops.items()}


def check_result(workload, case, device):
    """Without dropout, whose mask the tests check."""
    options = {k: v for k, v in workload.options(0).items() if k != "dropout_p"}
    assert_matches(run(case, device, **options), expected(case, **options), device, tolerance=1e-5)


def replayed(step):
    """Several steps as one CUDA graph, so that they take turns on the inputs."""
    graph, stream = torch.cuda.CUDAGraph(), torch.cuda.Stream()
    stream.wait_stream(torch.cuda.current_stream())
    with torch.cuda.stream(stream):
        for _ in range(GRAPH_STEPS):
            step()
    with torch.cuda.graph(graph, stream=stream):
        for _ in range(GRAPH_STEPS):
            step()
    return graph.replay


def contenders(workload, case, device):
    torch._dynamo.reset()
    for check in with_other_backends(lambda: check_result(workload, case, device), device).values():
        check()
    ops = {
        "fastctc": fused(workload),
        "eager": plain(workload, transposed),
        "compile": torch.compile(plain(workload, transposed), dynamic=False),
        "padded": plain(workload, padded_by_hand),
        "conv2d": plain(workload, channels_last),
    }
    steps = steps_of(ops, case, device)
    return with_other_backends(steps.pop("fastctc"), device) | steps


def judge(benchmark, report, title, workload, steps, device):
    def speed_ups(seconds):
        """Over the peers that the target names, and over the fastest of all."""
        named = ["eager"] if device.type == "cuda" else ["eager", "compile"]
        peers = [name for name in seconds if "fastctc" not in name]
        return [min(map(seconds.get, names)) / seconds["fastctc"] for names in (named, peers)]

    def verdict(seconds):
        ratio, least = speed_ups(seconds)
        return f"{ratio:.1f}x (must {workload.must}, aim {workload.aim}), {least:.1f}x the fastest"

    ratio, least = speed_ups(compare(benchmark, report, title, steps, device, verdict)[0])
    assert ratio >= workload.must
    assert device.type == "cpu" or least >= GPU_MUST_BESIDE_ANY_PEER


@pytest.mark.parametrize(("workload", "device", "dtype", "as_graph"), RUNS)
def test_speed(request, benchmark, report, workload, device, dtype, as_graph):
    device = torch.device(device)
    steps = contenders(workload, workload.case(dtype), device)
    if as_graph:
        steps = {name: replayed(step) for name, step in steps.items()}
    judge(benchmark, report, request.node.callspec.id, workload, steps, device)


class _Untracked:
    """Stands in for the `benchmark` fixture, which takes only one race to a test."""

    @staticmethod
    def pedantic(target, setup, rounds):
        for _ in range(min(rounds, 15)):
            setup()
            target()


@pytest.mark.parametrize("gated", [False, True], ids=["conv-merge", "conv-gate"])
@pytest.mark.parametrize("frames", [(1, 50), (1, 376), (8, 200)], ids=str)
def test_no_common_shape_is_slower_than_eager(report, gated, frames):
    device, ratios = torch.device("cpu"), {}
    for channels, size in itertools.product((256, 512, 2048), (3, 7, 15, 31)):
        workload = Workload("", gated, (*frames, channels, size))
        ops = {"fastctc": fused(workload), "eager": plain(workload, transposed)}
        check_result(workload, workload.case(), device)
        seconds = race(_Untracked, steps_of(ops, workload.case(), device), device)
        ratios[f"C {channels}, K {size}"] = seconds["eager"] / seconds["fastctc"]
    worst, best = min(ratios, key=ratios.get), max(ratios, key=ratios.get)
    report(
        f"conv-{'gate' if gated else 'merge'} at B, T = {frames}: from {ratios[worst]:.1f}x eager "
        f"({worst}) to {ratios[best]:.1f}x ({best})"
    )
    assert ratios[worst] >= 1


def kept_bytes(op, tensors):
    """What autograd keeps from forward to backward, beyond the inputs themselves."""
    kept = {}

    def record(tensor):
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        op(**tensors)
    inputs = {tensor.untyped_storage().data_ptr() for tensor in tensors.values()}
    return sum(size for address, size in kept.items() if address not in inputs)


@pytest.mark.parametrize("device", DEVICES)
def test_conv_gate_keeps_only_its_input_and_statistics(report, device):
    workload, device = CPU[0], torch.device(device)
    tensors = {k: v.to(device).requires_grad_() for k, v in workload.case().items()}
    eager = plain(workload, transposed)
    for name, op in {"eager": eager, "compile": torch.compile(eager, dynamic=False)}.items():
        report(f"conv-gate-{device}, {name}: keeps {kept_bytes(op, tensors) / MIB:.2f} MiB")
    for backend in fastctc.available_backends(device):
        with fastctc.use_backend(backend):
            kept = kept_bytes(fused(workload), tensors)
        report(f"conv-gate-{device} on {backend}: keeps {kept / MIB:.2f} MiB")
        assert kept <= 8 * workload.shape[0] * workload.shape[1] + 8  # the stats and a seed
