"""`subsample_conv2d`, and Parakeet's whole subsampling module through `patch`."""

import copy
from collections.abc import Callable

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn

import fastctc
from benchmarks.contenders import (
    REFERENCE,
    Step,
    compiled,
    copy_ceiling,
    gradient_step,
    gradients,
    on_each_backend,
)
from benchmarks.measure import ONCE, Figures, Options, compare
from benchmarks.record import Record, Target
from benchmarks.workloads import Row, cpu, gpu, on_rows
from devtools.cases.ctc import UNIT_ROUNDOFF
from devtools.cases.tokens import assert_all_close
from fastctc._ops.conv.subsample_conv2d import plain_subsample_conv2d
from fastctc._primitives import frame_mask


def features(row: Row) -> tuple[Tensor, Tensor]:
    """With their lengths, of which the shortest is three quarters of the longest."""
    batch, time, bins, _ = row.shape
    lengths = torch.linspace(time, 0.75 * time, batch, device=row.device).long()
    return on_a_grid(torch.randn(batch, time, bins, device=row.device, dtype=row.dtype)), lengths


def on_a_grid(x: Tensor) -> Tensor:
    """Float32 holds sums of their products exactly, so it puts ReLU's kink where float64 does."""
    return (x * 32).round() / 32


@on_rows(
    cpu("subsample", B=2, T=1_600, F=128, C=256),
    cpu("subsample", B=7, T=301, F=80, C=176),
    gpu("subsample", B=32, T=1_600, F=128, C=256),
)
def test_op(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    x, lengths = features(row)
    module = fastctc.SubsampleConv2d(row.sizes["C"], device=row.device, dtype=row.dtype)
    filters = [on_a_grid(parameter.detach()) for parameter in module.parameters()]

    def ours(*filters: Tensor) -> Tensor:
        return fastctc.subsample_conv2d(x, *filters, lengths=lengths)

    def eager(*filters: Tensor) -> Tensor:
        return plain_subsample_conv2d(x.to(filters[0].dtype), *filters, lengths=lengths)

    upstream = torch.randn_like(ours(*filters)) / 64
    exact = gradients(eager, [each.double() for each in filters], upstream.double())

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            assert_all_close(result, exact, UNIT_ROUNDOFF.get(row.dtype, 3e-6))

    def verdict(seconds: Figures) -> list[Target]:
        return [
            Target(f"speed-up over {peer}", seconds[peer] / seconds["fastctc"], 1)
            for peer in ("eager", "compile")
        ]

    steps = on_each_backend(row, gradient_step(ours, filters, upstream))
    steps["eager"] = gradient_step(eager, filters, upstream)
    steps["compile"] = gradient_step(compiled(row, eager), filters, upstream)
    steps["copy"] = copy_ceiling(2 * upstream.nbytes, row.device)
    options = Options(check=check, few_rounds={REFERENCE: ONCE}, graph=True)
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)


@on_rows(
    *(cpu("subsampling", B=2, T=1_600, F=bins, C=256) for bins in (80, 128)),
    gpu("subsampling", [torch.bfloat16], B=32, T=1_600, F=128, C=256),
)
def test_module(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    parakeet = pytest.importorskip("transformers.models.parakeet.modeling_parakeet")
    _, time, bins, channels = row.shape
    config = parakeet.ParakeetEncoderConfig(
        hidden_size=channels, num_mel_bins=bins, subsampling_conv_channels=channels
    )
    stock = parakeet.ParakeetEncoderSubsamplingConv2D(config).to(row.device, row.dtype)
    patched = copy.deepcopy(stock)
    fastctc.patch(patched)
    x, lengths = features(row)
    mask = frame_mask(lengths, time)

    def stepper(module: nn.Module) -> Callable[[], list[Tensor]]:
        def step() -> list[Tensor]:
            out = module(x, mask)
            return [out, *torch.autograd.grad(out, list(module.parameters()), out.detach())]

        return step

    wanted = stepper(stock)()
    # An entry that rounding puts on the other side of a ReLU's kink shows in the gradients.
    assert_all_close(stepper(patched)(), wanted, 2e-3 if row.dtype == torch.float32 else 5e-2)

    def verdict(seconds: Figures) -> list[Target]:
        bounds = (1,) if row.for_gpu else (3, 5.5)
        return [Target("speed-up over stock", seconds["stock"] / seconds["patched"], *bounds)]

    steps: dict[str, Step] = {"patched": stepper(patched), "stock": stepper(stock)}
    _, peaks = compare(benchmark, report, row.workload, steps, row.device, verdict)
    report.judge(Target("memory / stock's", peaks["patched"] / peaks["stock"], 0.5, at_most=True))
