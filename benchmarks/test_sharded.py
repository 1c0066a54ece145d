"""`linear_cross_entropy` on two ranks of one thread, each of which has half of the classes.

Run as a module, this file is one of the ranks, and prints its figures as JSON.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path

import pytest
import torch
import torch.distributed as dist
from torch import Tensor

import fastctc
from benchmarks.contenders import gradients, products_ceiling
from benchmarks.measure import race, watch
from benchmarks.record import Entry, Record, Target
from benchmarks.workloads import Row, cpu, on_rows
from devtools.cases.tokens import assert_all_close, make_layer

RANKS = 2
ROUNDS = 5
CPU = torch.device("cpu")


@on_rows(cpu("sharded-head", tokens=2_048, D=768, V=50_257))
def test_two_ranks(report: Record, row: Row, tmp_path: Path) -> None:
    if sys.platform != "linux" or not dist.is_available():
        pytest.skip("needs gloo on Linux's loopback interface")
    variables = os.environ | dict(GLOO_SOCKET_IFNAME="lo", OMP_NUM_THREADS="1")
    command = [sys.executable, "-m", "benchmarks.test_sharded", str(tmp_path / "store")]
    processes = [
        subprocess.Popen(
            [*command, *map(str, (rank, *row.shape))],
            cwd=Path(__file__).parents[1],
            env=variables,
            stdout=subprocess.PIPE,
        )
        for rank in range(RANKS)
    ]
    try:
        outputs = [process.communicate(timeout=600)[0] for process in processes]
    finally:
        for process in processes:
            process.kill()
    assert not any(process.returncode for process in processes), "a rank failed"

    report.contenders = json.loads(outputs[0])
    ours, alone, products = report.contenders.values()
    time = ours["seconds"] / products["seconds"]
    memory = ours["peak_bytes"] / alone["peak_bytes"]
    report.judge(
        Target("time / a rank's products'", time, 1.2, 1.05, at_most=True),
        Target("memory / one process's", memory, 0.6, at_most=True),
    )


def run_rank(store: str, rank: int, tokens: int, width: int, classes: int) -> None:
    from torch.distributed.device_mesh import init_device_mesh
    from torch.distributed.tensor import Replicate, Shard, distribute_tensor

    dist.init_process_group("gloo", f"file://{store}", world_size=RANKS, rank=rank)
    mesh = init_device_mesh("cpu", (RANKS,))
    x, weight, _ = make_layer((tokens,), width, classes)
    target = torch.arange(tokens) * 31 % classes
    parts = [distribute_tensor(x, mesh, [Replicate()]), distribute_tensor(weight, mesh, [Shard(0)])]

    def loss(x: Tensor, weight: Tensor) -> Tensor:
        return fastctc.linear_cross_entropy(x, weight, target)

    alone = watch(lambda: gradients(loss, [x, weight]), CPU)
    sharded = watch(lambda: gradients(loss, parts), CPU)
    whole = [result.full_tensor() for result in sharded.result]  # type: ignore[attr-defined]
    assert_all_close(whole, alone.result, 1e-5)

    own_products = products_ceiling(x, parts[1].to_local())

    def products() -> None:
        own_products()
        dist.barrier()  # or the wait for the slower rank would count as the op's

    steps = {"fastctc": lambda: gradients(loss, parts), "products": products}
    times = race(steps, CPU, rounds=ROUNDS, budget=0)

    def entry(kind: str, seconds: list[float]) -> Entry:
        return Entry(
            kind=kind,
            seconds=statistics.median(seconds),
            fastest=min(seconds),
            slowest=max(seconds),
            rounds=len(seconds),
        )

    contenders = {
        "fastctc": entry("ours", times["fastctc"]) | Entry(peak_bytes=sharded.peak_bytes),
        "fastctc, one process": entry("ours", [alone.seconds]) | Entry(peak_bytes=alone.peak_bytes),
        "products": entry("ceiling", times["products"]) | Entry(work=vars(own_products)["work"]),
    }
    print(json.dumps(contenders))
    dist.destroy_process_group()


if __name__ == "__main__":
    run_rank(sys.argv[1], *map(int, sys.argv[2:]))
