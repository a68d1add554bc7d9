"""The scoring functions that several suites share. They do not use cuvee's own metrics."""

from typing import Any

import numpy as np
import polars as pl

from benchmarks.definitions import Data, score_ratings


def omit_metrics(data: Data, output: Any) -> dict[str, Any]:
    """Return no columns, for a benchmark of time and memory."""
    return {}


def get_reported_metrics(data: Data, metrics: dict[str, Any]) -> dict[str, Any]:
    """Return the output of a competitor that computes its own columns."""
    return metrics


def compute_negative_rmse(data: Data, predictions: Any) -> float:
    return -score_ratings(data, predictions)["RMSE"]


def compute_auc(data: Data, scores: Any) -> float:
    """Return the AUC of `scores` for the binary column `rating`."""
    from sklearn.metrics import roc_auc_score

    return float(roc_auc_score(data.test["rating"].to_numpy(), np.asarray(scores)))


def score_users(test: pl.DataFrame, lists: pl.DataFrame, k: int) -> pl.DataFrame:
    """Return the NDCG, recall, HR (hit rate) and MRR at `k` of each user of `test`.

    Every test item is relevant, even one that no list could hold, and a user without a list scores 0.
    `lists` has the columns user, item and rank, and ranks start at 1.
    """
    relevant = test.select("user", "item").unique()
    ranks = lists.filter(pl.col("rank") <= k).cast(dict(relevant.schema)).group_by("user", "item").agg(pl.min("rank"))
    rank = pl.col("rank").cast(pl.Float64)
    ideal_rank = pl.int_range(1, pl.len().clip(upper_bound=k) + 1)
    users = relevant.join(ranks, on=("user", "item"), how="left").group_by("user")
    return users.agg(
        NDCG=(1 / (rank + 1).log(2)).sum() / (1 / (ideal_rank + 1).log(2)).sum(),
        recall=rank.count() / pl.len(),
        HR=(rank.count() > 0).cast(pl.Float64),
        MRR=(1 / rank.min()).fill_null(0),
    )


def summarize_users(user_scores: pl.DataFrame, k: int, metric_names: tuple[str, ...]) -> dict[str, float]:
    """Return the mean of each metric, the standard error of the first, and the number of users."""
    means = {f"{name}@{k}": user_scores[name].mean() for name in metric_names}
    standard_error = user_scores[metric_names[0]].std(ddof=0) / len(user_scores) ** 0.5
    return means | {f"{metric_names[0]} std. error": standard_error, "users": len(user_scores)}
