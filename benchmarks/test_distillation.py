"""The losses with soft targets, beside TRL's, Liger's and plain PyTorch."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import (
    REFERENCE,
    Op,
    Step,
    compiled,
    copy_ceiling,
    gradient_step,
    gradients,
    on_each_backend,
    products_ceiling,
)
from benchmarks.measure import MIB, ONCE, Figures, Options, compare, peak_bytes
from benchmarks.record import Record, Target
from benchmarks.test_linear import loss_scale, tolerance_of, widened
from benchmarks.workloads import Row, both, cpu, gpu, on_rows
from devtools.cases.ctc import UNIT_ROUNDOFF
from devtools.cases.distillation import plain_distillation, plain_linear_distillation
from devtools.cases.tokens import assert_all_close, make_layer
from fastctc._linear import plan

# D is the student's hidden size, and E the teacher's.
CPU = dict(tokens=1_024, D=576, E=960, V=49_152)
GPU = dict(tokens=8_192, D=2_048, E=4_096, V=128_256)
BETAS = (0, 50, 100)
CHECKED_TOKENS = 256  # at a time


def make_layers(row: Row) -> tuple[list[Tensor], list[Tensor]]:
    """The input and the weight of the student, and those of the teacher."""
    sizes = row.sizes
    student, teacher = (
        make_layer((sizes["tokens"],), sizes[width], sizes["V"], row.dtype, seed=seed)[:2]
        for seed, width in enumerate("DE")
    )
    return [x.to(row.device) for x in student], [x.to(row.device) for x in teacher]


def four_products(student: Sequence[Tensor], teacher: Sequence[Tensor]) -> Step:
    parts = [products_ceiling(student[0], student[1]), products_ceiling(teacher[0], teacher[1], 1)]

    def step() -> None:
        for part in parts:
            part()

    vars(step)["work"] = (sum(vars(part)["work"][0] for part in parts), "GFLOP/s")
    return step


def peers_of_the_head(row: Row, teacher: Sequence[Tensor], beta: float) -> dict[str, Op]:
    teacher_x, teacher_weight = teacher
    everywhere = torch.ones(len(teacher_x), device=row.device)
    labels = everywhere.long()

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        loss: Tensor = plain_linear_distillation(x, weight, *teacher, beta=beta)
        return loss

    def trl(x: Tensor, weight: Tensor) -> Tensor:
        from trl.trainer.distillation_trainer import _chunked_divergence_loss

        loss: Tensor = _chunked_divergence_loss(
            x, teacher_x, weight, teacher_weight, everywhere, beta
        )[0]
        return loss

    def liger(x: Tensor, weight: Tensor) -> Tensor:
        from liger_kernel.chunked_loss import LigerFusedLinearJSDLoss

        module = LigerFusedLinearJSDLoss(0.0, 1.0, beta, compiled=not row.tiny)
        loss: Tensor = module(x, weight, teacher_x, teacher_weight, labels)
        return loss

    return {"eager": eager, "TRL": trl, "Liger": liger}


@on_rows(
    *(cpu("distillation", **CPU, beta_percent=beta) for beta in BETAS),
    *(gpu("distillation", **GPU, beta_percent=beta) for beta in BETAS),
)
def test_head(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    student, teacher = make_layers(row)
    beta = row.sizes["beta_percent"] / 100
    tokens = row.sizes["tokens"]

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return loss_scale(row) * fastctc.linear_distillation_loss(x, weight, *teacher, beta=beta)

    def part_of_exact(rows: slice) -> list[Tensor]:
        teacher_x, teacher_weight = widened(teacher)

        def loss(x: Tensor, weight: Tensor) -> Tensor:
            part: Tensor = plain_linear_distillation(
                x[rows], weight, teacher_x[rows], teacher_weight, beta=beta, normalizer=tokens
            )
            return loss_scale(row) * part

        return gradients(loss, widened(student))

    exact = part_of_exact(slice(CHECKED_TOKENS))
    for start in range(CHECKED_TOKENS, tokens, CHECKED_TOKENS):
        torch._foreach_add_(exact, part_of_exact(slice(start, start + CHECKED_TOKENS)))

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            assert_all_close(result, exact, tolerance_of(row))

    def verdict(seconds: Figures) -> list[Target]:
        ratio = seconds["fastctc"] / seconds["products"]
        return [
            Target("time / four products'", ratio, 1.15, None if row.for_gpu else 1.05, True),
            Target("speed-up over TRL", seconds["TRL"] / seconds["fastctc"]),
            Target("speed-up over Liger", seconds["Liger"] / seconds["fastctc"]),
        ]

    steps = on_each_backend(row, gradient_step(ours, student))
    for name, peer in peers_of_the_head(row, teacher, beta).items():
        steps[name] = gradient_step(peer, student)
    steps["products"] = four_products(student, teacher)
    few = {REFERENCE: ONCE, "eager": ONCE, "TRL": ONCE, "Liger": 3}
    options = Options(check=check, rounds=5, few_rounds=few, graph=True)
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)


@on_rows(both("memory", **CPU | dict(tokens=4_096)))
def test_head_holds_two_chunks(report: Record, row: Row) -> None:
    """Each has half of the rows of another head's chunk."""
    report.title = "memory of linear_distillation_loss"
    student, teacher = make_layers(row)
    step = gradient_step(lambda *layer: fastctc.linear_distillation_loss(*layer, *teacher), student)
    beyond = peak_bytes(step, row.device) - sum(x.nbytes for x in student)
    chunks = (plan.GPU_ROWS if row.for_gpu else plan.CPU_ROWS) * row.sizes["V"] * 4
    report.judge(Target("MiB beyond the gradients", beyond / MIB, chunks / MIB + 4, at_most=True))


def compare_on_logits(
    benchmark: BenchmarkFixture, report: Record, row: Row, ours: Op, eager: Op, given: Tensor
) -> Figures:
    """Both take the logits and then the `given` teacher or target, and return a sum."""
    x = torch.randn(given.shape, device=row.device, dtype=row.dtype)
    sample = torch.randperm(len(x), device=row.device)[:CHECKED_TOKENS]
    exact = gradients(lambda x: eager(x, given[sample].double()), [x[sample].double()])

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            torch.testing.assert_close(ours(x[sample], given[sample]), exact[0].float())
            assert_all_close([result[1][sample]], exact[1:], UNIT_ROUNDOFF.get(x.dtype, 3e-6))

    fused = compiled(row, eager)
    steps = on_each_backend(row, gradient_step(lambda x: ours(x, given), [x]))
    steps["eager"] = gradient_step(lambda x: eager(x, given), [x])
    steps["compile"] = gradient_step(lambda x: fused(x, given), [x])
    steps["copy"] = copy_ceiling(5 * x.nbytes, row.device)  # both are read twice
    options = Options(check=check, rounds=5, few_rounds={REFERENCE: ONCE}, graph=True)
    return compare(benchmark, report, row.workload, steps, row.device, **options)[0]


def judge(report: Record, row: Row, seconds: Figures, must: float, aim: float) -> None:
    bounds = (None, None) if row.for_gpu else (must, aim)
    report.judge(
        Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], *bounds),
        Target("speed-up over compile", seconds["compile"] / seconds["fastctc"]),
    )


@on_rows(
    *(cpu("distillation-logits", tokens=2_048, V=50_257, beta_percent=beta) for beta in BETAS),
    gpu("distillation-logits", tokens=8_192, V=128_256, beta_percent=0),
)
def test_logits(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    tokens, classes, beta_percent = row.shape
    teacher = torch.randn(tokens, classes, device=row.device, dtype=row.dtype)

    def ours(x: Tensor, teacher: Tensor) -> Tensor:
        return fastctc.distillation_loss(x, teacher, beta=beta_percent / 100, reduction="sum")

    def eager(x: Tensor, teacher: Tensor) -> Tensor:
        loss: Tensor = plain_distillation(x, teacher, beta=beta_percent / 100, reduction="sum")
        return loss

    judge(report, row, compare_on_logits(benchmark, report, row, ours, eager, teacher), 6, 12)


@on_rows(
    cpu("ce-probabilities", tokens=4_096, V=1_000), gpu("ce-probabilities", tokens=8_192, V=50_257)
)
def test_probabilities(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    target = torch.randn(row.shape, device=row.device).softmax(1).to(row.dtype)

    def ours(x: Tensor, target: Tensor) -> Tensor:
        return fastctc.cross_entropy(x, target, reduction="sum")

    def eager(x: Tensor, target: Tensor) -> Tensor:
        return F.cross_entropy(x, target, reduction="sum")

    judge(report, row, compare_on_logits(benchmark, report, row, ours, eager, target), 1.5, 3)
