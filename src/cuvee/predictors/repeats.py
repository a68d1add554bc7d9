"""How likely a user is to return to an item."""

from dataclasses import replace
from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_codes, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.data.sparse import Sparse
from cuvee.kernels import sequences as kernels
from cuvee.predictors.sequences import Profile, Sequences
from cuvee.protocols import Eligibility, Estimates, Predictor, check_feedback
from cuvee.retrieval.top_k import find_top_products
from cuvee.stored import replace_keeping, require, stored

_PRIOR_COUNT = 5
_MAX_EVENT_TYPES = 8
_RETRIEVAL_PROFILE = Profile(decay=0.998, max_length=2000)
_RETRIEVAL_POPULARITY_POWER = 0.15
_STEP_FEATURES = {
    "repeat count": kernels.COUNT,
    "repeat count, recent": kernels.LONG_STEP_COUNT,
    "repeat count, last baskets": kernels.SHORT_STEP_COUNT,
    "repeat fraction": kernels.FRACTION,
    "repeat recency": kernels.RECENCY,
    "is repeat": kernels.IS_REPEAT,
}
_CLOCK_FEATURES = {
    "repeat count, fast": kernels.SHORT_CLOCK_COUNT,
    "repeat count, slow": kernels.LONG_CLOCK_COUNT,
    "repeat age": kernels.AGE,
    "repurchase due": kernels.DUE,
}


@stored("cuvee.repeats")
class Repeats:
    """The user's frequency, recency and repurchase interval for an item, and the item's repeat rate.

    With event types it also gives the user's recent events of each type on the item, such as a view or a cart.
    """

    supported_feedback: ClassVar = IMPLICIT_FEEDBACK

    def fit(self, data: Dataset, seed: int) -> RepeatHistory:
        check_feedback(self, data)
        sequences = Sequences.from_dataset(data)
        is_target, size = sequences.target_weights > 0, sequences.item_count
        steps, users = np.cumsum(sequences.starts_step, dtype=np.int32)[is_target], sequences.list_users()[is_target]
        local_counts = [
            np.bincount(Sparse.from_pairs(rows, sequences.items[is_target], (row_count, size)).indices, minlength=size)
            for rows, row_count in ((steps, len(is_target) + 1), (users, sequences.sizes[USER]))
        ]
        basket_counts, user_counts = data.communicator.all_reduce_sum("repeat counts", np.array(local_counts))
        mean_rate = 1 - user_counts.sum() / max(basket_counts.sum(), 1)
        rates = (basket_counts - user_counts + _PRIOR_COUNT * mean_rate) / (basket_counts + _PRIOR_COUNT)
        popularity = as_floats((basket_counts + 1) ** _RETRIEVAL_POPULARITY_POWER)
        return RepeatHistory(
            sequences=sequences, log_repeat_rates=as_floats(np.log(rates + 0.01)), popularity=popularity
        )

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


@stored("cuvee.repeat_history")
class RepeatHistory:
    sequences: Sequences
    log_repeat_rates: Floats
    popularity: Floats
    """Orders a user's equally frequent items in retrieval."""
    baseline_names: ClassVar = ("repeat count", "repeat count, recent")
    candidate_fraction: ClassVar = 1.2

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.sequences.sizes

    def estimate(self, queries: Queries) -> Estimates:
        sequences, runs = self.sequences, queries.user_runs
        users, items = queries.codes[USER], queries.codes[ITEM]
        sorted_queries = users[runs.order], sequences.get_query_clock(queries)[runs.order], items[runs.order]
        slots = np.empty(sequences.item_count, np.int32)
        slots.fill(-1)

        def compute_features(weights: Floats) -> Floats:
            out = np.zeros((len(queries), kernels.REPEAT_FEATURE_COUNT), np.float32)
            events = sequences.indptr, sequences.items, weights
            kernels.compute_repeat_features(events, sequences.starts_step, sequences.clock, *sorted_queries, slots, out)
            return runs.unsort(out.T)

        features = compute_features(sequences.target_weights)
        values = {name: features[row] for name, row in _STEP_FEATURES.items()}
        values["item repeat rate"] = self.log_repeat_rates.take(items)
        if sequences.has_clock:
            values |= {name: features[row] for name, row in _CLOCK_FEATURES.items()}
        for event_type in self._list_other_types():
            features = compute_features(sequences.get_type_weights(event_type))
            values[f"event type {event_type} count"] = features[kernels.LONG_CLOCK_COUNT]
            values[f"event type {event_type} recency"] = features[kernels.SHORT_STEP_COUNT]
        step_counts, repeat_fractions = self._user_statistics.take(users, axis=1)
        return Estimates(values, {"user basket count": np.log1p(step_counts), "user repeat fraction": repeat_fractions})

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        """Return only the user's own items, so that a query without repeats gets no candidates from here."""
        users = queries.codes[USER]
        profiles = self.sequences.build_profiles((_RETRIEVAL_PROFILE,), users)
        lists = find_top_products(profiles, users, self._diagonal, count, eligible)
        return as_codes(lists.items * (lists.scores > 0))

    def fold_in_users(self, history: Dataset) -> Self:
        return replace_keeping(self, "_diagonal", sequences=Sequences.from_dataset(history, self.sequences))

    def _list_other_types(self) -> list[int]:
        is_target = self.sequences.is_target_event
        return [] if is_target is None else np.flatnonzero(~is_target)[:_MAX_EVENT_TYPES].tolist()

    @cached_property
    def _diagonal(self) -> Sparse:
        return replace(Sparse.identity(len(self.popularity)), values=self.popularity)

    @cached_property
    def _user_statistics(self) -> Floats:
        """Two rows: each user's number of steps, and the fraction of the user's events that repeat an item."""
        sequences, users = self.sequences, self.sequences.list_users()
        step_counts, distinct_counts = (
            np.bincount(users, flags, sequences.sizes[USER])
            for flags in (sequences.starts_step, sequences.pair_weights > 0)
        )
        lengths = np.diff(sequences.indptr)
        return as_floats([step_counts, (lengths - distinct_counts) / (lengths + 1)])

    def check(self) -> None:
        shape = (self.sequences.item_count,)
        require(self.log_repeat_rates.shape == self.popularity.shape == shape, "RepeatHistory's arrays and the items")
