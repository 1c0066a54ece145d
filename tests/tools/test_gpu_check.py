"""`python -m gpu_check`, as far as it can be tried without a GPU."""

import io
import json
import os
import re
import shutil
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import pytest
from filelock import FileLock

from devtools import simulated_gpu
from fastctc._core.op import TABLE
from gpu_check import __main__ as command
from gpu_check import quick, stages
from gpu_check import session as sessions
from gpu_check.session import ROOT, Failure, OutOfTime, Session
from gpu_check.workloads import workloads
from subprocesses import environment

NO_GPU = environment(CUDA_VISIBLE_DEVICES="")
needs_simulation = pytest.mark.skipif(
    bool(simulated_gpu.why_unavailable()), reason=str(simulated_gpu.why_unavailable())
)


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=NO_GPU, capture_output=True, text=True)


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path, tmp_path, 600)


@pytest.mark.release
@needs_simulation
def test_a_dry_run_tries_every_stage_and_claims_no_gpu(tmp_path):
    done = python("gpu_check", "--dry-run", "--timeout", 1800, "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "stages.json").read_text())
    assert "nothing here ran on a GPU" in summary["device"]
    assert list(summary["stages"]) == list(stages.STAGES)
    assert {stage["status"] for stage in summary["stages"].values()} == {"rehearsed"}
    assert not re.search(r"^[a-z-]+ +passed", done.stdout, re.MULTILINE)
    assert "not benchmark results" in (tmp_path / "results.md").read_text().splitlines()[0]

    records = json.loads((tmp_path / "results.json").read_text())["records"]
    rows = python("pytest", "benchmarks", "--tiny=gpu", "--collect-only", "-q").stdout.splitlines()
    assert {r["id"] for r in records} == {row.partition("::")[2] for row in rows if "::" in row}
    contenders = {r["workload"]: r["contenders"].keys() for r in records}
    assert contenders["ctc-bpe"] >= {"eager", "cuDNN", "copy"}
    assert contenders["ce-llama"] >= {"eager", "compile", "Liger", "copy"}
    assert contenders["conv-gate"] >= {"eager", "compile", "conv2d", "copy"}
    assert contenders["causal-conv"] >= {"eager", "compile", "causal-conv1d", "copy"}
    assert contenders["linear-ce"] >= {"Liger, large chunks", "Cut Cross-Entropy", "products"}
    entries = [entry for record in records for entry in record["contenders"].items()]
    assert any("graph" in entry for _, entry in entries)
    for name, entry in entries:
        absent = "No module named" in entry.get("missing", "") or name in ("cuDNN", "torch chunked")
        assert absent or "missing" not in entry, name


@pytest.mark.release
@pytest.mark.parametrize(
    ("stage", "error"), [("build", "torch finds no GPU"), ("bench", "no stage matches 'bench'")]
)
def test_it_refuses_to_start(tmp_path, stage, error):
    done = python("gpu_check", stage, "--out", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert error in done.stderr


@needs_simulation
def test_no_stage_starts_once_the_budget_is_spent(tmp_path):
    done = python("gpu_check", "--dry-run", "--budget", 0, "--out", tmp_path)
    assert (done.returncode, done.stdout.count("not started")) == (1, len(stages.STAGES))


@pytest.mark.release
def test_tests_that_all_skip_are_a_failure(session):
    with pytest.raises(Failure, match=r"(\d+) of \1 tests were skipped"):
        session.tests(["tests/contract/gpu/test_graphs.py"], workers=0, CUDA_VISIBLE_DEVICES="")


def test_the_time_limit_ends_all_that_a_stage_started(tmp_path, monkeypatch):
    """The lock is held for as long as the command's child lives."""
    monkeypatch.setattr(sessions, "_GRACE_SECONDS", 1)
    lock = tmp_path / "lock"
    script = f"exec 9>'{lock}'; flock 9; echo started; sleep 900 & wait"
    session = Session(tmp_path, tmp_path, 2)
    with pytest.raises(Failure, match="ran out of time"):
        session.run(["sh", "-c", script])
    FileLock(lock).acquire(timeout=60).lock.release()


CLEAN = "echo '========= ERROR SUMMARY: 0 errors'"


def fake_sanitizer(folder, monkeypatch, script):
    monkeypatch.setenv("PATH", str(folder))
    if script is not None:
        Path(folder, "compute-sanitizer").write_text(f"#!/bin/sh\n{script}\n")
        Path(folder, "compute-sanitizer").chmod(0o755)


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        (CLEAN, None),
        ("echo '========= ERROR SUMMARY: 10 errors'", "did not say"),
        ("exit 86", "status 86"),
    ],
)
def test_the_sanitizer_must_report_no_errors(session, tmp_path, monkeypatch, ending, error):
    fake_sanitizer(tmp_path, monkeypatch, f'[ "$1" = --tool ] || {{ {CLEAN}; exit; }}\n{ending}')
    (tmp_path / "tests.xml").write_text('<testsuite tests="5" skipped="1"/>')
    if error is None:
        assert stages.STAGES["memcheck-cuda"](session) == "4 tests passed, 1 skipped"
    else:
        with pytest.raises(Failure, match=error):
            stages.STAGES["memcheck-cuda"](session)


@pytest.fixture
def run(tmp_path, monkeypatch):
    """The command, as if there were a GPU. It gives its status and the saved stages."""
    monkeypatch.setattr(command, "_gpu_name", lambda: "a stand-in")
    monkeypatch.setattr(command.signal, "signal", lambda *_: None)
    monkeypatch.setattr(os, "environ", os.environ.copy())
    monkeypatch.chdir(ROOT)

    def run(*arguments):
        monkeypatch.setattr(sys, "argv", ["gpu_check", *arguments, f"--out={tmp_path / 'out'}"])
        return command.main(), json.loads((tmp_path / "out/stages.json").read_text())["stages"]

    return run


@pytest.mark.parametrize(
    "script",
    [None, "echo 'Error: Device not supported'; exit 1", "echo 'ERROR SUMMARY: 1 error'"],
    ids=["missing", "refuses", "complains"],
)
def test_a_sanitizer_that_cannot_run_stops_nothing(run, tmp_path, monkeypatch, script):
    fake_sanitizer(tmp_path, monkeypatch, script)
    monkeypatch.setitem(stages.STAGES, "bench-ctc", lambda session: "it ran")
    status, saved = run("memcheck-cuda", "bench-ctc")
    assert (status, [stage["status"] for stage in saved.values()]) == (0, ["unavailable", "passed"])


def test_a_stage_prints_as_it_goes(session, tmp_path, monkeypatch):
    """The command ends only after its first words have been seen."""
    seen = tmp_path / "seen"
    monkeypatch.setattr(sys, "stdout", printed := io.StringIO())
    script = f"printf ear; printf ly; until [ -e '{seen}' ]; do sleep 0.01; done; echo late"
    with ThreadPoolExecutor() as pool:
        running = pool.submit(session.run, ["sh", "-c", script])
        while not (printed.getvalue().endswith("early") or running.done()):
            time.sleep(0.01)
        seen.touch()
    assert running.exception() is None
    _command, output = printed.getvalue().split("\n", 1)
    assert output == session.output() == "earlylate\n"


WORKER = """
import os, sys, time
for name in sys.stdin.read().split():
    print(sys.argv[1], name, flush=True)
    if name == "hangs":
        time.sleep(900)
    if name == "crashes":
        os.abort()
    if name == "wrong":
        sys.exit(1)
"""


def test_quick_times_what_passed_whatever_the_rest_do(run, tmp_path, monkeypatch, capsys):
    def stand_in(command, **options):
        return start([sys.executable, "-c", WORKER, command[3]], **options)

    start = subprocess.Popen
    names = ["hangs", "wrong", "crashes", "right"]
    monkeypatch.setattr(quick.subprocess, "Popen", stand_in)
    monkeypatch.setattr(quick, "workloads", lambda: names)
    monkeypatch.setattr(os, "cpu_count", lambda: 16)
    monkeypatch.setattr(sys, "argv", ["gpu_check", "--quick", "--budget=6", f"--out={tmp_path}"])
    assert command.main() == 1
    lines = capsys.readouterr().out.splitlines()
    assert lines == (tmp_path / quick.LOG).read_text().splitlines()
    assert {f"check {name}" for name in names} | {"crashes: ended by signal 6"} == set(lines[1:6])
    assert lines[6] == "hangs: ran out of time"
    assert lines[7].startswith("1 of 4 passed")
    assert lines[8:-1] == ["time right"]


def test_quick_has_every_op():
    assert {w.full.op for w in workloads().values()} == {*TABLE, "causal_conv1d_fn", "forced_align"}


@pytest.mark.release
@needs_simulation
def test_a_quick_dry_run_in_a_clone_with_nothing_built(tmp_path):
    for name in ("fastctc", "gpu_check", "devtools"):
        shutil.copytree(ROOT / name, tmp_path / name, ignore=shutil.ignore_patterns("*.so"))
    # An editable install would find the compiled modules by their names.
    with (tmp_path / "fastctc/__init__.py").open("a") as file:
        file.write("sys.modules['fastctc._cpu'] = sys.modules['fastctc._cuda'] = None\n")
    arguments = [sys.executable, "-m", "gpu_check", "--quick", "--dry-run"]
    env = NO_GPU | {"PYTHONPATH": str(tmp_path)}
    done = subprocess.run(arguments, cwd=tmp_path, env=env, capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
    assert "nothing here ran on a GPU" in done.stdout
    for outcome in ("ok", "ran"):
        assert set(re.findall(rf"^(\S+) +{outcome} ", done.stdout, re.M)) == set(workloads())
    assert " ms" not in done.stdout


@pytest.mark.parametrize(("failures", "status"), [(0, "unfinished"), (1, "FAILED")])
def test_tests_that_are_cut_short_are_counted(session, tmp_path, monkeypatch, failures, status):
    def cut_short(*_, **__):
        (tmp_path / "tests.xml").write_text(
            f'<testsuite tests="9" skipped="0" failures="{failures}"/>'
        )
        raise OutOfTime("it ran out of time")

    monkeypatch.setattr(session, "run", cut_short)
    with pytest.raises(Failure, match=f"{9 - failures} tests passed, {failures} failed") as raised:
        session.tests([], workers=0)
    assert raised.value.status == status


@pytest.mark.release
def test_the_headline_timings_have_a_row_for_each_op():
    arguments = [name for name in stages.BENCHMARKS["headline"] if name != "--no-plots"]
    *patterns, _, expression = arguments
    names = [f"--workload={pattern}" for pattern in patterns]
    done = python("pytest", "benchmarks", "--tiny=gpu", *names, "-k", expression, "--co", "-q")
    rows = re.findall(r"\[([a-z-]+)-gpu-", done.stdout)
    ops = ["ce-llama", "conv-merge", "conv-gate", "glu-conv", "causal-conv"]
    ops += ["linear-ctc", "linear-ce", "log-probs", "self-conditioned"]
    assert rows == ["align-batch", "ctc-char", "ctc-owsm", *ops]
