"""Direct multi-step forecasts: one regression from a window of values to every step of the horizon."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_floats
from cuvee.data.dataset import Dataset, Features, Queries
from cuvee.data.feedback import FeedbackName
from cuvee.predictors.time_series.windows import unwrap_matrix
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored

SERIES, WINDOW, STEP, DATE = range(4)
"""The modes: the series, the window of values, the number of steps ahead, and the calendar of the forecast step."""

LAST_VALUE, SEASONAL_NAIVE = "last value", "seasonal naive"

_REWEIGHTING_COUNT = 3
_ERROR_FLOOR = 0.2
"""This fraction of the mean absolute error is added to each error before its reciprocal becomes a weight."""
_PENALTIES = 10.0 ** np.arange(-1, 5.5, 0.5)
_VALIDATION_FRACTION = 0.25
_SERIES_PENALTY = 50.0
_CALENDAR_PENALTY = 5.0
_MAX_ROWS_PER_SERIES = 8000
_MAX_MEDIAN_SEASONS = 7


@dataclass(frozen=True)
class Autoregression:
    """A ridge regression shared by all series, reweighted toward the absolute error.

    Each series adds its own regularized combination of that forecast and the seasonal ones, and each date adds a
    calendar effect. `season_lengths` is in steps, and its first entry defines the seasonal naive forecast.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("ratings",)

    season_lengths: tuple[int, ...]

    def fit(self, data: Dataset, seed: int) -> FittedAutoregression:
        """Return the coefficients for `data`, which has the four modes, and window codes in order of time."""
        check_feedback(self, data)
        window_codes, rows = np.unique(data.codes[WINDOW], return_inverse=True)
        windows, columns = unwrap_matrix(_get_features(data, WINDOW))[window_codes], data.codes[STEP] - 1
        targets = np.full((len(windows), data.sizes[STEP] - 1), np.nan, np.float32)
        targets[rows, columns] = data.target
        coefficients = _fit_shared_coefficients(windows, targets, (*self.season_lengths, 1)[0])

        components = _compute_components(windows, coefficients, self.season_lengths, rows, columns)
        residuals = data.target - components[:, 0]
        dates = unwrap_matrix(_get_features(data, DATE))
        calendar_effects = _fit_calendar_effects(dates, data.codes[DATE], residuals)
        residuals -= (dates @ calendar_effects)[data.codes[DATE]]
        return FittedAutoregression(
            season_lengths=self.season_lengths,
            coefficients=coefficients,
            series_weights=_fit_series_weights(data, components, residuals, seed),
            calendar_effects=calendar_effects,
        )


@stored("cuvee.fitted_autoregression")
class FittedAutoregression:
    baseline_names: ClassVar[tuple[str, ...]] = (LAST_VALUE, SEASONAL_NAIVE)

    season_lengths: tuple[int, ...]
    coefficients: Floats
    """A row for each position in the window and a column for each step ahead."""
    series_weights: Floats
    """For each series code, the weights of the components that correct the shared forecast."""
    calendar_effects: Floats

    def estimate(self, queries: Queries) -> Estimates:
        """Return the regression's forecast and the naive ones. The main estimate, used without validation, is naive."""
        window_features, rows = queries.query_features[WINDOW]
        date_features, date_rows = queries.query_features[DATE]
        windows, columns = unwrap_matrix(window_features), queries.codes[STEP] - 1
        components = _compute_components(windows, self.coefficients, self.season_lengths, rows, columns)
        shared = components[:, 0] + (unwrap_matrix(date_features) @ self.calendar_effects)[date_rows]
        values = {
            "autoregression": shared + np.vecdot(components, self.series_weights[queries.codes[SERIES]]),
            "window mean": windows.mean(axis=1)[rows],
            LAST_VALUE: windows[rows, -1],
        }
        if self.season_lengths:
            values |= {SEASONAL_NAIVE: components[:, 1], "seasonal median": components[:, 2]}
        lag = (*self.season_lengths, 1)[0]
        naive_errors = np.abs(windows[:, lag:] - windows[:, :-lag]).mean(axis=1)
        signals = {"log step": as_floats(np.log(columns + 1)), "log naive error": np.log(naive_errors + 0.01)[rows]}
        return Estimates(values, signals, SEASONAL_NAIVE if self.season_lengths else LAST_VALUE)

    def check(self) -> None:
        is_valid = self.coefficients.ndim == 2 and all(0 < n < len(self.coefficients) for n in self.season_lengths)
        require(is_valid, "FittedAutoregression.season_lengths must be shorter than the window")


def _get_features(data: Dataset, mode: int) -> Features:
    features = data.modes[mode].features
    assert features is not None
    return features


def _compute_components(
    windows: Floats, coefficients: Floats, season_lengths: tuple[int, ...], rows: Codes | Longs, columns: Codes
) -> Floats:
    """Return, for each window in `rows` and step in `columns`, the shared forecast and two forecasts per season."""
    components = [(windows @ coefficients)[rows, columns]]
    for length in season_lengths:
        season_count = min(windows.shape[1] // length, _MAX_MEDIAN_SEASONS)
        phases = windows[:, -season_count * length :].reshape(len(windows), season_count, length)
        phases = phases[:, :, : coefficients.shape[1]]
        components += [phases[rows, -1, columns % length], np.median(phases, axis=1)[rows, columns % length]]
    return np.column_stack(components)


def _fit_shared_coefficients(windows: Floats, targets: Floats, season_length: int) -> Floats:
    """Run iteratively reweighted ridge regression. A NaN target takes its forecast, so all steps share one solve."""
    is_observed = ~np.isnan(targets)
    forecasts = windows[:, np.arange(targets.shape[1]) % season_length - season_length]
    weights = np.ones(len(windows), np.float32)
    for _ in range(_REWEIGHTING_COUNT):
        completed = np.where(is_observed, targets, forecasts)
        roots = np.sqrt(weights / weights.mean())[:, None]
        coefficients = _solve_ridge(windows * roots, completed * roots)
        forecasts = windows @ coefficients
        weights = _compute_robust_weights(np.abs(completed - forecasts).mean(axis=1, where=is_observed))
    return coefficients


def _solve_ridge(design: Floats, targets: Floats) -> Floats:
    """Return the ridge coefficients, with the penalty that best predicts the last rows from the earlier ones.

    The rows are in order of time. Random splits would choose too weak a penalty, since windows overlap.
    """
    cutoff = int(len(design) * (1 - _VALIDATION_FRACTION))
    train_gram, train_moments = design[:cutoff].T @ design[:cutoff], design[:cutoff].T @ targets[:cutoff]
    test_gram, test_moments = design[cutoff:].T @ design[cutoff:], design[cutoff:].T @ targets[cutoff:]
    eigenvalues, eigenvectors = np.linalg.eigh(train_gram.astype(np.float64))
    projections = eigenvectors.T @ train_moments

    def compute_error(penalty: float) -> float:
        coefficients = eigenvectors @ (projections / (np.maximum(eigenvalues, 0) + penalty)[:, None])
        return float(np.vdot(coefficients, test_gram @ coefficients - 2 * test_moments))

    regularization = min(_PENALTIES, key=compute_error) * np.eye(design.shape[1])
    return as_floats(np.linalg.solve(train_gram + test_gram + regularization, train_moments + test_moments))


def _compute_robust_weights(errors: Floats | Doubles) -> Floats:
    """Return the weights under which a squared loss approximates the absolute `errors`."""
    return as_floats(1 / (errors + _ERROR_FLOOR * errors.mean() + 1e-6))


def _fit_calendar_effects(dates: Floats, date_codes: Codes, residuals: Floats) -> Floats:
    """Regress each date's mean residual on its indicators. Series move together, so a date is one observation."""
    counts = np.bincount(date_codes, minlength=len(dates))
    mean_residuals = np.bincount(date_codes, residuals, len(dates))[counts > 0] / counts[counts > 0]
    design = dates[counts > 0]
    gram = design.T @ design + _CALENDAR_PENALTY * np.eye(design.shape[1])
    return as_floats(np.linalg.solve(gram, design.T @ mean_residuals))


def _fit_series_weights(data: Dataset, components: Floats, residuals: Floats, seed: int) -> Floats:
    """Return, for each series, the reweighted ridge regression of its `residuals` on its `components`."""
    indptr, grouped_rows = data.group_by(SERIES)
    weights, random = np.zeros((data.sizes[SERIES], components.shape[1]), np.float32), np.random.default_rng(seed)
    penalty = _SERIES_PENALTY * np.sqrt(data.sizes[STEP]) * np.eye(components.shape[1])  # a window's rows correlate
    for code in np.flatnonzero(np.diff(indptr)):
        rows = grouped_rows[indptr[code] : indptr[code + 1]]
        if len(rows) > _MAX_ROWS_PER_SERIES:
            rows = random.choice(rows, _MAX_ROWS_PER_SERIES, replace=False)
        design, targets = components[rows], residuals[rows]
        for _ in range(_REWEIGHTING_COUNT):
            row_weights = _compute_robust_weights(np.abs(targets - design @ weights[code]))
            weighted = design.T * (row_weights / row_weights.mean())
            weights[code] = np.linalg.solve(weighted @ design + penalty, weighted @ targets)
    return weights
