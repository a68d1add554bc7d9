"""Reading test tables and building result tables, for every kind of model."""

from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Doubles
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import convert_and_align
from cuvee.data.parsing.numbers import parse_numbers
from cuvee.data.parsing.options import ParseOptions
from cuvee.errors import DataError, SettingError

_MAX_TARGET = 1e15


def open_test_table(test: Source) -> Table:
    """Return the table `test`, which must be given and have rows."""
    if test is None:
        raise SettingError("This kind of model is evaluated on a table of test rows with targets, got none.")
    if not (table := open_table(test)).row_count:
        raise DataError(f"There are no rows in {table.name}.")
    return table


def read_targets(table: Table, column: str, parse_options: ParseOptions) -> Doubles:
    """Return the numbers in `column`, with NaN where a row has none. At least one row must have one."""
    with table.locate_errors():
        values = parse_numbers(table[table.require_column(column, "the target")], parse_options.with_read_options())
    if np.isnan(values).all():
        raise DataError(f"No row of {table.name} has a value in column {column!r}.")
    if (np.abs(values) > _MAX_TARGET).any():
        raise DataError(f"Column {column!r} of {table.name} has values beyond {_MAX_TARGET:g}. Use a larger unit.")
    return values


def join_columns(queries: pl.DataFrame, results: pl.DataFrame) -> pl.DataFrame:
    """Return `queries` followed by the columns of `results`, which must not overwrite any of the user's."""
    if {"rank", "score", "basis"} <= set(queries.columns) and "basis" in results.columns:  # the output of `recommend`
        results = results.drop("basis")
    if collisions := [name for name in results.columns if name in queries.columns]:
        raise DataError(f"The queries have a column {collisions[0]!r}, which the result needs. Rename or drop it.")
    return queries.hstack(results)


def append_columns(source: Source, table: Table, results: pl.DataFrame) -> Any:
    """Return the rows of `table` with `results` appended, as the same type of table as `source`."""
    return convert_and_align(join_columns(table.frame, results), source)
