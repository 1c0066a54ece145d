"""Prints what can be counted of the GPU backends without a GPU, beside the targets."""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import TypedDict

from benchmarks.counts.targets import BACKENDS, ROWS
from benchmarks.record import Target
from devtools import simulated_gpu

ROOT = Path(__file__).parents[2]
_LINE = "{:<16}{:<8}{:<58}{:>8}{:>7}{:>6}  {}"


class Counted(TypedDict):
    """One row on one backend."""

    row: str
    backend: str
    targets: list[Target]
    details: list[str]
    skipped: str | None  # why it was not counted


def measure(rows: Sequence[str], backends: Sequence[str] = BACKENDS) -> Iterator[Counted]:
    command = [sys.executable, str(simulated_gpu.HERE), "-m", "benchmarks.counts.worker"]
    command += [f"{row}:{name}" for row in rows for name in ROWS[row].backends if name in backends]
    variables = dict(os.environ)
    variables.pop("FASTCTC_BACKEND", None)
    variables.pop("FASTCTC_DEBUG", None)
    variables["FASTCTC_VERIFY"] = "0"  # what happens once on a machine is no part of a step
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE) as worker:
        for line in worker.stdout or ():
            found: Counted = json.loads(line)
            found["targets"] = [Target(*fields) for fields in found["targets"]]
            yield found
    if worker.returncode:
        raise RuntimeError("the count failed, with the error above")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks counts", description=__doc__)
    parser.add_argument(
        "rows", nargs="*", help=f"patterns such as 'sweep*', or names: {', '.join(ROWS)}"
    )
    parser.add_argument("--backend", choices=BACKENDS, help="default: both")
    parser.add_argument(
        "-v", "--verbose", action="store_true", help="also each row's definition and its launches"
    )
    return parser


def _shown(number: float | None) -> str:
    return "" if number is None else f"{number:g}"


def main(arguments: Sequence[str]) -> int:
    """The status is 1 if a count misses its must."""
    parser = _parser()
    args = parser.parse_args(arguments)
    for pattern in args.rows:
        if not fnmatch.filter(ROWS, pattern):
            parser.error(f"no row matches {pattern!r}; the rows are {', '.join(ROWS)}")
    patterns = args.rows or ["*"]
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row, pattern) for pattern in patterns)]
    if reason := simulated_gpu.why_unavailable():
        parser.error(reason)
    print(_LINE.format("row", "backend", "count", "found", "must", "aim", "").rstrip())
    missed = False
    for found in measure(rows, [args.backend] if args.backend else BACKENDS):
        where = found["row"], found["backend"]
        if found["skipped"]:
            print(_LINE.format(*where, f"not counted: {found['skipped']}", "", "", "", "").rstrip())
        for target in found["targets"]:
            numbers = map(_shown, (target.value, target.must, target.aim))
            status = target.status()
            print(_LINE.format(*where, target.label, *numbers, status).rstrip(), flush=True)
            missed |= status == "MISSED"
        if args.verbose:
            print(*(f"    {line}" for line in found["details"]), "", sep="\n", flush=True)
    return int(missed)
