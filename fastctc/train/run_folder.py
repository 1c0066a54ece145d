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
from fastctc.train.parallel import World
from fastctc.train.task import Task, UserError

_LOGS, _PRODUCTS = ("metrics.jsonl", "eval.jsonl"), ("model", "adapter")
_DIGESTS = {"data": "the training data or its tokens", "model": "the model"}
LOCK_SECONDS = 5  # for the workers of a killed torchrun to end


def _sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


@contextmanager
def _writing(path: Path) -> Iterator[Path]:
    try:
        yield path
    except Exception as error:  # on a full disk, each library raises its own kind
        cause = " ".join(str(error).split())
        raise UserError(f"cannot write {path}; is the disk full? ({cause})") from None


def _draft(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _publish(path: Path) -> None:
    """Gives a finished draft its name."""
    _sync(*_draft(path).glob("*"), _draft(path))
    _draft(path).replace(path)
    _sync(path.parent)


def _discard(folder: Path) -> None:
    """Renames it first, so that what a kill leaves is not taken for whole."""
    if folder.exists():
        shutil.rmtree(folder.rename(_draft(folder.with_name(f"{folder.name}.old"))))


def _cut_log(path: Path, step: int) -> None:
    """Drops the lines after `step`, which will be run again, and a line that a kill tore."""
    with path.open("r+b") as file:
        end = 0
        for number, line in enumerate(file, 1):
            try:
                if not line.endswith(b"\n") or (line.strip() and json.loads(line)["step"] > step):
                    break
            except (ValueError, KeyError, TypeError):
                raise UserError(f"{path}:{number}: this line is damaged; remove it") from None
            end += len(line)
        file.truncate(end)


def _describe_change(name: str, old: object, new: object) -> str:
    if name in _DIGESTS:
        return f"{_DIGESTS[name]} changed"
    flag = "the task" if name == "task" else f"--{name.replace('_', '-')}"
    return f"{flag} was {old}, and is now {new}"


class RunFolder:
    """Every rank calls every method. Rank 0 writes, except for the checkpoints' tensors."""

    def __init__(self, path: Path, world: World) -> None:
        self.path, self.world = path, world
        self.checkpoints = path / "checkpoints"
        self.lock = filelock.FileLock(path / ".lock")

    def __enter__(self) -> "RunFolder":
        return self

    def __exit__(self, *error: object) -> None:
        self.lock.release()

    def _held(self, names: tuple[str, ...]) -> list[str]:
        return [name for name in names if (self.path / name).exists()]

    def _steps(self) -> list[int]:
        names = (re.fullmatch(r"step-(\d+)", p.name) for p in self.checkpoints.glob("step-*"))
        return sorted(int(name[1]) for name in names if name)

    def _checkpoint(self, step: int) -> Path:
        return self.checkpoints / f"step-{step:08}"

    def require_unused(self) -> None:
        def check() -> None:
            if self.path.is_file():
                raise UserError(f"--out {self.path} is a file, not a folder")
            if held := self._held(("run.json", "checkpoints", *_LOGS, *_PRODUCTS)):
                raise UserError(
                    f"{self.path} already holds a run ({', '.join(held)}): pass --resume to go on "
                    "with it, or choose another --out"
                )

        self.world.on_first(check)

    def claim(self, settings: dict[str, Any], resume: bool, once_misread: bool) -> None:
        """Locks the folder, and records the settings or checks them against the record."""
        self.world.on_first(self._lock)
        if not resume:
            self.require_unused()
        self.world.on_first(lambda: self._record(settings, once_misread))

    def _lock(self) -> None:
        self.path.mkdir(parents=True, exist_ok=True)
        try:
            self.lock.acquire(LOCK_SECONDS)
        except filelock.Timeout:
            raise UserError(f"another run is still writing to {self.path}") from None

    def _record(self, settings: dict[str, Any], once_misread: bool) -> None:
        record = self.path / "run.json"
        if not record.exists():
            if held := self._held(("checkpoints", *_LOGS, *_PRODUCTS)):
                raise UserError(f"cannot resume {self.path}: it has {held[0]} but no run.json")
            first = dict(format=FORMAT, reading=2, settings=settings)
            _draft(record).write_text(json.dumps(first, indent=1))
            _publish(record)
        contents = read_versioned(record, "settings")
        before = contents["settings"]
        if once_misread and "reading" not in contents and before.pop("data", 0) != settings["data"]:
            self.world.say(
                "The data differs from what this run began with. It goes on, as that release "
                "misread tables, offsets and some MP3 files: check that you changed nothing"
            )
        changes = [
            _describe_change(name, old, settings[name])
            for name, old in before.items()
            if settings.get(name, old) != old
        ]
        if changes:
            raise UserError(f"cannot resume {self.path} as another run: {'; '.join(changes)}")

    def restore(self, state: State) -> int:
        """Loads the last complete checkpoint, if any, and returns its step."""
        step = max(self.world.on_first(self._steps), default=0)
        if step:
            state.load(self._checkpoint(step))
            self.world.say(f"Resuming after step {step}")
        self.world.on_first(lambda: self._rewind(step))
        return step

    def _rewind(self, step: int) -> None:
        metrics = self.path / "metrics.jsonl"
        if not step and self._held(_PRODUCTS) and metrics.exists():
            raise UserError(
                f"{self.path} holds a trained model but no checkpoint, so starting again would "
                "overwrite it: choose another --out"
            )
        drafts = [*self.checkpoints.glob(".step-*.partial")]
        drafts += [_draft(self.path / f"{name}{end}") for name in _PRODUCTS for end in ("", ".old")]
        for draft in filter(Path.exists, drafts):
            shutil.rmtree(draft)
        for name in self._held(_LOGS):
            _cut_log(self.path / name, step or -1)

    def log(self, name: str, record: dict[str, Any]) -> None:
        """JSON has no NaN or infinity, so they are written as null."""
        if self.world.rank == 0:
            lost = [k for k, v in record.items() if isinstance(v, float) and not math.isfinite(v)]
            with _writing(self.path / f"{name}.jsonl") as path, path.open("a") as file:
                file.write(json.dumps(record | dict.fromkeys(lost)) + "\n")

    def save(self, step: int, state: State, keep: int | None) -> None:
        folder = self._checkpoint(step)
        state.save_tensors(_draft(folder))

        def finish() -> None:
            (_draft(folder) / "trainer.json").write_text(json.dumps(state.description(step)))
            _sync(*(self.path / name for name in self._held(_LOGS)))
            _publish(folder)
            for old in self._steps()[:-keep] if keep else ():
                _discard(self._checkpoint(old))

        self.world.on_first(finish)

    def export(self, task: Task, state: State) -> None:
        folder, tensors = self.path / task.product, state.gather(keep=self.world.rank == 0)

        def write() -> None:
            with _writing(folder):
                _draft(folder).mkdir()
                task.export(tensors, _draft(folder))
            _discard(folder)
            _publish(folder)

        self.world.on_first(write)
        self.world.say(f"The result is in {folder}")
