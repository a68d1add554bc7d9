"""The time to load a CSV file as a `Dataset`, beside a plain Polars read: `python -m benchmarks.reading`."""

import argparse
import tempfile
from pathlib import Path
from statistics import median
from timeit import timeit

import numpy as np
import polars as pl

from benchmarks.tables import format_markdown
from cuvee import quietly
from cuvee.data.schema import load

_USER_COUNT, _ITEM_COUNT = 70_000, 10_000
_ID_FORMATS = {
    "integer": {},
    "string": {"user": pl.format("user-{}", pl.col("user") * 7919), "item": pl.format("B00{}X", "item")},
}


def generate_shuffled_ratings(row_count: int) -> pl.DataFrame:
    """Return distinct pairs in random order, which is the slowest order to encode."""
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.choice(_USER_COUNT * _ITEM_COUNT, row_count, replace=False), _ITEM_COUNT)
    ratings, times = rng.integers(1, 11, row_count) / 2, rng.integers(9 * 10**8, 15 * 10**8, row_count)
    return pl.DataFrame({"user": users + 1, "item": items + 1, "rating": ratings, "timestamp": times})


def measure_reads(path: Path, run_count: int) -> dict[str, float]:
    """Return the median times of alternating reads by Polars and by cuvee."""
    load(path)  # compiles the kernels
    reads = (lambda: pl.read_csv(path), lambda: load(path))
    runs = [[timeit(read, number=1) for read in reads] for _ in range(run_count)]
    polars_seconds, cuvee_seconds = map(median, zip(*runs, strict=True))
    return {"Polars (s)": polars_seconds, "cuvee (s)": cuvee_seconds, "ratio (x)": cuvee_seconds / polars_seconds}


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rows", type=int, default=10_000_000)
    parser.add_argument("--runs", type=int, default=5)
    options = parser.parse_args()
    table, results = generate_shuffled_ratings(options.rows), []
    with tempfile.TemporaryDirectory() as directory, quietly():
        path = Path(directory, "ratings.csv")
        for id_type, id_columns in _ID_FORMATS.items():
            table.with_columns(**id_columns).write_csv(path)
            results.append({"IDs": id_type, **measure_reads(path, options.runs)})
    print(format_markdown(results))


if __name__ == "__main__":
    main()
