"""Upgrades from format 1: time series."""

from dataclasses import replace

import numpy as np

from cuvee.storage.migrations.upgrade import Fields, ObjectBuilder, Upgrade

_FRIDAY = 4
_MIN_EPOCH_SECONDS = 1e8


def _convert_category(category: int) -> list[int]:
    """Return the current calendar categories whose union is `category` of format 1.

    From 200, format 1 had the five Fridays of a quarter's first two months, those of its last month, and other days.
    """
    if category == 210:
        return [200 + 5 * weekday + week for weekday in range(7) if weekday != _FRIDAY for week in range(5)]
    if 200 <= category < 210:
        months = (2,) if category >= 205 else (0, 1)
        return [400 + 15 * _FRIDAY + 5 * month + category % 5 for month in months]
    return [category]


def _convert_lags(values: Fields, build_object: ObjectBuilder) -> Fields:
    unions = [_convert_category(int(category)) for category in values.pop("calendar")]
    calendar = {
        "step_lengths": values.pop("gaps"),
        "months_per_step": 0,
        "categories": np.array([category for union in unions for category in union], np.int64),
        "columns": np.array([column for column, union in enumerate(unions) for _ in union], np.int64),
    }
    del values["dated"]
    return values | {"calendar": build_object("cuvee.calendar", calendar)}


def _convert_forecaster(values: Fields, build_object: ObjectBuilder) -> Fields:
    one_step = build_object("cuvee.one_step_model", {"maps": values["maps"], "ensemble": values["ensemble"]})
    return {"encoder": values["lags"], "one_step": one_step, "multi_step": None, "error_growth": np.ones(1)}


def _convert_model(values: Fields, build_object: ObjectBuilder) -> Fields:
    times, growth = values["times"], values.pop("growth")
    kind = "datetime" if np.abs(times).max() > _MIN_EPOCH_SECONDS else "float" if (times % 1).any() else "integer"
    time_type = {"kind": kind, "time_zone": None, "units_per_second": 1.0, "offset": 0.0}
    return values | {
        "forecaster": replace(values["forecaster"], error_growth=growth),
        "time_type": build_object("cuvee.time_type", time_type),
        "is_non_negative": np.zeros(values["series"].ids.size, np.bool_),
    }


UPGRADES = {
    "series kernel": Upgrade("cuvee.series_kernel", {"centre": "mean", "spread": "std"}),
    "filler": Upgrade("cuvee.imputation_kernels"),
    "filling": Upgrade("cuvee.imputer", {"filler": "kernels"}),
    "lags": Upgrade("cuvee.lag_encoder", {"sizes": "scales", "breadth": "series_count"}, convert=_convert_lags),
    "forecaster": Upgrade("cuvee.forecaster", convert=_convert_forecaster),
    "series model": Upgrade(
        "cuvee.series_model",
        {"spelling": "parse_options", "filling": "imputer"},
        {"library": "polars", "default_horizon": 1},
        _convert_model,
    ),
}
