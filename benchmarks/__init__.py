"""Timings and accuracies, each run as `python -m benchmarks.NAME`."""
