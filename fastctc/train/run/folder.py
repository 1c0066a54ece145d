"""The folder of a run, which docs/training.md describes."""

import json
import math
import os
import re
from collections.abc import Mapping
from pathlib import Path
from typing import NamedTuple

import filelock
from torch import Tensor

from fastctc.train.errors import UserError, explaining
from fastctc.train.parallel.processes import on_first_rank, rank, say
from fastctc.train.run import drafts
from fastctc.train.run.checkpoint import FORMAT, State, read_versioned
from fastctc.train.run.settings import READING, Description, Settings
from fastctc.train.task import Model

LOCK_SECONDS = 5  # This gives the workers of a killed torchrun the time to end.
_LOGS = ("metrics.jsonl", "eval.jsonl")
_PRODUCTS = ("model", "adapter")


class _Checkpoint(NamedTuple):
    step: int
    name: str  # It is no path, because each machine may have the run's folder at another one.


class RunFolder:
    """Every rank calls the public methods. Only rank 0 writes, except for checkpoints' tensors."""

    def __init__(self, path: Path) -> None:
        self.path = path
        self.checkpoints = path / "checkpoints"
        self.lock = filelock.FileLock(path / ".lock")

    def close(self) -> None:
        self.lock.release()

    @on_first_rank
    def require_unused(self) -> None:
        self._require_unused()

    @on_first_rank
    def claim(self, settings: Settings, resume: bool) -> Description:
        """Locks the folder, and returns its run.json. A new run gets one with these settings."""
        self.path.mkdir(parents=True, exist_ok=True)
        with explaining(f"another run is still writing to {self.path}", filelock.Timeout):
            self.lock.acquire(LOCK_SECONDS)
        if not resume:
            self._require_unused()

        path = self.path / "run.json"
        if not path.exists():
            held = self._existing("checkpoints", *_LOGS, *_PRODUCTS)
            if held:
                raise UserError(f"cannot resume {self.path}: it has {held[0]} but no run.json")
            contents = {"format": FORMAT, "reading": READING, "settings": settings}
            with drafts.publishing(path) as draft:
                draft.write_text(json.dumps(contents, indent=1))

        stored = read_versioned(path)
        with explaining(f"{path} is missing or damaged"):
            return Description(dict(stored["settings"]), stored.get("reading"))

    def restore(self, state: State) -> int:
        """Loads the last complete checkpoint and returns its step, or 0 if there is none."""
        saved = on_first_rank(self._saved)()
        step = saved[-1].step if saved else 0
        if step:
            state.load(self.checkpoints / saved[-1].name)
            say(f"Resuming after step {step}")
        self._rewind(step)
        return step

    def log(self, name: str, fields: Mapping[str, object]) -> None:
        """Adds a line to a log. JSON has no NaN or infinity, so they are written as null."""
        if rank() != 0:
            return
        line = dict(fields)
        for field, value in fields.items():
            if isinstance(value, float) and not math.isfinite(value):
                line[field] = None
        path = self.path / f"{name}.jsonl"
        with explaining(f"cannot write {path}"), path.open("a") as file:
            file.write(json.dumps(line) + "\n")

    def save(self, step: int, state: State, keep: int | None) -> None:
        """Writes a checkpoint, and then deletes all but the newest `keep`."""
        folder = self.checkpoints / f"step-{step:08}"
        state.save_tensors(drafts.draft_of(folder))
        self._complete(folder, step, state, keep)

    @on_first_rank
    def export(self, model: Model, tensors: dict[str, Tensor]) -> None:
        folder = self.path / model.product
        with drafts.publishing(folder) as draft:
            draft.mkdir()
            model.export(tensors, draft)
        say(f"The result is in {folder}")

    def _existing(self, *names: str) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _saved(self) -> list[_Checkpoint]:
        """The complete checkpoints, oldest first."""
        saved = []
        for folder in self.checkpoints.glob("step-*"):
            if match := re.fullmatch(r"step-(\d+)", folder.name):
                saved.append(_Checkpoint(int(match[1]), folder.name))
        return sorted(saved)

    def _require_unused(self) -> None:
        if self.path.is_file():
            raise UserError(f"--out {self.path} is a file, not a folder")
        held = self._existing("run.json", "checkpoints", *_LOGS, *_PRODUCTS)
        if held:
            fix = "pass --resume to go on with it, or choose another --out"
            raise UserError(f"{self.path} already holds a run ({', '.join(held)}): {fix}")

    @on_first_rank
    def _rewind(self, step: int) -> None:
        """Removes what was written after the checkpoint of `step`, as that will be run again."""
        if not step and self._existing(*_PRODUCTS) and self._existing("metrics.jsonl"):
            risk = "so starting again would overwrite it: choose another --out"
            raise UserError(f"{self.path} holds a trained model but no checkpoint, {risk}")
        for name in _PRODUCTS:
            drafts.remove_leftovers(self.path / name)
        drafts.remove_leftovers(self.checkpoints / "step-*")
        last_kept = step or -1  # A run that starts again also evaluates step 0 again.
        for name in self._existing(*_LOGS):
            _cut_log(self.path / name, last_kept)

    @on_first_rank
    def _complete(self, folder: Path, step: int, state: State, keep: int | None) -> None:
        with drafts.publishing(folder) as draft:
            state.save_description(draft, step)
            # A checkpoint must not reach the disk before the lines of the steps that it covers.
            for name in self._existing(*_LOGS):
                drafts.flush(self.path / name)
        if keep:
            for old in self._saved()[:-keep]:
                drafts.discard(self.checkpoints / old.name)


def _cut_log(path: Path, step: int) -> None:
    """Drops the lines after those of `step`, and a last line that a kill tore."""
    size = 0
    for number, line in enumerate(path.read_bytes().splitlines(keepends=True), 1):
        if not line.endswith(b"\n"):
            break
        with explaining(f"{path}:{number}: remove this line, which is damaged"):
            if line.strip() and json.loads(line)["step"] > step:
                break
        size += len(line)
    os.truncate(path, size)
