"""Dense matrices with a row per user and a column per item: detection, and conversion to a long table."""

from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import Doubles
from cuvee.data.column_names import COMMON_NAMES, INDEX_COLUMN_NAMES, find_column
from cuvee.data.io.table import Table
from cuvee.data.limits import check_row_count
from cuvee.data.parsing.numbers import InvalidValueError, parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.errors import DataError
from cuvee.options import format_option, get_read_options

_USER_COLUMN_NAMES = (*COMMON_NAMES["user"], "id", *INDEX_COLUMN_NAMES)
_MAX_SAMPLED_COLUMNS = 50
_MAX_SCALE_START = 1000
"""Columns whose values all lie above this are the codes of categorical fields, not ratings."""
_MAX_LONG_COLUMNS = 4
"""A long table without a header has a user, an item, a target and a time."""


def check_not_wide(table: Table) -> None:
    """Raise DataError if `table` looks like a users-by-items matrix and the call has no `layout`."""
    if get_read_options().get("layout") is None and _is_matrix_like(table):
        raise DataError(
            f"The {len(table.columns):,} columns of {table.name} look like a matrix with a row per user and a column "
            f"per item. Pass {format_option('layout', 'wide')} to read it as one, with "
            f"{format_option('missing_values')} if a code such as 0 or 99 means not rated, or "
            f"{format_option('layout', 'long')} if each row is one observation."
        )


def unpivot_matrix(table: Table, options: ParseOptions) -> Table:
    """Return the entries of a users-by-items matrix that are not missing, as the columns user, item and rating.

    Users and items without IDs are numbered from 0, as in a sparse matrix. A table that is long already is returned
    unchanged, because `layout` applies to every table of a call.
    """
    if len(table.columns) < 2 or _has_long_header(table):
        return table
    check_row_count(table.row_count * len(table.columns), 32, table.name)
    first_column, *other_columns = table.frame
    options = replace(options, decimal=options.decimal or table.infer_decimal_separator(*table.columns[1:]))
    with table.locate_errors():
        ratings = np.column_stack([parse_numbers(column, options) for column in other_columns])
    users = pl.Series(table.get_source_row_indices())
    item_names = table.columns[1:]
    first_values = _try_parse_numbers(first_column, replace(options, missing_values=None))
    is_named_user = table.has_header and find_column([first_column.name], *_USER_COLUMN_NAMES)
    if first_values is None or is_named_user:
        users = first_column
    elif not _is_rating_count(first_values, ratings):
        if _is_id_column(first_values, ratings):
            users = first_column
        else:
            ratings = np.column_stack([parse_numbers(first_column, options), ratings])
            item_names = table.columns
    _check_zeros_are_declared(ratings, options, table.name)
    row_indices, column_indices = np.nonzero(~np.isnan(ratings))
    items = _convert_to_item_ids(item_names) if table.has_header else pl.Series(np.arange(len(item_names)))
    rows = pl.DataFrame(
        {
            "user": users.gather(row_indices),
            "item": items.gather(column_indices),
            "rating": ratings[row_indices, column_indices],
        }
    )
    return Table(rows, table.name, encoding=table.encoding)


def _has_long_header(table: Table) -> bool:
    """Return whether the header names an item column or a target column, which a matrix does not have."""
    has_item = find_column(table.columns, *COMMON_NAMES["item"]) is not None
    if len(table.columns) > _MAX_SAMPLED_COLUMNS:  # Among many item titles, one may well be "Game" or "Stars".
        return table.has_header and has_item and find_column(table.columns[1:], *COMMON_NAMES["user"]) is not None
    return table.has_header and (has_item or find_column(table.columns, *COMMON_NAMES["target"]) is not None)


def _is_matrix_like(table: Table) -> bool:
    """Return whether the columns after the first are numeric and share one scale, which item IDs would not."""
    if len(table.columns) < (4 if table.has_header else 3) or _has_long_header(table):
        return False
    samples = []
    for name in table.columns[1:_MAX_SAMPLED_COLUMNS]:
        if (values := _try_parse_numbers(table.sample_column(name), ParseOptions(decimal="."))) is None:
            return False
        samples.append(values)
    ranges = np.array([(np.nanmin(values), np.nanmax(values)) for values in samples if not np.isnan(values).all()])
    if len(ranges) < 2:
        return False
    lower, upper = np.median(ranges, axis=0)
    if table.has_header and lower > _MAX_SCALE_START:
        return False
    margin = max(upper - lower, 1) if len(samples) < 10 else max(upper - lower, abs(upper), 1)
    is_on_scale = (ranges[:, 0] >= lower - margin) & (ranges[:, 1] <= upper + margin)
    if not is_on_scale[0] or is_on_scale.mean() < 0.8:
        return False
    return table.has_header or len(table.columns) > _MAX_LONG_COLUMNS or not _resembles_item_ids(samples)


def _resembles_item_ids(samples: list[Doubles]) -> bool:
    """Return whether the first of the few value columns `samples` is more likely item IDs than ratings."""
    values = samples[0]
    if np.isnan(values).mean() > 0.1 or (values % 1 > 0).any():
        return False
    # A fourth column would be a time, which does not stay within a rating scale.
    return len(samples) < 3 or len(values) < 5 or bool(np.nanmax(samples, initial=0) > 10)


def _try_parse_numbers(column: pl.Series, options: ParseOptions) -> Doubles | None:
    try:
        return parse_numbers(column, options)
    except InvalidValueError:
        return None


def _is_rating_count(values: Doubles, ratings: Doubles) -> bool:
    """Return whether `values` holds the number of ratings in each row, as the first column of Jester does."""
    is_rated = ~np.isnan(ratings)
    candidates = (is_rated, is_rated & (ratings != 0), ratings < np.nanmax(ratings, initial=-np.inf))
    return len(np.unique(values)) > 2 and any(np.array_equal(values, mask.sum(axis=1)) for mask in candidates)


def _is_id_column(values: Doubles, ratings: Doubles) -> bool:
    """Return whether `values` are distinct integers that count up, or that lie far outside the scale of `ratings`."""
    if not (values % 1 == 0).all() or len(np.unique(values)) < len(values):
        return False
    is_sequence = len(values) > 3 and bool((np.diff(values) == 1).all())
    return is_sequence or bool(values.max() > 2 * np.nanmax(np.abs(ratings), initial=0))


def _check_zeros_are_declared(ratings: Doubles, options: ParseOptions, name: str) -> None:
    """Raise DataError if 0 could mean not rated: it is the minimum, and the matrix has no missing entry."""
    if options.missing_values is None and ratings.size and ratings.min() == 0:
        raise DataError(
            f"{np.mean(ratings == 0):.0%} of the entries of {name} are 0, and none is empty. Pass "
            f"{format_option('missing_values', [0])} if 0 means not rated, or "
            f"{format_option('missing_values', [])} if it is a rating."
        )


def _convert_to_item_ids(column_names: list[str]) -> pl.Series:
    """Return `column_names` as integers if that is lossless, or else as strings."""
    names = pl.Series(column_names, dtype=pl.String)
    integers = names.cast(pl.Int64, strict=False)
    return integers if integers.cast(pl.String).equals(names) else names
