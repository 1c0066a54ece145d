"""What the readers noticed in a data file, which the run says at its start."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fastctc.train.parallel import say

READING = 3  # the version of the rules for input files, which run.json records


def name_lines(lines: Sequence[int]) -> str:
    plural = "s" if len(lines) > 1 else ""
    more = ", ..." if len(lines) > 10 else ""
    return f"line{plural} {', '.join(map(str, lines[:10]))}{more}"


class Notes:
    def __init__(self) -> None:
        self.records = 0
        self.faults: defaultdict[str, set[int]] = defaultdict(set)  # each with its lines
        self.unused: set[str] = set()
        self.reading = 1  # the earliest version of the rules that takes the same data from the file

    def needs_reading(self, version: int) -> None:
        """Earlier rules misread the file, so a run begun under them has another digest of it."""
        self.reading = max(self.reading, version)

    def report(self, path: Path, noun: str) -> None:
        for fault, lines in self.faults.items():
            count = f"{len(lines)} of {self.records} {noun}"
            say(f"{path}: {count} {fault} ({name_lines(sorted(lines))})")
        if self.unused:
            names = ", ".join(json.dumps(name, ensure_ascii=False) for name in sorted(self.unused))
            say(f"{path}: these fields are not used: {names}")
