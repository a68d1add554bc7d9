"""cuvee's defaults on every data set of ratings: errors, intervals, and the gain from the local blend."""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import polars as pl

from benchmarks.competitors.lists import fit_cuvee
from benchmarks.definitions import Benchmark, Clock, Competitor, Data
from benchmarks.metrics import get_reported_metrics
from benchmarks.splits import binarize_ratings
from benchmarks.suites.latency import measure_file_size

_CONTEXT_COLUMNS = ("when", "where", "companion")
_SEED_COUNT = 3


def _evaluate_defaults(data: Data, clock: Clock, seed: int = 0) -> dict[str, Any]:
    """Return the metrics for queries without times, and the error for queries with times if the data has them."""
    model = fit_cuvee(data, context=[name for name in _CONTEXT_COLUMNS if name in data.train.columns], seed=seed)
    test = data.test.drop("time", strict=False)
    table = model.evaluate(test, quiet=True)
    metric = table.columns[2]
    errors = dict(table.select("predictor", metric).rows())
    predictor_errors = table.filter(pl.col("coefficient").is_not_null())[metric]
    result = {
        metric: table[metric][-1],
        "global blend": errors.get("global blend"),
        "best predictor": predictor_errors.min(),
    }
    if "time" in data.test.columns:
        result["with query times"] = model.evaluate(data.test, quiet=True)[metric][-1]
    if metric == "rmse":
        least_active = model.evaluate(test, by="user", quiet=True).filter(pl.col("users") == "least active")
        result["coverage"], result["mean width"] = table["coverage"][-1], table["width"][-1]
        result["coverage, least active"] = least_active["coverage"].first()
        result["rows, least active"] = least_active["rows"].first()
    return result | {"file (MB)": measure_file_size(model)}


def _evaluate_seeds(data: Data, clock: Clock) -> dict[str, float]:
    errors = [_evaluate_defaults(data, clock, seed)["rmse"] for seed in range(_SEED_COUNT)]
    return {"rmse": float(np.mean(errors)), f"std. over {_SEED_COUNT} seeds": float(np.std(errors, ddof=1))}


def _remove_times(data: Data) -> Data:
    return data._replace(train=data.train.drop("time"), test=data.test.drop("time"))


def _add_uninformative_features(data: Data) -> Data:
    """Add to both feature tables a shuffled copy of the last column, a constant, and a unique string."""
    columns = {"shuffled": pl.last().shuffle(seed=0), "constant": pl.lit(1), "unique": pl.format("no. {}", pl.first())}
    return data._replace(users=data.users.with_columns(**columns), items=data.items.with_columns(**columns))


def _define_variant(name: str, run: Any, convert: Callable[[Data], Data] | None = None) -> Competitor:
    return Competitor(name, run, warm_up_rows=0, convert=convert)  # nothing is timed


_DEFAULT = [_define_variant("default", _evaluate_defaults)]
_WITHOUT_TIMES = [_define_variant("fitted without times", _evaluate_defaults, _remove_times)]
_ROBUSTNESS = [
    _define_variant("rating >= 4", _evaluate_defaults, binarize_ratings),
    _define_variant("seeds", _evaluate_seeds),
    _define_variant("seeds, uninformative features", _evaluate_seeds, _add_uninformative_features),
]
_define_benchmark = partial(
    Benchmark, score=get_reported_metrics, description="Queries have no times, except in the column that says so."
)
BENCHMARKS = [
    _define_benchmark("ml-100k", _DEFAULT + _WITHOUT_TIMES + _ROBUSTNESS),
    _define_benchmark("ml-1m", _DEFAULT + _WITHOUT_TIMES),
    *(
        _define_benchmark(name, _DEFAULT)
        for name in ("ml-small", "jester", "movietweetings-future", "ml-1m-cold", "depaulmovie")
    ),
]
