"""What one benchmark found, and whether that meets its targets."""

import math
from typing import NamedTuple


class Target(NamedTuple):
    label: str
    value: float  # NaN where a contender that it needs is missing
    must: float | None = None
    aim: float | None = None
    at_most: bool = False
    in_graphs: bool = True

    def status(self):
        def meets(bound):
            return self.value <= bound if self.at_most else self.value >= bound

        if math.isnan(self.value):
            return "not measured"
        if self.must is not None and not meets(self.must):
            return "MISSED"
        if self.aim is not None and meets(self.aim):
            return "aim met"
        return "" if self.must is None else "must met"


class Record:
    """The fixture `report`. Calling it adds a line of text."""

    def __init__(self, workload, row=None):
        self.workload = self.title = workload
        self.row, self.tiny, self.scaled = row, bool(row and row.tiny), row and row.scaled
        self.contenders, self.targets, self.notes, self.failures = {}, [], [], []

    def __call__(self, line):
        self.notes.append(line)

    def fail(self, reason):
        """Fails the benchmark once it has ended, so that it keeps its other figures."""
        self.failures.append(reason)

    def judge(self, *targets):
        """Targets are for the real shapes, so a tiny run cannot miss them."""
        for target in targets:
            status = "not judged" if self.tiny else target.status()
            value = None if math.isnan(target.value) else target.value
            self.targets.append(target._replace(value=value)._asdict() | {"status": status})
            if status == "MISSED":
                bound = f"at {'most' if target.at_most else 'least'} {target.must:.4g}"
                self.fail(f"{target.label} is {target.value:.4g}, and must be {bound}")

    def as_json(self):
        fields = ("workload", "title", "contenders", "targets", "notes", "failures", "scaled")
        shape = dict(shape=self.row.describe(), sizes=self.row.sizes) if self.row else {}
        return {name: getattr(self, name) for name in fields} | shape
