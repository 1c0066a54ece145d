"""Shapes at which an op's own work is small beside what surrounds it."""

from collections.abc import Callable

import pytest
import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import Op, copy_ceiling, gradient_step, gradients
from benchmarks.measure import Figures, compare
from benchmarks.record import Bounds, Record, Target
from benchmarks.workloads import Row, cpu, on_rows
from devtools.cases.tokens import assert_all_close

Race = Callable[[Op, Op, list[Tensor], Bounds], None]


@pytest.fixture
def race(benchmark: BenchmarkFixture, report: Record, row: Row) -> Race:
    def run(ours: Op, eager: Op, inputs: list[Tensor], bounds: Bounds) -> None:
        upstream = torch.rand_like(eager(*inputs)) + 0.5
        exact = gradients(eager, [x.double() for x in inputs], upstream.double())
        assert_all_close(gradients(ours, inputs, upstream), exact, 1e-5)

        def verdict(seconds: Figures) -> list[Target]:
            return [Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], *bounds)]

        steps = {
            "fastctc": gradient_step(ours, inputs, upstream),
            "eager": gradient_step(eager, inputs, upstream),
            "copy": copy_ceiling(3 * inputs[0].nbytes, row.device),
        }
        compare(benchmark, report, row.workload, steps, row.device, verdict)

    return run


def _layer(*rows: int, width: int, classes: int) -> list[Tensor]:
    return [torch.randn(*rows, width), torch.randn(classes, width) / width**0.5]


_ONE_CHUNK = [dict(tokens=512, D=512, V=8_000), dict(tokens=1_024, D=1_024, V=2_000)]


@on_rows(*(cpu("kept-losses", **sizes) for sizes in _ONE_CHUNK))
def test_an_unreduced_head(race: Race, row: Row) -> None:
    count, width, classes = row.shape
    target = torch.randint(classes, (count,))
    race(
        lambda x, weight: fastctc.linear_cross_entropy(x, weight, target, reduction="none"),
        lambda x, weight: F.cross_entropy(F.linear(x, weight), target, reduction="none"),
        _layer(count, width=width, classes=classes),
        (0.95, 1.1),
    )


@on_rows(*(cpu("kept-log-probs", **sizes) for sizes in _ONE_CHUNK))
def test_log_probs(race: Race, row: Row) -> None:
    count, width, classes = row.shape
    target = torch.randint(classes, (count,))
    race(
        lambda x, weight: fastctc.linear_log_probs(x, weight, target).log_probs,
        lambda x, weight: F.linear(x, weight).log_softmax(1).gather(1, target[:, None])[:, 0],
        _layer(count, width=width, classes=classes),
        (0.95, 1.1),
    )


@on_rows(*(cpu("linear-ctc-narrow", B=8, T=400, D=512, V=V, L=100) for V in (32, 128, 500)))
def test_a_ctc_head_with_few_classes(race: Race, row: Row) -> None:
    """Here "eager" is `F.linear` and our own `ctc_loss`."""
    batch, time, width, classes, longest = row.shape
    labels = (torch.randint(1, classes, (batch, longest)), [time] * batch, [longest] * batch)

    def unfused(x: Tensor, weight: Tensor) -> Tensor:
        return fastctc.ctc_loss(F.linear(x, weight), *labels, from_logits=True, batch_first=True)

    race(
        lambda x, weight: fastctc.linear_ctc_loss(x, weight, *labels),
        unfused,
        _layer(batch, time, width=width, classes=classes),
        (0.95, 1.05),
    )


@on_rows(cpu("ctc-short", B=256, T=32, V=37, L=10), cpu("ctc-short", B=512, T=26, V=37, L=10))
def test_many_short_samples(race: Race, row: Row) -> None:
    batch, time, classes, longest = row.shape
    targets = torch.randint(1, classes, (batch, longest))
    labels = (targets, torch.full((batch,), time), torch.full((batch,), longest))
    race(
        lambda x: fastctc.ctc_loss(x, *labels, from_logits=True),
        lambda x: F.ctc_loss(x.log_softmax(-1), *labels),
        [torch.randn(time, batch, classes)],
        (5, 12),
    )


@on_rows(*(cpu("ce-few-classes", tokens=4_096, V=V) for V in (16, 50, 200, 1_000)))
def test_cross_entropy_of_few_classes(race: Race, row: Row) -> None:
    count, classes = row.shape
    target = torch.randint(classes, (count,))
    race(
        lambda x: fastctc.cross_entropy(x, target),
        lambda x: F.cross_entropy(x, target),
        [torch.randn(count, classes)],
        (1.8, 3),
    )


@on_rows(*(cpu("conv-narrow", B=16, T=2_000, C=C, K=K) for C in (4, 8, 24) for K in (3, 15)))
def test_a_convolution_of_few_channels(race: Race, row: Row) -> None:
    batch, time, channels, taps = row.shape
    race(
        fastctc.depthwise_conv1d,
        lambda x, weight, bias: F.conv1d(x.mT, weight, bias, padding="same", groups=channels).mT,
        [torch.randn(batch, time, channels), torch.randn(channels, 1, taps), torch.randn(channels)],
        (1.5, 4),
    )
