"""Forecasts of electricity use and of trading volumes, and imputation of stock returns."""

from functools import partial
from typing import Any

import numpy as np
import polars as pl

from benchmarks.definitions import Benchmark, Clock, Competitor, Data

_HOURS_PER_DAY = 24
_MIN_FULL_RUN_ROWS = 100_000
"""A smaller training table is the warm-up run, which needs only one forecast."""
_HIDDEN_STRIDE = 10


def _run_rolling_forecast(data: Data, clock: Clock, target: str, horizon: int) -> Any:
    """Forecast each block of `horizon` test steps from a history that ends before it."""
    from cuvee import fit_series

    with clock("fit"):
        model = fit_series(data.train, target=target, horizon=horizon, quiet=True)
    rows, times, forecasts = data.train.vstack(data.test), data.test["time"].unique().sort(), []
    for start in range(0, len(times) if len(data.train) > _MIN_FULL_RUN_ROWS else 1, horizon):
        with clock("predict"):
            forecast = model.forecast(rows.filter(pl.col("time") < times[start]))
        # The test table's times replace the expected ones, which do not skip holidays.
        steps = times.slice(start, horizon).to_frame().with_columns(step=pl.int_range(1, pl.len() + 1))
        forecasts.append(forecast.drop("time").join(steps, on="step"))
    return data.test.join(pl.concat(forecasts), on=("series", "time"), how="left", maintain_order="left")["prediction"]


def _run_naive_forecast(data: Data, clock: Clock, target: str, lag: int) -> Any:
    lagged = pl.col(target).shift(lag).over("series", order_by="time")
    return data.train.vstack(data.test).select(lagged).to_series().tail(len(data.test))


def _score_electricity(data: Data, forecasts: pl.Series) -> dict[str, float]:
    return {"weighted absolute error": (data.test["value"] - forecasts).abs().sum() / data.test["value"].sum()}


def _score_volumes(data: Data, forecasts: pl.Series) -> dict[str, float]:
    """Return the RMSE, and the number of rows that are a stock's first day and so have no forecast."""
    return {"RMSE": ((data.test["log_volume"] - forecasts) ** 2).mean() ** 0.5, "without": forecasts.null_count()}


def _list_series(data: Data) -> pl.Series:
    return data.train.vstack(data.test)["series"].unique().sort()


def _find_hidden_rows(data: Data) -> pl.Series:
    return data.test["series"].is_in(_list_series(data).gather_every(_HIDDEN_STRIDE).to_list())


def _run_imputation(data: Data, clock: Clock) -> Any:
    from cuvee import fit_series

    with clock("fit"):
        model = fit_series(data.train, target="log_return", quiet=True)
    with clock("predict"):
        return model.fill(data.test.with_columns(pl.when(~_find_hidden_rows(data)).then("log_return")))["log_return"]


def _run_ridge_imputation(data: Data, clock: Clock) -> Any:
    """Regress the hidden series on the others, with the penalty chosen by leave-one-out cross-validation."""
    from sklearn.linear_model import RidgeCV

    panel = data.train.vstack(data.test).pivot("series", index="time", values="log_return").fill_null(0).sort("time")
    step_count, names = data.train["time"].n_unique(), _list_series(data)
    train, test = panel[:step_count], panel[step_count:]
    is_hidden = np.arange(len(names)) % _HIDDEN_STRIDE == 0
    observed, hidden = names.filter(~is_hidden).to_list(), names.filter(is_hidden).to_list()
    with clock("fit"):
        ridge = RidgeCV(np.logspace(-2, 1, 7)).fit(train[observed].to_numpy(), train[hidden].to_numpy())
    predictions = pl.DataFrame(ridge.predict(test[observed].to_numpy()), hidden, orient="row")
    rows = predictions.with_columns(test["time"]).unpivot(index="time", variable_name="series")
    return data.test.join(rows, on=("series", "time"), how="left", maintain_order="left")["value"]


def _score_returns(data: Data, imputed: pl.Series) -> dict[str, float]:
    errors = (data.test["log_return"] - imputed).filter(_find_hidden_rows(data))
    return {"RMSE × 100": 100 * (errors**2).mean() ** 0.5}


BENCHMARKS = [
    Benchmark(
        "electricity",
        [
            Competitor("forecast, cuvee", partial(_run_rolling_forecast, target="value", horizon=_HOURS_PER_DAY)),
            Competitor(
                "forecast, last week", partial(_run_naive_forecast, target="value", lag=7 * _HOURS_PER_DAY), "polars"
            ),
        ],
        _score_electricity,
    ),
    Benchmark(
        "sp500",
        [
            Competitor("forecast, cuvee", partial(_run_rolling_forecast, target="log_volume", horizon=1)),
            Competitor("forecast, last value", partial(_run_naive_forecast, target="log_volume", lag=1), "polars"),
        ],
        _score_volumes,
    ),
    Benchmark(
        "sp500",
        [Competitor("fill, cuvee", _run_imputation), Competitor("fill, ridge", _run_ridge_imputation, "sklearn")],
        _score_returns,
    ),
]
