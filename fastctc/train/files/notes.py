"""What the readers noticed in a data file, which the run says at its start."""

import json
from collections import defaultdict
from collections.abc import Sequence
from pathlib import Path

from fastctc.train.parallel.processes import say


def name_lines(lines: Sequence[int]) -> str:
    """Gives "line 3" or "lines 3, 17", with at most ten numbers."""
    noun = "lines" if len(lines) > 1 else "line"
    numbers = ", ".join(str(line) for line in lines[:10])
    more = ", ..." if len(lines) > 10 else ""
    return f"{noun} {numbers}{more}"


class Notes:
    def __init__(self) -> None:
        self.record_count = 0
        self.faults: defaultdict[str, set[int]] = defaultdict(set)  # Each fault has its lines.
        self.unused_fields: set[str] = set()

    def report(self, path: Path | None, noun: str) -> None:
        """`noun` is what the file's records are called, such as "clips"."""
        for fault, lines in self.faults.items():
            count = f"{len(lines)} of {self.record_count} {noun}"
            say(f"{path}: {count} {fault} ({name_lines(sorted(lines))})")
        if self.unused_fields:
            names = [json.dumps(name, ensure_ascii=False) for name in sorted(self.unused_fields)]
            say(f"{path}: these fields are not used: {', '.join(names)}")
