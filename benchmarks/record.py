"""What one benchmark found, and whether that meets its targets."""

import math
from typing import TYPE_CHECKING, NamedTuple, TypeAlias, TypedDict

if TYPE_CHECKING:
    from benchmarks.workloads import Row

Bounds: TypeAlias = tuple[float | None, float | None]  # a must and an aim


class Target(NamedTuple):
    label: str
    value: float  # NaN where a contender that it needs is missing
    must: float | None = None
    aim: float | None = None
    at_most: bool = False
    in_graphs: bool = True

    def status(self) -> str:
        def meets(bound: float) -> bool:
            return self.value <= bound if self.at_most else self.value >= bound

        if math.isnan(self.value):
            return "not measured"
        if self.must is not None and not meets(self.must):
            return "MISSED"
        if self.aim is not None and meets(self.aim):
            return "aim met"
        return "" if self.must is None else "must met"


class Judged(TypedDict):
    """A `Target` as results.json has it."""

    label: str
    value: float | None
    must: float | None
    aim: float | None
    at_most: bool
    in_graphs: bool
    status: str


class Entry(TypedDict, total=False):
    """One contender's figures."""

    kind: str  # "ours", "peer" or "ceiling"
    missing: str  # why it has no times
    seconds: float  # the median
    fastest: float
    slowest: float
    rounds: int
    graph: "Entry"  # those four, as a replayed graph
    peak_bytes: int
    error: float  # of its gradient
    work: tuple[float, str]  # of a ceiling: the amount, and the unit of its rate


class Result(TypedDict, total=False):
    """A `Record` as results.json has it."""

    workload: str
    title: str
    contenders: dict[str, Entry]
    targets: list[Judged]
    notes: list[str]
    failures: list[str]
    scaled: tuple[str, int] | None
    shape: str  # these two only where it has a row
    sizes: dict[str, int]
    id: str
    commit: str | None
    took: float


class Record:
    """The fixture `report`. Calling it adds a line of text."""

    def __init__(
        self, workload: str, row: "Row | None" = None, *, strict: bool = False, quick: bool = False
    ) -> None:
        self.strict = strict  # whether a missed must is a failure
        self.quick = quick  # whether only eager is timed beside us, and briefly
        self.workload = workload
        self.title = workload
        self.row = row
        self.tiny = bool(row and row.tiny)
        self.scaled = row.scaled if row else None
        self.contenders: dict[str, Entry] = {}
        self.targets: list[Judged] = []
        self.notes: list[str] = []
        self.failures: list[str] = []

    def __call__(self, line: str) -> None:
        self.notes.append(line)

    def fail(self, reason: str) -> None:
        """Fails the benchmark once it has ended, so that it keeps its other figures."""
        self.failures.append(reason)

    def judge(self, *targets: Target) -> None:
        """Targets are for the real shapes and all peers, so only a full run can miss them."""
        for target in targets:
            status = "not judged" if self.tiny or self.quick else target.status()
            value = None if math.isnan(target.value) else target.value
            judged = Judged(
                label=target.label,
                value=value,
                must=target.must,
                aim=target.aim,
                at_most=target.at_most,
                in_graphs=target.in_graphs,
                status=status,
            )
            self.targets.append(judged)
            if status == "MISSED" and self.strict:
                bound = f"at {'most' if target.at_most else 'least'} {target.must:.4g}"
                self.fail(f"{target.label} is {target.value:.4g}, and must be {bound}")

    def as_json(self) -> Result:
        result = Result(
            workload=self.workload,
            title=self.title,
            contenders=self.contenders,
            targets=self.targets,
            notes=self.notes,
            failures=self.failures,
            scaled=self.scaled,
        )
        if self.row:
            result["shape"] = self.row.describe()
            result["sizes"] = self.row.sizes
        return result
