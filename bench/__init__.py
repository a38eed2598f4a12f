"""Benchmarks. Each is run as `python -m bench.NAME` and writes its results as JSON."""
