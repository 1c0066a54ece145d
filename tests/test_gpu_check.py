"""`python -m gpu_check`, as far as a CPU can try it."""

import json
import os
import subprocess
import sys
from pathlib import Path

import pytest
from filelock import FileLock

from gpu_check import stages
from gpu_check.session import ROOT, Failure, Session

NO_GPU = {k: v for k, v in os.environ.items() if not k.startswith("PYTEST_")}
NO_GPU["CUDA_VISIBLE_DEVICES"] = ""


def python(*arguments):
    command = [sys.executable, "-m", *map(str, arguments)]
    return subprocess.run(command, cwd=ROOT, env=NO_GPU, capture_output=True, text=True)


@pytest.fixture
def session(tmp_path):
    return Session(tmp_path, tmp_path, 600, dry=False)


def test_a_dry_run_tries_every_stage_and_claims_no_gpu(tmp_path):
    done = python("gpu_check", "--dry-run", "--out", tmp_path)
    assert done.returncode == 0, done.stdout + done.stderr
    summary = json.loads((tmp_path / "stages.json").read_text())
    assert "nothing here ran on a GPU" in summary["device"]
    assert list(summary["stages"]) == list(stages.STAGES)
    assert {stage["status"] for stage in summary["stages"].values()} == {"rehearsed"}
    assert "passed" not in done.stdout
    assert "not benchmark results" in (tmp_path / "results.md").read_text().splitlines()[0]

    records = json.loads((tmp_path / "results.json").read_text())["records"]
    rows = python("pytest", "benchmarks", "--tiny=gpu", "--collect-only", "-q").stdout.splitlines()
    assert {r["id"] for r in records} == {row.partition("::")[2] for row in rows if "::" in row}
    contenders = {r["workload"]: r["contenders"].keys() for r in records}
    assert contenders["ctc-bpe"] >= {"eager", "cuDNN", "copy"}
    assert contenders["ce-llama"] >= {"eager", "compile", "Liger", "copy"}
    assert contenders["conv-gate"] >= {"eager", "compile", "conv2d", "copy"}
    assert contenders["linear-ce"] >= {"Liger, large chunks", "Cut Cross-Entropy", "products"}


@pytest.mark.parametrize(
    ("stage", "error"), [("build", "torch finds no GPU"), ("bench", "no stage matches 'bench'")]
)
def test_it_refuses_to_start(tmp_path, stage, error):
    done = python("gpu_check", stage, "--out", tmp_path)
    assert (done.returncode, list(tmp_path.iterdir())) == (2, [])
    assert error in done.stderr


def test_no_stage_starts_once_the_budget_is_spent(tmp_path):
    done = python("gpu_check", "--dry-run", "--budget", 0, "--out", tmp_path)
    assert (done.returncode, done.stdout.count("not started")) == (1, len(stages.STAGES))


def test_tests_that_all_skip_are_a_failure(session):
    with pytest.raises(Failure, match=r"(\d+) of \1 tests were skipped"):
        session.tests(["tests/test_gpu.py"], workers=0, CUDA_VISIBLE_DEVICES="")


def test_the_time_limit_ends_all_that_a_stage_started(tmp_path):
    """The lock is held for as long as the command's child lives."""
    lock = tmp_path / "lock"
    script = f"exec 9>'{lock}'; flock 9; echo started; sleep 900 & wait"
    session = Session(tmp_path, tmp_path, 2, dry=False)
    with pytest.raises(Failure, match="ran out of time"):
        session.run(["sh", "-c", script])
    FileLock(lock).acquire(timeout=60).lock.release()


@pytest.mark.parametrize(
    ("ending", "error"),
    [
        ("echo '========= ERROR SUMMARY: 0 errors'", None),
        ("echo '========= ERROR SUMMARY: 10 errors'", "did not say"),
        ("exit 86", "status 86"),
    ],
)
def test_the_sanitizer_must_report_no_errors(session, tmp_path, monkeypatch, ending, error):
    stand_in = Path(tmp_path, "compute-sanitizer")
    stand_in.write_text(f"#!/bin/sh\n{ending}\n")
    stand_in.chmod(0o755)
    (tmp_path / "tests.xml").write_text('<testsuite tests="5" skipped="1"/>')
    monkeypatch.setenv("PATH", str(tmp_path))
    if error is None:
        assert stages.STAGES["memcheck-cuda"](session) == "4 tests passed, 1 skipped"
    else:
        with pytest.raises(Failure, match=error):
            stages.STAGES["memcheck-cuda"](session)
