"""Runs on the simulated GPU, and prints a line of JSON for each argument `row:backend`."""

import importlib
import inspect
import json
import sys
from typing import Any

import pytest

from benchmarks.counts.targets import AHEAD, ROWS
from benchmarks.record import Target


def count(name: str, backend: str) -> dict[str, Any]:
    row = ROWS[name]
    module, _, member = row.function.partition(".")
    function = getattr(importlib.import_module(f"benchmarks.counts.{module}"), member)
    found = dict(row=name, backend=backend, targets=[], details=[], skipped=None)
    try:
        values, details = function(backend)
    except pytest.skip.Exception as reason:  # which is how cuda_host says that it has no compiler
        return found | dict(skipped=str(reason))
    assert row.targets.keys() <= values.keys()
    bounds = row.targets if backend in row.judged else {}
    targets = [
        Target(label, float(value), *bounds.get(label, ()), at_most=label != AHEAD)
        for label, value in values.items()
    ]
    definition = inspect.cleandoc(function.__doc__).splitlines()
    return found | dict(targets=targets, details=[*definition, *details])


if __name__ == "__main__":
    for argument in sys.argv[1:]:
        print(json.dumps(count(*argument.split(":"))), flush=True)
