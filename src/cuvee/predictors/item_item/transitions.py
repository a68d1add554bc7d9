"""Tables from the items that occur near each other in users' sequences."""

from typing import ClassVar

import numpy as np

from cuvee.arrays import Doubles, as_doubles, as_floats
from cuvee.data.dataset import ITEM, Dataset
from cuvee.data.sparse import Sparse, group_rows
from cuvee.errors import SettingError
from cuvee.kernels.cooccurrence import RowBuffers, count_in_windows
from cuvee.kernels.sparse_matmul import CsrArrays
from cuvee.options import format_option
from cuvee.predictors.item_item.base import ALL_EVENTS, DECAYED_EVENTS, LAST_EVENT, RECENT_EVENTS, ItemItemMethod
from cuvee.predictors.item_item.products import (
    build_truncated_rows,
    scale_entries,
    solve_neighborhood_ridges,
    sum_over_partitions,
)
from cuvee.predictors.sequences import Profile, Sequences
from cuvee.protocols import Predictor
from cuvee.stored import stored

_ROW_LENGTH = 100
_PRIOR_COUNT = 3
"""Added to each item's count, so that one co-occurrence of two rare items does not look like a rule."""
_MAX_EVENT_TYPE_PROFILES = 8
_RIDGE_DECAY, _RIDGE_WINDOW, _RIDGE_NEIGHBOR_COUNT = 0.75, 16, 64


def require_sequences(predictor: object, data: Dataset) -> Sequences:
    """Return the sequences of `data`, or raise SettingError if it has no times."""
    if data.time is None:
        raise SettingError(f"{type(predictor).__name__} needs a time column. Name it with {format_option('time')}.")
    return Sequences.from_dataset(data)


def count_neighbors(
    data: Dataset, before: Doubles, after: Doubles, scales: np.ndarray, k: int, user_power: float = 0
) -> Sparse:
    """Return each item's `k` largest counts, after scaling by `scales`, of the items within a window around it.

    `before` and `after` weight the events 1, 2, … positions away. A user's counts are divided by length^`user_power`.
    """
    sequences, scales = Sequences.from_dataset(data), as_floats(scales)
    occurrence_indptr, occurrences = group_rows(sequences.items, sequences.item_count)
    lag_weights, users = as_floats(np.r_[before[::-1], 0, after]), sequences.list_users()
    user_weights = as_floats(np.clip(np.diff(sequences.indptr), 1, len(lag_weights)) ** -float(user_power))
    events = sequences.indptr, sequences.items, sequences.weights

    def write_rows(first_item: int, buffers: RowBuffers, out: CsrArrays) -> None:
        count_in_windows(
            occurrence_indptr,
            occurrences,
            first_item,
            users,
            events,
            lag_weights,
            len(before),
            user_weights,
            scales,
            k,
            buffers,
            out,
        )

    table = build_truncated_rows(write_rows, occurrence_indptr, sequences.item_count, k)
    return sum_over_partitions(table.filter_entries(table.values > 1e-9), data.communicator, k, scales)


class WindowMethod(ItemItemMethod):
    """table[i, j] = Σ lag weight over the times that j is near i, / (count_i^source_power × count_j^target_power)."""

    before: ClassVar[Doubles] = np.zeros(0)
    after: ClassVar[Doubles]
    source_power: ClassVar[float] = 0.75
    target_power: ClassVar[float] = 0.25
    user_power: ClassVar[float] = 0

    def build_table(self, data: Dataset) -> Sparse:
        require_sequences(self, data)
        counts = data.counts[ITEM] + float(_PRIOR_COUNT)
        table = count_neighbors(data, self.before, self.after, counts**-self.target_power, _ROW_LENGTH, self.user_power)
        return scale_entries(table, counts**-self.source_power, counts**-self.target_power)

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()


@stored("cuvee.up_next")
class UpNext(WindowMethod):
    """What follows an item within 16 events, with a weight of 0.7 for each event in between. It needs times."""

    name = "up next"
    after: ClassVar[Doubles] = as_doubles(0.7 ** np.arange(16))

    def list_profiles(self, data: Dataset) -> tuple[Profile, ...]:
        return RECENT_EVENTS, LAST_EVENT, DECAYED_EVENTS


@stored("cuvee.nearby_items")
class NearbyItems(WindowMethod):
    """What occurs within 16 events of an item on either side, and two such hops. It needs times.

    With event types it gives an estimate for each type, from which the blend learns what the type is worth.
    """

    name = "nearby items"
    has_second_hop = True
    before: ClassVar[Doubles] = np.arange(1, 17.0) ** -0.7
    after: ClassVar[Doubles] = before

    def list_profiles(self, data: Dataset) -> tuple[Profile, ...]:
        type_count = 0 if data.is_target_event is None else min(len(data.is_target_event), _MAX_EVENT_TYPE_PROFILES)
        by_type = (
            Profile(suffix=f", event type {index}", decay=0.95, max_length=100, event_type=index)
            for index in range(type_count)
        )
        return RECENT_EVENTS, LAST_EVENT, DECAYED_EVENTS, *by_type


@stored("cuvee.same_period")
class SamePeriod(WindowMethod):
    """What occurs within 64 events of an item, with long histories discounted. It needs times."""

    name = "same period"
    before: ClassVar[Doubles] = np.ones(64)
    after: ClassVar[Doubles] = before
    source_power, target_power, user_power = 0.6, 0.5, 0.5

    def list_profiles(self, data: Dataset) -> tuple[Profile, ...]:
        return DECAYED_EVENTS, RECENT_EVENTS, Profile(suffix=", all", max_length=ALL_EVENTS.max_length // 2)


@stored("cuvee.next_item_ridge")
class NextItemRidge(ItemItemMethod):
    """A ridge regression of each event's item on the user's previous 16 items, with weights 0.75^lag. It needs times.

    Each item is regressed on the 64 items that precede it most, so time and memory are linear in the catalog.
    """

    name = "next-item ridge"

    def build_table(self, data: Dataset) -> Sparse:
        require_sequences(self, data)
        # For long histories, both sides of the normal equations are counts in windows.
        lag_weights, power = as_doubles(_RIDGE_DECAY ** np.arange(_RIDGE_WINDOW)), 1 / (1 - _RIDGE_DECAY**2)
        counts = data.counts[ITEM]
        diagonal = 1.5 * power * counts + 20 + counts.sum() / max(np.count_nonzero(counts), 1)
        gram_weights = as_doubles(power * _RIDGE_DECAY * lag_weights)
        gram = count_neighbors(data, gram_weights, gram_weights, diagonal**-0.5, 2 * _RIDGE_NEIGHBOR_COUNT)
        predecessors = count_neighbors(data, lag_weights, np.zeros(0), diagonal**-0.5, _RIDGE_NEIGHBOR_COUNT)
        return solve_neighborhood_ridges(predecessors, gram, diagonal)

    def list_profiles(self, data: Dataset) -> tuple[Profile, ...]:
        return RECENT_EVENTS, LAST_EVENT, DECAYED_EVENTS

    def adapt_to_partitions(self, data: Dataset) -> tuple[Predictor, tuple[str, ...]]:
        return self, ()
