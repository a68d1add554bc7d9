"""One module for each suite. Each defines the list `BENCHMARKS`."""
