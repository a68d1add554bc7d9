"""The features from which a series' next value is forecast: lags, moving averages, seasons and the calendar."""

from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats
from cuvee.data.dataset import Features
from cuvee.data.sparse import Sparse
from cuvee.predictors.time_series.calendar import Calendar
from cuvee.predictors.time_series.panel import (
    MAX_STANDARDIZED_VALUE,
    Panel,
    compute_moving_average,
    compute_nan_mean,
    fill_forward,
    replace_zero_scales,
    shift_rows,
)
from cuvee.predictors.time_series.seasonality import find_periods
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

_LAG_COUNT = 5
_LEVEL_HALF_LIFE, _SCALE_HALF_LIFE = 8, 64
_FEATURE_HALF_LIVES = (2, 32, 128)
_HINGE_KNOTS = (1, 3)
_PRIOR_SERIES_COUNT = 4
"""The mean over series is shrunk as if this many further series were zero."""
_FEATURE_SCALE = 4
"""The numeric features are divided by this, which gives them about the magnitude of the calendar indicators."""


class Examples(NamedTuple):
    """The features of some forecast origins. A forecast is `level + scale * estimate`."""

    features: Features
    level: Doubles
    scale: Doubles


@stored("cuvee.lag_encoder")
class LagEncoder:
    """Encodes what is known about a series at a step, without any later value or time."""

    periods: Doubles
    """The seasonal periods in seconds."""
    calendar: Calendar
    scales: Doubles
    """For each series code, the mean absolute change in training. It is the prior of a short history's scale."""
    series_count: int
    """The number of series in training."""

    @classmethod
    def fit(cls, panel: Panel, has_dates: bool) -> Self:
        """Return the encoder with the scales, seasons and calendar of `panel`."""
        times, values = panel
        changes = values - shift_rows(fill_forward(values)[0])
        scales = replace_zero_scales(compute_nan_mean(np.abs(changes), 0))
        changes /= scales
        mean_changes = compute_nan_mean(np.clip(changes, -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE), 1)
        return cls(
            periods=find_periods(times, changes, has_dates),
            calendar=Calendar.fit(times, has_dates, mean_changes),
            scales=np.append(np.median(scales), scales),
            series_count=values.shape[1],
        )

    def encode(self, panel: Panel, codes: Codes, origins: Longs, series: Longs) -> Examples:
        """Return an example for each step in `origins` and column in `series`. `codes` has each column's code."""
        times, values = panel
        last_values, ages = fill_forward(values)
        levels = compute_moving_average(values, _LEVEL_HALF_LIFE)
        scales = compute_moving_average(np.abs(values - shift_rows(last_values)), _SCALE_HALF_LIFE, self.scales[codes])
        steps, step_indices = np.unique(origins, return_inverse=True)

        def compute_deviations(source: Doubles, rows: Longs, level_rows: Longs = steps) -> tuple[Floats, Floats]:
            """Return (source[rows] − levels[level_rows]) / scale for each example, and its mean over series."""
            deviations = (source[rows] - levels[level_rows]) / scales[steps]
            deviations[(rows < 0) | (level_rows < 0)] = np.nan
            deviations = np.clip(deviations, -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE)
            series_deviations = as_floats(np.nan_to_num(deviations[step_indices, series]))
            return series_deviations, self._average_over_series(deviations)[step_indices]

        recent = [compute_deviations(last_values, np.maximum(steps - lag, -1)) for lag in range(_LAG_COUNT)]
        for half_life in _FEATURE_HALF_LIVES:
            recent.append(compute_deviations(compute_moving_average(values, half_life), steps))
        seasonal = []
        for period in self.periods:
            # The step one period before the forecast step, and its predecessor.
            tolerance = min(self.calendar.step_length, period) / 2
            rows = np.searchsorted(times, times[steps] - period + tolerance).clip(max=steps)
            seasonal += [
                compute_deviations(values, rows, rows - 1),
                compute_deviations(last_values, rows - 1, rows - 1),
            ]

        hinges = [np.maximum(sign * recent[0][0] - knot, 0) for sign in (1, -1) for knot in _HINGE_KNOTS]
        log_ages = as_floats(np.log1p(np.nan_to_num(ages[origins, series])))
        groups = {
            "own past": [column for column, _ in recent] + hinges + [log_ages],
            "all series' past": [mean for _, mean in recent],
            "seasons": [column for column, _ in seasonal] + [mean for _, mean in seasonal],
        }
        indicators = self.calendar.encode_times(self.calendar.extrapolate_times(times[steps], 1)[:, 0])
        features = _build_features(groups, indicators, step_indices)
        return Examples(features, levels[origins, series], scales[origins, series])

    def _average_over_series(self, deviations: Doubles) -> Floats:
        """Return the mean of each row, shrunk toward zero where it has fewer series than training had."""
        counts = np.count_nonzero(~np.isnan(deviations), axis=1)
        training_shrinkage = self.series_count / (self.series_count + _PRIOR_SERIES_COUNT)
        shrinkage = counts / (counts + _PRIOR_SERIES_COUNT) / training_shrinkage
        return as_floats(compute_nan_mean(deviations, 1) * np.minimum(shrinkage, 1))

    def check(self) -> None:
        is_valid = are_parallel_vectors(self.periods) and self.scales.shape == (self.series_count + 1,)
        require(is_valid, "LagEncoder must have a vector of periods and a scale for each series code")


def _build_features(groups: dict[str, list[Floats]], indicators: Floats, indicator_rows: Longs) -> Features:
    """Return an empty row, then for each example the columns of `groups` and its row of `indicators`."""
    from scipy.sparse import csr_array, hstack

    columns = [column for group in groups.values() for column in group]
    numbers = np.zeros((len(indicator_rows) + 1, len(columns)), np.float32)
    np.divide(np.array(columns).T, _FEATURE_SCALE, out=numbers[1:])
    calendar = csr_array(np.pad(indicators, ((1, 0), (0, 0))))[np.append(0, indicator_rows + 1)]
    column_counts = {name: len(group) for name, group in groups.items()} | {"calendar": indicators.shape[1]}
    column_counts = {name: count for name, count in column_counts.items() if count}
    return Features(
        matrix=Sparse.from_scipy(hstack([Sparse.from_dense(numbers).scipy, calendar], "csr")),
        groups=as_codes(np.repeat(np.arange(len(column_counts)), list(column_counts.values()))),
        names=tuple(column_counts),
    )
