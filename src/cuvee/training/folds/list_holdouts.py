"""The events that the folds of implicit feedback hold out. As far as the data allows, they are the latest ones."""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Doubles, Mask, sort_unique
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.predictors.sequences import has_large_baskets
from cuvee.retrieval.tuning import hash_pairs
from cuvee.training.folds.base import simulate_cold_start

MAX_COLD_LISTS = 1000
_MAX_SMALL_LOG_ROWS = 150_000
"""Up to this size a fold is cheap, and further cutoffs keep the blend from memorizing one period's popular items."""
_COLD_FRACTION = 0.02
_PERIOD_FRACTION = 0.05
_MIN_PERIOD_USERS = 150
"""A period is lengthened, up to four times, until it has this many users."""
_TAIL_FRACTION = 0.2
_MAX_POSITION_CORRELATION = 0.5
_MAX_MONOTONIC_FRACTION = 0.9


class Holdout(NamedTuple):
    """The rows that a fold hides, and those of them that each kind of list should find."""

    is_hidden: Mask
    is_in_period: Mask
    is_next_event: Mask | None = None


def hold_out_future(data: Dataset, fold_count: int, list_count: int, random: np.random.Generator) -> list[Holdout]:
    """Return up to `fold_count` consecutive periods, the latest first. That one also serves the next-event lists."""
    periods = _split_periods(data, fold_count, list_count)
    if not periods:  # without a clock there is no period in which new users arrive
        is_cold = _hide_entities(data, 0, 1, random)[0]
        periods = [Holdout(is_cold, is_cold)]
    return [_add_next_events(periods[0], data, list_count, random), *periods[1:]]


def hold_out_tails(data: Dataset, list_count: int, random: np.random.Generator) -> Holdout:
    """Return the latest period, and a fifth of the rows of a sample of the users who have none in it.

    People also rate items that they chose long ago, so the fifth is the latest for half of them, and else random.
    """
    periods = _split_periods(data, 1, list_count)
    is_late = periods[0].is_hidden if periods else np.zeros(len(data), np.bool_)
    is_selected = random.random(data.sizes[USER]) < list_count / data.communicator.partition_count / data.sizes[USER]
    is_selected[data.codes[USER][is_late]] = False
    uses_latest = (random.random(data.sizes[USER]) < 0.5)[data.codes[USER]]
    positions = np.where(uses_latest, _compute_positions(data), random.random(len(data)))
    is_hidden = is_late | (is_selected[data.codes[USER]] & (positions > 1 - _TAIL_FRACTION))
    return Holdout(is_hidden, is_hidden)


def hold_out_pairs(data: Dataset, fold_count: int, random: np.random.Generator) -> list[Holdout]:
    """Return for each fold a tenth of the pairs, further rows of repeated pairs, and some whole users and items.

    Logs are written in time order, so unless the rows have been sorted, the first fold has each user's last rows. For
    shuffled rows that is a random sample too.
    """
    cold_rows = _hide_entities(data, _COLD_FRACTION if data.modes[ITEM].features else 0, fold_count, random)
    pair_buckets, row_buckets = hash_pairs(data, int(random.integers(2**31)), 10), random.integers(20, size=len(data))
    has_repeats = len(data.seen_pairs.values) < len(data) and data.event is None
    relevant_rows = [(pair_buckets == index) | (has_repeats & (row_buckets == index)) for index in range(fold_count)]
    positions = _compute_positions(data)
    if not data.communicator.broadcast("are rows sorted", _are_rows_sorted(data, positions)):
        relevant_rows[0] = positions > 1 - _TAIL_FRACTION * 0.75
    return [Holdout(rows | is_cold, rows) for rows, is_cold in zip(relevant_rows, cold_rows, strict=True)]


def _hide_entities(data: Dataset, item_fraction: float, fold_count: int, random: np.random.Generator) -> list[Mask]:
    user_fraction = min(_COLD_FRACTION, MAX_COLD_LISTS / data.sizes[USER])
    return list(simulate_cold_start(data, user_fraction, item_fraction, fold_count, random))


def _compute_positions(data: Dataset) -> Doubles:
    """Return each row's position among its user's rows, between 0 and 1."""
    indptr, rows = data.group_by(USER)
    users, positions = data.codes[USER][rows], np.empty(len(data))
    positions[rows] = (np.arange(len(rows)) - indptr[users] + 0.5) / np.diff(indptr)[users]
    return positions


def _are_rows_sorted(data: Dataset, positions: Doubles) -> bool:
    """Return whether a user's rows are ordered by weight, by event type, or by any attribute of the item."""
    items, rows = data.codes[ITEM], data.group_by(USER).rows
    is_same_user = np.diff(data.codes[USER][rows]) == 0
    for values in (items, data.weight, data.event):
        steps = np.zeros(0) if values is None else np.sign(np.diff(values[rows])[is_same_user])
        if abs(steps.sum()) > (2 * _MAX_MONOTONIC_FRACTION - 1) * np.count_nonzero(steps):
            return True
    deviations = positions - 0.5
    other_means = (np.bincount(items, deviations)[items] - deviations) / np.maximum(data.counts[ITEM][items] - 1, 1)
    scale = np.linalg.norm(deviations) * np.linalg.norm(other_means)
    return bool(deviations @ other_means >= _MAX_POSITION_CORRELATION * scale)


def _split_periods(data: Dataset, fold_count: int, list_count: int) -> list[Holdout]:
    """Return consecutive periods, the latest first, until they have enough users or, in a small log, `fold_count`."""
    assert data.time is not None
    communicator = data.communicator
    if communicator.broadcast("is time ordinal", data.is_time_ordinal):
        return []
    times = communicator.all_sample("event times", data.time[~np.isnan(data.time)], 1_000_000)
    holdouts: list[Holdout] = []
    end, user_count, fraction = np.inf, 0, 0.0
    max_user_count = np.inf if data.total_row_count <= _MAX_SMALL_LOG_ROWS else 0.6 * list_count
    while len(holdouts) < fold_count and user_count < max_user_count and fraction < 0.4:
        for _ in range(4):
            fraction += _PERIOD_FRACTION
            cutoff = np.quantile(times, 1 - fraction, method="lower")
            is_in_period = (data.time > cutoff) & (data.time <= end)
            period_users = sort_unique(data.codes[USER][is_in_period & data.is_target_row])
            period_user_count = communicator.all_reduce_sum("period user count", len(period_users))
            if period_user_count >= _MIN_PERIOD_USERS:
                break
        holdouts.append(Holdout(data.time > cutoff, is_in_period))
        end, user_count = cutoff, user_count + period_user_count
    return holdouts


def _add_next_events(holdout: Holdout, data: Dataset, list_count: int, random: np.random.Generator) -> Holdout:
    """Return `holdout` with next-event targets.

    A user's target is the first step in the held-out period or, for a sample of the other users, the last step.
    """
    assert data.time is not None
    users, first_times = data.codes[USER], np.full(data.sizes[USER], np.nan)
    np.fmin.at(first_times, users[holdout.is_hidden], data.time[holdout.is_hidden])
    is_first = holdout.is_hidden & (data.time == first_times[users])
    is_last = data.find_last_events() & np.isnan(first_times)[users]
    other_users = sort_unique(users[is_last & data.is_target_row])
    is_selected = np.zeros(data.sizes[USER], np.bool_)
    is_selected[random.permutation(other_users)[: 2 * list_count // data.communicator.partition_count]] = True
    is_last &= is_selected[users]
    if not has_large_baskets(data):
        # Equal times then come from a coarse clock or a live basket, so for half the users only the last row is next.
        indptr, rows = data.group_by(USER)
        is_last_row = np.zeros(len(data), np.bool_)
        is_last_row[rows[indptr[1:][np.diff(indptr) > 0] - 1]] = True
        is_last &= is_last_row | (random.random(data.sizes[USER]) < 0.5)[users]
    return Holdout(holdout.is_hidden | is_last, holdout.is_in_period, is_first | is_last)
