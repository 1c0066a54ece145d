"""The fused output layers beside their peers and their bare matrix products."""

import math
from collections.abc import Sequence

import pytest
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
    gradient_step,
    gradients,
    missing,
    on_backend,
    on_each_backend,
    products_ceiling,
    usable_backends,
)
from benchmarks.measure import MIB, ONCE, Figures, Options, Verdict, compare, peak_bytes, watch
from benchmarks.record import Bounds, Record, Target
from benchmarks.workloads import Row, both, cpu, gpu, on_rows, scaling
from devtools.cases.heads import fused, make_head, unfused
from devtools.cases.tokens import assert_all_close, make_layer
from fastctc._linear import plan

OWSM = dict(T=376, D=1_024, V=50_002, L=100)
HALF_TOLERANCE = 2e-2


def upcast(logits: Tensor) -> Tensor:
    return logits.to(torch.promote_types(logits.dtype, torch.float32))


def widened(inputs: Sequence[Tensor]) -> list[Tensor]:
    """In the dtype that results are checked against."""
    return [x.double() if x.dtype == torch.float32 else x.float() for x in inputs]


def tolerance_of(row: Row) -> float:
    return 1e-5 if row.dtype == torch.float32 else HALF_TOLERANCE


def loss_scale(row: Row) -> int:
    return 1024 if row.dtype == torch.float16 else 1


def linear_ce_peers(row: Row, inputs: Sequence[Tensor], target: Tensor) -> dict[str, Step]:
    def chunked(x: Tensor, weight: Tensor) -> Tensor:
        return F.linear_cross_entropy(
            x, weight, target, options=torch.nn.LinearCrossEntropyOptions()
        )

    def liger(x: Tensor, weight: Tensor, **options: int) -> Tensor:
        from liger_kernel.transformers.functional import liger_fused_linear_cross_entropy

        loss: Tensor = liger_fused_linear_cross_entropy(x, weight, target, **options)
        return loss

    def liger_large(x: Tensor, weight: Tensor) -> Tensor:
        """A chunk has about `chunk_mem_const * D / V` of the rows."""
        classes, width = weight.shape
        return liger(x, weight, chunk_mem_const=math.ceil(classes / (2 * width)))

    def cut(x: Tensor, weight: Tensor) -> Tensor:
        from cut_cross_entropy import linear_cross_entropy

        loss: Tensor = linear_cross_entropy(x, weight, target)
        return loss

    peers = {"torch chunked": chunked}
    if row.for_gpu:
        peers |= {"Liger": liger, "Liger, large chunks": liger_large, "Cut Cross-Entropy": cut}
    steps: dict[str, Step] = {name: gradient_step(op, inputs) for name, op in peers.items()}
    if not hasattr(F, "linear_cross_entropy"):
        steps["torch chunked"] = missing("this torch has no F.linear_cross_entropy")
    return steps


@on_rows(
    cpu("linear-ce", tokens=2_048, D=768, V=50_257),
    gpu("linear-ce", tokens=4_096, D=4_096, V=128_256),
)
def test_linear_ce(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    """With the row `linear-ce-masked`, whose target is a share of this one's time."""
    tokens, width, classes = row.shape
    device = row.device
    scale = loss_scale(row)
    inputs = [x.to(device) for x in make_layer((tokens,), width, classes, row.dtype)[:2]]
    target = torch.randint(classes, (tokens,), device=device)
    kept = torch.randperm(tokens, device=device) % 2 == 0
    half = target.where(kept, -100)

    def ours(x: Tensor, weight: Tensor, target: Tensor = target) -> Tensor:
        return scale * fastctc.linear_cross_entropy(x, weight, target)

    def eager(x: Tensor, weight: Tensor, target: Tensor = target) -> Tensor:
        return scale * F.cross_entropy(upcast(F.linear(x, weight)), target)

    # The mean over all tokens is that of the two halves' means.
    exact_half, rest = (
        gradients(
            lambda x, weight, rows=rows: eager(x[rows], weight, target[rows]), widened(inputs)
        )
        for rows in (kept, ~kept)
    )
    exact = [a.add_(b).div_(2) for a, b in zip(rest, exact_half, strict=True)]

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            tolerance = HALF_TOLERANCE if "bfloat16" in name else tolerance_of(row)
            assert_all_close(result, exact_half if "masked" in name else exact, tolerance)

    steps = on_each_backend(row, gradient_step(ours, inputs))
    steps["fastctc, half masked"] = gradient_step(lambda x, weight: ours(x, weight, half), inputs)
    if not row.for_gpu:
        steps["fastctc, bfloat16"] = gradient_step(ours, [x.bfloat16() for x in inputs])
    peers: dict[str, Step] = {
        "eager": gradient_step(eager, inputs),
        "compile": gradient_step(compiled(row, eager), inputs),
    }
    peers |= linear_ce_peers(row, inputs, target)
    steps |= peers | {"products": products_ceiling(inputs[0], inputs[1])}

    def verdict(seconds: Figures) -> list[Target]:
        products = seconds["fastctc"] / seconds["products"]
        masked = seconds["fastctc, half masked"]
        if row.for_gpu:  # a graph cannot skip rows
            speed_up = seconds.least(*peers) / masked
            return [
                Target("time / the products'", products, 1.10, at_most=True),
                Target("half masked, speed-up over the peer", speed_up, 1.6, in_graphs=False),
            ]
        narrow = seconds["fastctc, bfloat16"] / seconds["fastctc"]
        return [
            Target("time / the products'", products, 1.15, 1.03, at_most=True),
            Target(
                "time half masked / unmasked", masked / seconds["fastctc"], 0.65, 0.52, at_most=True
            ),
            Target("time in bfloat16 / float32", narrow, 1.5, at_most=True),
        ]

    few = {"fastctc, bfloat16": 3, "eager": 3}
    few |= dict.fromkeys([REFERENCE, "compile", "torch chunked"], ONCE)
    options = Options(check=check, rounds=5, few_rounds=few, graph=True)
    compare(benchmark, report, row.workload, steps, device, verdict, **options)


@on_rows(cpu("linear-ce-bf16", torch.bfloat16, tokens=2_048, D=768, V=50_257))
def test_linear_ce_with_amx(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    if not (row.tiny or torch.cpu.get_capabilities().get("amx_bf16")):
        pytest.skip("this processor has no AMX")
    tokens, width, classes = row.shape
    inputs = make_layer((tokens,), width, classes, row.dtype)[:2]
    target = torch.randint(classes, (tokens,))

    def eager(x: Tensor, weight: Tensor) -> Tensor:
        return F.cross_entropy(upcast(F.linear(x, weight)), target)

    exact = gradients(eager, widened(inputs))

    def check(name: str, result: list[Tensor]) -> None:
        if name == "fastctc":
            assert_all_close(result, exact, HALF_TOLERANCE)

    def verdict(seconds: Figures) -> list[Target]:
        return [
            Target(
                "time / the products'",
                seconds["fastctc"] / seconds["products"],
                1.2,
                1.08,
                at_most=True,
            ),
            Target("speed-up over eager", seconds["eager"] / seconds["fastctc"]),
        ]

    steps = {
        "fastctc": gradient_step(
            lambda x, weight: fastctc.linear_cross_entropy(x, weight, target), inputs
        ),
        "eager": gradient_step(eager, inputs),
        "products": products_ceiling(*inputs),
    }
    options = Options(check=check, rounds=15, few_rounds={"eager": 3})
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)


def race_head(
    benchmark: BenchmarkFixture, report: Record, row: Row, verdict: Verdict, options: Options
) -> None:
    conditioned = row.workload == "self-conditioned"
    scale = loss_scale(row)
    batch, time, width, classes, size = row.shape
    out = width if conditioned else None
    head, on_host = make_head(batch, time, width, classes, size, out, dtype=row.dtype, ragged=False)
    inputs = [x.to(row.device) for x in head]
    labels = {name: value.to(row.device) for name, value in on_host.items()}
    on_host["targets"] = labels["targets"]  # torch wants only the lengths there
    probe = torch.randn(batch, time, width, device=row.device, dtype=row.dtype)

    def total(results: Tensor | tuple[Tensor, ...]) -> Tensor:
        """The probe stands for the layers above."""
        if isinstance(results, tuple):
            return scale * results[0] + upcast(results[1] * probe).sum()
        return scale * results

    def eager(hidden: Tensor, weight: Tensor, bias: Tensor, *conditioning: Tensor) -> Tensor:
        log_probs = upcast(F.linear(hidden, weight, bias)).log_softmax(-1).transpose(0, 1)
        loss = F.ctc_loss(log_probs, **on_host)
        if not conditioned:
            return total(loss)
        # ESPnet projects the states again for the softmax.
        return total((loss, F.linear(F.linear(hidden, weight, bias).softmax(-1), *conditioning)))

    # On long inputs, torch's float32 CTC is as far off as the tolerance for half precision.
    exact = gradients(lambda *head: total(unfused(*head, **labels)), [x.double() for x in inputs])

    def check(name: str, result: list[Tensor]) -> None:
        if name.startswith("fastctc"):
            assert_all_close(result, exact, tolerance_of(row))

    steps = on_each_backend(row, gradient_step(lambda *x: total(fused(*x, **labels)), inputs))
    steps["eager"] = gradient_step(eager, inputs)
    if not row.scaled:
        steps["compile"] = gradient_step(compiled(row, eager), inputs)
    steps["products"] = products_ceiling(inputs[0], inputs[1], 7 if conditioned else 3)
    options = options | Options(check=check)
    compare(benchmark, report, row.workload, steps, row.device, verdict, **options)


@on_rows(
    *(cpu(name, B=4, **OWSM) for name in ("linear-ctc", "self-conditioned")),
    *(
        gpu(name, B=batch, **OWSM)
        for name in ("linear-ctc", "self-conditioned")
        for batch in (4, 32)
    ),
)
def test_ctc_head(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    over_eager: Bounds = (None, None)
    of_products: Bounds = (None, None)
    rounds = 5
    few = {REFERENCE: ONCE, "compile": ONCE}
    if row.for_gpu:
        over_eager = (2, None)
        of_products = (1.25, None)
    elif row.workload == "linear-ctc":
        of_products = (1.15, 1.03)
        few["eager"] = 3
    else:
        over_eager = (1.35, 1.7)
        rounds = 3
        few["products"] = 1

    def verdict(seconds: Figures) -> list[Target]:
        products = seconds["fastctc"] / seconds["products"]
        must, aim = of_products
        return [
            Target("speed-up over eager", seconds["eager"] / seconds["fastctc"], *over_eager),
            Target("time / the products'", products, must, aim, at_most=True),
        ]

    race_head(benchmark, report, row, verdict, Options(rounds=rounds, few_rounds=few, graph=True))


@on_rows(
    scaling(cpu("scaling-linear-ctc", B=2, T=376, D=256, V=5_000, L=100), "T", "V", "B"),
    scaling(gpu("scaling-linear-ctc", B=4, **OWSM), "T", "V", "B"),
)
def test_linear_ctc_scaling(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    race_head(benchmark, report, row, lambda seconds: [], Options())


def narrow_loss(op: str, batch: int, time: int, row: Row) -> tuple[Op, list[Tensor]]:
    """The op's loss and its inputs, so narrow that only what is vocabulary-wide counts."""
    width, classes, size = row.shape
    out = width if op == "self_conditioned_ctc" else None
    head, labels = make_head(batch, time, width, classes, size, out, ragged=False)
    target = torch.randint(classes, (batch, time), device=row.device)

    def loss_of(*head: Tensor) -> Tensor:
        if op == "linear_cross_entropy":
            hidden, weight, bias = head
            return fastctc.linear_cross_entropy(hidden, weight, target, linear_bias=bias)
        results = fused(*head, **labels)
        if isinstance(results, Tensor):
            return results
        loss, conditioning = results
        return loss + conditioning.sum()

    return loss_of, [x.to(row.device) for x in head]


@pytest.mark.parametrize("op", ["linear_cross_entropy", "linear_ctc_loss", "self_conditioned_ctc"])
@on_rows(
    cpu("memory", D=16, V=20_000, L=10),
    gpu("memory", [torch.float32], D=16, V=50_002, L=10),
)
def test_ten_times_the_rows_add_nothing_vocabulary_wide(report: Record, row: Row, op: str) -> None:
    """From the rows of two chunks to those of twenty."""
    report.title = f"memory of {op}"
    rows = plan.GPU_ROWS if row.for_gpu else plan.CPU_ROWS
    if row.tiny:
        rows = 16
    chunk = 4 * rows * row.sizes["V"] / MIB
    chunks = 2 if op == "self_conditioned_ctc" else 1
    for backend in usable_backends(row.device):
        extra = []
        for batch in (4, 40):
            loss_of, head = narrow_loss(op, batch, rows // 2, row)
            peak = peak_bytes(on_backend(backend, gradient_step(loss_of, head)), row.device)
            extra.append((peak - sum(x.nbytes for x in head)) / MIB)
        label = f"MiB beyond the gradients for {{:,}} rows, {backend}".format
        report.judge(
            Target(label(2 * rows), extra[0], (chunks + 0.5) * chunk, at_most=True),
            Target(label(20 * rows), extra[1], extra[0] + 0.02 * 18 * chunk, at_most=True),
        )


@on_rows(both("memory", D=16, V=50_002, L=100))
def test_self_conditioning_keeps_no_logits(report: Record, row: Row) -> None:
    report.title = "memory of self_conditioned_ctc"
    batch, time = (2, 12) if row.tiny else (4, 376)
    loss_of, head = narrow_loss("self_conditioned_ctc", batch, time, row)
    leaves = [x.requires_grad_() for x in head]
    logits = 4 * batch * time * row.sizes["V"] / MIB
    for backend in usable_backends(row.device):
        forward = on_backend(backend, lambda: loss_of(*leaves))
        forward()
        label = f"MiB kept for backward at B {batch}, T {time}, {backend}"
        kept = watch(forward, row.device).kept_bytes / MIB
        report.judge(Target(label, kept, logits / 10, at_most=True))
