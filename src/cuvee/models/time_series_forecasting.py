"""The one-step and multi-step ensembles, and the forecaster that joins them."""

from typing import NamedTuple

import numpy as np

from cuvee.arrays import Doubles, Longs, as_codes
from cuvee.data.dataset import Features, Queries, QueryFeatures
from cuvee.data.encoding.kernel_approximation import KernelMap, apply_kernel_maps
from cuvee.data.schema.entities import ModeQueries, build_queries, build_row_queries
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.predictors.time_series.calendar import Calendar
from cuvee.predictors.time_series.lag_features import Examples, LagEncoder
from cuvee.predictors.time_series.panel import Panel
from cuvee.predictors.time_series.windows import encode_windows, wrap_matrix
from cuvee.storage.invariants import are_parallel_vectors
from cuvee.stored import require, stored

_RANDOM_WALK_EXPONENT = 0.5


class ForecastRequest(NamedTuple):
    """Forecasts of the columns `series` of `panel`, each from the values up to its step in `origins`."""

    panel: Panel
    tasks: ModeQueries
    """The code and the features of each column of `panel`."""
    origins: Longs
    series: Longs


class Forecasts(NamedTuple):
    """Matrices with a row for each forecast origin and a column for each step ahead."""

    prediction: Doubles
    std: Doubles
    lower: Doubles
    upper: Doubles


def encode_dates(calendar: Calendar, times: Doubles) -> Features:
    """Return an empty row followed by the calendar features of each of `times`."""
    return wrap_matrix(np.pad(calendar.encode_times(times), ((1, 0), (0, 0))), "calendar")


@stored("cuvee.one_step_model")
class OneStepModel:
    """A multitask ensemble that forecasts the next step from lag features, with a task for each series."""

    maps: tuple[KernelMap, ...]
    ensemble: TaskEnsemble

    def forecast(self, encoder: LagEncoder, request: ForecastRequest, level: float) -> Forecasts:
        """Return the forecasts of one step, with intervals of coverage `level`."""
        queries, examples = self._build_queries(encoder, request)
        return _restore_forecasts(self.ensemble.predict_intervals(queries, level), examples)

    def list_estimates(self, encoder: LagEncoder, request: ForecastRequest) -> dict[str, Doubles]:
        """Return each predictor's forecasts of one step, by name."""
        queries, (_, level, scale) = self._build_queries(encoder, request)
        table = self.ensemble.estimate_queries(queries)
        return {name: level + scale * column for name, column in zip(table.names, table.values.T, strict=True)}

    def _build_queries(self, encoder: LagEncoder, request: ForecastRequest) -> tuple[Queries, Examples]:
        panel, (codes, features), origins, series = request
        examples = encoder.encode(panel, codes, origins, series)
        tasks = ModeQueries(codes[series], features and QueryFeatures(features.features, features.rows[series]))
        return build_queries(tasks, build_row_queries(apply_kernel_maps(self.maps, examples.features))), examples


@stored("cuvee.multi_step_model")
class MultiStepModel:
    """An ensemble that forecasts each step up to `horizon` directly from a window of values."""

    horizon: int
    window_length: int
    season_length: int
    """The steps per season of the seasonal naive forecast, or 1 if the series have no season."""
    ensemble: TaskEnsemble

    def forecast(self, encoder: LagEncoder, request: ForecastRequest, step_count: int, level: float) -> Forecasts:
        """Return the forecasts of `step_count` steps, at most `horizon`, with intervals of coverage `level`."""
        (times, values), (codes, _), origins, series = request
        scales = encoder.scales[codes]
        examples = encode_windows(values, scales, origins, series, self.window_length, self.season_length)
        origin_times, time_indices = np.unique(times[origins], return_inverse=True)
        dates = encode_dates(encoder.calendar, encoder.calendar.extrapolate_times(origin_times, step_count).ravel())
        rows, columns = np.indices((len(origins), step_count), np.int32).reshape(2, -1)
        unknown = np.zeros_like(rows)
        queries = build_queries(
            ModeQueries(codes[series[rows]], None),
            ModeQueries(unknown, QueryFeatures(examples.features, rows + 1)),
            ModeQueries(columns + 1, None),
            ModeQueries(unknown, QueryFeatures(dates, as_codes(time_indices[rows] * step_count + columns + 1))),
        )
        return _restore_forecasts(self.ensemble.predict_intervals(queries, level), examples)

    def check(self) -> None:
        is_valid = self.horizon > 0 and 0 < self.season_length < self.window_length
        require(is_valid, "MultiStepModel must have a positive horizon, and a season shorter than its window")


@stored("cuvee.forecaster")
class Forecaster:
    """Forecasts step 1 with `one_step` if there is one, and the other validated steps with `multi_step`."""

    encoder: LagEncoder
    one_step: OneStepModel | None
    multi_step: MultiStepModel | None
    error_growth: Doubles
    """The size of the errors at each step ahead, relative to the first step."""

    @property
    def horizon(self) -> int:
        """The number of steps that are forecast directly."""
        return self.multi_step.horizon if self.multi_step else 1

    @property
    def season_length(self) -> int:
        return self.multi_step.season_length if self.multi_step else 1

    def forecast(self, request: ForecastRequest, step_count: int, level: float) -> Forecasts:
        """Return the forecasts of `step_count` steps. Those beyond `horizon` take earlier forecasts as values."""
        direct = self._forecast_directly(request, min(step_count, self.horizon), level)
        if step_count <= self.horizon:
            return direct
        later = np.empty((len(request.origins), step_count - self.horizon))
        for origin in np.unique(request.origins):
            rows = request.origins == origin
            subset = request._replace(origins=request.origins[rows], series=request.series[rows])
            later[rows] = self._forecast_recursively(subset, direct.prediction[rows], step_count, level)
        growth = self._extrapolate_error_growth(step_count)
        factors = growth[self.horizon :] / growth[self.horizon - 1]
        prediction, std, lower, upper = (matrix[:, -1:] for matrix in direct)
        extension = later, std * factors, later + (lower - prediction) * factors, later + (upper - prediction) * factors
        return Forecasts(*map(np.hstack, zip(direct, extension, strict=True)))

    def _forecast_directly(self, request: ForecastRequest, step_count: int, level: float) -> Forecasts:
        first = self.one_step and self.one_step.forecast(self.encoder, request, level)
        if first and step_count == 1:
            return first
        assert self.multi_step is not None
        forecasts = self.multi_step.forecast(self.encoder, request, step_count, level)
        for matrix, column in zip(forecasts, first or (), strict=False):
            matrix[:, :1] = column
        return forecasts

    def _forecast_recursively(self, request: ForecastRequest, block: Doubles, step_count: int, level: float) -> Doubles:
        """Return the predictions after those in `block`, up to `step_count`. All origins must be the same."""
        times, values = (array[: request.origins[0] + 1] for array in request.panel)
        blocks = []
        for start in range(self.horizon, step_count, self.horizon):
            new_values = np.full((self.horizon, values.shape[1]), np.nan)
            new_values[:, request.series] = block.T
            times = np.append(times, self.encoder.calendar.extrapolate_times(times[-1:], self.horizon))
            values = np.vstack([values, new_values])
            request = request._replace(panel=Panel(times, values), origins=request.origins + self.horizon)
            block = self._forecast_directly(request, min(self.horizon, step_count - start), level).prediction
            blocks.append(block)
        return np.hstack(blocks)

    def _extrapolate_error_growth(self, step_count: int) -> Doubles:
        """Continue `error_growth` as a power of the step, which is at most that of a random walk."""
        steps, known_count = np.arange(1, step_count + 1), len(self.error_growth)
        exponent = np.log(self.error_growth[-1]) / np.log(known_count) if known_count > 1 else _RANDOM_WALK_EXPONENT
        factors = np.maximum(steps / known_count, 1) ** np.clip(exponent, 0, _RANDOM_WALK_EXPONENT)
        return self.error_growth[np.minimum(steps, known_count) - 1] * factors

    def check(self) -> None:
        require(self.one_step or self.multi_step, "Forecaster must have a one-step or a multi-step model")
        is_valid = are_parallel_vectors(self.error_growth) and len(self.error_growth)
        require(is_valid, "Forecaster.error_growth must be a vector with at least one entry")


def _restore_forecasts(columns: dict[str, Doubles], examples: Examples) -> Forecasts:
    """Return the standardized `columns`, which have the steps of each example in turn, on the series' scale."""
    level, scale = examples.level[:, None], examples.scale[:, None]
    prediction, std, lower, upper = (columns[name].reshape(len(level), -1) * scale for name in Forecasts._fields)
    return Forecasts(level + prediction, std, level + lower, level + upper)
