"""Parsing of numbers from columns of any type, with locale-specific separators and missing-value markers."""

from collections.abc import Iterable
from datetime import date

import numpy as np
import polars as pl
from numpy.typing import NDArray

from cuvee.arrays import Doubles
from cuvee.data.parsing.options import DecimalSeparator, ParseOptions
from cuvee.errors import DataError
from cuvee.options import format_option
from cuvee.utils import parallel

CONVERSION_BATCH_SIZE = 2**18
"""The number of rows that are converted at a time, which avoids a second copy of a long column."""
MISSING_MARKERS = (
    *("", "na", "n/a", "#n/a", "<na>", "nan", "nat", "null", "none", "nil", r"\n"),
    *("?", "-", "--", "–", "—", "."),
)
"""The lowercase strings that stand for a missing number or timestamp by default."""
_BOOLEAN_DIGITS = {"true": "1", "false": "0", "t": "1", "f": "0", "yes": "1", "no": "0"}
_NUMBER_PATTERNS: dict[DecimalSeparator, str] = {
    ".": r"^[-+]?([1-9]\d{0,2}(,\d{2,3})*,\d{3}|\d*)(\.\d*)?(e[-+]?\d+)?$",
    ",": r"^[-+]?([1-9]\d{0,2}(\.\d{3})+|\d*)(,\d*)?(e[-+]?\d+)?$",
}
_MAX_VALUE_LENGTH = 60


class InvalidValueError(DataError):
    """An unusable value at index `row` of a column. `Table.locate_errors` adds the file and the line."""

    def __init__(self, column: pl.Series, row: int, problem: str) -> None:
        self.row, self.problem = row, problem
        self.detail = f"column {column.name!r}: {format_value(column[row])} {problem}"
        super().__init__(f"Row {row + 1}, {self.detail}")


class AmbiguousValueError(InvalidValueError):
    """A value with two readings, both of which are consistent with the rest of its column."""


def format_value(value: object) -> str:
    """Return the representation of `value` for an error message, truncated if it is long."""
    if isinstance(value, pl.Series):
        value = value.to_list()
    text = repr(str(value) if isinstance(value, date) else value)
    return text if len(text) <= _MAX_VALUE_LENGTH else f"{text[: _MAX_VALUE_LENGTH - 3]}..."


def reject_values(
    column: pl.Series,
    invalid_mask: pl.Series | np.ndarray,
    problem: str,
    error_type: type[InvalidValueError] = InvalidValueError,
) -> None:
    """Raise `error_type` for the first row of `column` at which `invalid_mask` is true, if there is one."""
    if invalid_mask.any():
        raise error_type(column, int(pl.Series(invalid_mask).arg_true()[0]), problem)


def normalize_text(column: pl.Series) -> pl.Series:
    """Return `column` as stripped, lowercase strings, with null in place of each of `MISSING_MARKERS`."""
    text = pl.first().cast(pl.String).str.normalize("NFKC").str.strip_chars().str.to_lowercase()
    return column.to_frame().select(pl.when(~text.is_in(MISSING_MARKERS)).then(text)).to_series()


def is_string_column(column: pl.Series) -> bool:
    """Return whether `column` holds strings, dictionary-encoded or not."""
    return column.dtype in (pl.String, pl.Categorical, pl.Enum)


def as_array[Real: np.floating](numbers: pl.Series, dtype: type[Real]) -> NDArray[Real]:
    """Return `numbers` as a new, writable array of `dtype`, with NaN for null."""
    values = np.empty(len(numbers), dtype)
    source = numbers if numbers.dtype in (pl.Int64, pl.Int32, pl.Float32) else numbers.cast(pl.Float64)

    def copy_batch(batch: slice) -> None:
        with np.errstate(over="ignore"):
            values[batch] = source[batch].to_numpy()

    if len(values) <= CONVERSION_BATCH_SIZE:
        copy_batch(slice(None))
    else:
        parallel.parallel_map(copy_batch, parallel.split_range(len(values), CONVERSION_BATCH_SIZE))
    return values


def mask_missing_strings(column: pl.Series, options: ParseOptions) -> pl.Series:
    """Return a string column with null in place of each of `options.missing_values`, ignoring letter case."""
    column = column.cast(pl.String)
    if not options.missing_values:
        return column
    markers = normalize_text(pl.Series(options.missing_values)).drop_nulls()
    return column.set(normalize_text(column).is_in(markers.to_list()).fill_null(False), None)


def parse_numbers(column: pl.Series, options: ParseOptions) -> Doubles:
    """Return `column` as finite numbers, with NaN for missing values and for `options.missing_values`.

    Raises InvalidValueError for a value that is not a finite number, and AmbiguousValueError for a value such as
    `1,234` if neither the column nor `options.decimal` determines the decimal separator.
    """
    if is_string_column(column):
        numbers = _parse_strings(mask_missing_strings(column, options), options.decimal)
    elif column.dtype.is_numeric() or column.dtype in (pl.Boolean, pl.Null):
        numbers = column
    elif column.dtype == pl.Duration:
        numbers = column.dt.total_seconds(fractional=True)
    else:
        reject_values(column, column.is_not_null(), "is not a number.")
        return np.full(len(column), np.nan)
    values = as_array(numbers, np.float64)
    if options.missing_values:
        # A Float32 column holds the nearest Float32 to a code such as 99.9.
        code_type = pl.Float32 if numbers.dtype == pl.Float32 else pl.Float64
        codes = pl.Series(options.missing_values).cast(code_type, strict=False).drop_nulls()
        values[np.isin(values, codes.to_numpy())] = np.nan
    if not column.dtype.is_integer():
        reject_values(column, np.isinf(values), "is infinite. Correct it, or leave the cell empty.")
    return values


def find_decimal_separators(columns: Iterable[pl.Series]) -> set[DecimalSeparator]:
    """Return the decimal separators that the numbers in the string columns `columns` are written with.

    A value that is valid with only one separator is evidence for it. Without such a value, a column in which every
    number has a point (`4.500`, `3.000`) is evidence for the point, as it is in `parse_numbers`.
    """
    separators: set[DecimalSeparator] = set()
    has_points_throughout = False
    for column in columns:
        text = _strip_number_formatting(column.unique()).drop_nulls().str.replace(r"\s*%$", "")
        fits_point, fits_comma = (text.str.contains(pattern) for pattern in _NUMBER_PATTERNS.values())
        if (fits_point & ~fits_comma).any():
            separators.add(".")
        if (fits_comma & ~fits_point).any():
            separators.add(",")
        has_points_throughout |= len(text) > 0 and (fits_point & text.str.contains(".", literal=True)).all()
    return separators or ({"."} if has_points_throughout else set())


def _parse_strings(column: pl.Series, decimal: DecimalSeparator | None) -> pl.Series:
    numbers = column.cast(pl.Float64, strict=False)
    if decimal != "," and numbers.null_count() == column.null_count():
        if decimal is None:
            _reject_ambiguous_points(column, column)
        return numbers
    text = _strip_number_formatting(column)
    is_percentage = text.str.ends_with("%")
    text = text.str.replace(r"\s*%$", "")
    matches = {separator: text.str.contains(pattern) for separator, pattern in _NUMBER_PATTERNS.items()}
    consistent_separators = [separator for separator, is_match in matches.items() if is_match.all()]
    if len(consistent_separators) == 1:
        decimal = consistent_separators[0]
    elif decimal is None:
        if consistent_separators:
            _reject_ambiguous_numbers(column, text.str.contains(",", literal=True))
            _reject_ambiguous_points(column, text)
        decimal = "," if matches[","].sum() > matches["."].sum() else "."
    thousands_separator = "," if decimal == "." else "."
    digits = text.str.replace_all(thousands_separator, "", literal=True).str.replace(",", ".")
    numbers = digits.cast(pl.Float64, strict=False)
    is_invalid = text.is_not_null() & (numbers.is_null() | (~matches[decimal] & numbers.is_finite()))
    problem = f"is not a number. Correct it, leave the cell empty, or list it in {format_option('missing_values')}."
    reject_values(column, is_invalid, problem)
    return numbers / (1 + 99 * is_percentage.cast(pl.Float64))


def _strip_number_formatting(column: pl.Series) -> pl.Series:
    """Return normalized strings without currency signs and spaces between digits, and with `(3)` as `-3`."""
    text = normalize_text(column).replace(_BOOLEAN_DIGITS)
    text = text.str.replace("−", "-").str.replace(r"^\((.*)\)$", "-$1")
    text = text.str.replace(r"^(-?)\p{Sc}\s*|\s*\p{Sc}$", "$1")
    return text.str.replace_all(r"(\d)[\s'’](\d{3})", "$1$2")


def _reject_ambiguous_points(column: pl.Series, text: pl.Series) -> None:
    """Raise AmbiguousValueError for `1.230` beside `950`. Beside `950.000`, the point is a decimal separator."""
    pattern = _NUMBER_PATTERNS[","]
    if text.head(100).str.contains(pattern).all() and text.str.contains(pattern).all():
        has_point = text.str.contains(".", literal=True)
        if not has_point.all():
            _reject_ambiguous_numbers(column, has_point)


def _reject_ambiguous_numbers(column: pl.Series, ambiguous_mask: pl.Series) -> None:
    choices = f"{format_option('decimal', ',')} or {format_option('decimal', '.')}"
    problem = f"could have decimals or thousands. Set the decimal separator with {choices}."
    reject_values(column, ambiguous_mask, problem, AmbiguousValueError)
