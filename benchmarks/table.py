"""results.md: every figure of a run, as Markdown."""

import math
from pathlib import Path

from benchmarks import headline, results
from benchmarks.record import Entry, Result
from benchmarks.results import Saved

FILE = "results.md"
TINY = "A trial of the code on tiny shapes: these are not benchmark results"


def number(value: float | None) -> str:
    """Three digits, or all those before the point."""
    if value is None:
        return ""
    if isinstance(value, int):
        return f"{value:,}"
    places = 2 - math.floor(math.log10(abs(value))) if value else 0
    return f"{value:,.{min(max(places, 0), 4)}f}"


def _table(header: list[str], rows: list[list[str]]) -> list[str]:
    """Columns that are empty throughout are left out. A heading that ends in ":" aligns right."""
    if not rows:
        return []
    used = [i for i in range(len(header)) if any(row[i] for row in rows)]
    rule = ["--:" if name.endswith(":") else "---" for name in header]
    lines = [[name.rstrip(":") for name in header], rule, *rows]
    cells = [[" ".join(line[i].replace("|", "/").split()) for i in used] for line in lines]
    return ["| " + " | ".join(line) + " |" for line in cells]


def targets(records: list[Result]) -> list[str]:
    rows = []
    for record in records:
        lines = []
        for target in record["targets"]:
            sign = "≤" if target["at_most"] else "≥"
            bounds = [
                "" if bound is None else f"{sign} {bound:,.4g}"
                for bound in (target["must"], target["aim"])
            ]
            status = target["status"].replace("MISSED", "**MISSED**")
            lines.append([target["label"], number(target["value"]), *bounds, status])
        lines += [[note, "", "", "", ""] for note in record["notes"]]
        for failure in record["failures"]:
            labels = [target["label"] for target in record["targets"]]
            if not any(failure.startswith(f"{label} is ") for label in labels):
                lines.append([failure, "", "", "", "**FAILED**"])
        head = [f"`{record['title']}`", record.get("shape", "")]
        rows += [(head if i == 0 else ["", ""]) + line for i, line in enumerate(lines)]
    return _table(["workload", "shape", "measure", "result:", "must:", "aim:", "status"], rows)


def headlines(saved: Saved) -> list[list[str]]:
    """A table for the whole steps and one for the ops. Either may be empty."""
    groups = {
        "a whole step, after `patch`": headline.of_steps(saved),
        "an op alone": headline.of_ops(saved),
    }
    return [
        _table([title, "speed-up:", "peak MiB:", "without fastctc:"], list(map(_gain, gains)))
        for title, gains in groups.items()
    ]


def _gain(gain: headline.Gain) -> list[str]:
    peaks = [number(round(peak / 2**20)) for peak in (gain.peak_bytes, gain.peers_peak_bytes)]
    return [gain.label, number(gain.speed_up), *peaks]


def _milliseconds(entry: Entry | None) -> str:
    return number(1e3 * entry["seconds"]) if entry else ""


def _mebibytes(entry: Entry) -> str:
    return number(entry["peak_bytes"] / 2**20) if entry and "peak_bytes" in entry else ""


_RACE_HEADER = [
    "contender",
    "ms:",
    "range:",
    "rounds:",
    "time / ours:",
    "graph ms:",
    "peak MiB:",
    "gradient error:",
    "note",
]


def _notes(entry: Entry, ours: Entry) -> str:
    notes = []
    if "work" in entry:
        amount, unit = entry["work"]
        notes.append(f"ceiling, {number(amount / entry['seconds'])} {unit}")
    if entry["kind"] == "peer" and entry.get("peak_bytes", math.inf) < ours["peak_bytes"]:
        notes.append("less memory than ours")
    if entry["kind"] == "peer" and "graph" in ours and "graph" not in entry:
        notes.append("makes the host wait, so it has no graph")
    return "; ".join(notes)


def _contender(name: str, entry: Entry, ours: Entry) -> list[str]:
    """Its cells, under `_RACE_HEADER`."""
    if "seconds" not in entry:
        no_figures = [""] * (len(_RACE_HEADER) - 2)
        return [name, *no_figures, f"missing: {entry.get('missing', 'it was not timed')}"]
    spread = f"{number(1e3 * entry['fastest'])} to {number(1e3 * entry['slowest'])}"
    return [
        name,
        _milliseconds(entry),
        spread if entry["rounds"] > 1 else "",
        number(entry["rounds"]),
        number(entry["seconds"] / ours["seconds"]),
        _milliseconds(entry.get("graph")),
        _mebibytes(entry),
        f"{entry['error']:.1e}" if "error" in entry else "",
        _notes(entry, ours),
    ]


def _race(record: Result) -> list[str]:
    ours = next(iter(record["contenders"].values()))
    rows = [_contender(name, entry, ours) for name, entry in record["contenders"].items()]
    shape = [record["shape"], ""] if "shape" in record else []
    return [f"### `{record['title']}`", "", *shape, *_table(_RACE_HEADER, rows)]


def _curve(workload: str, records: list[Result]) -> list[str]:
    """Each cell is a contender's milliseconds and mebibytes."""
    names = list(dict.fromkeys(name for record in records for name in record["contenders"]))

    def cell(entry: Entry) -> str:
        figures = [_milliseconds(entry), _mebibytes(entry)] if "seconds" in entry else ["missing"]
        return " / ".join(filter(None, figures))

    rows = []
    for point in records:
        rounds = number(next((entry["rounds"] for entry in results.timed(point).values()), None))
        rows.append(
            [point["shape"], *(cell(point["contenders"].get(name, {})) for name in names), rounds]
        )
    return [
        f"### `{workload}`",
        "",
        *_table(["shape", *(f"{name}:" for name in names), "rounds:"], rows),
    ]


def write(folder: Path, saved: Saved) -> None:
    records = saved["records"]
    scaling: dict[str, list[Result]] = {}
    for record in records:
        if record["scaled"]:
            scaling.setdefault(record["workload"], []).append(record)
    commits = ", ".join(dict.fromkeys(filter(None, (record["commit"] for record in records))))
    minutes = sum(record["took"] for record in records) / 60
    facts = saved["machine"] | {"commit": commits, "duration": f"{minutes:.1f} minutes"}
    failed = sum(bool(record["failures"]) for record in records)
    missed = sum(any(t["status"] == "MISSED" for t in record["targets"]) for record in records)
    counts = f"Of {len(records)} benchmarks, {failed} failed and {missed} missed a must."
    parts = [
        [f"# {TINY}" if saved["tiny"] else f"# Benchmark results on {facts['device']}"],
        [f"Written by `python -m benchmarks`. {counts}"],
        _table(["setting", "value"], [[name, str(fact)] for name, fact in facts.items() if fact]),
        *headlines(saved),
        ["## Targets"],
        targets(records),
    ]
    if races := results.races(saved):
        parts += [["## Time and memory"], *map(_race, races)]
    if scaling:
        parts += [["## Scaling", "", "Each cell is ms / peak MiB."]]
        parts += [_curve(*item) for item in scaling.items()]
    text = "\n\n".join("\n".join(part) for part in parts if part)
    (folder / FILE).write_text(text + "\n", encoding="utf-8")
