"""Inputs, and their right answers in float64, for the tests and the benchmarks."""
