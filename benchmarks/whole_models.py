"""Races a model's forward and backward passes, patched beside stock."""

from collections.abc import Callable
from typing import Any, NamedTuple

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor, nn
from torch.profiler import ProfilerActivity, profile

import fastctc
from benchmarks.contenders import Step
from benchmarks.measure import Figures, compare
from benchmarks.record import Bounds, Record, Target
from devtools.cases.models import StepResult, assert_same_step, step

DEVICE = torch.device("cuda" if torch.cuda.is_available() else "cpu")
_LEAST_SHARE = 0.03  # of an operator that is listed


class Subject(NamedTuple):
    """A model on `DEVICE`, and its batch."""

    model: nn.Module
    batch: dict[str, Tensor]
    trainer: Any = None  # if that computes the loss

    def patch(self) -> None:
        fastctc.patch(self.model if self.trainer is None else self.trainer)

    def gradients(self) -> StepResult:
        def by_the_trainer(**batch: Tensor) -> list[Tensor]:
            return [self.trainer.compute_loss(self.model, batch)]

        batch = {name: value.to(DEVICE) for name, value in self.batch.items()}
        return step(self.model, batch, None if self.trainer is None else by_the_trainer)

    def step(self) -> None:
        self.gradients()
        self.model.zero_grad()


def race_model(
    benchmark: BenchmarkFixture, report: Record, build: Callable[[], Subject], speed_up: Bounds
) -> tuple[Figures, Figures]:
    """`build` gives the same weights each time. Returns the seconds and the peak bytes."""
    stock = build()
    patched = build()
    patched.patch()
    assert_same_step(patched.gradients(), stock.gradients(), 5e-3)  # stock's own error shows
    stock.model.zero_grad()
    patched.model.zero_grad()

    def verdict(seconds: Figures) -> list[Target]:
        return [Target("speed-up over stock", seconds["stock"] / seconds["patched"], *speed_up)]

    steps: dict[str, Step] = {"patched": patched.step, "stock": stock.step}
    title = f"{report.workload} {build.__name__}"
    seconds, peaks = compare(benchmark, report, title, steps, DEVICE, verdict)
    report.judge(Target("memory / stock's", peaks["patched"] / peaks["stock"], 1, at_most=True))
    if DEVICE.type == "cpu" and not report.quick:
        report(f"Shares of the patched step: {_shares(patched.step)}.")
    return seconds, peaks


def _shares(run: Step) -> str:
    with profile(activities=[ProfilerActivity.CPU]) as profiler:
        run()
    times = {event.key: event.self_cpu_time_total for event in profiler.key_averages()}
    shares = {
        name.removeprefix("aten::"): time / sum(times.values()) for name, time in times.items()
    }
    listed = sorted(shares.items(), key=lambda item: -item[1])
    return ", ".join(f"`{name}` {share:.0%}" for name, share in listed if share >= _LEAST_SHARE)
