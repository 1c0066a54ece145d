"""Checkpoints, kills, and the care of a run's folder."""

import os
import shutil
import signal
import socket
import subprocess
import sys
import time
from pathlib import Path

import filelock
import pytest

from fastctc.train.run import checkpoint
from fastctc.train.run import folder as run_folder
from train_cases import (
    EXACT,
    assert_same_curve,
    attempt,
    flags,
    read_log,
    save_language_model,
    text_rows,
    train,
    write_lines,
)


def contents(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.mark.parametrize("task", ["speech", "text", "lora"])
def test_a_resumed_run_repeats_dropout_and_augmentation_exactly(inputs, tmp_path, task):
    run = [*flags(inputs, task), "--batch-size", 3, "--dropout", 0.2, "--warmup", 3]
    wanted = train(tmp_path / "whole", *run, "--steps", 5)
    train(tmp_path / "parts", *run, "--steps", 2, "--resume")
    assert_same_curve(train(tmp_path / "parts", *run, "--steps", 5, "--resume"), wanted, 0)
    assert_same_curve(train(tmp_path / "parts", *run, "--steps", 1, "--resume"), wanted, 0)
    other = train(tmp_path / "other", *run, "--steps", 1, "--seed", 1)
    assert other[0]["loss"] != wanted[0]["loss"]


def test_a_checkpoint_before_any_update(inputs, tmp_path):
    rows = [dict(text="a cat sat", weight=0), dict(text="the dog ran")]
    for name, order in (("a", rows), ("b", rows[::-1])):
        data = write_lines(tmp_path / f"{name}.jsonl", order)
        run = [*flags(inputs, "text", data), *EXACT, "--batch-size", 1]
        wanted = train(tmp_path / name, *run, "--steps", 6)
        if wanted[0]["skipped"]:
            break
    assert wanted[0]["skipped"]
    train(tmp_path / "parts", *run, "--steps", 1)
    assert_same_curve(train(tmp_path / "parts", *run, "--steps", 6, "--resume"), wanted, 0)


def test_the_loss_scale_is_resumed(inputs, tmp_path):
    model = save_language_model(tmp_path / "steep", initializer_range=10.0)
    run = [*flags(inputs, "text"), "--model", model, "--precision", "fp16", "--batch-size", 1]
    wanted = train(tmp_path / "whole", *run, "--steps", 12)
    assert {line.get("skip_reason") for line in wanted} >= {"not finite", None}
    train(tmp_path / "parts", *run, "--steps", 6)
    assert_same_curve(train(tmp_path / "parts", *run, "--steps", 12, "--resume"), wanted, 0)


def test_resuming_from_every_state_that_the_folder_passes_through(inputs, tmp_path, monkeypatch):
    run = [*flags(inputs, "lora"), "--batch-size", 2, "--save-every", 1, "--keep", 1]
    run += ["--eval", inputs / "text.jsonl", "--eval-every", 1, "--resume"]
    out, states = tmp_path / "run", {}

    def noting(real):
        def call(*args, **kwargs):
            files = contents(out)
            states.setdefault(frozenset((path, len(files[path])) for path in files), files)
            return real(*args, **kwargs)

        return call

    with monkeypatch.context() as patch:
        for name in ("fsync", "rename", "replace", "unlink", "rmdir"):
            patch.setattr(os, name, noting(getattr(os, name)))
        train(out, *run, "--steps", 1)
        wanted = train(out, *run, "--steps", 2)  # replaces a checkpoint, and the adapter
    evaluations, names = read_log(out, "eval"), sorted(contents(out))
    assert len(states) > 20

    for files in states.values():
        shutil.rmtree(out)
        for path, data in files.items():
            path.parent.mkdir(parents=True, exist_ok=True)
            path.write_bytes(data + b'{"step": 9, "lo' * (path.suffix == ".jsonl"))
        assert_same_curve(train(out, *run, "--steps", 2), wanted, 0)
        assert read_log(out, "eval") == evaluations
        assert set(names) <= set(contents(out))
        assert not list(out.rglob("*.partial"))


@pytest.mark.release
@pytest.mark.skipif(sys.platform != "linux", reason="needs gloo on Linux's loopback interface")
def test_kill_9_of_torchrun_while_it_saves(inputs, tmp_path):
    run = [*flags(inputs, "speech"), *EXACT, "--batch-size", 3, "--save-every", 1]
    out, log = tmp_path / "run", tmp_path / "log"
    with socket.create_server(("127.0.0.1", 0)) as probe:
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "torch.distributed.run", "--nproc-per-node", 2]
    command += ["--master-addr", "127.0.0.1", "--master-port", port, "-m", "fastctc.train", *run]
    command += ["--parallel", "fsdp", "--steps", 200, "--out", out]
    env = os.environ | {"GLOO_SOCKET_IFNAME": "lo", "CUDA_VISIBLE_DEVICES": ""}
    with log.open("w") as file:
        launcher = subprocess.Popen(list(map(str, command)), env=env, stdout=file, stderr=file)
    try:
        deadline = time.monotonic() + 300
        while not any(out.glob("checkpoints/*step-00000003*/*")):
            assert launcher.poll() is None, log.read_text()
            assert time.monotonic() < deadline, log.read_text()
            time.sleep(0.002)
        workers = Path(f"/proc/{launcher.pid}/task/{launcher.pid}/children").read_text().split()
        launcher.kill()
        os.kill(int(workers[-1]), signal.SIGKILL)
    finally:
        launcher.kill()
        launcher.wait()

    resumed = train(out, *run, "--steps", 6, "--resume")
    assert_same_curve(resumed, train(tmp_path / "whole", *run, "--steps", 6), 1e-3)
    assert "/200" in log.read_text()  # the progress bar


def test_a_worker_whose_torchrun_has_gone_does_not_wait(inputs, tmp_path, capsys, monkeypatch):
    with socket.socket() as deaf:
        deaf.bind(("127.0.0.1", 0))
        env = dict(MASTER_ADDR="127.0.0.1", MASTER_PORT=deaf.getsockname()[1], WORLD_SIZE=2, RANK=0)
        env |= dict(TORCHELASTIC_RUN_ID="none", TORCHELASTIC_USE_AGENT_STORE=True)
        for name, value in env.items():
            monkeypatch.setenv(name, str(value))
        assert attempt(tmp_path, *flags(inputs, "text")) == 2
    assert "torchrun has ended" in capsys.readouterr().err


def test_nothing_is_overwritten_by_accident(inputs, tmp_path, capsys, monkeypatch):
    out, run = tmp_path / "run", [*flags(inputs, "lora"), "--steps", 2, "--save-every", 1]
    train(out, *run)

    def assert_refused(message, *arguments, folder=out):
        before = contents(folder)
        capsys.readouterr()
        assert attempt(folder, *arguments) == 2
        assert message in capsys.readouterr().err
        assert before.items() <= contents(folder).items()

    assert_refused("already holds a run", *run)
    run.append("--resume")
    assert_refused("--lr was 0.01, and is now 0.5", *run, "--lr", 0.5)
    assert_refused("the task was text, and is now speech", *flags(inputs, "speech"), "--resume")
    data = write_lines(tmp_path / "fewer.jsonl", text_rows()[1:])
    assert_refused("the training data or its tokens changed", *run, "--data", data)
    model = save_language_model(tmp_path / "other", initializer_range=0.1)
    assert_refused("the model changed", *run, "--model", model)
    with filelock.FileLock(out / ".lock"):
        monkeypatch.setattr(run_folder, "LOCK_SECONDS", 0)
        assert_refused("another run is still writing", *run)

    last = out / "checkpoints" / "step-00000002"
    (last / "__0_0.distcp").write_bytes(b"damaged")
    assert_refused(f"cannot read {last}", *run)
    (last / "trainer.json").write_text('{"format": 99}')
    assert_refused("has format 99", *run)
    shutil.rmtree(out / "checkpoints")
    assert_refused("a trained model but no checkpoint", *run)
    (out / "run.json").unlink()
    assert_refused("no run.json", *run)
    assert_refused("is a file", *run[:-1], folder=data)


def test_a_checkpoint_is_not_blamed_for_a_lost_process(inputs, tmp_path, monkeypatch):
    def lost(*arguments, **keywords):
        raise RuntimeError("Connection closed by peer")

    run = [*flags(inputs, "text"), "--steps", 1, "--resume"]
    train(tmp_path, *run)
    monkeypatch.setattr(checkpoint, "load", lost)
    with pytest.raises(RuntimeError, match="closed by peer"):
        attempt(tmp_path, *run)


@pytest.mark.parametrize("record", ['{"format": 1}', '{"format": 1, "settings": 3}', "[]"])
def test_a_damaged_record(inputs, tmp_path, capsys, record):
    (tmp_path / "run.json").write_text(record)
    assert attempt(tmp_path, *flags(inputs, "text"), "--resume") == 2
    assert "run.json is missing or damaged" in capsys.readouterr().err.splitlines()[-1]


@pytest.mark.skipif(sys.platform != "linux", reason="limits the size of files as Linux does")
@pytest.mark.parametrize("task", ["speech", "text", "lora"])
@pytest.mark.parametrize("method", ["log", "save", "export"])
def test_a_full_disk(inputs, tmp_path, capsys, monkeypatch, task, method):
    import resource

    real, usual = getattr(run_folder.RunFolder, method), resource.getrlimit(resource.RLIMIT_FSIZE)

    def cramped(*arguments):
        resource.setrlimit(resource.RLIMIT_FSIZE, (64 if method == "log" else 1500, usual[1]))
        try:
            real(*arguments)
        finally:
            resource.setrlimit(resource.RLIMIT_FSIZE, usual)

    run = [*flags(inputs, task), "--steps", 1, "--batch-size", 2, "--resume"]
    with monkeypatch.context() as patch:
        patch.setattr(run_folder.RunFolder, method, cramped)
        assert attempt(tmp_path, *run) == 2
    assert f"error: cannot write {tmp_path}" in capsys.readouterr().err.splitlines()[-1]
    assert len(train(tmp_path, *run)) == 1


def test_moved_inputs_are_the_same_run(inputs, tmp_path):
    moved = shutil.copytree(inputs, tmp_path / "moved")
    for task in ("speech", "lora"):
        train(tmp_path / task, *flags(inputs, task), "--steps", 1)
        assert len(train(tmp_path / task, *flags(moved, task), "--steps", 2, "--resume")) == 2


def test_keep(inputs, tmp_path):
    train(tmp_path, *flags(inputs, "lora"), "--steps", 5, "--save-every", 2, "--keep", 2)
    kept = sorted(path.name for path in (tmp_path / "checkpoints").iterdir())
    assert kept == ["step-00000004", "step-00000005"]
