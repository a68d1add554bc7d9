"""The types that define a suite. This module must also import on Python 3.11, which myFM requires."""

from __future__ import annotations

import statistics
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import polars as pl


class EncodedIds(NamedTuple):
    """The codes of an ID column in the training and test rows. A code is an index into the sorted `ids`."""

    train: np.ndarray
    test: np.ndarray
    ids: pl.Series


class Data(NamedTuple):
    """The tables of a data set."""

    train: pl.DataFrame
    test: pl.DataFrame
    users: pl.DataFrame | None = None
    items: pl.DataFrame | None = None
    history: pl.DataFrame | None = None
    """The earlier events of test users who are not in `train`. They are part of the queries, and are never fitted."""

    @classmethod
    def read(cls, directory: Path) -> Data:
        paths = {name: directory / f"{name}.parquet" for name in cls._fields}
        return cls(**{name: pl.read_parquet(path) for name, path in paths.items() if path.exists()})

    def write(self, directory: Path) -> None:
        for name, table in self._asdict().items():
            if table is not None:
                table.write_parquet(directory / f"{name}.parquet")

    def select_columns(self, *columns: str) -> Data:
        """Return only `columns` of the training, test and history rows, without feature tables."""
        history = None if self.history is None else self.history.select(columns)
        return Data(self.train.select(columns), self.test.select(columns), history=history)

    def sample_test_users(self, max_user_count: int) -> Data:
        """Return the data with the test rows of a fixed random sample of at most `max_user_count` users."""
        users = self.test["user"].unique().sort()
        sample = users.sample(min(max_user_count, len(users)), seed=0)
        return self._replace(test=self.test.filter(pl.col("user").is_in(sample.implode())))

    def encode_ids(self, column: str) -> EncodedIds:
        values = pl.concat([self.train[column], self.test[column]])
        codes = (values.rank("dense") - 1).cast(pl.Int32).to_numpy(writable=True)
        return EncodedIds(codes[: len(self.train)], codes[len(self.train) :], values.unique().sort())


@dataclass
class Clock:
    """The wall time of each stage of a run. `with clock("fit"):` adds to the stage "fit"."""

    seconds: dict[str, float] = field(default_factory=dict)

    @contextmanager
    def __call__(self, stage: str) -> Iterator[None]:
        start_time = time.perf_counter()
        yield
        self.seconds[stage] = self.seconds.get(stage, 0) + time.perf_counter() - start_time

    def measure_median(self, stage: str, call: Callable[[], Any], time_budget: float = 0.3) -> Any:
        """Repeat `call` until `time_budget` seconds have passed, record its median time, and return its result."""
        durations, deadline = [], time.perf_counter() + time_budget
        while True:
            start_time = time.perf_counter()
            result = call()
            durations.append(time.perf_counter() - start_time)
            if time.perf_counter() >= deadline:
                self.seconds[stage] = statistics.median(durations)
                return result


@dataclass(frozen=True)
class Search:
    """A search for a competitor's hyperparameters."""

    grids: Mapping[str, Sequence[Any]]
    split: Callable[[Data], Data]
    """Cuts validation rows from the training rows, and returns them as `test`. Its argument has no test rows."""
    objective: Callable[[Data, Any], float]
    """Scores the competitor's output on the validation rows. Higher is better."""
    is_exhaustive: bool = False
    """Whether to try every combination. Otherwise a coordinate search starts at the midpoint of each grid."""


@dataclass(frozen=True)
class Competitor:
    """One row of a result table. Its functions run in a subprocess, so they must be picklable."""

    name: str
    run: Callable[..., Any]
    """A function of the data, a `Clock` and the hyperparameters that `search` chose."""
    required_module: str = "cuvee"
    """The competitor is skipped if this module is not installed."""
    warm_up_rows: int = 25_000
    """The number of training rows of the untimed run that loads cuvee's kernels."""
    convert: Callable[[Data], Any] | None = None
    """Converts the data to the input of `run`. It is untimed, and is called once for all trials of `search`."""
    search: Search | None = None
    note: str = ""
    """How the competitor's information differs from that of the others."""


@dataclass(frozen=True)
class GeneratedData:
    """The arguments of a generator in `benchmarks.datasets.GENERATORS`."""

    kind: str
    row_count: int
    user_count: int
    item_count: int

    def __str__(self) -> str:
        return f"generated-{self.kind}-{self.row_count}-{self.user_count}x{self.item_count}"


def score_ratings(data: Data, predictions: Any) -> dict[str, float]:
    """Return the RMSE of `predictions`, clipped to the range of the training ratings."""
    ratings = data.train["rating"]
    errors = np.clip(np.asarray(predictions, float), ratings.min(), ratings.max()) - data.test["rating"].to_numpy()
    return {"RMSE": float(np.sqrt(np.mean(errors**2)))}


@dataclass(frozen=True)
class Benchmark:
    """One result table: competitors that run on the same data and are scored by the same function."""

    data: str | GeneratedData
    """The name of a subdirectory of the data directory, or the arguments of a generator."""
    competitors: Sequence[Competitor]
    score: Callable[[Data, Any], dict[str, Any]] = score_ratings
    """Converts a competitor's output to columns of the table."""
    prepare: Callable[[Data], Data] | None = None
    """Selects or re-splits the data for every competitor and for `score`."""
    variant: str = ""
    """Distinguishes benchmarks on the same data."""
    description: str = ""

    @property
    def name(self) -> str:
        return f"{self.data}-{self.variant}" if self.variant else str(self.data)


@dataclass(frozen=True)
class DataLoader:
    """The arguments from which every process of a benchmark loads the same data."""

    directory: Path
    prepare: Callable[[Data], Data] | None = None
    max_test_users: int | None = None

    def load(self) -> Data:
        data = Data.read(self.directory)
        if self.prepare:
            data = self.prepare(data)
        if self.max_test_users and "user" in data.test.columns:
            data = data.sample_test_users(self.max_test_users)
        return data
