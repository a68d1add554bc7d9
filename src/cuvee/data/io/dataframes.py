"""Tables that are in memory: data frames, arrays, dicts of columns, lists of rows and database cursors."""

from collections.abc import Iterable, Mapping, Sequence
from contextlib import suppress
from typing import Any

import numpy as np
import polars as pl

from cuvee.data.column_names import INDEX_COLUMN_NAMES
from cuvee.data.io.arrow import convert_arrow_column, read_arrow_stream
from cuvee.data.io.conversion import get_table_library
from cuvee.data.io.header_detection import build_frame
from cuvee.data.io.list_columns import convert_sparse_rows, split_into_lists
from cuvee.data.io.table import Table, generate_column_names
from cuvee.errors import DataError
from cuvee.options import get_read_options

_MAX_EXACT_FLOAT = 2**53


def read_object(source: Any, as_features: bool = False) -> Table:
    """Return a Python object as a table. With `as_features`, a numeric matrix gives the columns `id` and `features`."""
    if isinstance(source, pl.Series):
        return Table(source.to_frame())
    if isinstance(source, Mapping):
        return Table(_convert_columns(source.items()))
    if isinstance(source, np.ndarray):
        return _read_array(source, as_features)
    if isinstance(source, Sequence):
        return _read_rows(source)
    if get_table_library(source) == "pandas" and hasattr(source, "index"):
        return _read_pandas(source if source.ndim == 2 else source.to_frame(), as_features)
    if hasattr(type(source), "to_delayed"):  # Dask
        return read_object(source.compute(), as_features)
    if hasattr(type(source), "__arrow_c_stream__"):
        return Table(read_arrow_stream(source))
    if hasattr(source, "fetchall") and hasattr(source, "description"):
        return _read_cursor(source)
    return _read_other_frame(source)


def _read_array(array: np.ndarray, as_features: bool) -> Table:
    if array.dtype.names:
        return Table(_convert_columns((name, array[name]) for name in array.dtype.names))
    if as_features and array.ndim == 2 and array.dtype.kind in "biuf":
        return Table(pl.DataFrame({"id": np.arange(len(array)), "features": pl.Series(array.astype(float))}))
    return _read_unnamed_columns(list(np.atleast_2d(np.asarray(array).T)))


def _read_rows(rows: Sequence[Any]) -> Table:
    if rows and hasattr(rows[0], "_asdict"):
        rows = [row._asdict() for row in rows]
    if all(isinstance(row, Mapping) for row in rows):
        names = dict.fromkeys(name for row in rows for name in row)
        return Table(_convert_columns((name, [row.get(name) for row in rows]) for name in names))
    rows = [row if isinstance(row, tuple | list | np.ndarray) else (row,) for row in rows]
    for row_number, row in enumerate(rows, 1):
        if len(row) != len(rows[0]):
            raise DataError(f"Row {row_number} has {len(row)} values, but the first has {len(rows[0])}.")
    return _read_unnamed_columns(list(zip(*rows, strict=True)))


def _read_cursor(cursor: Any) -> Table:
    """Return the remaining rows of a DB-API cursor."""
    if cursor.description is None:
        raise DataError("The cursor has no result. Pass it after executing a SELECT statement.")
    names = [column[0] for column in cursor.description]
    rows = cursor.fetchall()
    keys = names if rows and isinstance(rows[0], Mapping) else range(len(names))
    columns = ((name, [row[key] for row in rows]) for name, key in zip(names, keys, strict=True))
    return Table(_convert_columns(columns), "the query result")


def _read_pandas(frame: Any, as_features: bool) -> Table:
    index = frame.index
    # A named index is a column that pandas has set aside, and often the ID.
    index_names = [name for name in index.names if name is not None and name not in frame.columns]
    index_columns = [(name, index.get_level_values(name)) for name in index_names]
    has_row_per_id = as_features or get_read_options().get("layout") == "wide"
    if has_row_per_id and not any(index.names) and type(index).__name__ != "RangeIndex":
        index_columns = [(INDEX_COLUMN_NAMES[0], index.to_flat_index())]
    if not index_columns and list(frame.columns) == list(range(frame.shape[1])):
        return _read_unnamed_columns([column for _, column in frame.items()])
    return Table(_convert_columns([*index_columns, *frame.items()]))


def _read_other_frame(source: Any) -> Table:
    """Return a data frame of any other library that Narwhals supports."""
    import narwhals as nw

    frame = nw.from_native(source, pass_through=True, allow_series=True)
    if isinstance(frame, nw.Series):
        frame = frame.to_frame()
    if isinstance(frame, nw.LazyFrame):
        frame = frame.collect()
    if not isinstance(frame, nw.DataFrame):
        raise DataError(
            f"Cannot read a value of type {type(source).__name__} as a table. Give a path, a Polars, pandas or Arrow "
            "table, a database cursor, a sparse matrix, a dict of columns or a list of rows."
        )
    return Table(frame.to_polars())


def _read_unnamed_columns(columns: list[Any]) -> Table:
    names = generate_column_names(len(columns))
    return Table(_convert_columns(zip(names, columns, strict=True)), has_header=False)


def _convert_columns(named_values: Iterable[tuple[Any, Any]]) -> pl.DataFrame:
    """Return a table of the columns `named_values`. A scalar is repeated to the length of the other columns."""
    columns, is_scalar = [], []
    for name, values in named_values:
        is_scalar.append(not hasattr(values, "__len__") or isinstance(values, str | bytes))
        columns.append(as_series(str(name), [values] if is_scalar[-1] else values))
    row_count = max((len(column) for column, scalar in zip(columns, is_scalar, strict=True) if not scalar), default=1)
    for index, column in enumerate(columns):
        if is_scalar[index]:
            columns[index] = column.new_from_index(0, row_count)
        elif len(column) != row_count:
            raise DataError(f"Column {column.name!r} has {len(column):,} values, but another has {row_count:,}.")
    return build_frame(columns, "the table")


def as_series(name: str, values: Any) -> pl.Series:
    """Return any sequence as a Polars column. Values of mixed or unsupported types become strings."""
    if isinstance(values, pl.Series):
        return values.rename(name)
    if type(values) is list and (value_types := set(map(type, values))) in ({int}, {str}):
        with suppress(TypeError, OverflowError):  # an integer beyond 64 bits
            return pl.Series(name, values, pl.Int64 if int in value_types else pl.String)
    if hasattr(values, "tocoo"):
        return convert_sparse_rows(values).rename(name)
    if hasattr(values, "isna"):
        return _convert_pandas_column(name, values)
    if hasattr(values, "__arrow_c_stream__") or hasattr(values, "__arrow_c_array__"):
        is_pyarrow = get_table_library(values) == "arrow"
        return convert_arrow_column(name, values) if is_pyarrow else pl.Series(values).rename(name)
    if isinstance(values, np.ndarray) and values.dtype.kind not in "OcV":
        values = np.require(values, requirements="A")  # Polars panics on an unaligned array, which Dask can make.
        # Polars has no time unit that is coarser than milliseconds.
        return pl.Series(name, values.astype(f"{values.dtype.kind}8[us]") if values.dtype.kind in "Mm" else values)
    return _convert_python_values(name, [_unwrap_value(value) for value in values])


def _convert_python_values(name: str, values: list[Any]) -> pl.Series:
    value_types = set(map(type, values)) - {type(None)}
    if list in value_types:
        lists = [value if isinstance(value, list) else [] if value is None else [value] for value in values]
        elements = as_series(name, [element for entry in lists for element in entry])
        return split_into_lists(elements, np.array([len(entry) for entry in lists]))
    is_uniform = len(value_types) <= 1 or value_types == {int, float}
    has_long_integers = (
        int in value_types and is_uniform and any(abs(value or 0) > _MAX_EXACT_FLOAT for value in values)
    )
    if is_uniform and not has_long_integers:
        with suppress(TypeError, ValueError, OverflowError, pl.exceptions.PolarsError):
            column = pl.Series(name, values, pl.Float64 if float in value_types else None)
            if column.dtype != pl.Object:
                return column
    strings = pl.Series(name, [None if value is None else str(value) for value in values], pl.String)
    integers = strings.cast(pl.Int64, strict=False)
    return integers if value_types == {int} and integers.null_count() == strings.null_count() else strings


def _unwrap_value(value: Any) -> Any:
    """Return `value` as a built-in type, with a list for any collection and None for NaN."""
    if type(value) is str or type(value) is int:
        return value
    if isinstance(value, np.generic | np.ndarray):
        value = (value.astype("M8[us]") if value.dtype.kind == "M" else value).tolist()
    if isinstance(value, tuple | set | frozenset):
        return list(value) if isinstance(value, tuple) else sorted(value, key=str)
    if hasattr(value, "to_timestamp"):  # pandas.Period
        return value.to_timestamp().to_pydatetime()
    return None if isinstance(value, float) and value != value else value


def _convert_pandas_column(name: str, values: Any) -> pl.Series:
    import pandas as pd

    column = pd.Series(values)  # `values` may be an index or an extension array.
    dtype = column.dtype
    if isinstance(dtype, np.dtype):
        is_object = dtype.kind == "O"
        return as_series(name, column.to_numpy(na_value=None) if is_object else column.to_numpy())
    if isinstance(dtype, pd.CategoricalDtype):
        codes = pl.Series(column.cat.codes.to_numpy())
        return as_series(name, dtype.categories).gather(codes.set(codes < 0, None).cast(pl.UInt32))
    if isinstance(dtype, pd.SparseDtype):
        return as_series(name, column.sparse.to_dense())
    if isinstance(dtype, pd.PeriodDtype):
        return as_series(name, column.dt.to_timestamp())
    if isinstance(dtype, pd.DatetimeTZDtype):
        utc_times = as_series(name, column.dt.tz_convert(None)).dt.replace_time_zone("UTC")
        return utc_times.dt.convert_time_zone(getattr(dtype.tz, "key", None) or "UTC")
    if hasattr(column.array, "__arrow_array__") and not isinstance(dtype, pd.IntervalDtype):
        with suppress(ImportError):  # pandas without PyArrow
            return convert_arrow_column(name, column.array.__arrow_array__())
    return as_series(name, column.astype(object))
