"""Conversion between tables of time series and panels."""

from typing import Literal, NamedTuple, Self

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Longs
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import parse_numbers, reject_values
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import MIN_EPOCH_SECONDS, SECONDS_PER_DAY, parse_timestamps
from cuvee.predictors.time_series.panel import Panel
from cuvee.stored import stored
from cuvee.utils.memory import check_available_memory

_BYTES_PER_ENTRY = 200
"""The peak memory of a fit, for each entry of the panel."""
_MIN_COMPACT_DATE = 1e7
"""A larger number that counts days is a date such as 20240131."""


class Observations(NamedTuple):
    """The rows of a table of series."""

    times: Doubles
    series: Codes
    """Each row's column in a panel."""
    values: Doubles

    @classmethod
    def read(cls, table: Table, series: Codes, time: str, target: str, parse_options: ParseOptions) -> Observations:
        """Return the rows of `table`. Raise DataError if a time is missing or is repeated within a series."""
        time, target = table.require_column(time, "the time"), table.require_column(target, "the target")
        with table.locate_errors():
            times = parse_timestamps(table[time], parse_options)[0]
            reject_values(table[time], np.isnan(times), "is not a time. Give the row a time, or drop it.")
            order, is_duplicate = np.lexsort((times, series)), np.zeros(len(times), np.bool_)
            is_duplicate[order[1:]] = (np.diff(times[order]) == 0) & (np.diff(series[order]) == 0)
            problem = "occurs twice in one series. Keep one row for each series and time."
            reject_values(table[time], is_duplicate, problem)
            return cls(times, series, parse_numbers(table[target], parse_options))

    def build_panel(self, series_count: int, base: Panel | None = None) -> tuple[Panel, Longs]:
        """Return the panel of these rows and the entries of `base` that they do not replace, and each row's step."""
        times = np.unique(self.times) if base is None else np.union1d(self.times, base.times)
        check_available_memory(
            _BYTES_PER_ENTRY * len(times) * series_count,
            f"A panel of {series_count:,} series and {len(times):,} distinct times",
            "Round the times, so that the series share them.",
        )
        values, steps = np.full((len(times), series_count), np.nan), np.searchsorted(times, self.times)
        if base is not None:
            values[np.searchsorted(times, base.times), : base.values.shape[1]] = base.values
        values[steps, self.series] = self.values
        return Panel(times, values), steps


def is_date_column(column: pl.Series, times: Doubles) -> bool:
    """Return whether `column`, which was parsed as `times`, holds dates rather than a counter."""
    return column.dtype in (pl.Date, pl.Datetime) or bool(np.abs(times).max() > MIN_EPOCH_SECONDS)


@stored("cuvee.time_type")
class TimeType:
    """The type of the training table's time column, in which the times of forecasts are returned."""

    kind: Literal["date", "datetime", "integer", "float"]
    time_zone: str | None = None
    units_per_second: float = 1.0
    offset: float = 0.0
    """The value of a numeric column at 0 seconds."""

    @classmethod
    def infer(cls, column: pl.Series, times: Doubles) -> Self:
        """Return the type of `column`, which was parsed as `times`."""
        if isinstance(column.dtype, pl.Datetime):
            return cls(kind="datetime", time_zone=column.dtype.time_zone)
        if column.dtype.is_numeric():
            numbers = column.cast(pl.Float64).to_numpy()
            units_per_second = float(np.ptp(numbers) / np.ptp(times))
            is_linear = np.allclose(numbers - numbers.min(), (times - times.min()) * units_per_second)
            if is_linear and (units_per_second > 0.5 or numbers.min() < _MIN_COMPACT_DATE):
                return cls(
                    kind="integer" if column.dtype.is_integer() else "float",
                    units_per_second=units_per_second,
                    offset=float(numbers.min() - times.min() * units_per_second),
                )
        if is_date_column(column, times):
            return cls(kind="datetime" if (times % SECONDS_PER_DAY).any() else "date")
        return cls(kind="float" if (times % 1).any() else "integer")

    def convert_times(self, times: Doubles) -> pl.Series:
        """Return `times`, which are in seconds, as a column of this type."""
        if self.kind in ("integer", "float"):
            numbers = pl.Series(self.offset + times * self.units_per_second)
            return numbers.round().cast(pl.Int64) if self.kind == "integer" else numbers
        datetimes = pl.Series(times * 1e6).round().cast(pl.Int64).cast(pl.Datetime("us", self.time_zone))
        return datetimes.dt.date() if self.kind == "date" else datetimes
