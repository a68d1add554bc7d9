"""The inference of a column's feature type."""

from collections.abc import Callable
from typing import Literal

import polars as pl

from cuvee.data.column_names import ID_COLUMN_PATTERN
from cuvee.data.encoding.numeric import clear_placeholders
from cuvee.data.encoding.tokens import BRACKETED_PATTERN, as_lists, flatten_lists, is_nested
from cuvee.data.encoding.vectors import is_sparse
from cuvee.data.parsing.numbers import (
    AmbiguousValueError,
    InvalidValueError,
    is_string_column,
    normalize_text,
    parse_numbers,
)
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import parse_timestamps

type FeatureType = Literal["numeric", "categorical", "list", "date", "text", "vector", "ignore"]

_SAMPLE_SIZE = 5000
_SEPARATORS = "|;,"
_MAX_INVALID_VALUES = 3
_MIN_ROWS_PER_CATEGORY = 2
_DATE_PATTERN = r"\d[-/. ]\w+[-/., ]+\d|\d(\w\w)?,? \d{4}"
_BRACKETED_FLOATS_PATTERN = r"^[-+\d.e,\s\[\]{}]*\d\.[-+\d.e,\s\[\]{}]*$"
_DELIMITED_NUMBERS_PATTERN = r"^([-+]?\d*\.?\d+(e[-+]?\d+)?([\s,;|]+|$)){3,}$"


def infer_type(column: pl.Series, options: ParseOptions) -> FeatureType:
    """Return the feature type of `column`, from its data type, its name and a sample of its values."""
    if column.dtype in (pl.Struct, pl.Binary, pl.Object, pl.Null):
        return "ignore"
    if column.dtype in (pl.Date, pl.Datetime):
        return "date"
    if is_nested(column):
        return _infer_nested_type(_sample_values(column))
    if ID_COLUMN_PATTERN.search(column.name) or column.dtype == pl.Time:
        return "categorical"
    return _infer_string_type(_sample_strings(column), options) if is_string_column(column) else "numeric"


def has_integer_values(column: pl.Series) -> bool:
    """Return whether a numeric `column` holds integers, even if as floats or as strings."""
    if is_string_column(column):
        return _sample_strings(column).str.contains(r"^\s*-?\d+\s*$").all()
    if not column.dtype.is_float():
        return column.dtype.is_integer()
    max_exact_integer = 2.0**24 if column.dtype == pl.Float32 else 2.0**53
    sample = _sample_values(column).drop_nans()
    return (sample == sample.floor()).all() and (column.drop_nans().abs() <= max_exact_integer).all()


def has_repeated_values(distinct_count: int, value_count: int) -> bool:
    """Return whether values repeat often enough to serve as categories."""
    return value_count >= _MIN_ROWS_PER_CATEGORY * distinct_count


def find_separator(column: pl.Series) -> str | None:
    """Return the characters that split the cells into short elements that recur. The clauses of prose do not."""
    if not is_string_column(column):
        return None
    cells = _sample_values(column).cast(pl.String).str.to_lowercase()
    for separator in _SEPARATORS:
        if _compute_fraction(cells.str.contains(separator, literal=True)) <= 0.02:
            continue
        elements = _split_strings(cells.unique(), separator)
        are_short = _compute_fraction(elements.str.count_matches(r"\S+") <= 3) > 0.8
        are_tags = separator == "|" and are_short and len(elements) > 1.2 * cells.n_unique()
        if are_tags or _compute_fraction(elements.is_duplicated()) > 0.5:
            others = [other for other in _SEPARATORS if other != separator and _is_secondary_separator(elements, other)]
            return separator + "".join(others)
    return None


def _is_secondary_separator(elements: pl.Series, separator: str) -> bool:
    """Return whether `separator` joins values that also occur alone among `elements`."""
    is_joined = elements.str.contains(separator, literal=True)
    values = _split_strings(elements.filter(is_joined), separator)
    return _compute_fraction(values.is_in(elements.filter(~is_joined).implode())) > 0.7


def _split_strings(strings: pl.Series, separator: str) -> pl.Series:
    return flatten_lists(strings.str.split(separator))[0].str.strip_chars()


def _sample_values(column: pl.Series) -> pl.Series:
    values = column.drop_nulls() if column.has_nulls() else column
    return values.gather_every(len(values) // _SAMPLE_SIZE + 1)


def _sample_strings(column: pl.Series) -> pl.Series:
    """Return a sample of the strings in `column` that do not stand for a missing value."""
    sample = clear_placeholders(_sample_values(column))
    return sample.filter(normalize_text(sample).is_not_null())


def _compute_fraction(mask: pl.Series) -> float:
    return int(mask.sum()) / max(len(mask), 1)


def _infer_string_type(sample: pl.Series, options: ParseOptions) -> FeatureType:
    if sample.is_empty() or sample.str.contains(r"^\s*0\d+\s*$").any():
        return "categorical"
    if _is_mostly_valid(sample, parse_numbers, options):
        return "numeric"
    if sample.str.contains(_DATE_PATTERN).all() and _is_mostly_valid(sample, parse_timestamps, options):
        return "date"
    if sample.str.contains(BRACKETED_PATTERN).all():
        return "vector" if _compute_fraction(sample.str.contains(_BRACKETED_FLOATS_PATTERN)) > 0.5 else "list"
    if sample.str.contains(_DELIMITED_NUMBERS_PATTERN).all() and sample.str.contains(r"\.").any():
        return "vector"
    if find_separator(sample):
        return "list"
    word_counts = sample.str.count_matches(r"\p{Han}{2}|[\S&&\P{Han}]+")
    is_varied = sample.n_unique() > len(sample) / 2
    is_text = _compute_fraction(word_counts > 1) > 0.5 and (is_varied or _compute_fraction(word_counts > 6) > 0.5)
    return "text" if is_text else "categorical"


def _is_mostly_valid(
    cells: pl.Series, parse: Callable[[pl.Series, ParseOptions], object], options: ParseOptions
) -> bool:
    """Return whether `parse` accepts all but a few rare values, which are then reported and do not change the type."""
    has_many_values = cells.n_unique() > 20
    max_occurrences = max(len(cells) // 20, 1) if has_many_values else 1
    for _ in range(1 + min(len(cells) // 6, _MAX_INVALID_VALUES)):
        try:
            parse(cells, options)
        except AmbiguousValueError:
            return True
        except InvalidValueError as error:
            is_invalid = cells == cells[error.row]
            if is_invalid.sum() > max_occurrences:
                return False
            cells = cells.filter(~is_invalid)
        else:
            return True
    return False


def _infer_nested_type(sample: pl.Series) -> FeatureType:
    if is_sparse(sample):
        return "vector"
    lists = as_lists(sample, "")
    elements, _ = flatten_lists(lists)
    if elements.dtype.is_nested():
        return "ignore"
    if not (elements.dtype.is_numeric() or elements.dtype == pl.Boolean):
        return "list"
    lengths = lists.list.len()
    has_fixed_length = lengths.filter(lengths > 0).n_unique() == 1
    if elements.dtype.is_float():
        return "vector" if has_fixed_length or (elements != elements.floor()).any() else "list"
    # Integers are tags, unless they repeat within a row, as counts and flags do.
    return "vector" if has_fixed_length and _compute_fraction(lists.list.n_unique() < lengths) > 0.5 else "list"
