"""Conversion of results to the table library that the caller uses."""

from typing import Any, Literal

import polars as pl

type TableLibrary = Literal["polars", "pandas", "arrow"]


def get_table_library(*sources: object) -> TableLibrary:
    """Return "pandas" if any of `sources` is a pandas object, else "arrow" if any is from PyArrow, else "polars"."""
    packages = {base.__module__.partition(".")[0] for source in sources for base in type(source).__mro__}
    return "pandas" if "pandas" in packages else "arrow" if "pyarrow" in packages else "polars"


def convert_table(table: pl.DataFrame, library: TableLibrary) -> Any:
    """Return `table` as a table of `library`. The conversion to pandas does not need PyArrow."""
    if library != "pandas":
        return table.to_arrow() if library == "arrow" else table
    import pandas as pd

    def convert_column(column: pl.Series) -> Any:
        if column.dtype == pl.Array:  # A pandas column cannot be a matrix, so it holds an array for each row.
            return column.arr.to_list().to_numpy()
        # NumPy would convert integers with nulls to floats, which rounds long IDs.
        return pd.array(column.to_list()) if column.dtype.is_integer() and column.has_nulls() else column.to_numpy()

    return pd.DataFrame({column.name: convert_column(column) for column in table})


def convert_to_input_type(table: pl.DataFrame, *sources: object) -> Any:
    """Return `table` as a pandas or Arrow table if one of `sources` is one."""
    return convert_table(table, get_table_library(*sources))


def convert_and_align(table: pl.DataFrame, source: Any) -> Any:
    """Return `table` in the library of `source`, with the index and columns of a pandas frame that it extends."""
    is_pandas_frame = get_table_library(source) == "pandas" and hasattr(source, "columns")
    source_columns = set(map(str, source.columns)) if is_pandas_frame else set()
    if not (source_columns and len(source) == len(table) and source_columns <= set(table.columns)):
        return convert_to_input_type(table, source)
    import pandas as pd

    index_columns = set(source.index.names) & set(table.columns)
    new_columns = convert_table(table.drop(source_columns | index_columns), "pandas")
    return pd.concat([source, new_columns.set_axis(source.index)], axis=1) if new_columns.shape[1] else source
