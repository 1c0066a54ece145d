"""Prints each workload's ratios beside its targets, after pytest-benchmark's own table."""

import pytest

_ROWS = pytest.StashKey[list]()


@pytest.fixture
def report(request):
    return request.config.stash.setdefault(_ROWS, []).append


def pytest_terminal_summary(terminalreporter, config):
    terminalreporter.section("beside the peers")
    for row in config.stash.get(_ROWS, []):
        terminalreporter.line(row)
