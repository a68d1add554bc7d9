"""The calendar, the windows, the ridge solver and the kernel of the time series predictors."""

import numpy as np
import pytest
from sklearn.linear_model import Ridge

from cuvee.predictors.time_series.autoregression import _PENALTIES, _solve_ridge
from cuvee.predictors.time_series.calendar import Calendar
from cuvee.predictors.time_series.lag_features import LagEncoder
from cuvee.predictors.time_series.panel import Panel
from cuvee.predictors.time_series.series_kernel import compute_conditional_moments
from cuvee.predictors.time_series.windows import encode_windows, forecast_seasonal_naive, unwrap_matrix
from cuvee.storage.migrations import migrate_object

DAYS = np.arange("2020-01-01", "2024-01-01", dtype="M8[D]")
TIMES = DAYS.astype("M8[s]").astype(float)
WEEKDAYS = np.array([day.weekday() for day in DAYS.tolist()])
WEEKS = np.array([(day.day - 1) // 7 for day in DAYS.tolist()])


def has_column(matrix, expected):
    return (expected[:, None] == matrix).all(axis=0).any()


@pytest.mark.parametrize(("weekday", "week"), [(1, 1), (4, 2)])
def test_calendar_selects_the_weekday_of_the_month_that_has_an_effect(weekday, week):
    is_planted = (weekday == WEEKDAYS) & (week == WEEKS)
    noise = np.random.default_rng(0).normal(size=len(DAYS))
    assert has_column(Calendar.fit(TIMES, True, noise + 2 * is_planted).encode_times(TIMES), is_planted)
    assert not has_column(Calendar.fit(TIMES, True, noise).encode_times(TIMES), is_planted)


def test_format_1_calendar_keeps_its_columns():
    fields = {"gaps": np.full(168, 86_400.0), "calendar": np.array([4, 202, 207, 210]), "dated": True}
    calendar = migrate_object(1, "lags", fields, lambda tag, values: Calendar(**values))[1]["calendar"]
    is_friday, is_last_month = WEEKDAYS == 4, np.array([day.month % 3 == 0 for day in DAYS.tolist()])
    is_third_friday = is_friday & (WEEKS == 2)
    expected = [is_friday, is_third_friday & ~is_last_month, is_third_friday & is_last_month, ~is_friday]
    np.testing.assert_array_equal(calendar.encode_times(TIMES), np.column_stack(expected))


def test_features_of_an_origin_ignore_all_later_values():
    values = np.random.default_rng(0).normal(size=(90, 4)) + np.arange(90)[:, None] % 7
    encoder, altered = LagEncoder.fit(Panel(TIMES[:90], values), True), values.copy()
    altered[61:] = 1e6
    origins, series = np.full(4, 60), np.arange(4)
    for encode in (
        lambda source: encoder.encode(Panel(TIMES[:90], source), series + 1, origins, series),
        lambda source: encode_windows(source, np.ones(4), origins, series, 21, 7),
    ):
        expected, actual = encode(values), encode(altered)
        np.testing.assert_array_equal(actual.features.matrix.values, expected.features.matrix.values)
        np.testing.assert_array_equal(actual[1:], expected[1:])


def test_window_repeats_the_first_season_and_fills_gaps_forward():
    values = np.array([[np.nan, 1, 2, 3, np.nan, 5]]).T
    features, level, scale = encode_windows(values, np.ones(1), np.array([5]), np.array([0]), 9, 3)
    np.testing.assert_allclose(level + scale * unwrap_matrix(features)[1], [3, 1, 2, 3, 1, 2, 3, 3, 5], atol=1e-5)


def test_seasonal_naive_forecast_repeats_the_latest_season():
    values, series, steps_ahead = np.arange(10.0)[:, None], np.zeros(5, int), np.arange(1, 6)
    assert forecast_seasonal_naive(values, np.full(5, 6), series, steps_ahead, 3).tolist() == [4, 5, 6, 4, 5]
    assert forecast_seasonal_naive(values, np.full(5, 1), series, steps_ahead, 3).tolist() == [1, 0, 1, 1, 0]


def test_ridge_penalty_minimizes_the_error_on_the_last_rows():
    random = np.random.default_rng(0)
    design = random.normal(size=(40, 12)).astype(np.float32)
    targets = (0.5 * design[:, :3] + random.normal(size=(40, 3))).astype(np.float32)

    def compute_error(penalty):
        ridge = Ridge(penalty, fit_intercept=False).fit(design[:30], targets[:30])
        return np.square(targets[30:] - ridge.predict(design[30:])).sum()

    expected = Ridge(min(_PENALTIES, key=compute_error), fit_intercept=False).fit(design, targets).coef_.T
    np.testing.assert_allclose(_solve_ridge(design, targets), expected, atol=1e-5)


def test_conditional_moments_match_the_covariance_form():
    root, scores = np.random.default_rng(0).normal(size=(5, 9)), np.array([[0.3, np.nan, -1, np.nan, 0.5]])
    kernel = root @ root.T
    means, variances = compute_conditional_moments(np.linalg.inv(kernel), scores)
    for column in range(5):
        others = [other for other in (0, 2, 4) if other != column]
        coefficients = np.linalg.solve(kernel[np.ix_(others, others)], kernel[others, column])
        assert means[0, column] == pytest.approx(scores[0, others] @ coefficients)
        assert variances[column] == pytest.approx(kernel[column, column] - kernel[column, others] @ coefficients)
