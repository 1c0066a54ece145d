"""results.json: one machine's description, and a record for each benchmark that ran on it."""

import json

from benchmarks.workloads import turn_of

FILE = "results.json"


def load(folder):
    return json.loads((folder / FILE).read_text(encoding="utf-8"))


def resume(folder, machine, tiny):
    """What `folder` has so far. Figures of different machines are never mixed."""
    fresh = {"machine": machine, "tiny": tiny, "records": []}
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


def add(folder, saved, record):
    """A benchmark that runs again replaces its record."""
    records = {r["id"]: r for r in [*saved["records"], record]}.values()
    saved["records"] = sorted(records, key=lambda r: turn_of(r["workload"]))
    folder.mkdir(parents=True, exist_ok=True)
    partial = folder / f"{FILE}.new"
    partial.write_text(json.dumps(saved, indent=1) + "\n", encoding="utf-8")
    partial.replace(folder / FILE)


def timed(record):
    """The contenders that have figures."""
    return {name: entry for name, entry in record["contenders"].items() if "seconds" in entry}


def races(saved):
    """The records that are rows of the tables, not points of the curves."""
    return [r for r in saved["records"] if r["contenders"] and not r["scaled"]]


def curves(saved):
    """For each scaling workload and each size that it varies, the records by growing size."""
    points, found = [r for r in saved["records"] if r["scaled"] and timed(r)], {}
    for record in points:
        if record["scaled"][1] > 1:
            usual = [
                r for r in points if (r["workload"], r["scaled"][1]) == (record["workload"], 1)
            ]
            found.setdefault((record["workload"], record["scaled"][0]), usual).append(record)
    return {key: sorted(records, key=lambda r: r["scaled"][1]) for key, records in found.items()}
