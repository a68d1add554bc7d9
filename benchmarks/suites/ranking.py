"""Ranking: each user's test movies on MovieLens, and generated queries and pages that training never saw."""

from functools import partial
from typing import Any

import polars as pl

from benchmarks.definitions import Benchmark, Clock, Competitor, Data, GeneratedData
from benchmarks.metrics import omit_metrics

_MOVIES = {"query": "user", "item": "item", "target": "rating"}
_PAGES = {"query": "query", "item": "page", "target": "relevance"}


def _run_cuvee(data: Data, clock: Clock, roles: dict[str, str], loss: str) -> Any:
    """Return cuvee's test scores. Movies have only IDs, and `fit_ranking` gets no features of test pages."""
    from cuvee import fit_ranking

    training_tables, test_tables = {}, {}
    for name, table, column in (("queries", data.users, "query"), ("items", data.items, "page")) * (roles == _PAGES):
        training_tables[name], test_tables[name] = table.join(data.train, on=column, how="semi"), table
    with clock("fit"):
        model = fit_ranking(data.train.select(roles.values()), **roles, **training_tables, loss=loss, quiet=True)
    return model.predict(data.test, **test_tables)["prediction"].to_numpy()


def _score_ndcg(data: Data, scores: Any) -> dict[str, float]:
    """Return NDCG@10, with linear and exponential gains, over queries with two or more rows and a positive grade."""
    rows = data.test.select(query="user", grade=pl.col("rating").cast(float), score=pl.Series(scores))

    def compute_dcg(gains: pl.Expr, order: str) -> pl.Expr:
        best = gains.sort_by(order, descending=True, maintain_order=True).head(10)
        return (best / (pl.int_range(best.len()) + 2).log(2)).sum()

    kinds = {"NDCG@10": pl.col("grade"), "NDCG@10, exponential gain": 2 ** pl.col("grade") - 1}
    lists = rows.filter(pl.len().over("query") > 1, pl.col("grade").max().over("query") > 0).group_by("query")
    means = lists.agg(
        **{name: compute_dcg(gains, "score") / compute_dcg(gains, "grade") for name, gains in kinds.items()}
    ).mean()
    return {name: means[name].item() for name in kinds}


def _define_cuvee_competitors(roles: dict[str, str]) -> list[Competitor]:
    return [
        Competitor(f"cuvee, {loss} loss", partial(_run_cuvee, roles=roles, loss=loss))
        for loss in ("ranking", "squared")
    ]


BENCHMARKS = [
    Benchmark("ml-1m", _define_cuvee_competitors(_MOVIES), _score_ndcg),
    Benchmark(GeneratedData("searches", 200_000, 5000, 10_000), _define_cuvee_competitors(_PAGES), omit_metrics),
]
