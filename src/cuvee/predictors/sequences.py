"""Users' events in time order: the form in which all predictors of implicit feedback read a history."""

import threading
from functools import cached_property, lru_cache
from typing import Self
from weakref import WeakKeyDictionary

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, Mask, as_codes, as_floats, as_longs
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.kernels import sequences as kernels
from cuvee.predictors.confidence_weights import compute_confidences, compute_median_weight
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors, is_valid_indptr
from cuvee.stored import require, stored

CLOCK_RESOLUTION = 1024
_MAX_EXTRAPOLATION = 0.05
_MAX_SMALL_BASKET_SIZE = 4


@stored("cuvee.profile")
class Profile:
    """A weighting of a user's events, through which an item-item table is read."""

    suffix: str = ""
    """What the name of its estimate adds to that of the predictor."""
    decay: float = 1.0
    """The weight of an event relative to the next one. With 1, each distinct item counts by its confidence."""
    max_length: int = 2000
    event_type: int | None = None
    """If it is given, only events of this type count."""
    averages_ties: bool = True

    @property
    def weight_source(self) -> int:
        if self.event_type is not None:
            return self.event_type
        return kernels.PAIR_WEIGHTS if self.decay == 1 else kernels.EVENT_WEIGHTS

    def check(self) -> None:
        require(0 < self.decay <= 1 and 1 <= self.max_length <= 2**20, "Profile.decay and Profile.max_length")


@lru_cache(maxsize=64)
def _stack_profiles(profiles: tuple[Profile, ...]) -> kernels.ProfileArrays:
    cumulative_weights = [
        np.append(0, np.cumsum(profile.decay ** np.arange(profile.max_length, dtype=np.float64)))
        for profile in profiles
    ]
    return (
        as_longs(np.cumsum([0, *map(len, cumulative_weights)])),
        as_floats(np.concatenate(cumulative_weights)),
        as_codes([profile.weight_source for profile in profiles]),
        np.array([profile.averages_ties for profile in profiles]),
    )


@stored("cuvee.sequences")
class Sequences:
    indptr: Longs
    items: Codes
    item_count: int
    weights: Floats
    """The value of each event's type, or 0 if the pair's total weight is not positive."""
    pair_weights: Floats
    """The confidence of a pair at its last event, and 0 at its other events."""
    starts_step: Mask
    """Whether an event is later than the user's previous one. A step is a basket."""
    clock: Floats
    """The fraction of all training events up to each event. It is 1 for a missing or ordinal time."""
    event_types: Codes | None
    is_target_event: Mask | None
    median_weight: float
    time_quantiles: Doubles
    """Empty where times are no clock."""

    @classmethod
    def from_dataset(cls, data: Dataset, trained: Sequences | None = None) -> Sequences:
        """Return the sequences of `data`, on the scales of `trained` if it is a history. The result is cached."""
        with _CACHE_LOCK:
            cache = _CACHE.setdefault(data, (threading.Lock(), []))
        with cache[0]:
            if not cache[1]:
                cache[1].append(cls._build(data, trained))
            return cache[1][0]

    @classmethod
    def _build(cls, data: Dataset, trained: Sequences | None) -> Self:
        indptr, rows = data.group_by(USER)
        users, items = data.codes[USER][rows], data.codes[ITEM][rows]
        times = np.full(len(rows), np.nan) if data.time is None else data.time[rows]
        starts_step = np.ones(len(rows), np.bool_)
        starts_step[1:] = (users[1:] != users[:-1]) | (times[1:] != times[:-1])
        median_weight = trained.median_weight if trained else compute_median_weight(data)
        quantiles = trained.time_quantiles if trained else _compute_time_quantiles(data)

        confidences = compute_confidences(data, median_weight)
        weights = as_floats(data.get_event_values()[rows])
        if data.weight is not None and data.weight.min(initial=1) <= 0:
            weights *= (data.weight[rows] > 0) & confidences.contains(users, items)
        pair_weights = np.zeros(len(rows), np.float32)
        kernels.assign_to_last_events(indptr, items, confidences.arrays, np.zeros(len(rows), np.bool_), pair_weights)
        return cls(
            indptr=indptr,
            items=items,
            item_count=data.sizes[ITEM],
            weights=weights,
            pair_weights=weights if (weights == pair_weights).all() else pair_weights,
            starts_step=starts_step,
            clock=_convert_to_clock(quantiles, times),
            event_types=None if data.event is None else data.event[rows],
            is_target_event=data.is_target_event,
            median_weight=median_weight,
            time_quantiles=quantiles,
        )

    @property
    def sizes(self) -> tuple[int, ...]:
        return len(self.indptr) - 1, self.item_count

    @property
    def has_clock(self) -> bool:
        return len(self.time_quantiles) > 0

    @cached_property
    def target_weights(self) -> Floats:
        """`weights` for the target events, and 0 for the others."""
        if self.event_types is None or self.is_target_event is None:
            return self.weights
        return self.weights * self.is_target_event[self.event_types]

    def list_users(self) -> Codes:
        """Return the user of each event."""
        return expand_indptr(self.indptr)

    def get_type_weights(self, event_type: int) -> Floats:
        """Return 1 for each event of `event_type`, and 0 for the others."""
        if event_type not in self._type_weights:
            self._type_weights[event_type] = as_floats(np.zeros(len(self.items)) + (self.event_types == event_type))
        return self._type_weights[event_type]

    @cached_property
    def _type_weights(self) -> dict[int, Floats]:
        return {}

    @cached_property
    def last_clock(self) -> Floats:
        """The clock of each user's last event, or 1 for a user without events."""
        if not len(self.clock):
            return np.ones(len(self.indptr) - 1, np.float32)
        return np.where(self.indptr[1:] > self.indptr[:-1], self.clock.take(self.indptr[1:] - 1), np.float32(1))

    def get_query_clock(self, queries: Queries) -> Floats:
        """Return the clock as of which each query is asked. It exceeds 1 for a time after the training data."""
        if queries.is_next_event:
            return self.last_clock[queries.codes[USER]]
        if queries.time is None or not self.has_clock:
            return np.ones(len(queries), np.float32)
        recent_seconds = self.time_quantiles[-1] - self.time_quantiles[int((1 - _MAX_EXTRAPOLATION) * CLOCK_RESOLUTION)]
        excess = np.clip(np.nan_to_num((queries.time - self.time_quantiles[-1]) / (recent_seconds + 1e-9)), 0, 1)
        return as_floats(1 + _MAX_EXTRAPOLATION * excess)

    def build_profiles(self, profiles: tuple[Profile, ...], users: Codes) -> Sparse:
        """Return a row over the items for each of `users` and, within a user, for each of `profiles`.

        An item may have several entries in a row.
        """
        arrays = _stack_profiles(profiles)
        capacity = kernels.count_profile_entries(self.indptr, users, arrays)
        indptr = np.empty(len(users) * len(profiles) + 1, np.int64)
        indices, values = np.empty(capacity, np.int32), np.empty(capacity, np.float32)
        events = self.indptr, self.items, self.weights
        event_types = self.items[:0] if self.event_types is None else self.event_types
        size = kernels.build_profiles(
            events, self.pair_weights, event_types, self.starts_step, users, arrays, (indptr, indices, values)
        )
        return Sparse(indptr=indptr, indices=indices[:size], values=values[:size], column_count=self.item_count)

    def check(self) -> None:
        columns = self.items, self.weights, self.pair_weights, self.starts_step, self.clock
        has_types = self.event_types is not None
        require(
            are_parallel_vectors(*columns, *([self.event_types] if self.event_types is not None else [])),
            "the columns of Sequences",
        )
        require(is_valid_indptr(self.indptr, len(self.items)), "Sequences.indptr and its events")
        require(are_indices_in_range(self.items, self.item_count), "Sequences.items and Sequences.item_count")
        require(self.time_quantiles.shape in ((0,), (CLOCK_RESOLUTION,)), "Sequences.time_quantiles and the clock")
        require(has_types == (self.is_target_event is not None), "Sequences.event_types and the target events")


_CACHE: WeakKeyDictionary[Dataset, tuple[threading.Lock, list[Sequences]]] = WeakKeyDictionary()
_CACHE_LOCK = threading.Lock()


def has_large_baskets(data: Dataset) -> bool:
    """Return whether a user's events mostly come many at a time. On a cluster this is a collective operation."""
    step_count = np.count_nonzero(Sequences.from_dataset(data).starts_step)
    return data.total_row_count > _MAX_SMALL_BASKET_SIZE * data.communicator.all_reduce_sum("step count", step_count)


def _compute_time_quantiles(data: Dataset) -> Doubles:
    """Return the upper end of each of the clock's buckets, which hold equal numbers of events."""
    if data.time is None or data.communicator.broadcast("is time ordinal", data.is_time_ordinal):
        return np.zeros(0)
    times = data.communicator.all_sample("event times", data.time[~np.isnan(data.time)], 1_000_000)
    if not len(times):
        return np.zeros(0)
    return np.sort(times)[
        np.ceil(np.arange(1, CLOCK_RESOLUTION + 1) * len(times) / CLOCK_RESOLUTION).astype(np.int64) - 1
    ]


def _convert_to_clock(quantiles: Doubles, times: Doubles) -> Floats:
    """Return the fraction of the buckets that end at or before each of `times`. NaN sorts last."""
    if not len(quantiles):
        return np.ones(len(times), np.float32)
    return as_floats(quantiles.searchsorted(times, "right") / CLOCK_RESOLUTION)
