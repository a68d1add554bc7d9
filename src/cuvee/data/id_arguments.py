"""IDs as callers give them: one ID, a sequence, a column, a table or a file."""

import os
from pathlib import Path
from typing import Any

import polars as pl

from cuvee.data.column_names import COMMON_NAMES, find_column
from cuvee.data.dataset import ITEM, USER
from cuvee.data.io import Table, open_table
from cuvee.data.io.dataframes import as_series
from cuvee.data.schema import Schema
from cuvee.errors import DataError
from cuvee.utils.formatting import format_names


def is_table(value: Any) -> bool:
    """Return whether `value` is a table rather than IDs. A string is an ID, so a file must be a `Path`."""
    return isinstance(value, os.PathLike | dict | Table | pl.LazyFrame) or hasattr(value, "columns")


def is_file_list(value: Any) -> bool:
    """Return whether `value` lists files rather than IDs."""
    return isinstance(value, list | tuple) and bool(value) and all(isinstance(path, os.PathLike) for path in value)


def is_empty_file(value: Any) -> bool:
    return isinstance(value, os.PathLike) and Path(value).is_file() and not Path(value).stat().st_size


def _find_id_column(table: Table, schema: Schema, mode: int) -> str | None:
    names = [schema.roles.modes[mode], *COMMON_NAMES.get(schema.modes[mode].name, ())]
    return find_column(table.columns, *filter(None, names))


def read_pairs(source: Any, schema: Schema) -> tuple[Any, tuple[pl.Series, pl.Series] | None]:
    """Return the table `source`, opened, and its user and item IDs if it has both columns."""
    if is_empty_file(source):
        return [], None
    table = open_table(source)
    user, item = (_find_id_column(table, schema, mode) for mode in (USER, ITEM))
    return table, (table[user], table[item]) if user and item else None


def read_ids(value: Any, schema: Schema, mode: int) -> pl.Series:
    """Return the IDs of `mode` in `value`."""
    name = schema.modes[mode].name
    if is_file_list(value):
        return pl.concat([read_ids(path, schema, mode).cast(pl.String) for path in value])
    if is_empty_file(value):
        return pl.Series(name, [], pl.String)
    if not is_table(value):
        if isinstance(value, str | bytes) or not hasattr(value, "__iter__"):
            return as_series(name, [value])
        return as_series(name, value if hasattr(value, "__len__") else list(value))

    table = open_table(value)
    if column := _find_id_column(table, schema, mode) or find_column(table.columns, "id"):
        return table[column].rename(name)
    if len(table.columns) != 1:
        raise DataError(
            f"There is no column of {name} IDs in {table.name}. Its columns are {format_names(table.columns)}."
        )
    # A single column with an unfamiliar name may have had no header, and then that name is its first ID.
    ids, header = table[table.columns[0]].rename(name), pl.Series(name, table.columns)
    is_header_an_id = table.has_header and (ids.is_empty() or schema.get_vocabulary(mode).encode(header)[0])
    return pl.concat([header, ids.cast(pl.String)]) if is_header_an_id else ids
