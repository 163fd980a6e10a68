"""Measurements, outside the test run. See docs/benchmarks.md."""
