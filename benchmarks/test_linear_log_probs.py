"""Each token's statistics: `linear_log_probs` beside TRL's head, and `return_stats`."""

import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import (
    REFERENCE,
    compiled,
    gradient_step,
    gradients,
    on_each_backend,
    products_ceiling,
)
from benchmarks.measure import ONCE, Figures, Options, compare
from benchmarks.record import Record, Target
from benchmarks.test_linear import loss_scale, tolerance_of, upcast, widened
from benchmarks.workloads import Row, cpu, gpu, on_rows
from devtools.cases.tokens import assert_all_close, make_layer

CPU = dict(tokens=2_048, D=768, V=50_257)
GPU = dict(tokens=4_096, D=4_096, V=128_256)
ALL = slice(None)
ENTROPY_BONUS = 0.1
TRL_CLASSES = 32_768  # in a tile, as its trainers have it


def make_inputs(row: Row) -> tuple[list[Tensor], Tensor]:
    tokens, width, classes = row.shape
    inputs = [x.to(row.device) for x in make_layer((tokens,), width, classes, row.dtype)[:2]]
    return inputs, torch.randint(classes, (tokens,), device=row.device)


@on_rows(cpu("log-probs", **CPU), gpu("log-probs", **GPU))
def test_log_probs(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    """A policy's loss, with a gradient through the entropy too."""
    inputs, target = make_inputs(row)
    advantage = torch.randn(len(target), device=row.device) - 1

    def loss(log_probs: Tensor, entropy: Tensor, rows: slice = ALL) -> Tensor:
        terms = advantage[rows] * log_probs - ENTROPY_BONUS * entropy
        return loss_scale(row) * terms.sum() / len(target)

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        stats = fastctc.linear_log_probs(x, weight, target, entropy=True)
        assert stats.entropy is not None
        return loss(stats.log_probs, stats.entropy)

    def eager(x: Tensor, weight: Tensor, rows: slice = ALL) -> Tensor:
        log_p = upcast(F.linear(x[rows], weight)).log_softmax(-1)
        return loss(log_p.gather(1, target[rows, None])[:, 0], -(log_p.exp() * log_p).sum(1), rows)

    def trl(x: Tensor, weight: Tensor) -> Tensor:
        from trl.kernels import ChunkedLogProbFunction

        options = (1.0, TRL_CLASSES, None, 1.0, ("entropy",))
        return loss(*ChunkedLogProbFunction.apply(x, weight, None, target, *options)[:2])

    halves = (slice(len(target) // 2), slice(len(target) // 2, None))
    parts = (
        gradients(lambda x, weight, rows=rows: eager(x, weight, rows), widened(inputs))
        for rows in halves
    )
    exact = [a.add_(b) for a, b in zip(*parts, strict=True)]

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            assert_all_close(result, exact, tolerance_of(row))

    def verdict(seconds: Figures) -> list[Target]:
        must, aim = (1.10, None) if row.for_gpu else (1.15, 1.05)
        return [
            Target(
                "time / four products'",
                seconds["fastctc"] / seconds["products"],
                must,
                aim,
                at_most=True,
            ),
            Target("speed-up over TRL's head", seconds["TRL"] / seconds["fastctc"]),
        ]

    peers = {"eager": eager, "compile": compiled(row, eager), "TRL": trl}
    steps = on_each_backend(row, gradient_step(ours, inputs))
    steps |= {name: gradient_step(op, inputs) for name, op in peers.items()}
    steps["products"] = products_ceiling(inputs[0], inputs[1], 4)
    few = dict.fromkeys([REFERENCE, "compile", "eager"], ONCE) | {"TRL": 2}
    options = Options(check=check, rounds=5, few_rounds=few, graph=True)
    _, peaks = compare(benchmark, report, row.workload, steps, row.device, verdict, **options)
    must = None if row.for_gpu else 0.25
    report.judge(Target("memory / TRL's", peaks["fastctc"] / peaks["TRL"], must, at_most=True))


@on_rows(cpu("linear-ce-stats", **CPU), gpu("linear-ce-stats", **GPU))
def test_linear_ce_with_stats(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    inputs, target = make_inputs(row)

    def without(x: Tensor, weight: Tensor) -> Tensor:
        loss: Tensor = fastctc.linear_cross_entropy(x, weight, target)
        return loss_scale(row) * loss

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        loss: Tensor = fastctc.linear_cross_entropy(x, weight, target, return_stats=True)[0]
        return loss_scale(row) * loss

    plain = [x.double() for x in gradients(without, inputs)]

    def check(name: str, result: list[Tensor]) -> None:
        assert_all_close(result, plain, tolerance_of(row))

    def verdict(seconds: Figures) -> list[Target]:
        ratio = seconds["fastctc"] / seconds["fastctc, no statistics"]
        return [Target("time / that without statistics", ratio, 1.08, 1.02, at_most=True)]

    ops = {"fastctc": ours, "fastctc, no statistics": without}
    steps = {name: gradient_step(op, inputs) for name, op in ops.items()}
    options = Options(check=check, rounds=7, graph=True)
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)
