"""What a column holds, judged from a sample of its values."""

import re
from typing import Literal

import numpy as np
import polars as pl

from cuvee.data.column_names import ID_COLUMN_PATTERN, INDEX_COLUMN_NAMES, find_column
from cuvee.data.dataset import MAX_LEVELS
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import AmbiguousValueError, InvalidValueError, is_string_column, parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import MIN_EPOCH_SECONDS, parse_timestamps
from cuvee.errors import DataError

type Content = Literal["number", "epoch", "date", "clock", "other"]

_SAMPLE_ROW_COUNT = 200_000
_CLOCK_PATTERN = r"(?i)^\s*([01]?\d|2[0-3]):[0-5]\d(:[0-6]\d([.,]\d+)?)?\s*([ap]\.?m\.?)?\s*$"
_TIME_NAME_PATTERN = re.compile(r"(?i:time|date|epoch|clock|(^|[\W_])(ts|at|on|when)$)|[a-z](At|Ts)$")
_MIN_TAIL_RATIO = 10
"""Values have a long tail if their maximum is this many times their median."""
_MAX_RATING = 100
_GROUP_NAMES = ("basket", "order", "invoice", "receipt", "transaction", "session")


def classify_column(table: Table, name: str) -> Content:
    """Return the kind of values in column `name`. "epoch" is a number as large as a Unix timestamp."""
    sample = read_sample(table, name)
    if sample.dtype in (pl.Date, pl.Datetime):
        return "date"
    if sample.dtype == pl.Time:
        return "clock"
    if sample.is_empty() or not (sample.dtype.is_numeric() or sample.dtype == pl.Boolean or is_string_column(sample)):
        return "other"
    if is_string_column(sample) and sample.cast(pl.String).str.contains(_CLOCK_PATTERN).all():
        return "clock"
    return _classify_numbers(sample) or _classify_strings(sample)


def _classify_numbers(sample: pl.Series) -> Content | None:
    try:
        values = parse_numbers(sample, ParseOptions())
    except AmbiguousValueError:
        return "number"
    except InvalidValueError:
        return None if is_string_column(sample) else "number"
    if np.isnan(values).all():
        return "other"
    return "epoch" if np.nanmedian(values) > MIN_EPOCH_SECONDS else "number"


def _classify_strings(sample: pl.Series) -> Content:
    try:
        parse_timestamps(sample, ParseOptions().with_read_options())
    except AmbiguousValueError:
        return "date"
    except InvalidValueError:
        # One invalid value among ratings must not change the feedback type.
        numeral_count = sample.cast(pl.String).str.contains(r"^[-\d.,]+$").sum()
        return "number" if numeral_count > len(sample) / 2 else "other"
    return "date"


def read_sample(table: Table, name: str) -> pl.Series:
    """Return the non-null values among the first rows of column `name`, or no values if it cannot be read."""
    try:
        return table.sample_column(name).drop_nulls()
    except DataError:  # The error is raised again if the column is used.
        return pl.Series(name, [], pl.Null)


def is_identifier_name(name: str) -> bool:
    """Return whether `name` is the name of a column of identifiers or of an exported index."""
    return bool(ID_COLUMN_PATTERN.search(name) or find_column([name], *INDEX_COLUMN_NAMES, *_GROUP_NAMES))


def is_time_name(name: str) -> bool:
    """Return whether `name` suggests a column of times."""
    return bool(_TIME_NAME_PATTERN.search(name))


def has_timestamps(table: Table, name: str) -> bool:
    """Return whether column `name` holds dates, or Unix timestamps under a name that suggests times."""
    content = classify_column(table, name)
    return content == "date" or (content == "epoch" and is_time_name(name))


def resembles_counts(table: Table, name: str) -> bool:
    """Return whether column `name` is distributed like counts or durations, and unlike a rating scale."""
    sample = read_sample(table, name)
    if is_string_column(sample):
        sample = sample.cast(pl.String).str.replace(",", ".")
    elif not sample.dtype.is_numeric():
        return False
    values = sample.cast(pl.Float64, strict=False).fill_nan(None).drop_nulls().to_numpy()
    if len(np.unique(values)) <= MAX_LEVELS or values.min() < 0:
        return False
    return bool(values.max() > min(_MAX_RATING, _MIN_TAIL_RATIO * np.median(values)))


def read_leading_rows(table: Table, *names: str) -> pl.DataFrame:
    """Return the columns `names` of the table's first rows."""
    return pl.DataFrame([table[name].head(_SAMPLE_ROW_COUNT) for name in names])


def is_function_of(table: Table, name: str, key: str) -> bool:
    """Return whether column `name` has one value for each value of column `key`, in the table's first rows."""
    rows = read_leading_rows(table, key, name).drop_nulls()
    return rows.n_unique() == rows.to_series().n_unique()
