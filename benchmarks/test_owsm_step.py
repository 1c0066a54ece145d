"""A whole training step of OWSM-CTC, beside the same model on PyTorch's ops."""

from contextlib import suppress
from dataclasses import replace
from typing import cast

from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

from benchmarks.contenders import REFERENCE, Missing, on_each_backend
from benchmarks.measure import Figures, compare
from benchmarks.record import Record, Target
from benchmarks.training import loss_of, random_batch, training_step
from benchmarks.workloads import Row, cpu, gpu, on_rows
from devtools.cases.models import StepResult, assert_same_step
from fastctc.train.owsm import PRESETS, Batch, Config, OwsmCTC


def config_of(row: Row) -> Config:
    if row.tiny:
        return replace(PRESETS["tiny"], classes=row.sizes["V"])
    config = replace(PRESETS["owsm"], classes=row.sizes["V"], width=row.sizes["D"])
    if row.sizes["layers"] == config.layers:
        return config
    return replace(
        config,
        layers=row.sizes["layers"],
        conditioned=(1, 2),
        transcribing=1,
        prompt_layers=1,
        least_seconds=0,
    )


def gradients_without_dropout(model: OwsmCTC, batch: Batch) -> StepResult:
    loss = loss_of(model.eval(), batch)
    loss.backward()
    grads = {name: parameter.grad for name, parameter in model.named_parameters()}
    model.train().zero_grad()
    return StepResult(loss.detach(), grads)


@on_rows(
    cpu("owsm-step", B=1, seconds=15, layers=3, D=1_024, V=50_002, L=50),
    gpu("owsm-step", B=4, seconds=30, layers=27, D=1_024, V=50_002, L=100),
)
def test_owsm_step(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    clips, seconds, _, _, classes, labels = row.shape
    ours, eager = (OwsmCTC(config_of(row), ops).to(row.device) for ops in ("fastctc", "torch"))
    eager.load_state_dict(ours.state_dict())
    batch = random_batch(clips, seconds, labels, classes)

    # In float32, where the difference is torch's own error, and on a GPU that of TF32.
    checked = batch if row.for_gpu or row.tiny else random_batch(1, 5, 15, classes)
    wanted = gradients_without_dropout(eager, checked)
    checks = on_each_backend(row, lambda: gradients_without_dropout(ours, checked))

    def check(name: str, loss: Tensor) -> None:
        assert loss.isfinite()

    steps = on_each_backend(row, training_step(ours, batch, row.dtype, lr=1e-6))
    del steps[REFERENCE]
    for name in steps:
        with suppress(Missing):
            assert_same_step(
                cast(StepResult, checks[name]()), wanted, 2e-2 if row.for_gpu else 5e-3
            )
    del wanted
    steps["eager"] = training_step(eager, batch, row.dtype, lr=1e-6)

    def verdict(seconds: Figures) -> list[Target]:
        must = 1.4 if row.for_gpu else None
        return [Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], must)]

    _, peaks = compare(benchmark, report, row.workload, steps, row.device, verdict, check=check)
    saved = (peaks["eager"] - peaks["fastctc"]) / 1e9
    report.judge(Target("GB less memory than eager", saved, 3 if row.for_gpu else None))
