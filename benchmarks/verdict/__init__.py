"""The fault benchmark: `python -m benchmarks.verdict`."""
