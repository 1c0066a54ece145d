"""`glu_conv1d`, and the short causal convolution of Mamba and Qwen3-Next, beside their peers."""

import functools
import statistics
from collections.abc import Mapping
from typing import Any

import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import Op, Step, compiled, copy_ceiling, gradient_step, on_each_backend
from benchmarks.measure import Figures, Options, Verdict, compare, race
from benchmarks.record import Record, Target
from benchmarks.test_conv import channels_last, padded_by_hand, transposed
from benchmarks.workloads import Row, cpu, gpu, on_rows
from devtools.cases.conv import (
    assert_matches,
    depthwise_case,
    expected,
    glu_case,
    run,
    upstream_for,
)

GLU_SPEED_UPS = {31: (7, 14), 9: (3, 6)}  # must and aim, by K
MAMBA = dict(padding="causal", activation="silu")
DOCUMENTS = 16  # in a packed row


class Layer:
    """One of our ops on a case, with its options."""

    def __init__(self, row: Row, op: Op, case: dict[str, Tensor], **options: Any) -> None:
        self.row = row
        self.op = op
        self.case = case
        self.options = options
        self.inputs = [tensor.to(row.device) for tensor in case.values()]
        self.upstream = upstream_for(case).to(row.device)

    def step(self, op: Op | None = None) -> Step:
        op = op or functools.partial(self.op, **self.options)
        return gradient_step(op, self.inputs, self.upstream)

    def checker(self) -> Step:
        case = self.case
        device = self.row.device
        options = self.options
        exact = expected(case, device=device, **options)
        return lambda: assert_matches(run(case, device, **options), exact, tolerance=1e-5)

    def race(
        self, benchmark: BenchmarkFixture, report: Record, peers: Mapping[str, Op], verdict: Verdict
    ) -> None:
        row = self.row
        steps = on_each_backend(row, self.step())
        checks = on_each_backend(row, self.checker())
        steps |= {name: self.step(op) for name, op in peers.items()}
        # Each pass reads x. Forward writes the result. Backward reads its gradient and writes x's.
        traffic = 3 * self.inputs[0].nbytes + 2 * self.upstream.nbytes
        steps["copy"] = copy_ceiling(traffic, row.device)

        def check(name: str, result: list[Tensor]) -> None:
            if name in checks:
                checks[name]()

        how = Options(check=check, few_rounds={"fastctc reference": 1}, graph=True)
        compare(benchmark, report, row.workload, steps, row.device, verdict, **how)


@on_rows(
    *(cpu("glu-conv", B=4, T=376, C=1_024, K=size) for size in GLU_SPEED_UPS),
    *(gpu("glu-conv", B=batch, T=376, C=1_024, K=31) for batch in (4, 32)),
)
def test_glu_conv(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    def behind_glu(conv: Op) -> Op:
        return lambda x, weight, bias: conv(F.glu(x), weight, bias)

    forms = {"eager": transposed, "padded by hand": padded_by_hand, "conv2d": channels_last}
    peers = {name: behind_glu(conv) for name, conv in forms.items()}
    peers["compile"] = compiled(row, peers["eager"])

    def verdict(seconds: Figures) -> list[Target]:
        eager = GLU_SPEED_UPS[row.sizes["K"]] if not row.for_gpu else (3,)
        fastest = seconds.least(*peers) / seconds["fastctc"]
        return [
            Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], *eager),
            Target("speed-up over the fastest plain form", fastest, 1.5 if row.for_gpu else None),
        ]

    case = glu_case(*row.shape, dtype=row.dtype)
    Layer(row, fastctc.glu_conv1d, case).race(benchmark, report, peers, verdict)


def padded_and_cut(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    """As transformers has it, where the causal-conv1d package is missing."""
    y = F.conv1d(x.mT, weight, bias, padding=weight.shape[2] - 1, groups=len(weight))
    return F.silu(y[..., : x.shape[1]]).mT


def shifted_slices(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    time = x.shape[1]
    size = weight.shape[2]
    padded = F.pad(x, (0, 0, size - 1, 0))
    return F.silu(sum((padded[:, k : k + time] * weight[:, 0, k] for k in range(size)), bias))


def package(x: Tensor, weight: Tensor, bias: Tensor) -> Tensor:
    from causal_conv1d import causal_conv1d_fn

    y: Tensor = causal_conv1d_fn(x.mT, weight[:, 0], bias, activation="silu")
    return y.mT


def random_documents(batch: int, time: int) -> Tensor:
    """`seq_idx` with boundaries anywhere."""
    starts = torch.rand(batch, time - 1).argsort(1)[:, : DOCUMENTS - 1] + 1
    return torch.zeros(batch, time, dtype=torch.int64).scatter_(1, starts, 1).cumsum(1)


@on_rows(
    cpu("causal-conv", B=2, T=2_048, C=2_048, K=4), gpu("causal-conv", B=8, T=4_096, C=4_096, K=4)
)
def test_causal_conv(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    peers = {"eager": padded_and_cut, "compile": compiled(row, shifted_slices)}
    if row.for_gpu:
        peers["causal-conv1d"] = package

    def verdict(seconds: Figures) -> list[Target]:
        if row.for_gpu:
            return [
                Target("speed-up over the peer", seconds.least(*peers) / seconds["fastctc"], 1),
                Target("share of copy bandwidth", seconds["copy"] / seconds["fastctc"], 0.8),
            ]
        return [
            Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], 10, 18),
            Target(
                "speed-up over compiled shifted slices",
                seconds["compile"] / seconds["fastctc"],
                1.2,
            ),
        ]

    case = depthwise_case(*row.shape, dtype=row.dtype)
    whole = Layer(row, fastctc.depthwise_conv1d, case, **MAMBA)
    whole.race(benchmark, report, peers, verdict)

    # These two race alone: a step that follows one like it finds its pages sooner than the others.
    seq_idx = random_documents(*row.shape[:2]).to(row.device)
    packed = Layer(row, fastctc.depthwise_conv1d, case, **MAMBA, seq_idx=seq_idx)
    packed.checker()()
    steps = {"packed": packed.step(), "whole": whole.step()}
    times = race(steps, row.device, budget=0 if row.tiny else None)
    ratio = statistics.median(times["packed"]) / statistics.median(times["whole"])
    must = None if row.for_gpu else 1.15
    report.judge(Target("time when packed, over unpacked", ratio, must, at_most=True))
