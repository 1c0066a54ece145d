"""Chooses and orders the rows, and saves what each benchmark found as soon as it ends."""

import fnmatch
import gc
import os
import sys
from pathlib import Path

import pytest
import torch

from benchmarks import graphs, machine, results, table
from benchmarks.record import Record
from benchmarks.workloads import turn_of

for variable in ("FASTCTC_BACKEND", "FASTCTC_DEBUG"):
    os.environ.pop(variable, None)

_RECORD, _SAVED, _FOUND = (pytest.StashKey() for _ in range(3))


def pytest_addoption(parser):
    """`python -m benchmarks --help` describes them."""
    parser.addoption("--workload", action="append")
    parser.addoption("--except-workload", action="append", default=[])
    parser.addoption("--out", type=Path)
    parser.addoption("--device", choices=["cpu", "cuda"])
    parser.addoption("--tiny", choices=["cpu", "gpu"])


def _device(config):
    best = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(config.option.device or best)


def _row(item):
    return getattr(item, "callspec", None) and item.callspec.params.get("row")


def _workload(item):
    own = item.path.stem.removeprefix("test_").replace("_", "-")
    return _row(item).workload if _row(item) else own


def pytest_collection_modifyitems(config, items):
    option = config.option
    for_gpu = option.tiny == "gpu" if option.tiny else _device(config).type == "cuda"
    names = list(dict.fromkeys(sorted(map(_workload, items), key=turn_of)))

    def matching(patterns):
        for pattern in patterns:
            if not (found := fnmatch.filter(names, pattern)):
                raise pytest.UsageError(f"no workload matches {pattern!r}: {', '.join(names)}")
            yield from found

    chosen = set(matching(option.workload or ["*"])) - set(matching(option.except_workload))

    def wanted(item):
        # A benchmark with no row has one size, and runs on the best device.
        row, named = _row(item), _workload(item) in chosen
        usual = not option.tiny and for_gpu == torch.cuda.is_available()
        return named and (row.for_gpu == for_gpu if row else usual)

    items.sort(key=lambda item: turn_of(_workload(item)))
    config.hook.pytest_deselected(items=[item for item in items if not wanted(item)])
    items[:] = filter(wanted, items)


def pytest_sessionstart(session):
    config = session.config
    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device is cuda, but torch finds no GPU")
    if config.option.tiny:
        torch.set_num_threads(1)  # on a busy machine, tiny steps would mostly wait for the others
    if config.option.out:
        facts = machine.describe(_device(config))
        try:
            config.stash[_SAVED] = results.resume(config.option.out, facts, config.option.tiny)
        except ValueError as error:
            raise pytest.UsageError(error) from None


@pytest.fixture
def row(request):
    return request.param.on(_device(request.config), bool(request.config.option.tiny))


@pytest.fixture(autouse=True)
def report(request):
    item = request.node
    torch.manual_seed(0)
    item.stash[_RECORD] = Record(_workload(item), _row(item) and request.getfixturevalue("row"))
    yield item.stash[_RECORD]
    if not request.config.option.tiny:
        torch.compiler.reset()
        sys.last_type = sys.last_value = sys.last_traceback = sys.last_exc = None  # hold tensors
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem):
    done = yield
    if failures := pyfuncitem.stash[_RECORD].failures:
        pytest.fail("; ".join(failures), pytrace=False)
    return done


def pytest_runtest_makereport(item, call):
    if call.when != "call":
        return
    record, config = item.stash[_RECORD], item.config
    if call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
        reason = str(call.excinfo.value).strip().partition("\n")[0][:200]
        if call.excinfo.errisinstance(pytest.skip.Exception):
            record(f"missing: {reason}")
        else:
            record.fail(f"{call.excinfo.typename}: {reason}")
        if call.excinfo.errisinstance(graphs.CaptureError):
            item.session.shouldstop = "a capture failed: run the other rows in a new process"
    found = record.as_json() | dict(id=item.name, commit=machine.commit(), took=call.duration)
    config.stash.setdefault(_FOUND, []).append(found)
    if config.option.out:
        results.add(config.option.out, config.stash[_SAVED], found)
        table.write(config.option.out, config.stash[_SAVED])


def pytest_terminal_summary(terminalreporter, config):
    if found := config.stash.get(_FOUND, []):
        terminalreporter.section(table.TINY if config.option.tiny else "targets")
        terminalreporter.line("\n".join(table.targets(found)))
