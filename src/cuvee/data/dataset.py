"""Observations and queries as arrays of codes, which is the only form in which predictors receive them."""

from dataclasses import field, replace
from functools import cached_property
from typing import Any, NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, Mask, as_codes
from cuvee.data.feedback import FEEDBACK_TYPES, FeedbackName, FeedbackType
from cuvee.data.sparse import Grouping, Sparse, group_rows
from cuvee.data.user_runs import UserRuns
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors
from cuvee.stored import require, stored
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator

type Selection = slice | Mask | Codes | Longs

USER, ITEM = 0, 1
"""The positions of the first two modes. Any further mode is a context."""
UNKNOWN = 0
"""The code, in every mode, of an ID that is not in the model, and of a missing context. IDs have codes from 1."""
MAX_LEVELS = 21
"""A target with up to this many values is on a discrete scale."""


@stored("cuvee.features")
class Features:
    """A row of numbers for each entity. The matrix's columns come in groups, one for each column of a feature table."""

    matrix: Sparse
    groups: Codes
    """The group of each column of the matrix."""
    names: tuple[str, ...]
    """The name of each group."""

    def check(self) -> None:
        require(
            len(self.groups) == self.matrix.column_count and are_indices_in_range(self.groups, len(self.names)),
            "feature groups",
        )


@stored("cuvee.mode")
class Mode:
    name: str
    size: int
    """The number of codes, `UNKNOWN` included. An entity need not have any rows."""
    features: Features | None = None
    has_ids: bool = True
    """False where entities have features only."""
    is_binned: bool = False
    """Whether the codes from 1 are the ascending bins of a number."""

    def check(self) -> None:
        require(self.size > 0 and (not self.features or len(self.features.matrix) == self.size), "a mode's features")


class QueryFeatures(NamedTuple):
    """Features given at query time for entities whose code is `UNKNOWN`."""

    features: Features
    rows: Codes
    """For each query its row in `features`, or 0 if it has none."""


@stored("cuvee.queries")
class Queries:
    """What to estimate: a code in each mode for each query."""

    codes: tuple[Codes, ...]
    """One array for each mode."""
    time: Doubles | None = None
    """Seconds since 1970. None, or NaN in a row, means a new session after the training data."""
    query_features: dict[int, QueryFeatures] = field(default_factory=dict)
    """By mode index."""
    is_next_event: bool = False
    """For lists: whether each query is about its user's next event, rather than the period after `time`."""
    include_seen: bool = False
    """For lists: whether the user's own items compete with the others."""

    def __len__(self) -> int:
        return len(self.codes[USER])

    @cached_property
    def user_runs(self) -> UserRuns:
        return UserRuns.from_users(self.codes[USER])

    def take(self, rows: Selection, items: Codes | None = None) -> Self:
        """Return the queries that `rows` selects, with `items` as their item codes if it is given."""
        codes = [codes[rows] for codes in self.codes]
        if items is not None:
            codes[ITEM] = items
        return type(self)(
            codes=tuple(codes),
            time=None if self.time is None else self.time[rows],
            query_features={
                mode: QueryFeatures(features, feature_rows[rows])
                for mode, (features, feature_rows) in self.query_features.items()
            },
            is_next_event=self.is_next_event,
            include_seen=self.include_seen,
        )


@stored("cuvee.dataset")
class Dataset:
    """Observations in their original order. Implicit events are not merged; `pairs` is derived from them."""

    modes: tuple[Mode, ...]
    codes: tuple[Codes, ...]
    """One array for each mode."""
    target: Floats
    """A rating, 0 or 1 for a click, or 1 for an implicit event."""
    weight: Floats | None = None
    """How much each row counts. A negative weight on an implicit event is a return or a dislike."""
    time: Doubles | None = None
    """Seconds since 1970, NaN where a row has none."""
    feedback: FeedbackName = "ratings"
    event: Codes | None = None
    """Each implicit event's type, as an index into `is_target_event`."""
    is_target_event: Mask | None = None
    """For each event type, whether it is one that recommendations predict."""
    event_values: Floats | None = None
    """For each event type, the factor on its rows' weights in `pairs`."""
    is_every_event_seen: bool = False
    """Whether a row of any type excludes its item from the user's lists, as a rating does."""
    global_counts: tuple[Longs, ...] | None = None
    """Where these rows are a partition or a history: `counts` with the rows that are held elsewhere."""
    global_mean_weight: float | None = None
    """Where these rows are a partition or a history: the mean weight of all training rows."""

    def __len__(self) -> int:
        return len(self.target)

    @property
    def feedback_type(self) -> FeedbackType:
        return FEEDBACK_TYPES[self.feedback]

    @property
    def sizes(self) -> tuple[int, ...]:
        return tuple(mode.size for mode in self.modes)

    @property
    def communicator(self) -> Communicator:
        """The communicator of the partitions that hold the other users' rows."""
        return LOCAL_COMMUNICATOR

    def get_entity_communicator(self, mode: int) -> Communicator:
        """Return the communicator of the partitions that hold the other entities of `mode`."""
        return self.communicator if mode == USER else LOCAL_COMMUNICATOR

    def get_row_communicator(self, mode: int) -> Communicator:
        """Return the communicator of the partitions that hold further rows of the entities of `mode`."""
        return LOCAL_COMMUNICATOR if mode == USER else self.communicator

    @property
    def total_row_count(self) -> int:
        """The number of rows in all partitions."""
        return len(self)

    @property
    def target_sample(self) -> Floats:
        """The targets, or a sample of all partitions' targets that has their levels and their range."""
        return self.target

    @property
    def queries(self) -> Queries:
        """The rows without their targets."""
        return Queries(codes=self.codes, time=self.time)

    def take(self, rows: Selection) -> Dataset:
        """Return the rows that `rows` selects, over the same entities, with no reference to other partitions."""
        weight, time, event = (None if column is None else column[rows] for column in self._optional_columns)
        return Dataset(
            modes=self.modes,
            codes=tuple(codes[rows] for codes in self.codes),
            target=self.target[rows],
            weight=weight,
            time=time,
            feedback=self.feedback,
            event=event,
            is_target_event=self.is_target_event,
            event_values=self.event_values,
            is_every_event_seen=self.is_every_event_seen,
        )

    def concatenate(self, other: Dataset) -> Dataset:
        """Return these rows followed by those of `other`, which has the same modes. An absent weight is 1."""
        datasets = self, other
        weights = [
            np.ones(len(dataset), np.float32) if dataset.weight is None else dataset.weight for dataset in datasets
        ]
        times = [np.full(len(dataset), np.nan) if dataset.time is None else dataset.time for dataset in datasets]
        return replace(
            self,
            codes=tuple(map(np.concatenate, zip(self.codes, other.codes, strict=True))),
            target=np.concatenate([self.target, other.target]),
            weight=None if self.weight is None and other.weight is None else np.concatenate(weights),
            time=None if self.time is None else np.concatenate(times),
            event=None if self.event is None or other.event is None else np.concatenate([self.event, other.event]),
        )

    def select_training_rows(self, rows: Selection) -> Dataset:
        """Return `take(rows)` as data to fit on. On a cluster this is a collective operation."""
        return self.take(rows)

    def group_by(self, mode: int) -> Grouping:
        """Return the rows of each entity of `mode`, earliest first. Rows without a time come last."""
        if mode not in self._groupings:
            self._groupings[mode] = group_rows(self.codes[mode], self.modes[mode].size, self._time_order)
        return self._groupings[mode]

    @cached_property
    def mean_weight(self) -> float:
        """The mean weight of the training rows."""
        if self.global_mean_weight is not None:
            return self.global_mean_weight
        return 1.0 if self.weight is None or not len(self) else float(self.weight.mean())

    @cached_property
    def relative_weight(self) -> Floats | None:
        """The weights divided by `mean_weight`."""
        return None if self.weight is None or not len(self) else self.weight / np.float32(self.mean_weight)

    def resample_by_weight(self, rows: Codes) -> Codes:
        """Return a systematic sample of `len(rows)` of `rows`, with probabilities proportional to their weights."""
        if self.weight is None or not len(rows):
            return rows
        cumulative = np.cumsum(np.maximum(self.weight[rows], 0), dtype=np.float64)
        return rows[np.searchsorted(cumulative, (np.arange(len(rows)) + 0.5) * (cumulative[-1] / len(rows)))]

    @cached_property
    def counts(self) -> tuple[Longs, ...]:
        """For each mode, the number of rows of each entity."""
        if self.global_counts is not None:
            return self.global_counts
        return tuple(np.bincount(codes, minlength=size) for codes, size in zip(self.codes, self.sizes, strict=True))

    @cached_property
    def pairs(self) -> Sparse:
        """Users by items, with sorted indices: the total weight of each pair whose total is positive."""
        if self.weight is None or self.weight.min(initial=1) > 0:
            return self._pair_weights
        totals = self._pair_weights
        return totals.filter_entries(totals.values > self._rounding_errors)

    @cached_property
    def seen_pairs(self) -> Sparse:
        """Users by items: the pairs that have a row (of a target event, if events have types) or are disliked."""
        if self.event is None or self.is_target_event is None or self.is_every_event_seen:
            return self._pair_weights
        is_seen = self.is_target_event[self.event]
        return self.take(is_seen if self.weight is None else is_seen | (self.weight < 0))._pair_weights

    @cached_property
    def disliked_pairs(self) -> Sparse:
        """Users by items: the pairs whose total weight is negative."""
        if self.weight is None or self.weight.min(initial=1) > 0:
            return Sparse.empty(*self.sizes[:2])
        return self._pair_weights.filter_entries(self._pair_weights.values < -self._rounding_errors)

    def get_event_values(self) -> Floats:
        """Return the value of each row's event type, which is 1 if events have no types."""
        if self.event is None or self.event_values is None:
            return np.ones(len(self), np.float32)
        return self.event_values[self.event]

    def get_excluded_pairs(self, include_seen: bool) -> Sparse:
        """Return the pairs that no list may hold."""
        return self.disliked_pairs if include_seen else self.seen_pairs

    @property
    def is_target_row(self) -> Mask:
        """Whether each row has a positive weight and, if events have types, a target type."""
        is_target = np.ones(len(self), np.bool_) if self.weight is None else self.weight > 0
        return (
            is_target
            if self.event is None or self.is_target_event is None
            else is_target & self.is_target_event[self.event]
        )

    @cached_property
    def is_time_ordinal(self) -> bool:
        """Whether every user's times start at the same value, so that they order a user's rows and are no clock."""
        if self.time is None:
            return False
        first_times = np.full(self.sizes[USER], np.nan)
        np.fmin.at(first_times, self.codes[USER], self.time)
        first_times = first_times[~np.isnan(first_times)]
        return len(first_times) > 1 and bool(first_times.min() == first_times.max())

    def find_last_events(self) -> Mask:
        """Return the rows at each user's latest time, for the users who also have an earlier row."""
        assert self.time is not None
        is_last = self.time == self.last_times[self.codes[USER]]
        return is_last & (np.bincount(self.codes[USER][~is_last], minlength=self.sizes[USER]) > 0)[self.codes[USER]]

    def get_mean_targets(self, users: Codes, items: Codes) -> Doubles:
        """Return the weighted mean target of each of these pairs, all of which have rows."""
        return self._target_sums.scipy[users, items] / self.pairs.scipy[users, items] if len(users) else np.zeros(0)

    @cached_property
    def last_times(self) -> Doubles:
        """The time of each user's latest row, or NaN."""
        last_times = np.full(self.sizes[USER], np.nan)
        if self.time is not None:
            np.fmax.at(last_times, self.codes[USER], self.time)
        return last_times

    @property
    def _optional_columns(self) -> tuple[Any, ...]:
        return self.weight, self.time, self.event

    def _sum_by_pair(self, values: Floats) -> Sparse:
        return Sparse.from_entries(self.codes[USER], self.codes[ITEM], values, self.sizes[:2])

    @cached_property
    def _pair_weights(self) -> Sparse:
        return self._sum_by_pair(
            self.get_event_values() if self.weight is None else self.get_event_values() * self.weight
        )

    @property
    def _rounding_errors(self) -> Floats:
        """For each entry of `_pair_weights`, the size below which its weights are taken to cancel exactly."""
        assert self.weight is not None
        return np.float32(1e-6) * self._sum_by_pair(np.abs(self.weight)).values

    @cached_property
    def _target_sums(self) -> Sparse:
        return self._sum_by_pair(self.target if self.weight is None else self.target * self.weight)

    @cached_property
    def _groupings(self) -> dict[int, Grouping]:
        return {}

    @cached_property
    def _time_order(self) -> Codes | None:
        return None if self.time is None else as_codes(np.argsort(self.time, kind="stable"))

    def check(self) -> None:
        columns = [column for column in (*self.codes, self.target, *self._optional_columns) if column is not None]
        require(len(self.codes) == len(self.modes) >= 2, "Dataset.codes and Dataset.modes")
        require(are_parallel_vectors(*columns), "the lengths of the columns of Dataset")
        require(all(map(are_indices_in_range, self.codes, self.sizes, strict=True)), "Dataset.codes and the mode sizes")
        if self.event is not None:
            is_valid = self.is_target_event is not None and are_indices_in_range(self.event, self.is_target_event.size)
            require(is_valid, "Dataset.event and Dataset.is_target_event")
        if self.global_counts is not None:
            shapes = [counts.shape for counts in self.global_counts]
            require(shapes == [(size,) for size in self.sizes], "Dataset.global_counts and the mode sizes")
