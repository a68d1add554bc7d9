"""The model of many related time series."""

from typing import Any, Unpack

import numpy as np
import polars as pl

from cuvee.arrays import Doubles, Mask, as_codes, as_longs
from cuvee.data.dataset import UNKNOWN
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import TableLibrary, convert_and_align, convert_to_input_type, get_table_library
from cuvee.data.parsing.numbers import reject_values
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.entities import EntityEncoder, ModeQueries
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.metrics.pointwise import compute_coverage, compute_mae, compute_rmse
from cuvee.models.base import BaseModel, model_method
from cuvee.models.tables import open_test_table, read_targets
from cuvee.models.time_series_forecasting import Forecaster, ForecastRequest, Forecasts
from cuvee.models.time_series_imputation import Imputer
from cuvee.models.time_series_tables import Observations, TimeType
from cuvee.options import CommonOptions
from cuvee.predictors.time_series.autoregression import LAST_VALUE, SEASONAL_NAIVE
from cuvee.predictors.time_series.panel import Panel, fill_forward
from cuvee.predictors.time_series.windows import forecast_seasonal_naive
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored


@stored("cuvee.series_model")
class SeriesModel(BaseModel):
    """Forecasts related time series and imputes their missing values. `cuvee.fit_series` returns one."""

    description = "a model of series"

    series: EntityEncoder
    time: str
    target: str
    parse_options: ParseOptions
    time_type: TimeType
    library: TableLibrary
    """The library of the training table."""
    times: Doubles
    values: Doubles
    """The training panel, with a column for each series code from 1."""
    is_non_negative: Mask
    """For each series code, whether training had no negative value. For `UNKNOWN`, whether no series had one."""
    default_horizon: int
    forecaster: Forecaster
    imputer: Imputer

    @model_method()
    def forecast(
        self,
        history: Source = None,
        horizon: int | None = None,
        *,
        level: float = 0.8,
        static: Source = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Forecast the steps after the last time in `history`, for each series that has a value in it.

        Parameters
        ----------
        history
            A table of series, times and targets, which are the only values used. Default: the training table.
        horizon
            The number of steps. Default: the `horizon` given to `fit_series`, or else 1.
        level
            The coverage of the prediction intervals.
        static
            A feature table of series that were not in training.

        Returns
        -------
        table
            The columns series, step, time, prediction, std, lower and upper.

        Raises
        ------
        DataError
            If `history` has no value, or two rows with the same series and time.
        """
        horizon = horizon or self.default_horizon
        panel, ids = (Panel(self.times, self.values), self.series.ids) if history is None else self._read_panel(history)
        columns = np.flatnonzero(~np.isnan(panel.values).all(axis=0))
        panel, names = Panel(panel.times, panel.values[:, columns]), ids.decode(as_codes(columns + 1))
        series, origins = np.arange(len(columns)), np.full(len(columns), len(panel.times) - 1)
        request = ForecastRequest(panel, self._encode_series(names, static), origins, series)
        forecasts = self._forecast_steps(request, horizon, level)
        times = self.forecaster.encoder.calendar.extrapolate_times(panel.times[-1:], horizon)[0]
        keys = {
            "series": names.gather(series.repeat(horizon)),
            "step": np.tile(np.arange(1, horizon + 1), len(series)),
            "time": self.time_type.convert_times(np.tile(times, len(series))),
        }
        results = {name: matrix.ravel() for name, matrix in forecasts._asdict().items()}
        return convert_to_input_type(pl.DataFrame(keys | results), history)

    @model_method()
    def predict(
        self, history: Source, *, level: float = 0.8, static: Source = None, **options: Unpack[CommonOptions]
    ) -> Any:
        """Return `forecast(history, horizon=1)`, which describes the parameters and the result."""
        return self.forecast(history, 1, level=level, static=static)

    @model_method()
    def fill(self, table: Source, **options: Unpack[CommonOptions]) -> Any:
        """Impute each missing target from the other series at its time, and from earlier and later values of its own.

        Parameters
        ----------
        table
            A table of series, times and targets. The training values are used too, unless it replaces them.

        Returns
        -------
        table
            The same rows, with no missing target.

        Raises
        ------
        DataError
            If a series that was not in training has no value.
        """
        observations, ids = self._read_observations(rows := open_table(table))
        panel, steps = observations.build_panel(ids.size - 1, Panel(self.times, self.values))
        is_empty = np.isnan(panel.values).all(axis=0) & (np.arange(ids.size - 1) >= self.values.shape[1])
        with rows.locate_errors():
            column = rows[rows.require_column(self.series.column, "the series")]
            problem = "is a new series without any value, so it cannot be imputed."
            reject_values(column, is_empty[observations.series], problem)
        is_missing, values = np.isnan(observations.values), observations.values.copy()
        series = as_longs(observations.series[is_missing])
        imputed = self.imputer.impute_entries(panel.values, steps[is_missing], series)
        codes = self.series.ids.encode(ids.decode(as_codes(series + 1)))
        is_bounded = self.is_non_negative[codes] & (np.count_nonzero(panel.values < 0, axis=0)[series] == 0)
        values[is_missing] = np.where(is_bounded, np.maximum(imputed, 0), imputed)

        name = rows.require_column(self.target, "the target")
        source: Any = table
        if get_table_library(source) == "pandas" and name in source.columns:  # `convert_and_align` only adds columns
            return source.assign(**{name: values})
        dtype = rows[name].dtype if rows[name].dtype.is_float() else pl.Float64
        return convert_and_align(rows.frame.with_columns(pl.Series(name, values).cast(dtype)), table)

    @model_method()
    def evaluate(
        self,
        test: Source,
        *,
        horizon: int | None = None,
        level: float = 0.8,
        static: Source = None,
        **options: Unpack[CommonOptions],
    ) -> Any:
        """Score rolling forecasts of `test`, each from the training and test values up to its origin.

        Parameters
        ----------
        test
            A table of series, times and targets.
        horizon
            The number of steps in each forecast, and between origins. The first origin is the step before `test`.
            Default: the `horizon` given to `fit_series`, or else 1.
        level
            The coverage of the prediction intervals.
        static
            A feature table of series that were not in training.

        Returns
        -------
        table
            A row for each naive forecast, for each predictor if `horizon` is 1, and last for the blend. The metrics are
            rmse, mae, wape (Σ |error| / Σ |target|), and the coverage and the mean width of the blend's intervals.

        Raises
        ------
        DataError
            If no value in `test` has an earlier value in its series.
        """
        horizon = horizon or self.default_horizon
        observations, ids = self._read_observations(table := open_test_table(test))
        panel, steps = observations.build_panel(ids.size - 1, Panel(self.times, self.values))
        steps_ahead = (steps - max(steps.min(), 1)) % horizon + 1
        origins, series = steps - steps_ahead, as_longs(observations.series)
        last_values = fill_forward(panel.values)[0][np.maximum(origins, 0), series]
        is_scored = (origins >= 0) & ~np.isnan(observations.values + last_values)
        if not is_scored.any():
            raise DataError(f"No value in {table.name} has an earlier value in its series, so none can be forecast.")
        origins, series, steps_ahead = origins[is_scored], series[is_scored], steps_ahead[is_scored]

        predictions = {LAST_VALUE: last_values[is_scored]}
        if (length := self.forecaster.season_length) > 1:
            predictions[SEASONAL_NAIVE] = forecast_seasonal_naive(panel.values, origins, series, steps_ahead, length)
        tasks = self._encode_series(ids.decode(np.arange(1, ids.size, dtype=np.int32)), static)
        pairs, rows = np.unique(origins * ids.size + series, return_inverse=True)
        request = ForecastRequest(panel, tasks, *np.divmod(pairs, ids.size))
        if horizon == 1 and (one_step := self.forecaster.one_step):
            estimates = one_step.list_estimates(self.forecaster.encoder, request)
            predictions |= {name: column[rows] for name, column in estimates.items()}
        matrices = self._forecast_steps(request, horizon, level)
        forecasts = Forecasts(*(matrix[rows, steps_ahead - 1] for matrix in matrices))
        return convert_to_input_type(_score_forecasts(observations.values[is_scored], predictions, forecasts), test)

    def _forecast_steps(self, request: ForecastRequest, horizon: int, level: float) -> Forecasts:
        """Return the forecasts, bounded by 0 for each series that has had no negative value up to its origin."""
        prediction, std, lower, upper = self.forecaster.forecast(request, horizon, level)
        has_negative = np.logical_or.accumulate(request.panel.values < 0)[request.origins, request.series]
        is_bounded = self.is_non_negative[request.tasks.codes[request.series]] & ~has_negative
        minimum = np.where(is_bounded, 0, -np.inf)[:, None]
        return Forecasts(np.maximum(prediction, minimum), std, np.maximum(lower, minimum), np.maximum(upper, minimum))

    def _read_panel(self, history: Source) -> tuple[Panel, Vocabulary]:
        """Return the values of `history`. Training times within its range are steps even if it has no row at them."""
        observations, ids = self._read_observations(table := open_table(history))
        read_targets(table, self.target, self.parse_options)
        times = self.times[(self.times >= observations.times.min()) & (self.times <= observations.times.max())]
        return observations.build_panel(ids.size - 1, Panel(times, np.zeros((len(times), 0))))[0], ids

    def _read_observations(self, table: Table) -> tuple[Observations, Vocabulary]:
        """Return the rows of `table`, and the series' IDs with any new ones appended."""
        if not table.row_count:
            raise DataError(f"There are no rows in {table.name}.")
        column = table[table.require_column(self.series.column, "the series")]
        ids, codes = self.series.ids.extend_and_encode(column)
        with table.locate_errors():
            reject_values(column, codes == UNKNOWN, "is not a series ID. Give the row an ID, or drop it.")
        return Observations.read(table, codes - 1, self.time, self.target, self.parse_options.with_read_options()), ids

    def _encode_series(self, ids: pl.Series, static: Source) -> ModeQueries:
        return self.series.encode_queries(Table(ids.to_frame(self.series.column)), static)

    def _get_library(self) -> str:
        return self.library

    def __repr__(self) -> str:
        return f"<cuvee model of {self.values.shape[1]:,} series over {len(self.times):,} steps>"

    def check(self) -> None:
        code_count = self.series.ids.size
        require(
            are_parallel_vectors(self.times) and self.values.shape == (len(self.times), code_count - 1),
            "SeriesModel.values must have a row for each time and a column for each series",
        )
        require(self.is_non_negative.shape == (code_count,), "SeriesModel.is_non_negative must cover each series code")


def _score_forecasts(target: Doubles, baselines: dict[str, Doubles], forecasts: Forecasts) -> pl.DataFrame:
    """Return a row of metrics for each of `baselines`, and last for `forecasts`."""
    mean_magnitude = float(np.abs(target).mean())
    rows: list[dict[str, Any]] = []
    for name, prediction in (baselines | {"blend": forecasts.prediction}).items():
        rmse, mae = compute_rmse(target, prediction), compute_mae(target, prediction)
        wape = mae / mean_magnitude if mean_magnitude else None
        rows.append({"predictor": name, "rmse": rmse, "mae": mae, "wape": wape})
    rows[-1] |= compute_coverage(target, forecasts.lower, forecasts.upper)
    return pl.DataFrame(rows)
