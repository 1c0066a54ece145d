"""results.json: one machine's description, and a record for each benchmark that ran on it."""

import json
from pathlib import Path
from typing import TypedDict

from benchmarks.record import Entry, Result
from benchmarks.workloads import turn_of

FILE = "results.json"


class Saved(TypedDict):
    machine: dict[str, str | int]
    tiny: str | None  # in a trial on tiny shapes, the device whose rows ran
    records: list[Result]


def load(folder: Path) -> Saved:
    saved: Saved = json.loads((folder / FILE).read_text(encoding="utf-8"))
    return saved


def resume(folder: Path, machine: dict[str, str | int], tiny: str | None) -> Saved:
    """What `folder` has so far. Figures of different machines are never mixed."""
    fresh: Saved = {"machine": machine, "tiny": tiny, "records": []}
    if not (folder / FILE).exists():
        return fresh
    saved = load(folder)
    before, now = ({"tiny": r["tiny"], **r["machine"]} for r in (saved, fresh))
    if changed := sorted(name for name in before | now if before.get(name) != now.get(name)):
        raise ValueError(
            f"{folder / FILE} is from another setting (it differs in {', '.join(changed)}): "
            "delete it, or choose another folder with --out"
        )
    return saved


def add(folder: Path, saved: Saved, record: Result) -> None:
    """A benchmark that runs again replaces its record."""
    records = {r["id"]: r for r in [*saved["records"], record]}.values()
    saved["records"] = sorted(records, key=lambda r: turn_of(r["workload"]))
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{FILE}.new"
    partial.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    partial.replace(folder / FILE)


def timed(record: Result) -> dict[str, Entry]:
    """The contenders that have figures."""
    return {name: entry for name, entry in record["contenders"].items() if "seconds" in entry}


def races(saved: Saved) -> list[Result]:
    """The records that are rows of the tables, not points of the curves."""
    return [r for r in saved["records"] if r["contenders"] and not r["scaled"]]


def curves(saved: Saved) -> dict[tuple[str, str], list[Result]]:
    """For each scaling workload and each size that it varies, the records by growing size."""
    points = [(*r["scaled"], r) for r in saved["records"] if r["scaled"] and timed(r)]
    found: dict[tuple[str, str], list[Result]] = {}
    for axis, factor, record in points:
        if factor > 1:
            usual = [r for _, n, r in points if (r["workload"], n) == (record["workload"], 1)]
            found.setdefault((record["workload"], axis), usual).append(record)
    return {key: sorted(records, key=_factor) for key, records in found.items()}


def _factor(record: Result) -> int:
    return record["scaled"][1] if record["scaled"] else 1
