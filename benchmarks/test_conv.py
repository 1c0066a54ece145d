"""The convolutions beside torch's."""

import itertools
import statistics
from collections.abc import Sequence
from typing import Any

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import (
    Op,
    Step,
    compiled,
    copy_ceiling,
    gradient_step,
    on_each_backend,
    usable_backends,
)
from benchmarks.measure import MIB, Figures, Options, Verdict, compare, race
from benchmarks.record import Record, Target
from benchmarks.workloads import Row, both, cpu, gpu, on_rows, scaling
from devtools.cases.conv import (
    assert_matches,
    depthwise_case,
    expected,
    gate_case,
    ours,
    run,
    upstream_for,
)

DROPOUT_P = 0.1
OWSM = dict(T=376, C=2_048, K=31)
CPU_SPEED_UPS = {"conv-gate": (4, 8), "conv-merge": (6, 12)}  # must, aim


# Three ways to write a depthwise convolution of (B, T, C) in PyTorch. The first is ESPnet's.
def transposed(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    return F.conv1d(x.mT, weight, bias, padding=(weight.shape[2] - 1) // 2, groups=len(weight)).mT


def padded_by_hand(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    side = (weight.shape[2] - 1) // 2
    return F.conv1d(F.pad(x.mT, (side, side)), weight, bias, groups=len(weight)).mT


def channels_last(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    image = x[:, None].permute(0, 3, 1, 2)
    padding = (0, (weight.shape[2] - 1) // 2)
    return F.conv2d(image, weight[:, None], bias, padding=padding, groups=len(weight))[:, :, 0].mT


class Layer:
    """`conv_gate` with GELU and dropout, or else `depthwise_conv1d` with the residual."""

    def __init__(
        self, gated: bool, shape: Sequence[int], device: torch.device, dtype: torch.dtype
    ) -> None:
        self.gated = gated
        self.device = device
        make_case = gate_case if gated else depthwise_case
        self.case = make_case(*shape, dtype=dtype)
        self.options: dict[str, Any] = {"activation": "gelu"} if gated else {"residual": True}
        self.inputs = [tensor.to(device) for tensor in self.case.values()]
        self.upstream = upstream_for(self.case).to(device)

    def fused(self, *inputs: Tensor) -> Tensor:
        dropout = {"dropout_p": DROPOUT_P} if self.gated else {}
        return ours(**dict(zip(self.case, inputs, strict=True)), **self.options, **dropout)

    def plain(self, conv: Op) -> Op:
        def merge(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
            return x + conv(x, weight, bias)

        def gate(
            x: Tensor, norm_weight: Tensor, norm_bias: Tensor, weight: Tensor, bias: Tensor
        ) -> Tensor:
            first, second = F.gelu(x).chunk(2, -1)
            normalised = F.layer_norm(second, norm_weight.shape, norm_weight, norm_bias)
            return F.dropout(first * conv(normalised, weight, bias), DROPOUT_P)

        return gate if self.gated else merge

    def step(self, op: Op) -> Step:
        return gradient_step(op, self.inputs, self.upstream)

    def checker(self) -> Step:
        """Checks the current backend without dropout, whose mask the tests check."""
        exact = expected(self.case, device=self.device, **self.options)
        return lambda: assert_matches(
            run(self.case, self.device, **self.options), exact, tolerance=1e-5
        )


def race_layer(benchmark: BenchmarkFixture, report: Record, row: Row, verdict: Verdict) -> None:
    layer = Layer("gate" in row.workload, row.shape, row.device, row.dtype)
    checks = on_each_backend(row, layer.checker())
    steps = on_each_backend(row, layer.step(layer.fused))
    steps["eager"] = layer.step(layer.plain(transposed))
    if not row.scaled:
        steps["compile"] = layer.step(compiled(row, layer.plain(transposed)))
        steps["padded by hand"] = layer.step(layer.plain(padded_by_hand))
        steps["conv2d"] = layer.step(layer.plain(channels_last))
    # Each pass reads x. Forward writes the result, and backward reads its gradient and writes x's.
    steps["copy"] = copy_ceiling(3 * layer.inputs[0].nbytes + 2 * layer.upstream.nbytes, row.device)

    def check(name: str, result: list[Tensor]) -> None:
        if name in checks:
            checks[name]()

    options = Options(check=check, few_rounds={"fastctc reference": 1}, graph=not row.scaled)
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)


@on_rows(
    *(cpu(name, B=4, **OWSM) for name in CPU_SPEED_UPS),
    *(gpu(name, B=batch, **OWSM) for name in CPU_SPEED_UPS for batch in (4, 32)),
)
def test_conv(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    def verdict(seconds: Figures) -> list[Target]:
        fastest = seconds.least("eager", "compile", "padded by hand", "conv2d") / seconds["fastctc"]
        if row.for_gpu:
            return [
                Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], 3),
                Target("speed-up over the peer", fastest, 1.5),
            ]
        speed_up = seconds.least("eager", "compile") / seconds["fastctc"]
        return [
            Target("speed-up over eager and compile", speed_up, *CPU_SPEED_UPS[row.workload]),
            Target("speed-up over the fastest plain form", fastest),
        ]

    race_layer(benchmark, report, row, verdict)


@on_rows(
    scaling(cpu("scaling-conv-gate", B=1, **OWSM), "T", "B"),
    scaling(gpu("scaling-conv-gate", B=4, **OWSM), "T", "B"),
)
def test_conv_scaling(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    race_layer(benchmark, report, row, lambda seconds: [])


@pytest.mark.parametrize("op", ["conv-merge", "conv-gate"])
@on_rows(*(cpu("conv-shapes", B=batch, T=time) for batch, time in [(1, 50), (1, 376), (8, 200)]))
def test_no_common_shape_is_slower_than_eager(report: Record, row: Row, op: str) -> None:
    report.title = f"{op} at other shapes"
    ratios = {}
    widths = [8] if row.tiny else [256, 512, 2_048]
    for channels, size in itertools.product(widths, (3, 7, 15, 31)):
        layer = Layer(op == "conv-gate", (*row.shape, channels, size), row.device, row.dtype)
        layer.checker()()
        steps = {"fastctc": layer.step(layer.fused), "eager": layer.step(layer.plain(transposed))}
        for step in steps.values():
            step()
        times = race(steps, row.device, budget=0 if row.tiny else 0.1)
        fused, eager = map(statistics.median, times.values())
        ratios[f"C {channels:,}, K {size}"] = eager / fused
    worst = min(ratios, key=ratios.__getitem__)
    best = max(ratios, key=ratios.__getitem__)
    report.judge(
        Target(f"least speed-up over eager, at {worst}", ratios[worst], 1),
        Target(f"greatest, at {best}", ratios[best]),
    )


def kept_mebibytes(op: Op, inputs: Sequence[Tensor]) -> float:
    """What autograd keeps from forward to backward, beyond the inputs themselves."""
    kept = {}

    def record(tensor: Tensor) -> Tensor:
        storage = tensor.untyped_storage()
        kept[storage.data_ptr()] = storage.nbytes()
        return tensor

    with torch.autograd.graph.saved_tensors_hooks(record, lambda tensor: tensor):
        op(*(x.detach().requires_grad_() for x in inputs))
    given = {tensor.untyped_storage().data_ptr() for tensor in inputs}
    return sum(size for address, size in kept.items() if address not in given) / MIB


@on_rows(both("memory", B=4, **OWSM))
def test_conv_gate_keeps_only_its_input_and_statistics(report: Record, row: Row) -> None:
    report.title = "memory of conv_gate"
    layer = Layer(True, row.shape, row.device, row.dtype)
    must = (8 * row.sizes["B"] * row.sizes["T"] + 8) / MIB  # the statistics and a seed
    for backend in usable_backends(row.device):
        with fastctc.use_backend(backend):
            kept = kept_mebibytes(layer.fused, layer.inputs)
        report.judge(Target(f"MiB kept for backward, {backend}", kept, must, at_most=True))
    eager = layer.plain(transposed)
    for name, op in {"eager": eager, "compile": compiled(row, eager)}.items():
        report.judge(Target(f"MiB kept for backward, {name}", kept_mebibytes(op, layer.inputs)))
