"""Chooses and orders the rows, and saves what each benchmark found as soon as it ends."""

import fnmatch
import gc
import os
import sys
from collections.abc import Generator, Iterable, Iterator
from pathlib import Path

import pytest
import torch

from benchmarks import graphs, headline, machine, results, table
from benchmarks.record import Record, Result
from benchmarks.workloads import Row, turn_of

for variable in ("FASTCTC_BACKEND", "FASTCTC_DEBUG"):
    os.environ.pop(variable, None)

_RECORD = pytest.StashKey[Record]()
_SAVED = pytest.StashKey[results.Saved]()
_FOUND = pytest.StashKey[list[Result]]()


def pytest_addoption(parser: pytest.Parser) -> None:
    """`python -m benchmarks --help` describes them."""
    parser.addoption("--workload", action="append")
    parser.addoption("--except-workload", action="append", default=[])
    parser.addoption("--out", type=Path)
    parser.addoption("--device", choices=["cpu", "cuda"])
    parser.addoption("--wide-seed", type=int)
    parser.addoption("--tiny", choices=["cpu", "gpu"])
    parser.addoption("--strict-musts", action="store_true")
    parser.addoption("--quick", action="store_true")


def _device(config: pytest.Config) -> torch.device:
    best = "cuda" if torch.cuda.is_available() else "cpu"
    return torch.device(config.option.device or best)


def _row(item: pytest.Item) -> Row | None:
    return item.callspec.params.get("row") if hasattr(item, "callspec") else None


def _workload(item: pytest.Item) -> str:
    own = item.path.stem.removeprefix("test_").replace("_", "-")
    return found.workload if (found := _row(item)) else own


def pytest_collection_modifyitems(config: pytest.Config, items: list[pytest.Item]) -> None:
    option = config.option
    for_gpu = option.tiny == "gpu" if option.tiny else _device(config).type == "cuda"
    names = list(dict.fromkeys(sorted(map(_workload, items), key=turn_of)))

    def matching(patterns: Iterable[str]) -> Iterator[str]:
        for pattern in patterns:
            if not (found := fnmatch.filter(names, pattern)):
                raise pytest.UsageError(f"no workload matches {pattern!r}: {', '.join(names)}")
            yield from found

    chosen = set(matching(option.workload or ["*"])) - set(matching(option.except_workload))

    def wanted(item: pytest.Item) -> bool:
        if _workload(item) not in chosen:
            return False
        if row := _row(item):
            return row.for_gpu == for_gpu
        # A benchmark with no row has one size, and runs on the best device.
        return not option.tiny and for_gpu == torch.cuda.is_available()

    items.sort(key=lambda item: turn_of(_workload(item)))
    kept = list(filter(wanted, items))
    if option.quick:
        kept = _quick_ones(kept)
    config.hook.pytest_deselected(items=[item for item in items if item not in kept])
    items[:] = kept


def _quick_ones(items: list[pytest.Item]) -> list[pytest.Item]:
    first_rows: dict[str, pytest.Item] = {}
    for item in items:
        if _workload(item) in headline.QUICK_OPS:
            first_rows.setdefault(_workload(item), item)
    names = [f"test_step[{name}]" for name in headline.QUICK_STEPS]
    steps = [item for item in items if _workload(item) == "steps" and item.name in names]
    return [*first_rows.values(), *steps]


def pytest_sessionstart(session: pytest.Session) -> None:
    config = session.config
    if config.option.device == "cuda" and not torch.cuda.is_available():
        raise pytest.UsageError("--device is cuda, but torch finds no GPU")
    if config.option.tiny:
        torch.set_num_threads(1)  # on a busy machine, tiny steps would mostly wait for the others
    if config.option.out:
        facts = machine.describe(_device(config))
        if config.option.quick:
            facts["run"] = "quick"
        try:
            config.stash[_SAVED] = results.resume(config.option.out, facts, config.option.tiny)
        except ValueError as error:
            raise pytest.UsageError(error) from None


@pytest.fixture
def row(request: pytest.FixtureRequest) -> Row:
    chosen: Row = request.param
    return chosen.on(_device(request.config), bool(request.config.option.tiny))


@pytest.fixture(autouse=True)
def report(request: pytest.FixtureRequest) -> Iterator[Record]:
    item = request.node
    torch.manual_seed(0)
    row = request.getfixturevalue("row") if _row(item) else None
    option = request.config.option
    strict = option.strict_musts
    item.stash[_RECORD] = Record(_workload(item), row, strict=strict, quick=option.quick)
    yield item.stash[_RECORD]
    if not option.tiny:
        torch.compiler.reset()
        for name in ("last_type", "last_value", "last_traceback", "last_exc"):  # they hold tensors
            setattr(sys, name, None)
        gc.collect()
        torch.cuda.empty_cache()


@pytest.hookimpl(wrapper=True)
def pytest_pyfunc_call(pyfuncitem: pytest.Function) -> Generator[None, object, object]:
    done = yield
    if failures := pyfuncitem.stash[_RECORD].failures:
        pytest.fail("; ".join(failures), pytrace=False)
    return done


def pytest_runtest_makereport(item: pytest.Item, call: pytest.CallInfo[None]) -> None:
    if call.when != "call":
        return
    record = item.stash[_RECORD]
    config = item.config
    if call.excinfo and not call.excinfo.errisinstance(pytest.fail.Exception):
        reason = str(call.excinfo.value).strip().partition("\n")[0][:200]
        if call.excinfo.errisinstance(pytest.skip.Exception):
            record(f"missing: {reason}")
        else:
            record.fail(f"{call.excinfo.typename}: {reason}")
        if call.excinfo.errisinstance(graphs.CaptureError):
            item.session.shouldstop = "a capture failed: run the other rows in a new process"
    found = record.as_json() | Result(id=item.name, commit=machine.commit(), took=call.duration)
    config.stash.setdefault(_FOUND, []).append(found)
    if config.option.out:
        results.add(config.option.out, config.stash[_SAVED], found)
        table.write(config.option.out, config.stash[_SAVED])


def pytest_terminal_summary(
    terminalreporter: pytest.TerminalReporter, config: pytest.Config
) -> None:
    found = config.stash.get(_FOUND, [])
    if found and not config.option.quick:
        terminalreporter.section(table.TINY if config.option.tiny else "targets")
        terminalreporter.line("\n".join(table.targets(found)))
