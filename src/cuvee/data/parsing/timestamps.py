"""Parsing of dates and times into Unix seconds."""

import re
from dataclasses import replace
from datetime import UTC, datetime

import numpy as np
import polars as pl

from cuvee.arrays import Doubles
from cuvee.data.parsing.numbers import (
    AmbiguousValueError,
    as_array,
    is_string_column,
    mask_missing_strings,
    normalize_text,
    parse_numbers,
    reject_values,
)
from cuvee.data.parsing.options import DateOrder, ParseOptions, TimeUnit
from cuvee.options import format_option

SECONDS_PER_DAY = 86_400
MIN_EPOCH_SECONDS = 1e8
"""A number above this value, which is 1973 in Unix seconds, is taken to be a timestamp."""
_UNITS_PER_SECOND = {"s": 1.0, "ms": 1e3, "us": 1e6, "ns": 1e9}
_SPREADSHEET_EPOCH_DAY = 25_569
"""The serial number of 1970-01-01 in a spreadsheet."""
_MAX_SPREADSHEET_DAY = 60_000
_MIN_SECONDS, _MAX_SECONDS = -62_135_596_800, 253_402_300_799
"""The years 1 to 9999."""
_NUMBER_PATTERN = r"^-?\d+([.,]\d+)?(e\+?\d+)?$"
_TIME_OF_DAY_PATTERN = (
    r"(?:t|,?\s+(?:at\s+)?)(?<hour>[01]?\d|2[0-3]):(?<minute>[0-5]\d)(?::(?<second>[0-6]\d(?:[.,]\d+)?))?"
    r"\s*(?:(?<meridiem>[ap])\.?m\.?)?\s*(?:z|utc|gmt)?"
    r"(?:(?<offset_sign>[-+])(?<offset_hours>\d\d?):?(?<offset_minutes>\d\d)?)?(?:\s*utc)?"
)
_ISO_FORMATS = ("%F %T%.f", "%FT%T%.f", "%FT%T%.f%#z", "%F")
_UNAMBIGUOUS_DATE_FORMATS = ("%Y %m %d", "%Y%m%d", "%d %B %y", "%d %B %Y", "%B %d %y", "%B %d %Y", "%Y %B %d")
_DATE_FORMATS_BY_ORDER: dict[DateOrder, tuple[str, ...]] = {
    "dmy": ("%d %m %y", "%d %m %Y"),
    "mdy": ("%m %d %y", "%m %d %Y"),
}
_MONTH_TO_FIRST_DAY = {r"^(\d{4}) (\d\d?|[a-z]+)$": "$1 $2 1", r"^(\d\d?|[a-z]+) (\d{4})$": "$2 $1 1"}


def parse_timestamps(column: pl.Series, options: ParseOptions) -> tuple[Doubles, ParseOptions]:
    """Return `column` as Unix seconds with NaN for missing values, and `options` with what the column determined.

    The returned options hold the inferred date order or time unit, so that later tables are parsed the same way.
    """
    if is_string_column(column):
        column = mask_missing_strings(column, options)
    if options.time_format and (column.dtype == pl.String or column.dtype.is_numeric()):
        return _parse_with_format(column, options.time_format), options
    if column.dtype == pl.String:
        if (datetimes := _parse_iso_format(column)) is not None:
            column = datetimes
        elif not normalize_text(column.drop_nulls().head(100)).str.contains(_NUMBER_PATTERN).all():
            return _parse_date_strings(column, options)
    if column.dtype in (pl.Date, pl.Datetime):
        return _convert_to_seconds(column), options
    return _parse_numeric_timestamps(column, options)


def _convert_to_seconds(datetimes: pl.Series) -> Doubles:
    unit = datetimes.dtype.time_unit if isinstance(datetimes.dtype, pl.Datetime) else None
    seconds = as_array((datetimes if unit else datetimes.cast(pl.Datetime("ms"))).cast(pl.Int64), np.float64)
    seconds /= _UNITS_PER_SECOND[unit or "ms"]
    return seconds


def _reject_invalid_timestamps(column: pl.Series, invalid_mask: pl.Series | np.ndarray) -> None:
    problem = (
        "is not a date or a time. Write it as 2024-01-31, as 2024-01-31 17:30:00 or as seconds since 1970, "
        f"or give its format in {format_option('time_format')}."
    )
    reject_values(column, invalid_mask, problem)


def _parse_with_format(column: pl.Series, time_format: str) -> Doubles:
    """Parse each distinct value with `strptime`, which accepts formats that Polars does not, such as `%y%m%d%H`."""

    def parse_value(value: str) -> float | None:
        try:
            parsed = datetime.strptime(value, time_format)
        except ValueError, re.error:
            return None
        return parsed.replace(tzinfo=parsed.tzinfo or UTC).timestamp()

    text = column.cast(pl.String).str.strip_chars()
    if column.dtype.is_float():
        text = text.str.strip_suffix(".0")
    text = text.set(normalize_text(text).is_null(), None)
    distinct = text.drop_nulls().unique()
    distinct_seconds = pl.Series([parse_value(value) for value in distinct], dtype=pl.Float64)
    # One format applies to every table of a call and of a model, and the others may hold ISO dates.
    if distinct_seconds.is_null().all() and (datetimes := _parse_iso_format(text)) is not None:
        return _convert_to_seconds(datetimes)
    seconds = text.replace_strict(distinct, distinct_seconds, default=None, return_dtype=pl.Float64)
    problem = f"does not match {format_option('time_format', time_format)}."
    reject_values(column, text.is_not_null() & seconds.is_null(), problem)
    return as_array(seconds, np.float64)


def _parse_iso_format(column: pl.Series) -> pl.Series | None:
    """Return datetimes if every value has the same ISO 8601 format, which is the fast path, or else None."""
    first_value = next(iter(column.drop_nulls().head(1)), None)
    if not isinstance(first_value, str) or not first_value[:4].isdigit() or first_value[4:5] != "-":
        return None
    for iso_format in _ISO_FORMATS:
        parser = pl.first().str.to_datetime(iso_format, time_unit="us", strict=False, cache=False)
        if pl.DataFrame([[first_value]]).select(parser).item() is not None:
            datetimes = column.to_frame().lazy().select(parser).collect(engine="streaming").to_series()
            return datetimes if datetimes.null_count() == column.null_count() else None
    return None


def _parse_numeric_timestamps(column: pl.Series, options: ParseOptions) -> tuple[Doubles, ParseOptions]:
    """Parse numbers in `options.time_unit`, or else in the unit that their magnitude implies."""
    numbers = parse_numbers(column, options)
    minimum, maximum = np.fmin.reduce(numbers, initial=np.inf), np.fmax.reduce(numbers, initial=-np.inf)
    if minimum > maximum:
        return numbers, options
    unit: TimeUnit | None = "s" if column.dtype == pl.Duration else options.time_unit
    if unit is None:
        if (datetimes := _parse_compact_dates(numbers, minimum, maximum)) is not None:
            return _convert_to_seconds(datetimes), options
        unit = "ns" if maximum > 1e17 else "us" if maximum > 1e14 else "ms" if maximum > 1e11 else "s"
        if _SPREADSHEET_EPOCH_DAY < minimum <= maximum < _MAX_SPREADSHEET_DAY:
            unit = "days"
        elif maximum < MIN_EPOCH_SECONDS:  # A counter: its later values must not be read as spreadsheet days.
            options = replace(options, time_unit="s")
        elif unit != "s":
            threshold = _UNITS_PER_SECOND[unit] * MIN_EPOCH_SECONDS / 20
            has_other_unit = (numbers > 5 * MIN_EPOCH_SECONDS) & (numbers < threshold)
            problem = f"is far smaller than the other times, which are in {unit}. Use one unit."
            reject_values(column, has_other_unit, problem)
    if unit == "days":
        numbers = np.round((numbers - _SPREADSHEET_EPOCH_DAY) * SECONDS_PER_DAY, 3)
    elif unit != "s":
        numbers /= _UNITS_PER_SECOND[unit]
    if unit != "s" or minimum < _MIN_SECONDS or maximum > _MAX_SECONDS:
        _reject_invalid_timestamps(column, (numbers < _MIN_SECONDS) | (numbers > _MAX_SECONDS))
    return numbers, options


def _parse_compact_dates(numbers: Doubles, minimum: float, maximum: float) -> pl.Series | None:
    """Return datetimes if all `numbers` have the form 20240131 or 20240131173000, or else None."""
    for compact_format, year_scale in (("%Y%m%d", 1e4), ("%Y%m%d%H%M%S", 1e10)):
        if 1900 * year_scale < minimum <= maximum < 2100 * year_scale:
            digits = pl.Series(numbers).cast(pl.Int64, strict=False).cast(pl.String)
            datetimes = digits.str.to_datetime(compact_format, strict=False)
            if datetimes.null_count() == np.isnan(numbers).sum():
                return datetimes
    return None


def _parse_date_strings(column: pl.Series, options: ParseOptions) -> tuple[Doubles, ParseOptions]:
    """Parse dates in any common format, with an optional time of day and offset. Each distinct date is parsed once."""
    pattern = rf"(?s)^(?<date>.*?)(?:{_TIME_OF_DAY_PATTERN})?$"
    components = normalize_text(column).str.extract_groups(pattern).struct.unnest()
    distinct_dates = components["date"].drop_nulls().unique()

    def select_rows(distinct_mask: pl.Series) -> pl.Series:
        return components["date"].is_in(distinct_dates.filter(distinct_mask).implode())

    normalized_dates = _normalize_dates(distinct_dates)
    orders = [options.date_order] if options.date_order else list(_DATE_FORMATS_BY_ORDER)
    days_by_order = {order: _parse_epoch_days(normalized_dates, order) for order in orders}
    best_order = min(orders, key=lambda order: days_by_order[order].null_count())
    days = days_by_order[best_order]
    _reject_invalid_timestamps(column, select_rows(days.is_null()))
    for other_days in days_by_order.values():
        if other_days.has_nulls():
            options = replace(options, date_order=best_order)
        else:
            choices = f"{format_option('date_order', 'dmy')} or {format_option('date_order', 'mdy')}"
            problem = f"could have the day or the month first. Set the order with {choices}."
            reject_values(column, select_rows(other_days != days), problem, AmbiguousValueError)
    midnight_seconds = pl.col("date").replace_strict(
        distinct_dates, days.cast(pl.Float64) * SECONDS_PER_DAY, default=None, return_dtype=pl.Float64
    )
    return components.select(midnight_seconds + _compute_seconds_of_day()).to_series().to_numpy(), options


def _normalize_dates(dates: pl.Series) -> pl.Series:
    """Return `dates` without weekdays and ordinal suffixes, with single spaces as separators, and with a day."""
    dates = dates.str.replace(r"^(mon|tue|wed|thu|fri|sat|sun)[a-z]*|(\d)(st|nd|rd|th)\b", "$2")
    dates = dates.str.replace_all(r"[-/.,\s]+", " ").str.strip_chars().str.replace(r"\bsept\b", "sep")
    for month_pattern, first_day in _MONTH_TO_FIRST_DAY.items():
        dates = dates.str.replace(month_pattern, first_day)
    return dates


def _parse_epoch_days(dates: pl.Series, order: DateOrder) -> pl.Series:
    """Return the days since 1970 of normalized `dates`, with null for a date that matches no format."""
    date_formats = (*_DATE_FORMATS_BY_ORDER[order], *_UNAMBIGUOUS_DATE_FORMATS)
    candidates = [pl.first().str.to_date(date_format, strict=False) for date_format in date_formats]
    plausible = [pl.when(candidate.dt.year().is_between(1000, 9999)).then(candidate) for candidate in candidates]
    return dates.to_frame().select(pl.coalesce(plausible).to_physical()).to_series()


def _compute_seconds_of_day() -> pl.Expr:
    """Return the seconds since midnight UTC, from the groups of `_TIME_OF_DAY_PATTERN`."""

    def parse_group(name: str) -> pl.Expr:
        return pl.col(name).str.replace(",", ".").cast(pl.Float64, strict=False).fill_null(0)

    meridiem, hour = pl.col("meridiem"), parse_group("hour")
    hour = pl.when(meridiem.is_null()).then(hour).otherwise(hour % 12 + 12 * (meridiem == "p"))
    offset_sign = pl.when(pl.col("offset_sign") == "-").then(-1).otherwise(1)
    offset = offset_sign * (parse_group("offset_hours") * 3600 + parse_group("offset_minutes") * 60)
    return hour * 3600 + parse_group("minute") * 60 + parse_group("second") - offset
