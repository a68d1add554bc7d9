"""Top-k lists from cuvee and from the baselines. Each `run_*` function returns a table of user, item and rank."""

from functools import lru_cache
from typing import Any

import numpy as np
import polars as pl
from scipy import linalg
from threadpoolctl import threadpool_limits

from benchmarks.competitors.event_log import EventLog
from benchmarks.definitions import Clock, Data

MAX_EASE_ITEMS = 10_000
"""EASE inverts a dense matrix with a row and a column for each item."""
_USER_BATCH_SIZE = 1000
_TIE_BREAKER_WEIGHT = 1e-9


def fit_cuvee(data: Data, **options: Any) -> Any:
    from cuvee import fit

    weight = "plays" if "plays" in data.train.columns else None
    return fit(data.train, weight=weight, users=data.users, items=data.items, quiet=True, **options)


def run_cuvee(
    data: Data, clock: Clock, k: int = 10, include_seen: bool = False, is_next_event: bool = False, **options: Any
) -> pl.DataFrame:
    """Fit with `options`, and recommend for the test users."""
    users, query_options = data.test["user"].unique().sort(), {}
    if data.history is not None:
        query_options["history"] = data.history.join(data.test, on="user", how="semi", maintain_order="left")
    elif is_next_event:
        query_options["query_time"] = "last_event"
    with clock("fit"):
        model = fit_cuvee(data, **options)
    with clock("lists"):
        lists = model.recommend(users, k, include_seen=include_seen, quiet=True, **query_options)
    return lists.select("user", "item", "rank")


def run_popularity(log: EventLog, clock: Clock, window: float | None = None, unliked_weight: float = 1) -> pl.DataFrame:
    """Rank items by their number of users among the events that are younger than `window`."""
    with clock("fit"):
        rows = log.training_rows
        pairs = rows.filter(pl.col("age") < (window or np.inf)).unique(["user", "item"])
        weights = np.where(pairs["is_liked"], 1, unliked_weight)
        popularity = np.bincount(pairs["item"], weights, len(log.item_ids))
        popularity += _TIE_BREAKER_WEIGHT * np.bincount(rows["item"], minlength=len(log.item_ids))
    with clock("lists"):
        return log.build_lists(None, popularity)


def run_buy_again(log: EventLog, clock: Clock, **weighting: Any) -> pl.DataFrame:
    """Rank each user's own items by their weight, and then the other items by their total weight."""
    with clock("fit"):
        weights = log.compute_weights(**weighting)
    with clock("lists"):
        entries = weights[log.query_users].tocoo()
        candidates = pl.DataFrame({"user": log.query_users[entries.row], "item": entries.col, "score": entries.data})
        return log.build_lists(candidates, log.sum_item_weights(weights))


@lru_cache(maxsize=1)
def fit_ease(log: EventLog, regularization: float) -> tuple[np.ndarray, np.ndarray]:
    """Return the codes of the most frequent items, and the item-item weights of EASE (Steck 2019) among them."""
    matrix = log.compute_weights()
    items = np.argsort(-log.sum_item_weights(matrix), kind="stable")[:MAX_EASE_ITEMS]
    matrix = matrix[: log.training_user_count][:, items]
    gram = (matrix.T @ matrix).toarray(order="F")
    gram[np.diag_indices_from(gram)] += regularization
    precision = linalg.inv(gram, overwrite_a=True, check_finite=False, assume_a="pos")
    item_weights = np.divide(precision, -precision.diagonal(), order="C")
    np.fill_diagonal(item_weights, 0)
    return items, item_weights


def run_ease(log: EventLog, clock: Clock, regularization: float, **weighting: Any) -> pl.DataFrame:
    """Fit EASE on the binary matrix, and apply it to user profiles with `weighting`."""
    with clock("fit"):
        items, item_weights = fit_ease(log, regularization)
    weights, count, batches = log.compute_weights(**weighting), min(log.k, len(items)), []
    with clock("lists"):
        for start in range(0, len(log.query_users), _USER_BATCH_SIZE):
            users = log.query_users[start : start + _USER_BATCH_SIZE]
            profiles = weights[users][:, items]
            has_events = profiles.getnnz(axis=1) > 0
            users, profiles = users[has_events], profiles[has_events]
            scores = profiles @ item_weights
            if not log.include_seen:
                scores[profiles.nonzero()] = -np.inf
            top = np.argpartition(scores, -count, axis=1)[:, -count:]
            batches.append(_build_candidates(users, items[top], np.take_along_axis(scores, top, axis=1)))
    return log.build_lists(pl.concat(batches), log.sum_item_weights(weights))


def run_implicit(
    log: EventLog, clock: Clock, factors: int, regularization: float, alpha: float, **weighting: Any
) -> pl.DataFrame:
    """Run implicit's ALS with the confidences `alpha * weight`. Users of a history table are folded in."""
    from implicit.cpu.als import AlternatingLeastSquares

    weights = log.compute_weights(**weighting)
    users = log.query_users[weights.getnnz(axis=1)[log.query_users] > 0]
    training_weights, query_weights = weights[: log.training_user_count], weights[users]
    with threadpool_limits(1, "blas"), clock("fit"):  # implicit's documentation asks for one BLAS thread
        model = AlternatingLeastSquares(factors, regularization, alpha, random_state=0)
        model.fit(training_weights, show_progress=False)
    with clock("lists"):
        items, scores = model.recommend(
            users,
            query_weights,
            N=min(log.k, len(log.item_ids)),
            filter_already_liked_items=not log.include_seen,
            recalculate_user=bool(users.max() >= log.training_user_count),
        )
    return log.build_lists(_build_candidates(users, items, scores), log.sum_item_weights(weights))


def _build_candidates(users: np.ndarray, items: np.ndarray, scores: np.ndarray) -> pl.DataFrame:
    return pl.DataFrame({"user": users.repeat(items.shape[1]), "item": items.ravel(), "score": scores.ravel()})
