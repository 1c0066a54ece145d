"""The transducer losses beside their peers, and the least that computing every cell takes."""

import os
from pathlib import Path

import pytest
import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import (
    Step,
    copy_ceiling,
    gradient_step,
    gradients,
    products_ceiling,
)
from benchmarks.measure import MIB, Figures, Options, compare
from benchmarks.record import Bounds, Entry, Record, Target
from benchmarks.workloads import Row, cpu, gpu, on_rows
from devtools.cases.ctc import UNIT_ROUNDOFF, options_on, relative_error
from devtools.cases.tokens import assert_all_close, assert_as_accurate
from devtools.cases.transducer import (
    PARAKEET_DURATIONS,
    Joiner,
    banded_joiner,
    count_cells,
    expected_joiner,
    fused,
    joint_logits,
    next_seed,
    one_sample,
    parakeet_joiner,
    plain_rnnt,
    recording_work,
    unfused,
    untrained_joiner,
)
from fastctc._core.op import Arguments
from fastctc._linear import plan

UNTRAINED = dict(B=4, T=200, U=50, H=640, V=1_025)
_MOST_LOGITS = 1 << 26  # of the ceiling, whose time is scaled up from there


def torchaudio_loss(logits: Tensor, labels: Arguments) -> Tensor:
    from torchaudio.functional import rnnt_loss

    names = ("targets", "input_lengths", "target_lengths")
    dtype = torch.float32 if logits.dtype is torch.bfloat16 else logits.dtype  # which it lacks
    loss: Tensor = rnnt_loss(
        logits.to(dtype), *(labels[name].int() for name in names), reduction="sum"
    )
    return loss


def race_joiner(
    benchmark: BenchmarkFixture,
    report: Record,
    row: Row,
    joiner: Joiner,
    labels: Arguments,
    *,
    of_products: Bounds = (None, None),
    most_mib: float | None = None,
    with_peers: bool = True,
) -> Figures:
    """The samples' gradients do not depend on each other, so the first sample's are checked."""
    labels = labels | dict(reduction="sum")
    joiner = [tensor.to(row.dtype) for tensor in joiner]
    inputs = [tensor.to(row.device) for tensor in joiner]
    on_device: Arguments = options_on(row.device, labels)
    cells = count_cells(labels)
    classes, width = joiner[2].shape
    seeded = dict(seed=next_seed(row.device)) if "dropout" in labels else {}

    def ours(*inputs: Tensor) -> Tensor:
        if seeded:
            torch.manual_seed(0)
        return fused(*inputs, **on_device)

    first, its_labels = one_sample(joiner, labels, 0)
    first = [first[0], joiner[1][:1], *first[2:]]  # dropout's mask depends on the padded U
    exact = expected_joiner(first, **its_labels, **seeded)

    def check(name: str, result: list[Tensor]) -> Entry:
        found = [result[1][:1, : first[0].shape[1]].cpu(), result[2][:1].cpu()]
        if name == "fastctc" and row.dtype is torch.float32:
            assert_all_close(found, exact[1:3], 1e-5)
        elif name == "fastctc":  # rounding the logits decides the error, as it does in eager
            eager = gradients(lambda *x: unfused(*x, **its_labels), first)
            assert_as_accurate(found, eager[1:3], exact[1:3])
        return Entry(error=relative_error(found[0], exact[1]))

    steps: dict[str, Step] = {"fastctc": gradient_step(ours, inputs)}
    if with_peers:
        steps["eager"] = gradient_step(lambda *x: unfused(*x, **on_device), inputs)
        steps["torchaudio"] = gradient_step(
            lambda *x: torchaudio_loss(joint_logits(*x), on_device), inputs
        )
    timed_cells = min(cells, _MOST_LOGITS // classes) if row.device.type == "cpu" else cells
    hidden = torch.randn(timed_cells, width, dtype=row.dtype, device=row.device)
    steps["products"] = products_ceiling(hidden, inputs[2])

    def verdict(seconds: Figures) -> list[Target]:
        share = seconds["fastctc"] / (seconds["products"] * cells / timed_cells)
        label = "time / three products' over every cell"
        return [Target(label, share, *of_products, at_most=True, in_graphs=False)]

    options = Options(check=check, rounds=5, few_rounds={"eager": 3, "torchaudio": 3})
    seconds, peaks = compare(benchmark, report, row.workload, steps, row.device, verdict, **options)
    report.judge(Target("peak MiB", peaks["fastctc"] / MIB, most_mib, at_most=True))
    with recording_work() as work:
        steps["fastctc"]()
    report(
        f"Of {cells:,} cells, forward computes {work.forward_cells() / cells:.1%} and backward "
        f"{work.backward_cells() / cells:.1%}. Rounds: {len(work.rounds)}. The products were "
        f"timed on {timed_cells:,} cells."
    )
    return seconds


@on_rows(
    *(
        cpu("transducer-trained", durations=durations, dropout_percent=dropout)
        for dropout in (0, 20)
        for durations in (len(PARAKEET_DURATIONS), 0)
    )
)
def test_a_real_parakeet(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    durations, dropout_percent = row.shape
    if row.tiny:
        joiner, labels = banded_joiner(2, 12, 3, 8, 40, PARAKEET_DURATIONS[:durations])
    elif folder := os.environ.get("FASTCTC_TEST_DATA"):
        joiner, labels = parakeet_joiner(Path(folder), "lower", as_tdt=durations > 0)
    else:
        pytest.skip("FASTCTC_TEST_DATA is not set")
    of_products = (0.2, 0.1)
    if dropout_percent:
        labels["dropout"] = dropout_percent / 100
        of_products = (0.3, 0.14)
    race_joiner(
        benchmark,
        report,
        row,
        joiner,
        labels,
        of_products=of_products,
        most_mib=200,
        with_peers=row.tiny and not dropout_percent,  # they would take 10 GiB and minutes
    )


@on_rows(cpu("transducer-untrained", **UNTRAINED))
def test_an_untrained_joiner(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    batch, time, longest, width, classes = row.shape
    joiner, labels = untrained_joiner(batch, time, longest, width, classes, ragged=False)
    race_joiner(benchmark, report, row, joiner, labels, of_products=(1.2, 0.9), most_mib=100)


@on_rows(gpu("transducer", B=128, T=235, U=75, H=640, V=1_024))
def test_a_band_as_wide_as_parakeet_s(
    benchmark: BenchmarkFixture, report: Record, row: Row
) -> None:
    batch, time, longest, width, classes = row.shape
    joiner, labels = banded_joiner(batch, time, longest, width, classes, ragged=False)
    seconds = race_joiner(benchmark, report, row, joiner, labels, most_mib=512)
    report.judge(Target("milliseconds, for an H100", 1e3 * seconds["fastctc"], 10, at_most=True))


@on_rows(cpu("transducer-long", T=4_000, U=1_000, H=64, V=128))
def test_a_long_recording(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    """Plain PyTorch would need 20 GiB in float64, so the reference backend stands in for it."""
    time, longest, width, classes = row.shape
    joiner, labels = untrained_joiner(1, time, longest, width, classes)
    cells = count_cells(labels)

    def ours(*joiner: Tensor) -> Tensor:
        return fused(*joiner, **labels)

    exact = gradients(ours, [tensor.double() for tensor in joiner])

    def check(name: str, result: list[Tensor]) -> Entry:
        error = max(map(relative_error, result, exact))
        report.judge(Target("largest error, in millionths", 1e6 * error, 10, at_most=True))
        return Entry(error=error)

    timed_cells = min(cells, _MOST_LOGITS // classes)
    steps = {
        "fastctc": gradient_step(ours, joiner),
        "products": products_ceiling(torch.randn(timed_cells, width), joiner[2]),
    }
    seconds, peaks = compare(benchmark, report, row.workload, steps, row.device, check=check)
    share = seconds["fastctc"] / (seconds["products"] * cells / timed_cells)
    beyond_a_chunk = (peaks["fastctc"] - plan.CPU_BYTES) / cells
    report.judge(
        Target("time / three products' over every cell", share, at_most=True),
        Target("bytes for each cell, beyond one chunk", beyond_a_chunk, 64, at_most=True),
    )
    with recording_work() as work:
        steps["fastctc"]()
    report(
        f"Of {cells:,} cells, forward computes {work.forward_cells() / cells:.1%} and backward "
        f"{work.backward_cells() / cells:.1%}. The products were timed on {timed_cells:,} cells."
    )


@on_rows(cpu("rnnt-logits", **UNTRAINED), gpu("rnnt-logits", **UNTRAINED | dict(B=32)))
def test_logits(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    batch, time, longest, width, classes = row.shape
    joiner, on_host = untrained_joiner(batch, time, longest, width, classes, ragged=False)
    logits = joint_logits(*(tensor.to(row.device) for tensor in joiner)).to(row.dtype)
    labels: Arguments = options_on(row.device, on_host)
    in_order = (labels["targets"], labels["input_lengths"], labels["target_lengths"])

    def ours(logits: Tensor) -> Tensor:
        return fastctc.rnnt_loss(logits, *in_order, reduction="sum")

    def eager(logits: Tensor) -> Tensor:
        loss: Tensor = plain_rnnt(logits, *(x[: len(logits)] for x in in_order), reduction="sum")
        return loss

    _, exact = gradients(eager, [logits[:1].double()])

    def check(name: str, result: list[Tensor]) -> Entry:
        if name == "fastctc":
            assert_all_close([result[1][:1]], [exact], UNIT_ROUNDOFF.get(row.dtype, 1e-5))
        return Entry(error=relative_error(result[1][:1], exact))

    def verdict(seconds: Figures) -> list[Target]:
        bounds: Bounds = (None, None) if row.for_gpu else (3, 1.5)
        return [
            Target(
                "time / the copy's", seconds["fastctc"] / seconds["copy"], *bounds, at_most=True
            ),
            Target("speed-up over eager", seconds["eager"] / seconds["fastctc"]),
        ]

    steps = {
        "fastctc": gradient_step(ours, [logits]),
        "eager": gradient_step(eager, [logits]),
        "torchaudio": gradient_step(lambda logits: torchaudio_loss(logits, labels), [logits]),
        "copy": copy_ceiling(3 * logits.nbytes, row.device),  # two reads and a write
    }
    options = Options(check=check, rounds=7, few_rounds={"eager": 3, "torchaudio": 3}, graph=True)
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)
