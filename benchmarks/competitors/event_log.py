"""The encoded events from which the baselines for top-k lists are computed."""

from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import polars as pl
from scipy.sparse import csr_matrix

from benchmarks.definitions import Data
from benchmarks.splits import MIN_LIKED_RATING

type AgeUnit = Literal["days", "events"]

_MIN_DECAY = 1e-6
"""Keeps the weight of every pair positive in float32."""


@dataclass(frozen=True, eq=False)
class EventLog:
    """The training and history rows, with codes for IDs. Only the users below `training_user_count` may be fitted."""

    rows: pl.DataFrame
    """The columns user, item, count, age and is_liked."""
    user_ids: pl.Series
    item_ids: pl.Series
    training_user_count: int
    query_users: np.ndarray
    k: int
    include_seen: bool

    @classmethod
    def from_data(cls, data: Data, k: int, include_seen: bool, age_unit: AgeUnit = "days") -> Self:
        """Encode `data`. Of the test rows, only the user IDs are read.

        An event's age is the number of days until the log's last event, or of events or baskets until its user's last.
        """
        rows = data.train if data.history is None else pl.concat([data.train, data.history])
        user_ids = pl.concat([rows["user"], data.test["user"]]).unique(maintain_order=True)
        item_ids = data.train["item"].unique().sort()
        if "time" not in rows.columns:
            age = pl.lit(0.0)
        elif age_unit == "events":
            age = pl.col("time").rank("dense", descending=True).over("user") - 1
        else:
            age = (pl.max("time") - pl.col("time")) / pl.duration(days=1)
        encoded = rows.select(
            user=_encode_ids(rows["user"], user_ids),
            item=_encode_ids(rows["item"], item_ids),
            count=pl.col("plays") / pl.median("plays") if "plays" in rows.columns else pl.lit(1.0),
            age=age.cast(pl.Float64),
            is_liked=pl.col("rating") >= MIN_LIKED_RATING if "rating" in rows.columns else pl.lit(True),
        ).drop_nulls("item")
        query_users = _encode_ids(data.test["user"].unique(), user_ids).sort().to_numpy()
        return cls(encoded, user_ids, item_ids, data.train["user"].n_unique(), query_users, k, include_seen)

    @property
    def training_rows(self) -> pl.DataFrame:
        return self.rows.filter(pl.col("user") < self.training_user_count)

    def compute_weights(
        self, half_life: float | None = None, frequency_exponent: float = 0, unliked_weight: float = 1
    ) -> csr_matrix:
        """Return the users-by-items matrix of `recency * frequency ** frequency_exponent`. By default it is binary.

        Each event's weight halves every `half_life`. `recency` is a pair's highest weight, and `frequency` is the sum
        of its weighted counts divided by `recency`. So the exponent 1 gives the sum, and the exponent 0 the maximum.
        """
        decay = (0.5 ** (pl.col("age") / (half_life or np.inf))).clip(_MIN_DECAY)
        rows = self.rows.with_columns(weight=decay * pl.when("is_liked").then(1.0).otherwise(unliked_weight))
        pairs = rows.group_by("user", "item").agg(
            recency=pl.max("weight"), total=(pl.col("weight") * pl.col("count")).sum()
        )
        values = pairs["recency"] * (pairs["total"] / pairs["recency"]) ** frequency_exponent
        entries = values.cast(pl.Float32).to_numpy(), (pairs["user"].to_numpy(), pairs["item"].to_numpy())
        return csr_matrix(entries, shape=(len(self.user_ids), len(self.item_ids)))

    def sum_item_weights(self, weights: csr_matrix) -> np.ndarray:
        """Return each item's total weight among the training users."""
        return np.asarray(weights[: self.training_user_count].sum(axis=0)).ravel()

    def build_lists(self, candidates: pl.DataFrame | None, popularity: np.ndarray) -> pl.DataFrame:
        """Return the user ID, item ID and rank of `k` eligible items for each query user.

        `candidates` has the columns user, item and score, and is ignored for users without events. Lists that it does
        not fill continue with the items of highest `popularity`, which also breaks ties.
        """
        queries = pl.DataFrame({"user": self.query_users})
        seen = self.rows.select("user", "item").join(queries, on="user", how="semi").unique()
        excluded = seen.clear() if self.include_seen else seen
        item_order = np.argsort(-popularity, kind="stable").astype(np.int32)

        queries = queries.join(excluded.group_by("user").len(), on="user", how="left")
        fallback_count = (self.k + pl.col("len").fill_null(0)).clip(upper_bound=len(item_order))
        lists = queries.select("user", position=pl.int_ranges(fallback_count)).explode("position", empty_as_null=False)
        lists = lists.select("user", item=item_order[lists["position"].to_numpy()], score=pl.lit(-np.inf))
        if candidates is not None:
            candidates = candidates.cast(lists.schema).join(seen, on="user", how="semi")
            lists = pl.concat([candidates, lists.join(candidates, on=("user", "item"), how="anti")])

        lists = lists.join(excluded, on=("user", "item"), how="anti")
        lists = lists.with_columns(position=np.argsort(item_order)[lists["item"].to_numpy()])
        lists = lists.sort("user", -pl.col("score"), "position").with_columns(
            rank=pl.int_range(pl.len()).over("user") + 1
        )
        lists = lists.filter(pl.col("rank") <= self.k)
        return lists.select(
            user=self.user_ids.gather(lists["user"]), item=self.item_ids.gather(lists["item"]), rank="rank"
        )


def _encode_ids(values: pl.Series, ids: pl.Series) -> pl.Series:
    """Return the index of each value in `ids`, or null if it is absent."""
    return values.replace_strict(ids, pl.int_range(len(ids), dtype=pl.Int32, eager=True), default=None)
