"""`forced_align` beside ctc-forced-aligner, and on a GPU beside torchaudio, sample by sample."""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import torch
from pytest_benchmark.fixture import BenchmarkFixture
from torch import Tensor

import fastctc
from benchmarks.contenders import Missing, Step, missing, rotating
from benchmarks.measure import Figures, compare
from benchmarks.record import Record, Target
from benchmarks.workloads import Row, both, cpu, gpu, on_rows
from devtools.cases.align import assert_best, load_peer, random_case, spoken_case
from devtools.cases.ctc import collapse

CHAR = dict(T=750, V=32, L=200)
Aligner: TypeAlias = Callable[[Tensor, Tensor], tuple[Tensor, Tensor]]


def by_torchaudio(x: Tensor, targets: Tensor) -> tuple[Tensor, Tensor]:
    try:
        from torchaudio.functional import forced_align
    except (ImportError, OSError) as error:
        raise Missing(f"torchaudio's aligner does not load ({error})") from None
    align: Aligner = forced_align
    return align(x.float() if x.dtype is torch.bfloat16 else x, targets)


def sample_by_sample(align: Aligner | None, x: Tensor, targets: Tensor) -> Step:
    if align is None:
        return missing("it is not installed")

    def run(x: Tensor) -> list[Tensor]:
        results = map(align, x.split(1), targets.split(1))
        return [torch.cat(parts) for parts in zip(*results, strict=True)]

    return rotating(run, [x])


@on_rows(
    cpu("align-batch", B=16, **CHAR),
    cpu("align-long", B=1, T=30_000, V=32, L=8_400),
    gpu("align-batch", B=32, **CHAR),
)
def test_align(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    x, targets = (part.to(row.device) for part in random_case(*row.shape, dtype=row.dtype))
    peer = "torchaudio" if row.for_gpu else "ctc-forced-aligner"
    align = by_torchaudio if row.for_gpu else load_peer()
    steps: dict[str, Step] = {"fastctc": rotating(lambda x: fastctc.forced_align(x, targets), [x])}
    steps[peer] = sample_by_sample(align, x, targets)

    def check(name: str, result: Sequence[Tensor]) -> None:
        if name == "fastctc":
            assert_best(result, x, targets)
        assert list(map(collapse, result[0].tolist())) == targets.tolist()

    def verdict(seconds: Figures) -> list[Target]:
        bounds = (20,) if row.for_gpu else (15, 40)
        return [Target(f"speed-up over {peer}", seconds[peer] / seconds["fastctc"], *bounds)]

    compare(benchmark, report, row.workload, steps, row.device, verdict, check=check)
    report.contenders[peer].pop("peak_bytes", None)  # its table is not in torch's allocator


@on_rows(both("align-hour", T=180_000, V=32, L=50_000))
def test_align_an_hour(benchmark: BenchmarkFixture, report: Record, row: Row) -> None:
    """The peers' table of frames by labels would take gigabytes."""
    x, targets, path = (part.to(row.device) for part in spoken_case(*row.shape))

    def check(_: str, result: Sequence[Tensor]) -> None:
        assert torch.equal(result[0][0], path)

    steps = {"fastctc": lambda: fastctc.forced_align(x, targets)}
    _, peaks = compare(benchmark, report, row.workload, steps, row.device, check=check)
    report.judge(Target("peak MB", peaks["fastctc"] / 1e6, 300, 100, at_most=True))
