"""Where a fused op has least to gain: tiny inputs, and rows of few classes."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import Op, Step, copy_ceiling, gradient_step, gradients
from benchmarks.measure import Figures, compare
from benchmarks.record import Record, Target
from benchmarks.workloads import Row, cpu, on_rows
from devtools.cases.tokens import assert_all_close

SPEED_UPS = {  # must, aim
    "ce-tiny": (0.6, 0.9),
    "ce-narrow": (2, 5),
    "ce-segmentation": (2, 5),
    "linear-ce-tiny": (0.5, 1),
    "linear-ctc-tiny": (0.55, 1),
    "self-conditioned-tiny": (0.55, 1),
}


def race(
    benchmark: BenchmarkFixture,
    report: Record,
    row: Row,
    ours: Op,
    eager: Op,
    inputs: Sequence[Tensor],
) -> None:
    exact = gradients(eager, [x.double() for x in inputs])

    def check(name: str, result: list[Tensor]) -> None:
        if name == "fastctc":
            assert_all_close(result, exact, 1e-5)

    def verdict(seconds: Figures) -> list[Target]:
        return [
            Target(
                "speed-up over eager",
                seconds["eager"] / seconds["fastctc"],
                *SPEED_UPS[row.workload],
            )
        ]

    steps: dict[str, Step] = {
        "fastctc": gradient_step(ours, inputs),
        "eager": gradient_step(eager, inputs),
    }
    steps["copy"] = copy_ceiling(3 * inputs[0].nbytes, row.device)
    compare(benchmark, report, row.workload, steps, row.device, verdict, check=check)


@on_rows(
    cpu("ce-tiny", tokens=8, V=16),
    cpu("ce-narrow", tokens=65_536, V=4),
    cpu("ce-segmentation", B=8, V=21, H=128, W=128),
)
def test_ce(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    x = torch.randn(row.shape)
    target = torch.randint(row.sizes["V"], x[:, 0].shape)

    def ours(x: Tensor) -> Tensor:
        return fastctc.cross_entropy(x, target)

    def eager(x: Tensor) -> Tensor:
        return F.cross_entropy(x, target)

    race(benchmark, report, row, ours, eager, [x])


@on_rows(cpu("linear-ce-tiny", tokens=8, D=16, V=32))
def test_linear_ce(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    tokens, width, classes = row.shape
    target = torch.randint(classes, (tokens,))

    def ours(x: Tensor, weight: Tensor) -> Tensor:
        return fastctc.linear_cross_entropy(x, weight, target)

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(F.linear(x, weight), target)

    inputs = [torch.randn(tokens, width), torch.randn(classes, width)]
    race(benchmark, report, row, ours, eager, inputs)


@on_rows(
    *(cpu(f"{name}-tiny", B=2, T=8, D=16, V=32, L=3) for name in ("linear-ctc", "self-conditioned"))
)
def test_ctc_head(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    batch, time, width, classes, size = row.shape
    shapes = [(batch, time, width), (classes, width), (classes,)]
    if row.workload == "self-conditioned-tiny":
        shapes += [(width, classes), (width,)]
    frames = torch.full((batch,), time)
    sizes = torch.full((batch,), size)
    labels = (torch.randint(1, classes, (batch, size)), frames, sizes)

    def ours(
        hidden: Tensor,
        weight: Tensor,
        bias: Tensor,
        cond_weight: Tensor | None = None,
        cond_bias: Tensor | None = None,
    ) -> Tensor:
        if cond_weight is None:
            return fastctc.linear_ctc_loss(hidden, weight, *labels, linear_bias=bias)
        loss, conditioning = fastctc.self_conditioned_ctc(
            hidden, weight, cond_weight, *labels, linear_bias=bias, cond_bias=cond_bias
        )
        assert loss is not None
        return loss + conditioning.sum()

    def eager(hidden: Tensor, weight: Tensor, bias: Tensor, *conditioning: Tensor) -> Tensor:
        loss = F.ctc_loss(F.linear(hidden, weight, bias).log_softmax(-1).transpose(0, 1), *labels)
        if not conditioning:
            return loss
        # ESPnet projects the states again for the softmax.
        return loss + F.linear(F.linear(hidden, weight, bias).softmax(-1), *conditioning).sum()

    race(benchmark, report, row, ours, eager, [torch.randn(shape) / 2 for shape in shapes])
