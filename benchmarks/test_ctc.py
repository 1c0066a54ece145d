"""`ctc_loss` beside torch's, and on a CPU beside optax's."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any

import torch
import torch.nn.functional as F
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor
from torch.utils.dlpack import from_dlpack

import fastctc
from benchmarks.contenders import (
    Missing,
    Op,
    Step,
    compiled,
    copy_ceiling,
    gradient_step,
    gradients,
    on_backend,
    on_each_backend,
    usable_backends,
)
from benchmarks.measure import MIB, Figures, Options, Verdict, compare, peak_bytes
from benchmarks.record import Entry, Record, Target
from benchmarks.workloads import Row, both, cpu, gpu, on_rows, scaling
from devtools.cases.ctc import Case, assert_matches, make_case, relative_error, torch_ctc

CHAR = dict(T=750, V=32, L=200)
BPE = dict(T=400, V=500, L=80)
OWSM = dict(T=376, V=50_002, L=100)
CPU_SPEED_UPS = {  # must, aim
    "ctc-char": (12, 30),
    "ctc-drop-in": (8, 20),
    "ctc-bpe": (8, 15),
    "ctc-owsm": (4, 10),
    "ctc-long": (4, 15),
    "ctc-tiny": (1.6, 2.5),
}


def through_cudnn(case: Case) -> Op:
    """torch takes that path for concatenated int32 targets on the host."""
    _, targets, frames, sizes = case.concatenated()
    # torch's annotations do not allow for the lists that it takes.
    labels: tuple[Tensor, Any, Any] = (targets.int(), frames.tolist(), sizes.tolist())
    checked = False

    def loss_of(x: Tensor) -> Tensor:
        nonlocal checked
        log_probs = x.log_softmax(-1, torch.float32)
        if not (checked or (x.is_cuda and torch._use_cudnn_ctc_loss(log_probs, *labels, 0))):
            raise Missing("torch does not take its cuDNN path here")
        checked = True
        return F.ctc_loss(log_probs, *labels)

    return loss_of


def by_optax(case: Case) -> Step:
    """A step under `jit`, on a case without padding. JAX gets its inputs once, batch first as it
    wants them, and the first step compiles."""

    @functools.cache
    def prepared() -> Callable[[], Sequence[object]]:
        import jax

        jax.config.update("jax_platforms", "cpu")  # or it takes most of a GPU's memory
        import optax

        def loss_of(x: jax.Array, targets: jax.Array, *paddings: jax.Array) -> jax.Array:
            losses = optax.ctc_loss(x, paddings[0], targets, paddings[1])
            return losses.mean() / targets.shape[1]

        x = case.x.transpose(0, 1)
        targets = case.targets.int()
        tensors = (x, targets, torch.zeros(x.shape[:2]), torch.zeros(targets.shape))
        arrays = [jax.numpy.array(tensor.contiguous().numpy()) for tensor in tensors]
        both_passes = jax.jit(jax.value_and_grad(loss_of))
        return lambda: jax.block_until_ready(both_passes(*arrays))

    def step() -> list[Tensor]:
        loss, grad = map(from_dlpack, prepared()())
        return [loss, grad.transpose(0, 1)]

    return step


def optax_tolerance(case: Case, loss: Tensor) -> float:
    """Each frame rounds a float32 log-probability as large as a sample's loss, and optax's
    gradient is a product over the frames."""
    return 2.0**-23 * float(loss) * case.targets.shape[1] * math.sqrt(len(case.x))


def run(
    benchmark: BenchmarkFixture, report: Record, row: Row, verdict: Verdict
) -> tuple[Figures, Figures]:
    case = make_case(*row.shape, ragged=False, dtype=row.dtype)
    x, targets, frames, sizes = case.to(row.device)
    labels = (targets, frames, sizes)
    lengths = (case.input_lengths, case.target_lengths)  # on the host, where torch wants them

    def ours(x: Tensor) -> Tensor:
        if row.workload == "ctc-drop-in":
            return fastctc.ctc_loss(x.log_softmax(-1), *labels)
        return fastctc.ctc_loss(x, *labels, from_logits=True)

    def eager(x: Tensor) -> Tensor:
        return F.ctc_loss(x.log_softmax(-1, torch.float32), targets, *lengths)

    exact = gradients(lambda x: torch_ctc(x, *labels, from_logits=True), [x.double()])

    def check(name: str, result: list[Tensor]) -> Entry:
        if name.startswith("fastctc"):
            assert_matches(result, exact, tolerance=1e-5)
        elif name == "optax":
            torch.testing.assert_close(result[0].double(), exact[0], rtol=1e-4, atol=0)
            assert relative_error(result[1], exact[1]) <= optax_tolerance(case, exact[0])
        return {"error": relative_error(result[1], exact[1])}

    steps = on_each_backend(row, gradient_step(ours, [x])) | {"eager": gradient_step(eager, [x])}
    if not row.scaled:
        steps["compile"] = gradient_step(compiled(row, eager), [x])
    if not (row.scaled or row.for_gpu):
        steps["optax"] = by_optax(case)
    if row.for_gpu and row.workload in ("ctc-char", "ctc-bpe"):
        steps["cuDNN"] = gradient_step(through_cudnn(case), [x])
    steps["copy"] = copy_ceiling(3 * x.nbytes, row.device)  # two reads and a write
    few = dict.fromkeys(["compile", "optax"], 50 if row.workload == "ctc-tiny" else 3)
    few["fastctc reference"] = 1
    options = Options(check=check, few_rounds=few, graph=not row.scaled)
    figures = compare(benchmark, report, row.workload, steps, row.device, verdict, **options)
    if "optax" in report.contenders:
        report.contenders["optax"].pop("peak_bytes", None)  # it is not in torch's allocator
    return figures


@on_rows(
    cpu("ctc-char", B=16, **CHAR),
    cpu("ctc-drop-in", B=16, **CHAR),
    cpu("ctc-bpe", B=16, **BPE),
    cpu("ctc-owsm", B=4, **OWSM),
    cpu("ctc-long", B=2, T=6_000, V=32, L=1_500),
    cpu("ctc-tiny", B=4, T=50, V=32, L=10),
    gpu("ctc-char", B=32, **CHAR),
    gpu("ctc-bpe", B=32, **BPE),
    gpu("ctc-owsm", B=4, **OWSM),
    gpu("ctc-owsm", B=32, **OWSM),
)
def test_ctc(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    def verdict(seconds: Figures) -> list[Target]:
        if not row.for_gpu:
            speed_up = seconds["eager"] / seconds["fastctc"]
            return [Target("speed-up over eager", speed_up, *CPU_SPEED_UPS[row.workload])]
        must = 0.8 if (row.workload, row.sizes["B"]) == ("ctc-owsm", 32) else None
        return [
            Target(
                "speed-up over the peer", seconds.least("eager", "cuDNN") / seconds["fastctc"], 4
            ),
            Target("share of copy bandwidth", seconds["copy"] / seconds["fastctc"], must),
        ]

    _, peaks = run(benchmark, report, row, verdict)
    if row.workload == "ctc-long":
        share = peaks["fastctc"] / peaks["eager"]
        report.judge(Target("memory / eager's", share, 0.5, at_most=True))


@on_rows(
    scaling(cpu("scaling-ctc", B=16, **BPE), "T", "V", "B"),
    scaling(gpu("scaling-ctc", B=32, **BPE), "T", "V", "B"),
)
def test_ctc_scaling(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    run(benchmark, report, row, lambda seconds: [])


@on_rows(both("memory", B=4, **OWSM))
def test_ctc_allocates_nothing_vocabulary_wide(report: Record, row: Row) -> None:
    """Beyond the gradient, ten times the vocabulary adds no memory."""
    report.title = "memory of ctc_loss"
    extra: dict[str, list[float]] = {}
    batch, time, classes, size = row.shape
    for width in (classes // 10, classes):
        x, *labels = make_case(batch, time, width, size, ragged=False).to(row.device)
        step = gradient_step(
            lambda x, labels=labels: fastctc.ctc_loss(x, *labels, from_logits=True), [x]
        )
        for backend in usable_backends(row.device):
            peak = peak_bytes(on_backend(backend, step), row.device)
            extra.setdefault(backend, []).append((peak - x.nbytes) / MIB)
    for backend, (narrow, wide) in extra.items():
        report.judge(Target(f"MiB beyond the gradient, {backend}", wide, narrow + 1, at_most=True))
