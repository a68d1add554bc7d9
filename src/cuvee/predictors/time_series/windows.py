"""The standardized window of a series' latest values, from which all steps of a horizon are forecast."""

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs
from cuvee.data.dataset import Features
from cuvee.data.sparse import Sparse
from cuvee.predictors.time_series.lag_features import Examples
from cuvee.predictors.time_series.panel import compute_nan_mean, fill_forward
from cuvee.utils.parallel import parallel_map, split_range

_MIN_SCALE_FRACTION = 0.05
"""This fraction of a series' mean absolute change is added to each window's scale, which a constant window lacks."""
_VALUES_PER_BATCH = 2**19


def encode_windows(
    values: Doubles, scales: Doubles, origins: Longs, series: Longs, window_length: int, season_length: int
) -> Examples:
    """Return the `window_length` values up to each of `origins`, centered on the mean of the latest season.

    `scales` has the mean absolute change of each column of `values`. Each of `series` must have a value by its origin.
    """
    padded = np.pad(fill_forward(values)[0].T, ((0, 0), (window_length - 1, 0)), constant_values=np.nan)
    all_windows = np.lib.stride_tricks.sliding_window_view(padded, window_length, axis=1)
    matrix = np.zeros((len(origins) + 1, window_length), np.float32)
    level, scale = np.empty((2, len(origins)))

    def encode_batch(batch: slice) -> None:
        windows = all_windows[series[batch], origins[batch]]
        is_short = np.isnan(windows[:, 0])
        windows[is_short] = _extend_backward(windows[is_short], season_length)
        level[batch] = windows[:, -season_length:].mean(axis=1)
        mean_deviations = np.abs(windows - windows.mean(axis=1, keepdims=True)).mean(axis=1)
        scale[batch] = mean_deviations + _MIN_SCALE_FRACTION * scales[series[batch]]
        matrix[1:][batch] = (windows - level[batch, None]) / scale[batch, None]

    parallel_map(encode_batch, split_range(len(origins), _VALUES_PER_BATCH // window_length))
    return Examples(wrap_matrix(matrix, "window"), level, scale)


def wrap_matrix(matrix: Floats, name: str) -> Features:
    """Return the dense `matrix` as one group of features, whose values keep the matrix's layout."""
    return Features(matrix=Sparse.from_dense(matrix), groups=np.zeros(matrix.shape[1], np.int32), names=(name,))


def unwrap_matrix(features: Features) -> Floats:
    """Return `features` as a dense matrix, without a copy if every entry is stored."""
    matrix = features.matrix
    if len(matrix.values) == len(matrix) * matrix.column_count:
        return matrix.values.reshape(len(matrix), matrix.column_count)
    return matrix.scipy.toarray()


def forecast_seasonal_naive(values: Doubles, origins: Longs, series: Longs, steps_ahead: Longs, length: int) -> Doubles:
    """Return the value at the same phase of the latest season of `length` steps, or else the last value."""
    filled = fill_forward(values)[0]
    rows = origins - (-steps_ahead % length)
    forecasts = np.where(rows >= 0, filled[np.maximum(rows, 0), series], np.nan)
    return np.where(np.isnan(forecasts), filled[origins, series], forecasts)


def _extend_backward(windows: Doubles, season_length: int) -> Doubles:
    """Return `windows` with the steps before a series' start filled by repeating its first season, or by its mean."""
    positions = np.arange(windows.shape[1])
    starts = np.isnan(windows).sum(axis=1, keepdims=True)
    sources = np.where(positions < starts, starts + (positions - starts) % season_length, positions)
    extended = np.take_along_axis(windows, np.minimum(sources, positions[-1]), axis=1)
    return np.where(sources < len(positions), extended, compute_nan_mean(windows, 1)[:, None])
