"""The definition of a benchmark of top-k lists, in which all competitors get the same columns and the same scoring."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import polars as pl

from benchmarks.competitors import lists
from benchmarks.competitors.event_log import AgeUnit, EventLog
from benchmarks.definitions import Benchmark, Competitor, Data, GeneratedData, Search
from benchmarks.metrics import score_users, summarize_users

_MAX_VALIDATION_USERS = 10_000
_AGE_GRIDS = {"days": (1, 2, 4, 7, 14, 28, 56, 112, 224, None), "events": (0.25, 0.5, 1, 2, 4, 8, 16, 32, 64, None)}
_EASE_GRIDS = {"regularization": (3, 10, 30, 100, 300, 1000, 3000, 10_000, 30_000)}
_ALS_GRIDS = {
    "regularization": (0.1, 1, 3, 10, 30, 100, 300, 1000),
    "alpha": (1, 2, 4, 8, 16, 32, 64, 128, 256),
    "factors": (16, 32, 64, 128, 256),
}


@dataclass(frozen=True)
class ListProtocol:
    split: Callable[[Data], Data]
    """Cuts validation rows from the training rows in the way that the test rows were cut."""
    description: str
    columns: tuple[str, ...] = ("user", "item", "time")
    k: int = 10
    metric_names: tuple[str, ...] = ("NDCG",)
    """The baselines are tuned for the first metric."""
    include_seen: bool = False
    is_next_event: bool = False
    age_unit: AgeUnit = "days"
    """The unit of the baselines' windows and half-lives."""
    has_repeats: bool = False
    """Whether a pair can have several events or a count."""

    def select_columns(self, data: Data) -> Data:
        return data.select_columns(*self.columns)

    def split_validation(self, data: Data) -> Data:
        return self.split(data).sample_test_users(_MAX_VALIDATION_USERS)

    def encode(self, data: Data) -> EventLog:
        return EventLog.from_data(data, self.k, self.include_seen, self.age_unit)

    def score(self, data: Data, recommendations: pl.DataFrame) -> dict[str, float]:
        return summarize_users(score_users(data.test, recommendations, self.k), self.k, self.metric_names)

    def compute_objective(self, data: Data, recommendations: pl.DataFrame) -> float:
        return score_users(data.test, recommendations, self.k)[self.metric_names[0]].mean()

    def define_cuvee(self, name: str = "cuvee", **options: Any) -> Competitor:
        query = {"k": self.k, "include_seen": self.include_seen, "is_next_event": self.is_next_event}
        return Competitor(name, partial(lists.run_cuvee, **query, **options))

    def define_baselines(self, is_catalog_large: bool = False) -> list[Competitor]:
        """Return the baselines, with a search over every way in which they can use `columns`."""
        has_time = "time" in self.columns
        age_grid = _AGE_GRIDS[self.age_unit]
        rating_grids = {"unliked_weight": (0.01, 0.25, 0.5, 1)} if "rating" in self.columns else {}
        weight_grids = ({"half_life": age_grid} if has_time else {}) | rating_grids
        if self.has_repeats:
            weight_grids["frequency_exponent"] = (0, 0.25, 0.5, 1)

        def define_competitor(
            name: str, run: Any, grids: dict[str, Any], module: str = "scipy", note: str = ""
        ) -> Competitor:
            is_cheap = run in (lists.run_popularity, lists.run_buy_again)
            search = Search(grids, self.split_validation, self.compute_objective, is_cheap) if grids else None
            return Competitor(name, run, module, convert=self.encode, search=search, note=note)

        baselines = [define_competitor("popularity", lists.run_popularity, rating_grids)]
        if has_time:
            baselines.append(
                define_competitor("recent popularity", lists.run_popularity, {"window": age_grid} | rating_grids)
            )
        if self.include_seen:
            baselines.append(define_competitor("buy again", lists.run_buy_again, weight_grids))
        ease_note = f"only the {lists.MAX_EASE_ITEMS:,} most frequent items" if is_catalog_large else ""
        baselines.append(define_competitor("EASE", lists.run_ease, _EASE_GRIDS | weight_grids, note=ease_note))
        baselines.append(define_competitor("implicit ALS", lists.run_implicit, _ALS_GRIDS | weight_grids, "implicit"))
        return baselines

    def define_fixed_implicit(self, factors: int, regularization: float, alpha: float) -> Competitor:
        """Return implicit's ALS on the binary matrix without a search, for a comparison of times."""
        run = partial(lists.run_implicit, factors=factors, regularization=regularization, alpha=alpha)
        note = f"not tuned: rank {factors}, regularization {regularization}, alpha {alpha}"
        return Competitor("implicit ALS, fixed", run, "implicit", convert=self.encode, note=note)

    def define_benchmark(
        self, data: str | GeneratedData, competitors: list[Competitor], variant: str = ""
    ) -> Benchmark:
        repeats = "Lists may repeat a user's items." if self.include_seen else "Lists exclude a user's items."
        description = f"{self.description} {repeats} Columns: {', '.join(self.columns)}."
        return Benchmark(data, competitors, self.score, self.select_columns, variant, description)
