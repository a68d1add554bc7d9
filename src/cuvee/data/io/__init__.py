"""The reader for every input: training data, feature tables, queries and histories."""

import os
from typing import Any

import polars as pl

from cuvee.data.io.arrow import decode_binary_columns
from cuvee.data.io.dataframes import read_object
from cuvee.data.io.files import read_stream
from cuvee.data.io.locations import is_path_list, read_location, read_path_list
from cuvee.data.io.sparse_formats import read_sparse_matrix
from cuvee.data.io.table import Table, translate_read_errors
from cuvee.data.io.wide_layout import check_not_wide, unpivot_matrix
from cuvee.data.parsing.options import ParseOptions
from cuvee.options import get_read_options, use_read_options

__all__ = ["Source", "Table", "check_not_wide", "open_table", "read_table"]

type Source = str | os.PathLike[str] | pl.DataFrame | Any
"""A path, a list of paths, a glob pattern, a URL, "-" for standard input, an open file, a Polars, pandas or Arrow
table, an Arrow stream, a database cursor, a SciPy sparse matrix, an array, a dict of columns, or a list of rows."""

# Polars registers the constructor for a list of columns on first use, which fails if two threads do it at once.
pl.DataFrame([pl.Series([0])])


def read_table(source: Source, *, as_features: bool = False) -> pl.DataFrame:
    """Return all rows and columns of `open_table(source, as_features=as_features)`."""
    return open_table(source, as_features=as_features).frame


def open_table(source: Source, *, as_features: bool = False, parse_options: ParseOptions | None = None) -> Table:
    """Open `source` with the read options of the current call.

    Parameters
    ----------
    source
        Any `Source`. A `Table` is returned unchanged.
    as_features
        Whether a matrix is a feature table, with the columns `id` and `features`. Otherwise, each of its entries
        becomes a row.
    parse_options
        The options that a model stored in training. The read options of the current call override them.

    Returns
    -------
    Table
        The rows and their origin. Parquet columns are not read until they are used.

    Raises
    ------
    DataError
        If `source` is missing, damaged or not a table.
    """
    if isinstance(source, Table):
        return source
    parse_options = (parse_options or ParseOptions()).with_read_options()
    with use_read_options({"decimal": parse_options.decimal}):
        table = decode_binary_columns(_read_source(source, as_features))
    if get_read_options().get("layout") == "wide" and not as_features:
        return unpivot_matrix(table, parse_options)
    return table


def _read_source(source: Source, as_features: bool) -> Table:
    if isinstance(source, pl.DataFrame | pl.LazyFrame):
        return Table(source)
    if isinstance(source, str | os.PathLike):
        return read_location(source, as_features)
    with translate_read_errors("the table"):
        if is_path_list(source):
            return read_path_list(source, as_features)
        if hasattr(type(source), "tocoo"):
            return read_sparse_matrix(source, "the matrix", as_features)
        if hasattr(type(source), "read"):
            return read_stream(source, str(getattr(source, "name", "the stream")), as_features)
        return read_object(source, as_features)
