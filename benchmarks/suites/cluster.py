"""Fits that are partitioned over single-threaded Dask workers on loopback, beside one process with two threads."""

import tempfile
from functools import partial
from pathlib import Path
from typing import Any

import polars as pl

import cuvee
from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData, score_ratings
from benchmarks.worker import get_peak_memory

_ROWS_PER_FILE, _WORKER_WARM_UP_ROWS = 1_000_000, 20_000
_CLUSTER_OPTIONS = {
    "threads_per_worker": 1,
    "host": "127.0.0.1",
    "dashboard_address": None,
    "scheduler_kwargs": {"dashboard": False, "dashboard_address": "127.0.0.1:0"},
}

type Output = tuple[pl.Series, dict[str, Any]]


def _run_cuvee(data: Data, clock: Clock, worker_count: int = 0, **options: Any) -> Output:
    """Time the fit from a directory of Parquet files, which includes sending each row to its partition."""
    options |= {"users": data.users, "items": data.items, "quiet": True}
    queries = data.test.select("user", "item")
    with tempfile.TemporaryDirectory() as directory:
        for index, rows in enumerate(data.train.sample(fraction=1, shuffle=True, seed=0).iter_slices(_ROWS_PER_FILE)):
            rows.write_parquet(Path(directory, f"part-{index}.parquet"))
        if not worker_count:
            with clock("fit"):
                model = cuvee.fit(directory, threads=2, **options)
            return model.predict(queries, quiet=True)["prediction"], {}

        from distributed import Client, LocalCluster

        with LocalCluster(n_workers=worker_count, **_CLUSTER_OPTIONS) as cluster, Client(cluster) as client:
            fit_on_cluster = partial(cuvee.fit, client=client, partitions=worker_count, **options)
            fit_on_cluster(data.train.head(_WORKER_WARM_UP_ROWS))
            with clock("fit"):
                model = fit_on_cluster(directory)
            row_counts = model.count_rows()
            resources = {
                "rows per partition": " ".join(f"{count / sum(row_counts):.1%}" for count in row_counts),
                "worker peak (MiB)": max(client.run(get_peak_memory).values()) >> 20,
            }
            return model.predict(queries, quiet=True)["prediction"], resources


def _get_resources(data: Data, output: Output) -> dict[str, Any]:
    return output[1]


def _score_predictions(data: Data, output: Output) -> dict[str, Any]:
    return score_ratings(data, output[0]) | _get_resources(data, output)


def _remove_features(data: Data) -> Data:
    return Data(data.train, data.test)


def _define_competitor(name: str, worker_count: int = 0, **options: Any) -> Competitor:
    run = partial(_run_cuvee, worker_count=worker_count, **options)
    return Competitor(name, run, warm_up_rows=0) if worker_count else Competitor(name, run)


def _build_factorization(sweeps: int) -> Any:
    return cuvee.Factorization(rank=31, solver=cuvee.Gibbs(sweeps=sweeps, history=False))


_SINGLE_PREDICTOR = [
    _define_competitor(name, worker_count, predictors=[_build_factorization(sweeps=20)])
    for name, worker_count in (("one process", 0), ("two workers", 2), ("four workers", 4))
]
_FIXED_BLEND = {"predictors": [_build_factorization(sweeps=80), cuvee.Baseline(), cuvee.Sittings()], "chunks": 2}
_BLENDS = [
    _define_competitor("one process, default"),
    _define_competitor("two workers, default", 2),
    _define_competitor("one process, same predictors", **_FIXED_BLEND),
    _define_competitor("two workers, same predictors", 2, **_FIXED_BLEND),
]
BENCHMARKS = [
    Benchmark(
        GeneratedData("ratings", 11_111_111, 70_000, 10_000), _SINGLE_PREDICTOR, _get_resources, _remove_features
    ),
    Benchmark("ml-100k", _BLENDS, _score_predictions, description="The queries have no times."),
]
