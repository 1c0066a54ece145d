"""Files and folders that appear whole or not at all, so that a run may be killed at any moment."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

from fastctc.train.errors import explaining


def draft_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")


def _remains_of(path: Path) -> Path:
    return path.with_name(f".{path.name}.old.partial")


def flush(path: Path) -> None:
    """Waits until a file, or a folder's list of names, is on the disk."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


def discard(folder: Path) -> None:
    """Renames the folder before deleting it, so that what a kill leaves is not taken for whole."""
    if folder.exists():
        shutil.rmtree(folder.rename(_remains_of(folder)))


def remove_leftovers(pattern: Path) -> None:
    """Deletes what a kill left of the folders whose name matches that of `pattern`."""
    for leftover in (draft_of(pattern), _remains_of(pattern)):
        for folder in list(leftover.parent.glob(leftover.name)):
            shutil.rmtree(folder)


@contextmanager
def publishing(path: Path) -> Iterator[Path]:
    """Gives a draft to write, which takes the place of `path` once it is on the disk."""
    draft = draft_of(path)
    with explaining(f"cannot write {path} (is the disk full?)"):
        yield draft
        for file in draft.glob("*"):
            flush(file)
        flush(draft)
        discard(path)
        draft.replace(path)
        flush(path.parent)
