"""`python -m benchmarks` and its report. Nothing here depends on a time."""

import contextlib
import importlib.util
import json
import subprocess
import sys
from pathlib import Path
from types import SimpleNamespace
from unittest import mock

import pytest
import torch

from benchmarks import __main__ as command
from benchmarks import headline, measure, results
from benchmarks.contenders import rotating
from benchmarks.record import Record, Target
from benchmarks.workloads import turn_of
from subprocesses import environment

ROOT = Path(__file__).parents[2]
SUITE = """
import torch
from benchmarks import measure
from benchmarks.measure import compare
from benchmarks.record import Target
from benchmarks.workloads import cpu, on_rows

measure._SECONDS["cpu"] = 0

def step():
    return torch.ones(1024)

def absent():
    import a_peer_that_is_not_installed

def check(name, result):
    assert name != "fastctc other"

def race(benchmark, report, row, value, **steps):
    verdict = lambda s: [Target("speed-up", value, 2, 4), Target("peer", s["absent"], 1)]
    steps = {"fastctc": step, "eager": step, "absent": absent} | steps
    compare(benchmark, report, row.workload, steps, row.device, verdict, check=check)

@on_rows(cpu("ctc-char", B=1))
def test_missed(benchmark, report, row):
    race(benchmark, report, row, 1.5)

@on_rows(cpu("ctc-bpe", B=1))
def test_broken(row):
    raise RuntimeError("a kernel failed")

@on_rows(cpu("ctc-long", B=1))
def test_wrong(benchmark, report, row):
    race(benchmark, report, row, 3, **{"fastctc other": step})

@on_rows(cpu("ce-gpt", B=1))
def test_met(benchmark, report, row):
    race(benchmark, report, row, 5)
"""


def python(*arguments):
    line = [sys.executable, "-m", *map(str, arguments), "--device=cpu"]
    return subprocess.run(line, cwd=ROOT, env=environment(), capture_output=True, text=True)


@pytest.fixture(scope="module")
def tiny_run(tmp_path_factory):
    folder = tmp_path_factory.mktemp("tiny")
    done = python("benchmarks", "--tiny=cpu", "--no-plots", f"--out={folder}")
    assert done.returncode == 0, done.stdout + done.stderr
    return folder


@pytest.mark.release
def test_every_row_runs_and_the_report_can_be_redrawn(tiny_run, monkeypatch, capsys):
    saved = results.load(tiny_run)
    table = (tiny_run / "results.md").read_text()
    ran = list(dict.fromkeys(record["workload"] for record in saved["records"]))
    assert ran == sorted(ran, key=turn_of)
    assert {"ctc-tiny", "ce-narrow", "host-time", "linear-ce-bf16", "self-conditioned"} <= {*ran}
    for record in results.races(saved):
        # torch has no aligner, and the statistics race the same op without them.
        if record["workload"].startswith(("align-", "linear-ce-stats")):
            continue
        if record["workload"] == "subsampling":  # a whole module, which has no ceiling
            assert results.timed(record).keys() == {"patched", "stock"}
            continue
        # Eager cannot hold a long recording's cells, or draw the same dropout.
        has_eager = record["workload"] not in ("transducer-long", "sharded-head")
        has_eager &= not record["sizes"].get("dropout_percent")
        assert results.timed(record).keys() >= ({"fastctc", "eager"} if has_eager else {"fastctc"})
        assert record["workload"] == "owsm-step" or {"copy", "products"} & {*record["contenders"]}
    for (_, axis), records in results.curves(saved).items():
        assert [r["sizes"][axis] // records[0]["sizes"][axis] for r in records] == [1, 3, 10]
    with pytest.raises(ValueError, match="differs in tiny"):
        results.resume(tiny_run, saved["machine"], None)

    (tiny_run / "results.md").unlink()
    monkeypatch.setattr(sys, "argv", ["benchmarks", "--redraw", f"--out={tiny_run}"])
    with mock.patch.dict(sys.modules, matplotlib=None):
        assert command.main() == 0
    assert "no plots without matplotlib" in capsys.readouterr().out
    assert (tiny_run / "results.md").read_text() == table
    pytest.importorskip("matplotlib")
    assert command.main() == 0
    assert {path.stem for path in tiny_run.glob("*.png")} == {"ops", "scaling", "workloads"}


@pytest.mark.release
def test_a_failure_is_shown_and_loses_nothing(tmp_path):
    (tmp_path / "test_suite.py").write_text(SUITE)
    suite = ("pytest", "-p", "benchmarks.conftest", tmp_path, f"--out={tmp_path}")
    done = python(*suite)
    assert (done.returncode, "2 failed, 2 passed" in done.stdout) == (1, True), done.stdout
    assert "2 failed and 1 missed a must" in (tmp_path / "results.md").read_text()
    done = python(*suite, "--strict-musts")
    assert (done.returncode, "3 failed, 1 passed" in done.stdout) == (1, True), done.stdout
    missed, broken, wrong, met = json.loads((tmp_path / "results.json").read_text())["records"]
    assert missed["failures"] == ["speed-up is 1.5, and must be at least 2"]
    assert broken["failures"] == ["RuntimeError: a kernel failed"]
    assert "seconds" not in wrong["contenders"]["fastctc other"]
    assert [target["status"] for target in met["targets"]] == ["aim met", "not measured"]
    assert missed["contenders"]["eager"]["peak_bytes"] == 4096
    table = (tmp_path / "results.md").read_text()
    for text in ("**MISSED**", "a kernel failed", "missing: ModuleNotFoundError: No module named"):
        assert text in table


@pytest.mark.parametrize("strict", [False, True])
def test_a_missed_must_fails_only_a_strict_run(strict):
    report = Record("ctc-char", strict=strict)
    report.judge(Target("speed-up", 1.5, must=2))
    assert (report.targets[0]["status"], bool(report.failures)) == ("MISSED", strict)


@pytest.mark.release
def test_a_quick_run_times_the_first_row_of_some_ops_beside_eager_alone(tmp_path):
    done = python("benchmarks", "--quick", "--tiny=cpu", "--no-plots", f"--out={tmp_path}")
    assert done.returncode == 0, done.stdout + done.stderr
    saved = results.load(tmp_path)
    ran = [record["workload"] for record in saved["records"]]
    assert sorted(ran) == sorted(set(headline.QUICK_OPS) - {"ce-llama"})
    assert all([*record["contenders"]] == ["fastctc", "eager"] for record in saved["records"])
    assert len(headline.of_ops(saved)) == len(ran)


@pytest.mark.skipif(not importlib.util.find_spec("optax"), reason="needs optax")
def test_optax_agrees_and_stays_on_the_cpu(tmp_path, monkeypatch):
    monkeypatch.setenv("JAX_PLATFORMS", "cuda")  # without a GPU, JAX would raise if it obeyed
    done = python("benchmarks", "ctc-tiny", "--tiny=cpu", "--no-plots", f"--out={tmp_path}")
    assert done.returncode == 0, done.stdout + done.stderr
    (record,) = results.load(tmp_path)["records"]
    optax = record["contenders"]["optax"]
    assert optax.keys() & {"seconds", "missing", "peak_bytes"} == {"seconds"}, optax
    assert optax["error"] < 1e-5


class PretendGpu:
    """What the timing uses of `torch.cuda`, with a clock that only steps advance."""

    def __init__(self):
        self.now = 0.0
        self.mode = "default"
        self.capturing = None

    def step(self, launched, replayed=None):
        """Its milliseconds. With no time as a graph, it makes the host wait."""

        def run():
            if replayed is None and self.mode == "error":
                raise RuntimeError("called a synchronizing CUDA operation")
            if self.capturing is None:
                self.now += launched
            else:
                self.capturing.milliseconds += replayed

        return run

    def Event(self, enable_timing):
        event = mock.Mock(elapsed_time=lambda end: end.time - event.time)
        event.record = lambda: setattr(event, "time", self.now)
        return event

    def CUDAGraph(self):
        graph = SimpleNamespace(milliseconds=0)
        graph.replay = lambda: self.step(graph.milliseconds)()
        return graph

    @contextlib.contextmanager
    def graph(self, graph, pool, stream):
        self.capturing = graph
        yield
        self.capturing = None

    def set_sync_debug_mode(self, mode):
        self.mode = mode

    def __getattr__(self, name):
        return (lambda: 0) if name.endswith("memory_allocated") else mock.MagicMock()


def test_on_a_gpu_steps_are_timed_as_launched_and_as_graphs(monkeypatch):
    gpu = PretendGpu()
    report = Record("ctc-char")
    steps = {"fastctc": gpu.step(2, 1), "eager": gpu.step(8), "compile": gpu.step(10, 3)}

    def verdict(seconds):
        return [Target("speed-up", seconds.least("eager", "compile") / seconds["fastctc"], 3.5)]

    benchmark = SimpleNamespace(disabled=True, extra_info={})
    with monkeypatch.context() as patch:
        patch.setattr(torch, "cuda", gpu)
        measure.compare(benchmark, report, "", steps, torch.device("cuda"), verdict, graph=True)
    assert [(t["label"], t["value"], t["status"]) for t in report.targets] == [
        ("speed-up", pytest.approx(4), "must met"),
        ("speed-up, as graphs", pytest.approx(3), "MISSED"),
    ]
    assert "graph" not in report.contenders["eager"]


def test_gpu_inputs_rotate_past_the_cache(monkeypatch):
    class OnGpu(torch.Tensor):
        is_cuda = True

    properties = SimpleNamespace(L2_cache_size=1_000)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda device: properties)
    step = rotating(torch.Tensor.data_ptr, [torch.zeros(100).as_subclass(OnGpu)])
    assert len({step() for _ in range(20)}) == step.copies == 6
