"""Documents that are given as a list column of tokens and a parallel list column of their values, such as TF-IDF."""

from collections.abc import Collection, Mapping
from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.data.encoding.tokens import flatten_lists, fold_case
from cuvee.data.io import Table
from cuvee.data.io.list_columns import split_into_lists
from cuvee.data.parsing.numbers import reject_values
from cuvee.errors import DataError
from cuvee.options import format_option

_SAMPLE_ROW_COUNT = 1000


def find_value_columns(table: Table, excluded: Collection[str]) -> dict[str, str]:
    """Return the column of values of each column of tokens that has one.

    The two have the same length in every row, and that length varies, so the values cannot be a dense vector.
    """
    lists = [table[name] for name in table.columns if name not in excluded and table[name].dtype == pl.List]
    lists = [column for column in lists if _get_lengths(column).replace(0, None).drop_nulls().n_unique() > 1]
    value_columns = [column for column in lists if _is_weight_column(column)]
    token_columns = [
        column for column in lists if not _is_weight_column(column) and not _get_inner_type(column).is_nested()
    ]
    pairs = {}
    for tokens in token_columns:
        matches = [values.name for values in value_columns if _get_lengths(values).equals(_get_lengths(tokens))]
        if len(matches) > 1:
            raise DataError(
                f"Both {matches[0]!r} and {matches[1]!r} could hold the values of the tokens in {tokens.name!r}. "
                f"Exclude one, as with {format_option('types', {matches[1]: 'ignore'})}."
            )
        if matches:
            pairs[tokens.name] = matches[0]
    return pairs


def merge_value_columns(table: Table, value_columns: Mapping[str, str]) -> Table:
    """Return `table` with each column of tokens as sparse vectors that they index, and without the value columns."""
    vectors, merged_columns = [], set()
    for token_column, value_column in value_columns.items():
        tokens = table[table.require_column(token_column, "a feature")]
        values = table[table.require_column(value_column, f"the values of {token_column!r}")]
        token_lists, value_lists = _check_lists(tokens, table), _check_lists(values, table)
        lengths = _get_lengths(token_lists)
        with table.locate_errors():
            is_mismatched = lengths != _get_lengths(value_lists)
            reject_values(values, is_mismatched, f"must have one value for each token in column {tokens.name!r}.")
        entries = {"index": fold_case(flatten_lists(token_lists)[0]), "value": flatten_lists(value_lists)[0]}
        vectors.append(
            split_into_lists(pl.DataFrame(entries).to_struct(tokens.name), lengths.to_numpy().astype(np.int64))
        )
        merged_columns.add(values.name)
    return replace(table, rows=table.frame.drop(merged_columns).with_columns(vectors)) if vectors else table


def _check_lists(column: pl.Series, table: Table) -> pl.Series:
    if column.dtype == pl.Array:
        return column.arr.to_list()
    if column.dtype not in (pl.List, pl.Null):
        raise DataError(f"Column {column.name!r} of {table.name} must hold lists, as in training, got {column.dtype}.")
    return column.cast(pl.List(pl.Null)) if column.dtype == pl.Null else column


def _get_lengths(column: pl.Series) -> pl.Series:
    return column.list.len().fill_null(0)


def _get_inner_type(column: pl.Series) -> pl.DataType:
    return flatten_lists(column.head(0))[0].dtype


def _is_weight_column(column: pl.Series) -> bool:
    """Return whether the elements are floats, or integers that repeat within most rows, as counts do and IDs do not."""
    if not _get_inner_type(column).is_integer():
        return _get_inner_type(column).is_float()
    sample = column.drop_nulls().head(_SAMPLE_ROW_COUNT)
    return 2 * (sample.list.n_unique() < sample.list.len()).sum() > len(sample)
