"""The accuracy that candidate retrieval, fold-in and updates retain: NDCG@10 for events, and RMSE for ratings."""

from typing import Any

import polars as pl

from benchmarks.competitors.lists import fit_cuvee
from benchmarks.definitions import Benchmark, Clock, Competitor, Data, score_ratings
from benchmarks.metrics import get_reported_metrics, score_users

_K = 10
_IS_NEW_USER = pl.col("user") % 10 == 1
_IS_NEW_ROW = pl.int_range(pl.len()) % 100 == 0


def _select_pairs(data: Data) -> Data:
    """Return events without times, since the test rows are a random sample and not the future."""
    return data._replace(train=data.train.select("user", "item"), test=data.test.select("user", "item"))


def _compute_accuracy(model: Any, data: Data, **options: Any) -> float:
    if "rating" in data.test.columns:
        predictions = model.predict(data.test.select("user", "item"), quiet=True, **options)
        return score_ratings(data, predictions["prediction"])["RMSE"]
    return score_users(data.test, model.recommend(k=_K, quiet=True, **options), _K)["NDCG"].mean()


def _compute_retrieval_recalls(model: Any, data: Data) -> dict[str, float]:
    """Return the fraction of the exact top 10, from scoring every item, that lists hold without and with rules.

    The rules deny each user's best five items, filter by year, and allow two items of a year.
    """
    users, position = data.train["user"].unique().sort().gather_every(20), pl.int_range(pl.len())
    ranked = model.recommend(users, k=data.train["item"].n_unique(), item_columns=["year"], quiet=True)
    rules = {"deny": ranked.filter(pl.col("rank") <= 5).select("user", "item"), "max_per": {"year": 2}}

    def compute_recall(eligible: pl.DataFrame, **options: Any) -> float:
        exact = eligible.filter(position.over("user") < _K)
        return len(exact.join(model.recommend(users, _K, quiet=True, **options), on=("user", "item"))) / len(exact)

    recalls = {"retrieval recall": compute_recall(ranked)}
    for name, years in {"with rules": range(1980, 2001), "with 1% of the items": range(1969, 1971)}.items():
        eligible = ranked.filter(pl.col("rank") > 5, pl.col("year").is_in(years))
        capped = eligible.filter(position.over("user", "year") < 2)
        recalls[name] = compute_recall(capped, item_filter={"year": list(years)}, **rules)
    return recalls


def _measure_serving(data: Data, clock: Clock) -> dict[str, float]:
    with clock("fit"):
        model = fit_cuvee(data)
    new_users = data._replace(test=data.test.filter(_IS_NEW_USER))
    model_without_users = fit_cuvee(data._replace(train=data.train.filter(~_IS_NEW_USER)))
    model_without_rows = fit_cuvee(data._replace(train=data.train.filter(~_IS_NEW_ROW)))
    with clock("update"):
        updated_model = model_without_rows.update(data.train.filter(_IS_NEW_ROW), quiet=True)
    return {
        **_compute_retrieval_recalls(model, data),
        "10% of users, fitted": _compute_accuracy(model, new_users),
        "folded in": _compute_accuracy(model_without_users, new_users, history=data.train.filter(_IS_NEW_USER)),
        "all users, fitted": _compute_accuracy(model, data),
        "updated with 1%": _compute_accuracy(updated_model, data),
    }


_COMPETITORS = [Competitor("cuvee", _measure_serving)]
BENCHMARKS = [
    Benchmark("ml-1m", _COMPETITORS, get_reported_metrics, _select_pairs, "events", "The metric is NDCG@10."),
    Benchmark("ml-1m", _COMPETITORS, get_reported_metrics, None, "ratings", "The metric is RMSE."),
]
