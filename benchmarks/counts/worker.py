"""Runs on the simulated GPU, and prints a line of JSON for each argument `row:backend`."""

import importlib
import inspect
import json
import sys

import pytest

from benchmarks.counts.targets import AHEAD, ROWS
from benchmarks.record import Target


def count(name: str, backend: str) -> dict[str, object]:
    row = ROWS[name]
    module, _, member = row.function.partition(".")
    function = getattr(importlib.import_module(f"benchmarks.counts.{module}"), member)
    found: dict[str, object] = dict(row=name, backend=backend, targets=[], details=[], skipped=None)
    try:
        values, details = function(backend)
    except pytest.skip.Exception as reason:  # which is how cuda_host says that it has no compiler
        return found | dict(skipped=str(reason))
    assert row.targets.keys() <= values.keys()
    bounds = row.targets if backend in row.judged else {}
    targets = []
    for label, value in values.items():
        must, aim = bounds.get(label, (None, None))
        targets.append(Target(label, float(value), must, aim, at_most=label != AHEAD))
    definition = inspect.cleandoc(function.__doc__).splitlines()
    return found | dict(targets=targets, details=[*definition, *details])


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(json.dumps(count(*argument.split(":"))), flush=True)
