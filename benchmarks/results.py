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
    before = {"tiny": saved["tiny"], **saved["machine"]}
    now = {"tiny": tiny, **machine}
    if changed := sorted(name for name in before | now if before.get(name) != now.get(name)):
        raise ValueError(
            f"{folder / FILE} is from another setting (it differs in {', '.join(changed)}): "
            "delete it, or choose another folder with --out"
        )
    return saved


def add(folder: Path, saved: Saved, record: Result) -> None:
    """A benchmark that runs again replaces its record."""
    by_id = {each["id"]: each for each in saved["records"]}
    by_id[record["id"]] = record
    saved["records"] = sorted(by_id.values(), key=lambda each: turn_of(each["workload"]))
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{FILE}.new"
    partial.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    partial.replace(folder / FILE)


def timed(record: Result) -> dict[str, Entry]:
    """The contenders that have figures."""
    return {name: entry for name, entry in record["contenders"].items() if "seconds" in entry}


def races(saved: Saved) -> list[Result]:
    """The records that are rows of the tables, not points of the curves."""
    return [record for record in saved["records"] if record["contenders"] and not record["scaled"]]


def curves(saved: Saved) -> dict[tuple[str, str], list[Result]]:
    """For each scaling workload and each size that it varies, the records by growing size."""
    points = [record for record in saved["records"] if record["scaled"] and timed(record)]
    found: dict[tuple[str, str], list[Result]] = {}
    for record in points:
        if record["scaled"] and _factor(record) > 1:
            axis, _ = record["scaled"]
            workload = record["workload"]
            # Each of a workload's curves starts at its usual sizes.
            usual = [each for each in points if each["workload"] == workload and _factor(each) == 1]
            found.setdefault((workload, axis), usual).append(record)
    return {key: sorted(records, key=_factor) for key, records in found.items()}


def _factor(record: Result) -> int:
    return record["scaled"][1] if record["scaled"] else 1
