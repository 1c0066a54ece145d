"""A run's files. Each appears whole or not at all, so the run may be killed at any moment."""

import json
import math
import os
import re
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import filelock

from fastctc.train.checkpoint import FORMAT, State, read_versioned
from fastctc.train.notes import READING
from fastctc.train.parallel import on_first, rank, say
from fastctc.train.task import Task, UserError, explaining

_LOGS, _PRODUCTS = ("metrics.jsonl", "eval.jsonl"), ("model", "adapter")
_CHANGES = {"data": "the training data or its tokens changed", "model": "the model changed"}
LOCK_SECONDS = 5  # for the workers of a killed torchrun to end


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _draft(path: Path, kind: str = "") -> Path:
    return path.with_name(f".{path.name}{kind}.partial")


def _discard(folder: Path) -> None:
    """Renames it first, so that what a kill leaves is not taken for whole."""
    if folder.exists():
        shutil.rmtree(folder.rename(_draft(folder, ".old")))


@contextmanager
def _publishing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` once it is on the disk."""
    with explaining(f"cannot write {path} (is the disk full?)"):
        yield _draft(path)
        _sync(*_draft(path).glob("*"), _draft(path))
        _discard(path)
        _draft(path).replace(path)
        _sync(path.parent)


def _cut_log(path: Path, step: int) -> None:
    """Drops the lines after `step`, which will be run again, and a line that a kill tore."""
    end = 0
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        with explaining(f"{path}:{number}: remove this line, which is damaged"):
            if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                break
        end += len(line)
    os.truncate(path, end)


class RunFolder:
    """Every rank calls the public methods. Rank 0 writes, except for checkpoints' tensors."""

    def __init__(self, path: Path) -> None:
        self.path, self.checkpoints = path, path / "checkpoints"
        self.lock = filelock.FileLock(path / ".lock")
        self.close = self.lock.release

    def _held(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _saved(self) -> list[tuple[int, str]]:
        names = (re.fullmatch(r"step-(\d+)", p.name) for p in self.checkpoints.glob("step-*"))
        return sorted((int(name[1]), name[0]) for name in names if name)

    def _require_unused(self) -> None:
        if self.path.is_file():
            raise UserError(f"--out {self.path} is a file, not a folder")
        if held := self._held("run.json", "checkpoints", *_LOGS, *_PRODUCTS):
            fix = "pass --resume to go on with it, or choose another --out"
            raise UserError(f"{self.path} already holds a run ({', '.join(held)}): {fix}")

    require_unused = on_first(_require_unused)

    @on_first
    def claim(self, settings: dict[str, Any], resume: bool, reading: int) -> None:
        """Locks the folder, and records the settings or checks them against the record."""
        self.path.mkdir(parents=True, exist_ok=True)
        with explaining(f"another run is still writing to {self.path}", filelock.Timeout):
            self.lock.acquire(LOCK_SECONDS)
        if not resume:
            self._require_unused()
        if not self._held("run.json"):
            if held := self._held("checkpoints", *_LOGS, *_PRODUCTS):
                raise UserError(f"cannot resume {self.path}: it has {held[0]} but no run.json")
            first = dict(format=FORMAT, reading=READING, settings=settings)
            with _publishing(self.path / "run.json") as draft:
                draft.write_text(json.dumps(first, indent=1))
        record = read_versioned(self.path / "run.json", "settings")
        before = record["settings"]
        if record.get("reading", 1) < reading and before.pop("data", 0) != settings["data"]:
            say(
                "The data differs from what this run began with. It goes on, as that release "
                "misread tables, fields or audio like these: check that you changed nothing"
            )
        changes = []
        for name, old in before.items():
            if (new := settings.get(name, old)) != old:
                flag = "the task" if name == "task" else f"--{name.replace('_', '-')}"
                changes.append(_CHANGES.get(name, f"{flag} was {old}, and is now {new}"))
        if changes:
            raise UserError(f"cannot resume {self.path} as another run: {'; '.join(changes)}")

    def restore(self, state: State) -> int:
        """Loads the last complete checkpoint, if any, and returns its step."""
        step, name = max(on_first(self._saved)(), default=(0, ""))
        if step:
            state.load(self.checkpoints / name)
            say(f"Resuming after step {step}")
        self._rewind(step)
        return step

    @on_first
    def _rewind(self, step: int) -> None:
        if not step and self._held(*_PRODUCTS) and self._held("metrics.jsonl"):
            risk = "so starting again would overwrite it: choose another --out"
            raise UserError(f"{self.path} holds a trained model but no checkpoint, {risk}")
        drafts = [_draft(self.path / name, kind) for name in _PRODUCTS for kind in ("", ".old")]
        for draft in (*filter(Path.exists, drafts), *self.checkpoints.glob(".step-*.partial")):
            shutil.rmtree(draft)
        for name in self._held(*_LOGS):
            _cut_log(self.path / name, step or -1)

    def log(self, name: str, record: dict[str, Any]) -> None:
        """JSON has no NaN or infinity, so they are written as null."""
        if rank() == 0:
            lost = [k for k, v in record.items() if isinstance(v, float) and not math.isfinite(v)]
            path = self.path / f"{name}.jsonl"
            with explaining(f"cannot write {path}"), path.open("a") as file:
                file.write(json.dumps(record | dict.fromkeys(lost)) + "\n")

    def save(self, step: int, state: State, keep: int | None) -> None:
        folder = self.checkpoints / f"step-{step:08}"
        state.save_tensors(_draft(folder))
        self._finish(folder, dict(format=FORMAT, step=step, scaler=state.scaler.state_dict()), keep)

    @on_first
    def _finish(self, folder: Path, description: dict[str, Any], keep: int | None) -> None:
        with _publishing(folder) as draft:
            (draft / "trainer.json").write_text(json.dumps(description))
            _sync(*(self.path / name for name in self._held(*_LOGS)))
        for _, old in self._saved()[:-keep] if keep else ():
            _discard(self.checkpoints / old)

    @on_first
    def export(self, task: Task, tensors: dict[str, Any]) -> None:
        with _publishing(self.path / task.product) as draft:
            draft.mkdir()
            task.export(tensors, draft)
        say(f"The result is in {self.path / task.product}")
