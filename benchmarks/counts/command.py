"""Prints what can be counted of the GPU backends without a GPU, beside the targets."""

import argparse
import fnmatch
import json
import os
import subprocess
import sys
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import Any

from benchmarks.counts.targets import BACKENDS, ROWS
from benchmarks.record import Target
from devtools import simulated_gpu

ROOT = Path(__file__).parents[2]
_LINE = "{:<16}{:<8}{:<58}{:>8}{:>7}{:>6}  {}"


def measure(rows: Sequence[str], backends: Sequence[str] = BACKENDS) -> Iterator[dict[str, Any]]:
    """For each row and backend: its `targets` and `details`, or why it was `skipped`."""
    command = [sys.executable, str(simulated_gpu.HERE), "-m", "benchmarks.counts.worker"]
    command += [f"{row}:{name}" for row in rows for name in ROWS[row].backends if name in backends]
    variables = {
        k: v for k, v in os.environ.items() if k not in ("FASTCTC_BACKEND", "FASTCTC_DEBUG")
    }
    variables["FASTCTC_VERIFY"] = "0"  # what happens once on a machine is no part of a step
    with subprocess.Popen(command, cwd=ROOT, env=variables, stdout=subprocess.PIPE) as worker:
        for line in worker.stdout or ():
            found = json.loads(line)
            yield found | {"targets": [Target(*fields) for fields in found["targets"]]}
    if worker.returncode:
        raise RuntimeError("the count failed, with the error above")


def _parser() -> argparse.ArgumentParser:
    parser = argparse.ArgumentParser("python -m benchmarks counts", description=__doc__)
    add = parser.add_argument
    add("rows", nargs="*", help=f"patterns such as 'sweep*', or names: {', '.join(ROWS)}")
    add("--backend", choices=BACKENDS, help="default: both")
    add("-v", "--verbose", action="store_true", help="also each row's definition and its launches")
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
    rows = [row for row in ROWS if any(fnmatch.fnmatch(row, p) for p in args.rows or ["*"])]
    if reason := simulated_gpu.why_unavailable():
        parser.error(reason)
    print(_LINE.format("row", "backend", "count", "found", "must", "aim", "").rstrip())
    missed = False
    for found in measure(rows, [args.backend] if args.backend else BACKENDS):
        where = found["row"], found["backend"]
        if found["skipped"]:
            print(_LINE.format(*where, f"not counted: {found['skipped']}", *[""] * 4).rstrip())
        for target in found["targets"]:
            numbers, status = map(_shown, target[1:4]), target.status()
            print(_LINE.format(*where, target.label, *numbers, status).rstrip(), flush=True)
            missed |= status == "MISSED"
        if args.verbose:
            print(*(f"    {line}" for line in found["details"]), "", sep="\n", flush=True)
    return int(missed)
