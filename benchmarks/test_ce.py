"""`cross_entropy` beside its peers."""

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import (
    compiled,
    copy_ceiling,
    gradient_step,
    gradients,
    on_backend,
    on_each_backend,
    usable_backends,
)
from benchmarks.measure import MIB, Figures, Options, Verdict, compare, peak_bytes
from benchmarks.record import Record, Target
from benchmarks.workloads import Row, both, cpu, gpu, on_rows, scaling
from devtools.cases.ctc import UNIT_ROUNDOFF
from devtools.cases.tokens import assert_all_close, torch_ce


def make_inputs(
    tokens: int, classes: int, device: torch.device, dtype: torch.dtype = torch.float32
) -> tuple[Tensor, Tensor, Tensor]:
    x = torch.randn(tokens, classes, device=device, dtype=dtype)
    return x, torch.randint(classes, (tokens,), device=device), torch.rand(tokens, device=device)


def run(benchmark: BenchmarkFixture, report: Record, row: Row, verdict: Verdict) -> None:
    tokens, classes = row.shape
    x, target, weight = make_inputs(tokens, classes, row.device, row.dtype)

    def ours(x: Tensor) -> Tensor:
        return fastctc.cross_entropy(x, target, token_weight=weight, normalizer=1)

    def eager(x: Tensor) -> Tensor:
        return (F.cross_entropy(x.float(), target, reduction="none") * weight).sum()

    def liger(x: Tensor) -> Tensor:  # it has no token weights
        from liger_kernel.transformers.functional import liger_cross_entropy

        loss: Tensor = liger_cross_entropy(x, target)
        return loss

    def exact(x: Tensor, rows: slice | Tensor) -> Tensor:
        loss: Tensor = torch_ce(
            x.double(), target[rows], token_weight=weight[rows], reduction="sum"
        )
        return loss

    # The sum's rows do not depend on each other, so a spread of them stands for the gradient.
    parts = [slice(start, start + 64) for start in range(0, len(x), 64)]
    exact_loss = torch.stack([exact(x[rows], rows) for rows in parts]).sum().float()
    sample = torch.randperm(len(x), device=x.device)[:256]
    exact_grad = gradients(lambda x: exact(x, sample), [x[sample].double()])[1:]

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            torch.testing.assert_close(result[0], exact_loss)
            assert_all_close([result[1][sample]], exact_grad, UNIT_ROUNDOFF.get(x.dtype, 3e-6))

    steps = on_each_backend(row, gradient_step(ours, [x])) | {"eager": gradient_step(eager, [x])}
    if not row.scaled:
        steps["compile"] = gradient_step(compiled(row, eager), [x])
    if row.workload == "ce-llama":
        steps["Liger"] = gradient_step(liger, [x.clone()])  # some releases overwrite the logits
    steps["copy"] = copy_ceiling(3 * x.nbytes, row.device)  # two reads and a write
    options = Options(check=check, rounds=3 if row.scaled else 7, graph=not row.scaled)
    options["few_rounds"] = {"fastctc reference": 1}
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)


@on_rows(
    cpu("ce-gpt", tokens=2_048, V=50_257),
    gpu("ce-llama", tokens=8_192, V=128_256),
    gpu("ce-llama", tokens=8_192, V=50_257),
)
def test_ce(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    def verdict(seconds: Figures) -> list[Target]:
        if row.for_gpu:
            peer = seconds.least("eager", "compile", "Liger")
            return [
                Target("speed-up over the peer", peer / seconds["fastctc"], 1),
                Target("share of copy bandwidth", seconds["copy"] / seconds["fastctc"], 0.85),
            ]
        return [
            Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], 3, 8),
            Target("speed-up over compile", seconds["compile"] / seconds["fastctc"], 1.5),
        ]

    run(benchmark, report, row, verdict)


@on_rows(
    scaling(cpu("scaling-ce", tokens=256, V=50_257), "tokens", "V"),
    scaling(gpu("scaling-ce", tokens=2_048, V=50_257), "tokens", "V"),
)
def test_ce_scaling(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    run(benchmark, report, row, lambda seconds: [])


@pytest.mark.parametrize("in_place", [False, True])
@on_rows(both("memory", tokens=2_048, V=50_257))
def test_ce_allocates_nothing_vocabulary_wide(report: Record, row: Row, in_place: bool) -> None:
    """Ten times the vocabulary adds only the gradient, and with `inplace_backward` nothing."""
    report.title = "memory of cross_entropy"
    extra: dict[str, list[float]] = {}
    tokens, classes = row.shape
    loss = fastctc.CrossEntropyLoss(inplace_backward=in_place)
    for width in (classes // 10, classes):
        x, target, weight = make_inputs(tokens, width, row.device)
        step = gradient_step(
            lambda x, target=target, weight=weight: loss(x, target, token_weight=weight), [x]
        )
        for backend in usable_backends(row.device):
            peak = peak_bytes(on_backend(backend, step), row.device)
            gradient_bytes = 0 if in_place else x.nbytes
            extra.setdefault(backend, []).append((peak - gradient_bytes) / MIB)
    label = "MiB in all with `inplace_backward`" if in_place else "MiB beyond the gradient"
    for backend, (narrow, wide) in extra.items():
        report.judge(Target(f"{label}, {backend}", wide, narrow + 2, at_most=True))
