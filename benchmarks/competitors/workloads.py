"""Sequences of calls for each kind of model, derived from one table of ratings. The first call fits the model."""

from collections.abc import Callable
from typing import Any, NamedTuple

import numpy as np
import polars as pl

import cuvee
from benchmarks.competitors.ratings import select_ratings
from benchmarks.definitions import Data
from benchmarks.splits import binarize_ratings

PAIR_BATCH_SIZE, LIST_BATCH_SIZE = 10_000, 1000
_HISTORY_LENGTH, _MIN_SERIES_LENGTH = 20, 8


class Call(NamedTuple):
    method: str
    arguments: list[Any]
    options: dict[str, Any]
    label: str


type Workload = Callable[[Data], list[Call]]


def _build_call(method: str, *arguments: Any, label: str = "", **options: Any) -> Call:
    return Call(method, list(arguments), options, label or method)


def sample_pairs(data: Data) -> pl.DataFrame:
    return data.train.select("user", "item").sample(min(PAIR_BATCH_SIZE, len(data.train)), seed=0, shuffle=True)


def select_ids(data: Data, column: str) -> pl.Series:
    return data.train[column].unique().sort().tail(LIST_BATCH_SIZE)


def build_documents(data: Data) -> tuple[pl.DataFrame, pl.DataFrame]:
    """Return training and query documents. An item is a document, its users are words, and its genres are labels."""
    words = data.train.group_by("item", maintain_order=True).agg(words=pl.col("user").cast(pl.String))
    documents = words.join(data.items.select("item", "genres"), "item", maintain_order="left").drop("item")
    return documents, documents.tail(LIST_BATCH_SIZE)


def build_rating_calls(data: Data) -> list[Call]:
    pairs, users, items = sample_pairs(data), select_ids(data, "user"), select_ids(data, "item")
    history = data.train.drop("user").unique("item", maintain_order=True).head(_HISTORY_LENGTH)
    return [
        _build_call("fit", data.train, items=data.items),
        _build_call("predict", pairs),
        _build_call("predict", pairs.head(1), label="one pair"),
        _build_call("explain", pairs.head(LIST_BATCH_SIZE)),
        _build_call("recommend", users=users.to_frame()),
        _build_call("recommend", users.head(1), label="one list"),
        _build_call("recommend", history=history, label="new user"),
        _build_call("recommend_users", items.head(1), label="one audience"),
        _build_call("similar", items),
        _build_call("vectors"),
        _build_call("importance"),
        _build_call("evaluate", data.test),
        _build_call("report", data.test),
        _build_call("update", data.test),
    ]


def build_click_calls(data: Data) -> list[Call]:
    return build_rating_calls(binarize_ratings(data))


def build_event_calls(data: Data) -> list[Call]:
    return build_rating_calls(data._replace(train=data.train.drop("rating"), test=data.test.drop("rating")))


def build_combiner_calls(data: Data) -> list[Call]:
    from cuvee.blending.combiners import list_combiner_names

    replacements = [_build_call("with_combiner", name, label=name) for name in list_combiner_names()]
    return [_build_call("fit", data.train), *replacements, _build_call("compare", test=data.test)]


def build_task_calls(data: Data) -> list[Call]:
    """Each user is a task, and the item's columns are the features."""
    train, test = (rows.join(data.items, "item", "left").drop("item", "time") for rows in (data.train, data.test))
    return [
        _build_call("fit_tasks", train, task="user", target="rating"),
        _build_call("predict", train.head(PAIR_BATCH_SIZE).drop("rating")),
        _build_call("evaluate", test),
        _build_call("kernel"),
    ]


def build_label_calls(data: Data) -> list[Call]:
    train, test = build_documents(data)
    return [
        _build_call("fit_labels", train, labels="genres"),
        *(_build_call(method, test.drop("genres")) for method in ("top_labels", "predict", "predict_label_sets")),
        _build_call("evaluate", test),
    ]


def build_ranking_calls(data: Data) -> list[Call]:
    return [
        _build_call(
            "fit_ranking", data.train.drop("time"), query="user", item="item", target="rating", items=data.items
        ),
        _build_call("predict", sample_pairs(data)),
        _build_call("evaluate", data.test.drop("time")),
    ]


def build_series_calls(data: Data) -> list[Call]:
    """The ratings are distributed round-robin to one series for each user."""
    names = data.train["user"].unique().sort().head(len(data.train) // _MIN_SERIES_LENGTH)
    steps, series_indices = np.divmod(np.arange(len(data.train)), len(names))
    values = data.train["rating"].cast(pl.Float64)
    table = pl.DataFrame({"series": names.gather(series_indices), "time": steps, "target": values})
    is_last_step = pl.col("time") == pl.max("time")
    return [
        _build_call("fit_series", table.filter(~is_last_step)),
        _build_call("forecast", horizon=5),
        _build_call("fill", table.with_columns(target=pl.when(pl.int_range(pl.len()) % 19 > 0).then("target"))),
        _build_call("evaluate", table.filter(is_last_step)),
    ]


def _build_predictor_calls(data: Data, predictor: Any) -> list[Call]:
    fit = _build_call("fit", select_ratings(data).train, predictors=[predictor])
    return [fit, _build_call("predict", sample_pairs(data))]


def build_sgd_calls(data: Data) -> list[Call]:
    return _build_predictor_calls(data, cuvee.Factorization(rank=32, solver=cuvee.SGD(epochs=20)))


def build_logistic_calls(data: Data) -> list[Call]:
    return build_sgd_calls(binarize_ratings(data))


def build_neighbor_calls(data: Data) -> list[Call]:
    return _build_predictor_calls(data, cuvee.Neighbours("item"))


def build_als_calls(data: Data) -> list[Call]:
    predictor = cuvee.Factorization(rank=64, solver=cuvee.ALS(confidence=4, penalty=30, iterations=10))
    return [
        _build_call("fit", data.train.select("user", "item"), predictors=[predictor]),
        _build_call("recommend", select_ids(data, "user")),
        _build_call("similar", select_ids(data, "item")),
    ]


def build_quick_label_calls(data: Data) -> list[Call]:
    train, test = build_documents(data)
    fit = _build_call("fit_labels", train, labels="genres", effort="quick")
    return [fit, _build_call("top_labels", test.drop("genres"))]
