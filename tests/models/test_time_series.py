"""Forecasts and imputation, on planted seasons."""

from dataclasses import dataclass, replace
from datetime import date, datetime, timedelta
from zoneinfo import ZoneInfo

import numpy as np
import pandas as pd
import polars as pl
import pytest

import cuvee
from cuvee.metrics.pointwise import compute_rmse

QUICK = {"effort": "quick", "quiet": True}
TIME = pl.col("time")


def build_table(values):
    time, series = np.indices(values.shape).reshape(2, -1)
    return pl.DataFrame({"series": [f"s{index}" for index in series], "time": time, "target": values.ravel()})


def build_seasonal_table(step_count=300, series_count=8):
    """Return a season of 12 steps and noise that all series share, with a level and a scale for each series."""
    random = np.random.default_rng(0)
    shared = 2 * np.sin(np.arange(step_count) * np.pi / 6) + 0.3 * random.normal(size=step_count)
    values = shared[:, None] + 0.05 * random.normal(size=(step_count, series_count))
    return build_table(values * np.linspace(1, 2, series_count) + np.arange(series_count))


TABLE = build_seasonal_table()
TRAIN, TEST = TABLE.filter(TIME < 240), TABLE.filter(TIME >= 240)


@pytest.fixture(scope="module")
def model():
    return cuvee.fit_series(TRAIN, horizon=6, **QUICK)


@pytest.mark.parametrize("horizon", [1, 6, 15])
def test_evaluate_scores_the_forecasts_from_each_origin(model, horizon):
    test = TEST.filter(240 + 2 * horizon > TIME)
    forecasts = pl.concat(model.forecast(TABLE.filter(end > TIME), horizon) for end in (240, 240 + horizon))
    rows = test.join(forecasts, on=["series", "time"])
    assert len(rows) == len(test)
    scores = model.evaluate(test, horizon=horizon).row(-1, named=True)
    errors = rows["target"] - rows["prediction"]
    assert scores["rmse"] == pytest.approx(compute_rmse(rows["target"], rows["prediction"]), rel=1e-4)
    assert scores["wape"] == pytest.approx(errors.abs().sum() / rows["target"].abs().sum(), rel=1e-4)
    assert scores["width"] == pytest.approx((rows["upper"] - rows["lower"]).mean(), rel=1e-4)


def test_forecast_from_a_history_ignores_the_training_values(model):
    history = TABLE.filter(TIME < 50)
    assert replace(model, values=model.values * 0).forecast(history).equals(model.forecast(history))


@pytest.mark.parametrize("horizon", [1, None, 20])
def test_blend_beats_the_seasonal_naive_forecast_with_calibrated_intervals(model, horizon):
    scores = model.evaluate(TEST, horizon=horizon)
    errors = dict(scores.select("predictor", "rmse").iter_rows())
    assert errors["blend"] < 0.95 * errors["seasonal naive"] < 0.5 * errors["last value"]
    assert 0.65 < scores["coverage"][-1] < 0.95


def test_default_horizon_is_that_of_the_fit(model):
    assert model.forecast()["step"].to_list() == [1, 2, 3, 4, 5, 6] * 8
    assert model.predict(TRAIN)["step"].to_list() == [1] * 8


def test_exactly_periodic_series_is_forecast_exactly():
    values = np.tile(np.random.default_rng(0).normal(size=(9, 3)), (22, 1))
    forecast = cuvee.fit_series(build_table(values[:180]), **QUICK).forecast(horizon=18)
    np.testing.assert_allclose(forecast["prediction"], values[180:].T.ravel(), atol=0.01)


def test_one_step_model_that_loses_to_the_seasonal_naive_forecast_is_dropped():
    @dataclass(frozen=True)
    class Constant:
        def fit(self, data, seed):
            return self

        def estimate(self, queries):
            return cuvee.Estimates({"zero": np.zeros(len(queries), np.float32)})

    weak = cuvee.fit_series(TRAIN, predictors=[Constant()], **QUICK)
    assert weak.forecaster.one_step is None
    errors = dict(weak.evaluate(TEST).select("predictor", "rmse").iter_rows())
    assert errors["blend"] < errors["seasonal naive"]


def test_one_step_model_learns_a_coefficient_for_each_series():
    values, coefficients = np.random.default_rng(0).normal(size=(300, 6)), np.tile([0.8, -0.8], 3)
    for step in range(1, len(values)):
        values[step] += coefficients * values[step - 1]
    table = build_table(values)
    scores = cuvee.fit_series(table.filter(TIME < 240), **QUICK).evaluate(table.filter(TIME >= 240))
    errors = dict(scores.select("predictor", "rmse").iter_rows())
    assert errors["blend"] < 1.15 < errors["pooled"]


def test_interval_of_a_random_walk_widens_with_the_square_root_of_the_step():
    values = np.random.default_rng(0).normal(size=(200, 20)).cumsum(axis=0)
    forecast = cuvee.fit_series(build_table(values), horizon=9, **QUICK).forecast(horizon=36)
    std = forecast["std"].to_numpy().reshape(20, 36).mean(axis=0)
    np.testing.assert_allclose(std[[0, 3, 8, 35]], [1, 2, 3, 6], rtol=0.3)


def test_only_non_negative_series_are_bounded_by_zero():
    counts = np.random.default_rng(0).poisson(0.4, size=(100, 4)).astype(float)
    counts[:, 0] -= 0.01
    model = cuvee.fit_series(build_table(counts), **QUICK)
    lower = model.forecast(horizon=20, level=0.99)["lower"].to_numpy().reshape(4, 20)
    assert lower[0].min() < 0 == lower[1:].min()
    assert model.forecast(build_table(counts - 5))["prediction"].max() < 0


BUSINESS_DAYS = [day for offset in range(54) if (day := date(2024, 1, 1) + timedelta(offset)).weekday() < 5]
TOKYO = ZoneInfo("Asia/Tokyo")


@pytest.mark.parametrize(
    "times",
    [
        pytest.param(list(range(100, 200, 5)), id="counter"),
        pytest.param(list(range(30_000, 30_020)), id="spreadsheet days"),
        pytest.param([0.5 * step for step in range(20)], id="floats"),
        pytest.param([1_700_000_000_000 + 60_000 * step for step in range(20)], id="milliseconds"),
        pytest.param([*BUSINESS_DAYS, date(2024, 2, 26)], id="business days"),
        pytest.param([date(2020 + month // 12, month % 12 + 1, 1) for month in range(28)], id="month starts"),
        pytest.param([date(2020 + n // 4, n % 4 * 3 + 1, 1) - timedelta(1) for n in range(20)], id="quarter ends"),
        pytest.param([datetime(2024, 1, 1, hour, tzinfo=TOKYO) for hour in range(20)], id="time zone"),
    ],
)
def test_forecast_continues_the_times_in_their_type(times):
    table = pl.DataFrame({"series": "a", "time": times, "target": np.sin(np.arange(len(times)))})
    actual = cuvee.fit_series(table[:-3], **QUICK).forecast(horizon=3)["time"]
    assert actual.dtype == table["time"].dtype and actual.to_list() == times[-3:]


def test_fill_uses_the_other_series(model):
    is_hidden = TEST["series"] == "s3"
    filled = model.fill(TEST.with_columns(pl.when(~is_hidden).then("target")))
    assert filled.filter(~is_hidden).equals(TEST.filter(~is_hidden))
    assert compute_rmse(TEST.filter(is_hidden)["target"], filled.filter(is_hidden)["target"]) < 0.2


def test_new_series_with_a_short_history_follows_the_season(model):
    table = TABLE.filter(TIME >= 220, series="s7").with_columns(series=pl.lit("new"))
    forecast = model.forecast(table.filter(TIME < 240))
    expected = 7 + 4 * np.sin(np.arange(6) * np.pi / 6)
    assert compute_rmse(expected, forecast["prediction"]) < 2 * 0.6  # twice the std of the noise


def test_saved_model_and_other_thread_count_give_the_same_forecasts(model, tmp_path):
    cuvee.fit_series(TRAIN, horizon=6, threads=1, **QUICK).save(tmp_path / "model")
    assert cuvee.load(tmp_path / "model").forecast(horizon=8).equals(model.forecast(horizon=8))


def test_model_of_a_pandas_table_returns_pandas_tables():
    table = pd.DataFrame(build_seasonal_table(30, 2).to_dict(as_series=False))
    model = cuvee.fit_series(table, **QUICK)
    gaps = table.assign(target=table["target"].where(table["time"] != 5)).set_axis(table.index + 100)
    results = model.forecast(), model.evaluate(table), model.predict(table), (filled := model.fill(gaps))
    assert all(isinstance(result, pd.DataFrame) for result in results)
    assert filled.index.equals(gaps.index) and filled["target"].notna().all()


@pytest.mark.parametrize(
    "table",
    [
        build_seasonal_table(4, 1),
        build_seasonal_table(12, 1),
        build_seasonal_table(12, 2).with_columns(target=1.0),
        build_seasonal_table(60, 3).with_columns(target=0.0),
        build_seasonal_table(60, 5).sample(fraction=0.3, seed=0),
    ],
)
def test_degenerate_table_gives_finite_forecasts(table):
    forecast = cuvee.fit_series(table, quiet=True).forecast(horizon=12)
    assert np.isfinite(forecast.select("prediction", "std", "lower", "upper").to_numpy()).all()


@pytest.mark.parametrize(
    ("table", "options", "message"),
    [
        (TRAIN.vstack(TRAIN.head(1)), {}, "occurs twice in one series"),
        (TRAIN.filter(TIME < 3), {}, "at least 4 distinct times"),
        (TRAIN, {"horizon": 81}, "horizon must be at most 80"),
        (TRAIN, {"horizon": 0}, "horizon must be an integer"),
        (TRAIN, {"target": "time"}, "three different columns"),
    ],
)
def test_invalid_input_is_rejected(table, options, message):
    with pytest.raises(cuvee.CuveeError, match=message):
        cuvee.fit_series(table, **options)
