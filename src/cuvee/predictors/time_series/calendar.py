"""The spacing of the time steps, and indicator features of their dates."""

from typing import Self

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs, as_longs
from cuvee.data.parsing.timestamps import SECONDS_PER_DAY
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors
from cuvee.stored import require, stored

_HOUR, _WEEK = 3600, 7 * SECONDS_PER_DAY
_HOURS_PER_WEEK = _WEEK // _HOUR
_CYCLE_STRIDE = 100
"""A category is its position in a cycle plus this multiple of the cycle's index."""
_INTERACTION_CYCLES = (2, 4, 5)
"""For daily steps: the n-th weekday of the month, and of the quarter, which has more than 100 positions."""
_MIN_Z_SCORE = 3.0


@stored("cuvee.calendar")
class Calendar:
    """Extrapolates the times of future steps, and encodes times as features."""

    step_lengths: Doubles
    """For each hour of the week, the median number of seconds from a step in that hour to the next step."""
    months_per_step: int
    """0 unless the steps are calendar months, quarters or years."""
    categories: Longs
    """The calendar categories that have a feature."""
    columns: Longs
    """The feature column of each of `categories`."""

    @classmethod
    def fit(cls, times: Doubles, has_dates: bool, mean_changes: Doubles) -> Self:
        """Return the calendar of `times`. `mean_changes` is the standardized change at each, averaged over series."""
        lengths, hours = np.diff(times), _get_hours_of_week(times[:-1])
        median_length = float(np.median(lengths))
        step_lengths = np.full(_HOURS_PER_WEEK, np.quantile(lengths, 0.5, method="lower"))
        for hour in np.unique(hours) if has_dates and median_length < _WEEK else ():
            step_lengths[hour] = np.quantile(lengths[hours == hour], 0.5, method="lower")
        step_length = float(np.median(step_lengths))
        categories = _select_categories(times, step_length, mean_changes) if has_dates else as_longs([])
        return cls(
            step_lengths=step_lengths,
            months_per_step=_count_months_per_step(times) if has_dates else 0,
            categories=categories,
            columns=np.arange(len(categories)),
        )

    @property
    def step_length(self) -> float:
        """The median number of seconds between steps."""
        return float(np.median(self.step_lengths))

    @property
    def column_count(self) -> int:
        return int(self.columns.max(initial=-1)) + 1

    def extrapolate_times(self, times: Doubles, step_count: int) -> Doubles:
        """Return a row for each of `times` with the expected times of the next `step_count` steps."""
        if self.months_per_step:
            return _add_months(times[:, None], self.months_per_step * np.arange(1, step_count + 1))
        future_times = np.empty((len(times), step_count))
        for step in range(step_count):
            future_times[:, step] = times = times + self.step_lengths[_get_hours_of_week(times)]
        return future_times

    def encode_times(self, times: Doubles) -> Floats:
        """Return a row of indicator features for each of `times`."""
        matches = (_assign_categories(times, self.step_length)[:, :, None] == self.categories).any(axis=1)
        rows, category_indices = np.nonzero(matches)
        indicators = np.zeros((len(times), self.column_count), np.float32)
        indicators[rows, self.columns[category_indices]] = 1
        return indicators

    def check(self) -> None:
        require(self.step_lengths.shape == (_HOURS_PER_WEEK,), "Calendar.step_lengths must cover each hour of a week")
        is_valid = are_parallel_vectors(self.categories, self.columns)
        require(
            is_valid and are_indices_in_range(self.columns, len(self.columns)),
            "Calendar.columns must give a column for each category",
        )


def _get_hours_of_week(times: Doubles) -> Longs:
    return (times % _WEEK // _HOUR).astype(np.int64)


def _add_months(times: Doubles, month_counts: Longs) -> Doubles:
    """Return `times` plus `month_counts` calendar months. The last day of a month maps to the last day."""
    day_numbers, seconds = np.divmod(times, SECONDS_PER_DAY)
    days = day_numbers.astype("M8[D]")
    months = days.astype("M8[M]")
    last_days = (months + month_counts + 1).astype("M8[D]") - 1
    same_days = np.minimum((months + month_counts).astype("M8[D]") + (days - months), last_days)
    is_month_end = (days + 1).astype("M8[M]") != months
    return np.where(is_month_end, last_days, same_days).astype(np.float64) * SECONDS_PER_DAY + seconds


def _count_months_per_step(times: Doubles) -> int:
    """Return the number of calendar months between most consecutive `times`, or 0 if it is not an integer."""
    month_count = round(float(np.median(np.diff(times))) / (SECONDS_PER_DAY * 365.25 / 12))
    is_exact = _add_months(times[:-1], as_longs([month_count])) == times[1:]
    return month_count if is_exact.mean() > 0.5 else 0


def _assign_categories(times: Doubles, step_length: float) -> Longs:
    """Return a row for each of `times` with its category in each cycle that steps of `step_length` can resolve."""
    margin = step_length / 4 if step_length > _WEEK else 0  # an extrapolated time may fall just before its month
    days = ((times + margin) // SECONDS_PER_DAY).astype("M8[D]")
    months = days.astype("M8[M]")
    month_of_year, weekday = months.astype(np.int64) % 12, (days.astype(np.int64) + 3) % 7
    if step_length < SECONDS_PER_DAY:
        cycles = [_get_hours_of_week(times) % 24, weekday]
    elif step_length < _WEEK:
        week_of_month = (days - months).astype(np.int64) // 7
        week_of_quarter = month_of_year % 3 * 5 + week_of_month
        days_to_month_end = np.minimum(((months + 1) - days).astype(np.int64), 4)
        cycles = [weekday, week_of_quarter, weekday * 5 + week_of_month, days_to_month_end]
        cycles.append(weekday * 15 + week_of_quarter)
    else:
        cycles = [month_of_year]
    return np.column_stack(cycles) + _CYCLE_STRIDE * np.arange(len(cycles))


def _select_categories(times: Doubles, step_length: float, mean_changes: Doubles) -> Longs:
    """Return the categories that recur in `times`. An interaction must also have a significant mean change."""
    time_categories = _assign_categories(times, step_length)
    weekdays = time_categories[:, 0]  # only daily steps have interactions, and their first cycle is the weekday
    weekday_means = np.bincount(weekdays, mean_changes) / np.maximum(np.bincount(weekdays), 1)
    residuals = mean_changes - weekday_means[weekdays]
    categories, indices, counts = np.unique(time_categories.ravel(), return_inverse=True, return_counts=True)
    sums = np.bincount(indices, residuals.repeat(time_categories.shape[1]))
    is_significant = np.abs(sums) > _MIN_Z_SCORE * residuals.std() * np.sqrt(counts)
    is_interaction = np.isin(categories // _CYCLE_STRIDE, _INTERACTION_CYCLES)
    return categories[(counts > 1) & (counts < len(times)) & (is_significant | ~is_interaction)]
