"""The detection of rows that a dataset already holds.

A precise time identifies an event, so a row with the IDs, target and time of a stored row is that row. A date does
not: a user can have the same event twice on one day. Rows with such coarse times are compared as batches.
"""

from collections.abc import Iterator

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cuvee.arrays import Doubles, Longs, Mask
from cuvee.data.dataset import Dataset

_COARSE_TIME_STEP = 900
"""Dates in any time zone, and times that are truncated to the hour, are multiples of this many seconds."""
_MAX_CHANCE_PROBABILITY = 0.01
"""Rows that match stored rows are a replay if new events would all match with a lower probability than this."""


def hash_rows(data: Dataset, include_time: bool = True) -> Longs:
    """Return a 64-bit hash of each row's codes, time, target, sign of weight and event type.

    The mixer is SplitMix64's. Model files of format 1 hold these hashes, so the function must not change.
    """
    columns: list[NDArray[np.integer]] = list(data.codes)
    if include_time and data.time is not None:
        columns.append(np.rint(np.nan_to_num(data.time) * 1000).astype(np.int64))
    signed_target = data.target if data.weight is None else np.where(data.weight < 0, -data.target, data.target)
    columns.append((signed_target + np.float32(0)).view(np.int32))  # Adding 0 turns -0.0 into 0.0.
    if data.event is not None:
        columns.append(data.event)
    state = np.zeros(len(data), np.uint64)
    for column in columns:
        state += column.astype(np.uint64) + np.uint64(0x9E3779B97F4A7C15)
        for shift, factor in ((30, 0xBF58476D1CE4E5B9), (27, 0x94D049BB133111EB)):
            state ^= state >> np.uint64(shift)
            state *= np.uint64(factor)
        state ^= state >> np.uint64(31)
    return state.view(np.int64)


def are_members(hashes: Longs, known_hashes: Longs) -> Mask:
    """Return whether each of `hashes` is in `known_hashes`."""
    return pl.Series(hashes).is_in(pl.Series(known_hashes).implode()).to_numpy(writable=True)


def find_replayed_rows(new: Dataset, old: Dataset, has_unique_rows: bool = False) -> Mask:
    """Return which rows of `new` are rows of `old` that were given again. A row without a time is always new.

    `has_unique_rows` declares that equal rows are the same observation, however coarse their time.
    """
    if new.time is None or old.time is None:
        return np.zeros(len(new), np.bool_)
    old = old.take((old.time >= np.fmin.reduce(new.time, initial=np.inf)) & (old.time <= _get_max_time(new.time)))
    assert old.time is not None
    new_hashes, old_hashes = hash_rows(new), hash_rows(old)
    is_replayed = _match_multisets(new_hashes, old_hashes) & ~np.isnan(new.time)
    if has_unique_rows or not has_coarse_times(new.time) or not has_coarse_times(old.time):
        return is_replayed
    matched_times = np.unique(new.time[is_replayed])
    groups = zip(_group_by_time(new.time, matched_times), _group_by_time(old.time, matched_times), strict=True)
    for new_rows, old_rows in groups:
        is_replayed[new_rows] = _find_replayed_batch(new_hashes[new_rows], old_hashes[old_rows], is_replayed[new_rows])
    return is_replayed


def _get_max_time(time: Doubles) -> float:
    return float(np.fmax.reduce(time, initial=-np.inf))


def has_coarse_times(time: Doubles) -> bool:
    """Return whether all of `time` are dates or whole hours, at which several equal events can occur."""
    return not (time % _COARSE_TIME_STEP > 0).any()


def compute_duplicate_fraction(hashes: Longs) -> float:
    """Return the fraction of `hashes` that occur twice or more, which estimates how often a new event matches one."""
    return float(pl.Series(hashes).is_duplicated().sum()) / max(len(hashes), 1)


def _match_multisets(new_hashes: Longs, old_hashes: Longs) -> Mask:
    """Return which of `new_hashes` have a counterpart in `old_hashes`, where each counterpart is used once."""
    old_sorted = np.sort(old_hashes)
    order = np.argsort(new_hashes, kind="stable")
    new_sorted = new_hashes[order]
    old_counts = np.searchsorted(old_sorted, new_sorted, "right") - np.searchsorted(old_sorted, new_sorted)
    occurrence_indices = np.arange(len(order)) - np.searchsorted(new_sorted, new_sorted)
    is_matched = np.empty(len(order), np.bool_)
    is_matched[order] = occurrence_indices < old_counts
    return is_matched


def _group_by_time(time: Doubles, values: Doubles) -> Iterator[Longs]:
    """Yield the indices, in ascending order, at which `time` equals each of `values`."""
    order = np.argsort(time, kind="stable")
    sorted_time = time[order]
    for value in values:
        yield order[np.searchsorted(sorted_time, value) : np.searchsorted(sorted_time, value, "right")]


def _find_replayed_batch(new_hashes: Longs, old_hashes: Longs, is_matched: Mask) -> Mask:
    """Return which new rows of one coarse time are replayed. `is_matched` marks those that equal an old row."""
    new_count, old_count = len(new_hashes), len(old_hashes)
    match_count = np.count_nonzero(is_matched)
    if match_count == old_count:  # The new rows are a cumulative export, which repeats all the old ones.
        return is_matched

    # Two runs of rows hold the same rows, in any order, if their hashes have the same sum modulo 2**64.
    new_sums, old_sums = np.cumsum(new_hashes), np.append(0, np.cumsum(old_hashes))
    match_probability = compute_duplicate_fraction(old_hashes)
    if match_count == new_count:
        is_earlier_batch = (old_sums[new_count:] - old_sums[:-new_count] == new_sums[-1]).any()
        if is_earlier_batch or match_probability**new_count < _MAX_CHANCE_PROBABILITY:
            return is_matched

    # In a sliding export, the first new rows repeat the last old ones.
    lengths = np.arange(1, min(new_count, old_count) + 1)
    is_overlap = old_sums[-1:] - old_sums[old_count - lengths] == new_sums[lengths - 1]
    overlap_length = lengths[is_overlap].max(initial=0)
    # A new event equals one particular old row less often than any of them, which the factor 1/2 understates.
    is_significant = (match_probability / 2) ** overlap_length < _MAX_CHANCE_PROBABILITY
    return np.arange(new_count) < (overlap_length if is_significant else 0)
