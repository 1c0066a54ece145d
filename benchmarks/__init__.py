"""fastctc's pytest-benchmark suites and their report. Run `python -m benchmarks` in a clone."""
