"""The time of queries in Python, the size of model files, and the time from events to lists against implicit."""

import tempfile
from functools import partial
from itertools import cycle
from pathlib import Path
from typing import Any

from benchmarks.competitors.lists import fit_cuvee
from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import get_reported_metrics
from benchmarks.suites.lists import TOP_20

_PAIR_COUNT, _BATCH_USER_COUNT, _BASKET_SIZE, _DENIED_ITEM_COUNT = 10_000, 1000, 3, 100
_SECONDS_PER_QUERY_TYPE = 1.0


def _remove_ratings(data: Data) -> Data:
    return data._replace(train=data.train.drop("rating"), test=data.test.drop("rating"))


def measure_file_size(model: Any) -> float:
    """Return the size of the model's file in megabytes."""
    with tempfile.TemporaryDirectory() as directory:
        model.save(path := Path(directory, "model.cuvee"))
        return path.stat().st_size / 10**6


def _measure_model_file(data: Data, clock: Clock) -> dict[str, float]:
    return {"file (MB)": measure_file_size(fit_cuvee(data))}


def _measure_queries(data: Data, clock: Clock, **options: Any) -> dict[str, float]:
    """Return the median time of each type of query after a first, untimed call. Single lists rotate through users."""
    from cuvee import quietly

    model = fit_cuvee(data, **options)
    users = data.train["user"].unique().sort().shuffle(seed=0).head(_BATCH_USER_COUNT)
    test = data.test.sample(min(_PAIR_COUNT, len(data.test)), seed=0)
    pairs, user_ids = test.select("user", "item"), cycle(users.to_list())
    basket_rows = data.test.drop("time").filter(data.test["user"].is_in(users.implode()))
    baskets = cycle([rows.head(_BASKET_SIZE) for rows in basket_rows.partition_by("user")])
    rules = {
        "deny": data.train["item"].unique().sort().head(_DENIED_ITEM_COUNT).to_list(),
        "item_filter": {"year": {"min": 1980}},
        "max_per": {"year": 2},
    }
    queries = {
        "one list": lambda: model.recommend(next(user_ids)),
        "one list, rules": lambda: model.recommend(next(user_ids), **rules),
        "basket and rules": lambda: model.recommend(recent=next(baskets), **rules),
        f"{len(users):,} lists": lambda: model.recommend(users),
        f"{len(users):,} lists, rules": lambda: model.recommend(users, **rules),
        f"predict {len(pairs):,}": lambda: model.predict(pairs),
        f"evaluate {len(test):,}": lambda: model.evaluate(test),
    }
    query_clock = Clock()
    with quietly():
        for name, query in queries.items():
            query()
            query_clock.measure_median(name, query, _SECONDS_PER_QUERY_TYPE)
    milliseconds = {f"{name} (ms)": 1000 * seconds for name, seconds in query_clock.seconds.items()}
    return milliseconds | {"file (MB)": measure_file_size(model)}


_QUERIES = [
    Competitor("cuvee", _measure_queries, warm_up_rows=0),
    Competitor("cuvee, quick", partial(_measure_queries, effort="quick"), warm_up_rows=0),
]
_MODEL_FILE = [Competitor("cuvee", _measure_model_file, warm_up_rows=0)]
_ALL_LISTS = [
    TOP_20.define_cuvee(),
    TOP_20.define_cuvee("cuvee, quick", effort="quick"),
    TOP_20.define_fixed_implicit(factors=128, regularization=30, alpha=30),
]
_QUERY_DESCRIPTION = (
    f"Median times. The rules deny {_DENIED_ITEM_COUNT} items, filter by year, and allow two items of a year. "
    f"A basket has up to {_BASKET_SIZE} events."
)
BENCHMARKS = [
    Benchmark("ml-1m", _QUERIES, get_reported_metrics, _remove_ratings, "events", _QUERY_DESCRIPTION),
    Benchmark("ml-1m", _QUERIES, get_reported_metrics, None, "ratings", _QUERY_DESCRIPTION),
    Benchmark(GeneratedData("events", 5555, 2500, 2500), _MODEL_FILE, get_reported_metrics, variant="sparse"),
    TOP_20.define_benchmark("gowalla", _ALL_LISTS),
]
