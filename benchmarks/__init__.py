"""Benchmarks of cuvee and of competing libraries. See `python -m benchmarks --help`."""
