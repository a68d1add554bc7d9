"""What everyone is choosing now."""

from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import Codes, Floats, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.kernels.sequences import accumulate_decayed_counts
from cuvee.predictors.item_item.transitions import require_sequences
from cuvee.predictors.sequences import CLOCK_RESOLUTION, Sequences
from cuvee.protocols import Estimates, Predictor, check_feedback
from cuvee.retrieval.top_k import order_items
from cuvee.stored import replace_keeping, require, stored

_HALF_LIVES = {"trending": 0.01, "trending, fastest": 0.0025, "trending, slow": 0.04, "trending, slowest": 0.16}
"""As fractions of all events, so that neither the unit of time nor an outlying date matters."""
_DECAYS = as_floats(
    0.5 ** np.minimum(np.arange(CLOCK_RESOLUTION + 1)[:, None] / CLOCK_RESOLUTION / [*_HALF_LIVES.values()], 60)
)


@stored("cuvee.trending")
class Trending:
    """Each item's number of recent users at four half-lives, and its age. It needs times, and has no settings.

    A query reads only the events up to its own time. Target events count fully, and others by their learned value.
    """

    supported_feedback: ClassVar = IMPLICIT_FEEDBACK

    def fit(self, data: Dataset, seed: int) -> TrendingItems:
        from scipy.sparse import coo_array

        check_feedback(self, data)
        sequences = require_sequences(self, data)
        # An event's bucket is the first that ends at or after it, so a bucket holds nothing later than its end.
        times = np.nan_to_num(data.time, nan=-np.inf)[data.group_by(USER).rows]  # type: ignore[arg-type]
        buckets = np.minimum(np.searchsorted(sequences.time_quantiles, times), CLOCK_RESOLUTION - 1)
        steps = np.cumsum(sequences.starts_step)
        events = np.unique(steps * sequences.item_count + sequences.items, return_index=True)[1]  # once in each basket
        entries = np.square(sequences.weights[events]), (sequences.items[events], buckets[events])
        local = coo_array(entries, shape=(sequences.item_count, CLOCK_RESOLUTION)).tocsr()
        counts = data.communicator.all_gather_sum("item counts by time", local)
        counts.eliminate_zeros()
        return TrendingItems(counts=Sparse.from_scipy(counts.sorted_indices()), sequences=sequences)

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


class _TrendIndex:
    """The decayed counts at every entry of the matrix of items by time buckets."""

    def __init__(self, counts: Sparse) -> None:
        self.counts = counts
        self.keys = expand_indptr(counts.indptr).astype(np.int64) * CLOCK_RESOLUTION + counts.indices
        self.decayed = np.zeros((len(counts.values) + 1, len(_HALF_LIVES)), np.float32)
        accumulate_decayed_counts(*counts.arrays, _DECAYS, self.decayed)
        self.buckets = np.append(counts.indices, 0)
        current = self.look_up(np.arange(len(counts), dtype=np.int32), np.full(len(counts), CLOCK_RESOLUTION))
        self.current, popularity = as_floats(current.T), current[:3].sum(axis=0)
        self.order = order_items(as_floats(popularity))

    def look_up(self, items: Codes, bucket_counts: np.ndarray) -> Floats:
        """Return a row for each half-life and one for the age, from the first `bucket_counts` buckets of each item."""
        entries = np.searchsorted(self.keys, items.astype(np.int64) * CLOCK_RESOLUTION + bucket_counts) - 1
        first_entries = self.counts.indptr[items]
        has_events = entries >= first_entries
        distances = np.where(has_events, bucket_counts - 1 - self.buckets[entries], 0)
        counts = self.decayed[entries] * _DECAYS[distances] * has_events[:, None]
        ages = has_events * (bucket_counts - self.buckets[first_entries]) / np.maximum(bucket_counts, 1)
        return as_floats(np.vstack([np.log(counts.T + 0.5), np.log(ages + 0.005)]))


@stored("cuvee.trending_items")
class TrendingItems:
    counts: Sparse
    """Items by time buckets."""
    sequences: Sequences
    baseline_names: ClassVar = tuple(_HALF_LIVES)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.sequences.sizes

    def estimate(self, queries: Queries) -> Estimates:
        clock, items = self.sequences.get_query_clock(queries), queries.codes[ITEM]
        if clock.min(initial=1) >= 1:
            *trends, ages = self._index.current.take(items, axis=0).T
        else:
            *trends, ages = self._index.look_up(
                items, np.rint(np.minimum(clock, 1) * CLOCK_RESOLUTION).astype(np.int64)
            )
        absences = np.log(np.maximum(clock - self.sequences.last_clock[queries.codes[USER]], 0) + np.float32(0.002))
        return Estimates(dict(zip(_HALF_LIVES, trends, strict=True)) | {"item age": ages}, {"user idle time": absences})

    def get_item_order(self) -> Codes:
        return self._index.order

    def fold_in_users(self, history: Dataset) -> Self:
        return replace_keeping(self, "_index", sequences=Sequences.from_dataset(history, self.sequences))

    @cached_property
    def _index(self) -> _TrendIndex:
        return _TrendIndex(self.counts)

    def check(self) -> None:
        shape = len(self.counts), self.counts.column_count
        require(shape == (self.sequences.item_count, CLOCK_RESOLUTION), "TrendingItems.counts and the items")
