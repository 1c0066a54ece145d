"""What stands in for a GPU, and what the tests and the benchmarks share. It is not installed."""
