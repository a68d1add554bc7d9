"""`fit_series`: reads a panel, and trains its forecaster and its imputer."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Unpack

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats
from cuvee.blending.combiners.auto import Auto
from cuvee.blending.combiners.base import Combiner
from cuvee.blending.combiners.global_ridge import Global
from cuvee.data.dataset import Dataset, Mode
from cuvee.data.encoding.kernel_approximation import KernelMap, apply_kernel_maps
from cuvee.data.io import Source
from cuvee.data.io.conversion import get_table_library
from cuvee.data.parsing.timestamps import parse_timestamps
from cuvee.data.schema.entities import EntityEncoder, ModeQueries, find_static_columns
from cuvee.errors import DataError, SettingError
from cuvee.metrics.pointwise import compute_rmse
from cuvee.models.tables import read_targets
from cuvee.models.task_ensemble import TaskEnsemble
from cuvee.models.time_series import SeriesModel
from cuvee.models.time_series_forecasting import Forecaster, ForecastRequest, MultiStepModel, OneStepModel, encode_dates
from cuvee.models.time_series_imputation import Imputer
from cuvee.models.time_series_tables import Observations, TimeType, is_date_column
from cuvee.options import CommonOptions, Effort, format_option
from cuvee.pipelines.options import FitOptions, Kernels
from cuvee.predictors.multitask.gradient_boosting import Boosting
from cuvee.predictors.multitask.kernel_learning import LearnedKernel
from cuvee.predictors.time_series.autoregression import Autoregression
from cuvee.predictors.time_series.lag_features import Examples, LagEncoder
from cuvee.predictors.time_series.panel import MAX_STANDARDIZED_VALUE, Panel, fill_forward
from cuvee.predictors.time_series.seasonality import find_season_lengths
from cuvee.predictors.time_series.windows import encode_windows, forecast_seasonal_naive
from cuvee.protocols import Predictor
from cuvee.training.ensemble import apply_blend
from cuvee.training.folds.examples import ExampleFolds
from cuvee.training.folds.time_series import CutoffFolds
from cuvee.training.plan import Plan
from cuvee.training.trainer import train
from cuvee.utils.entry_points import entry_point
from cuvee.utils.formatting import format_count, format_date
from cuvee.utils.progress import log_info

_MIN_STEP_COUNT = 4
_MAX_ONE_STEP_EXAMPLES = {"quick": 200_000, "standard": 1_000_000, "best": 4_000_000}
_MAX_WINDOWS = {"quick": 10_000, "standard": 30_000, "best": 60_000}
_MAX_TARGETS_PER_WINDOW = 60
"""With a longer horizon there are fewer windows, which bounds the number of rows."""
_MAX_BOOSTED_EXAMPLES = 50_000
_VALIDATION_FRACTION = 0.2
_MIN_DEFAULT_HORIZON = 30
_SEASONS_PER_WINDOW = 3
_MIN_WINDOW_LENGTH, _MAX_WINDOW_LENGTH = 32, 512


@entry_point()
def fit_series(
    table: Source,
    *,
    series: str = "series",
    time: str = "time",
    target: str = "target",
    static: Source = None,
    horizon: int | None = None,
    effort: Effort = "standard",
    kernels: Kernels = (),
    predictors: Sequence[Predictor] | None = None,
    combiner: Combiner | str | None = None,
    types: Mapping[str, str] | None = None,
    seed: int = 0,
    **options: Unpack[CommonOptions],
) -> SeriesModel:
    """Fit a model that forecasts related time series and imputes their missing values.

    Parameters
    ----------
    table
        A row for each series and time. Each distinct time is one step.
    series, time, target
        The columns of the series ID, the time and the value.
    static
        A feature table of the series. Any other column of `table` that is constant within each series is a feature too.
    horizon
        The number of steps that are forecast directly and validated, at most a third of the steps in `table`.
        Default: 30 steps or one season, whichever is longer, and at most an eighth of the steps.
    effort
        "quick", "standard" or "best".
    kernels
        The kernels that are applied to the features of the first step.
    predictors
        The predictors of the first step.
    combiner
        The combiner of the forecasts. Default: "global".
    types
        The type of each static feature whose type is not to be inferred.
    seed
        The seed of all random choices.

    Returns
    -------
    SeriesModel

    Raises
    ------
    DataError
        If `table` has fewer than four distinct times, or two rows with the same series and time.
    SettingError
        If `horizon` is too long to be validated on `table`.
    """
    fit_options = FitOptions.from_keywords(kernels, predictors, combiner, types, seed)
    encoding = fit_options.encoding
    rows, (feature_table,) = fit_options.open_tables(table, static)
    roles = (series, "the series"), (time, "the time"), (target, "the target")
    series, time, target = columns = [rows.require_column(*role) for role in roles]
    if len(set(columns)) < len(columns):
        raise SettingError(f"series, time and target must be three different columns, got {columns}.")
    read_targets(rows, target, encoding.parse_options)
    static_columns = find_static_columns(rows, series, columns)
    entities, mode, codes = EntityEncoder.fit(
        rows, series, "series", feature_table, encoding._replace(kernels=()), static_columns
    )
    with rows.locate_errors():
        parse_options = parse_timestamps(rows[time], encoding.parse_options)[1]
    observations = Observations.read(rows, codes - 1, time, target, parse_options)
    panel = observations.build_panel(mode.size - 1)[0]
    _check_length(panel, horizon)
    has_dates = is_date_column(rows[time], panel.times)
    span = " to ".join(format_date(end) if has_dates else f"{end:g}" for end in panel.times[[0, -1]])
    log_info(f"Read {mode.size - 1:,} series from {rows.name}, over {len(panel.times):,} steps from {span}.")

    forecaster = _train_forecaster(panel, LagEncoder.fit(panel, has_dates), mode, horizon, fit_options, effort)
    log_info("Training the imputation of missing values.")
    imputer = Imputer.fit(panel.values, Global() if effort == "quick" else Auto(), seed)
    is_non_negative = ~(panel.values < 0).any(axis=0)
    return SeriesModel(
        series=entities,
        time=time,
        target=target,
        parse_options=parse_options,
        time_type=TimeType.infer(rows[time], observations.times),
        library=get_table_library(table),
        times=panel.times,
        values=panel.values,
        is_non_negative=np.append(is_non_negative.all(), is_non_negative),
        default_horizon=horizon or 1,
        forecaster=forecaster,
        imputer=imputer,
    )


def _check_length(panel: Panel, horizon: int | None) -> None:
    step_count, value_count = len(panel.times), (~np.isnan(panel.values)).sum(axis=0).max()
    if step_count < _MIN_STEP_COUNT or value_count < 2:
        raise DataError(
            f"The table must have at least {_MIN_STEP_COUNT} distinct times and a series with 2 values, "
            f"got {format_count(step_count, 'time')} and at most {format_count(value_count, 'value')} per series."
        )
    if horizon and horizon > step_count // 3:
        raise SettingError(
            f"{format_option('horizon')} must be at most {step_count // 3:,} to be validated on {step_count:,} steps, "
            f"got {horizon}. Omit it here: forecast accepts a longer horizon."
        )


def _train_forecaster(
    panel: Panel, encoder: LagEncoder, mode: Mode, horizon: int | None, options: FitOptions, effort: Effort
) -> Forecaster:
    multi_step = _train_multi_step(panel, encoder, horizon, options, effort)
    one_step = _train_one_step(panel, encoder, mode, multi_step.season_length, options, effort)
    series = np.flatnonzero(~np.isnan(panel.values).all(axis=0))
    request = ForecastRequest(panel, ModeQueries(_list_codes(panel), None), series * 0 + len(panel.times) - 1, series)
    std = multi_step.forecast(encoder, request, multi_step.horizon, level=0.8).std + 1e-30
    error_growth = np.maximum.accumulate((std / std[:, :1]).mean(axis=0))
    return Forecaster(encoder=encoder, one_step=one_step, multi_step=multi_step, error_growth=error_growth)


def _train_multi_step(
    panel: Panel, encoder: LagEncoder, horizon: int | None, options: FitOptions, effort: Effort
) -> MultiStepModel:
    """Return the direct forecaster, validated on the forecasts from the latest origins."""
    (times, values), scales, seed = panel, encoder.scales[1:], options.encoding.seed
    max_window_length = int(np.clip(len(times) // 2, 2, _MAX_WINDOW_LENGTH))
    season_lengths = find_season_lengths(panel, encoder.periods, scales, max_window_length - 1)
    season_length = (*season_lengths, 1)[0]
    horizon = horizon or max(1, min(max(season_length, _MIN_DEFAULT_HORIZON), len(times) // 8))
    window_length = max(_SEASONS_PER_WINDOW * max(season_lengths, default=0), 2 * horizon, _MIN_WINDOW_LENGTH)
    window_length = min(window_length, max_window_length)
    log_info(f"Training forecasts of {format_count(horizon, 'step')} from the last {window_length} values.")

    max_window_count = _MAX_WINDOWS[effort] * _MAX_TARGETS_PER_WINDOW // max(horizon, _MAX_TARGETS_PER_WINDOW)
    origins, series = _sample_origins(values, max_window_count, seed)
    examples = encode_windows(values, scales, origins, series, window_length, season_length)
    future_steps = origins[:, None] + np.arange(1, horizon + 1)
    future_values = np.pad(values, ((0, horizon), (0, 0)), constant_values=np.nan)[future_steps, series[:, None]]
    targets = _standardize_targets(future_values, examples)
    rows, columns = np.nonzero(~np.isnan(targets))
    target_steps = future_steps[rows, columns]
    data = Dataset(
        modes=(
            Mode(name="series", size=values.shape[1] + 1),
            Mode(name="window", size=len(origins) + 1, features=examples.features, has_ids=False),
            Mode(name="step", size=horizon + 1),
            Mode(name="date", size=len(times) + 1, features=encode_dates(encoder.calendar, times), has_ids=False),
        ),
        codes=tuple(as_codes(indices + 1) for indices in (series[rows], rows, columns, target_steps)),
        target=targets[rows, columns],
    )
    cutoff = min(np.quantile(origins, 1 - _VALIDATION_FRACTION), len(times) - 1 - horizon)
    folds = CutoffFolds(is_training=target_steps <= cutoff, is_held_out=origins[rows] >= cutoff)
    plan = Plan(
        predictors=(Autoregression(season_lengths),), combiner=options.overrides.combiner or Global(), fold_count=1
    )
    ensemble = TaskEnsemble.fit(data, plan, folds, seed)
    return MultiStepModel(horizon=horizon, window_length=window_length, season_length=season_length, ensemble=ensemble)


def _train_one_step(
    panel: Panel, encoder: LagEncoder, mode: Mode, season_length: int, options: FitOptions, effort: Effort
) -> OneStepModel | None:
    """Return the forecaster of the first step, or None if a naive forecast beats it on the latest steps."""
    log_info("Training forecasts of the first step.")
    seed = options.encoding.seed
    origins, series = _sample_origins(panel.values, _MAX_ONE_STEP_EXAMPLES[effort], seed)
    examples = encoder.encode(panel, _list_codes(panel), origins, series)
    maps = tuple(KernelMap.fit(kernel, examples.features, seed) for kernel in options.encoding.kernels)
    features = apply_kernel_maps(maps, examples.features)
    data = Dataset(
        modes=(mode, Mode(name="step", size=len(origins) + 1, features=features, has_ids=False)),
        codes=(as_codes(series + 1), np.arange(1, len(origins) + 1, dtype=np.int32)),
        target=_standardize_targets(panel.values[origins + 1, series][:, None], examples)[:, 0],
    )
    predictors: tuple[Predictor, ...] = (LearnedKernel(rounds=10),)
    if effort == "best" or (effort == "standard" and len(data) <= _MAX_BOOSTED_EXAMPLES):
        predictors += (Boosting(),)
    plan = Plan(predictors=predictors, combiner=Global(), fold_count=1).with_overrides(options.overrides)
    folds = ExampleFolds([origins > np.quantile(origins, 1 - _VALIDATION_FRACTION)])
    # Even a single predictor is validated, so that it can be compared with the naive forecasts.
    ensemble = train(data, replace(plan, combiner=plan.combiner or Global()), folds, seed, compact=True)

    if table := ensemble.out_of_fold:
        naive_errors = []
        for length in {1, season_length}:
            forecasts = forecast_seasonal_naive(panel.values, origins, series, np.ones_like(origins), length)
            naive_errors.append(
                compute_rmse(table.target, _standardize_targets(forecasts[:, None], examples)[table.rows, 0])
            )
        error = compute_rmse(table.target, apply_blend(ensemble.blend, table).prediction)
        is_dropped = error > min(naive_errors)
        outcome = "dropped" if is_dropped else "used"
        log_info(f"The first step's blend is {outcome}: RMSE {error:.4f}, best naive forecast {min(naive_errors):.4f}.")
        if is_dropped:
            return None
    return OneStepModel(maps=maps, ensemble=TaskEnsemble.from_ensemble(ensemble, data))


def _list_codes(panel: Panel) -> Codes:
    return np.arange(1, panel.values.shape[1] + 1, dtype=np.int32)


def _sample_origins(values: Doubles, max_count: int, seed: int) -> tuple[Longs, Longs]:
    """Return up to `max_count` steps and series that have a value so far, and one at the next step."""
    origins, series = np.nonzero(~np.isnan(values[1:] + fill_forward(values)[0][:-1]))
    if len(origins) <= max_count:
        return origins, series
    sample = np.sort(np.random.default_rng(seed).choice(len(origins), max_count, replace=False))
    return origins[sample], series[sample]


def _standardize_targets(values: Doubles, examples: Examples) -> Floats:
    """Return `values`, which has a row for each of `examples`, on the scale of the estimates."""
    targets = (values - examples.level[:, None]) / examples.scale[:, None]
    return as_floats(np.clip(targets, -MAX_STANDARDIZED_VALUE, MAX_STANDARDIZED_VALUE))
