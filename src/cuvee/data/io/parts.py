"""Concatenation of the files of one table, as Spark, Dask and data warehouses write them."""

from collections import defaultdict
from dataclasses import replace
from pathlib import Path
from urllib.parse import unquote

import polars as pl

from cuvee.data.io.files import read_file
from cuvee.data.io.header_detection import count_common_names, infer_column_type
from cuvee.data.io.table import EmptyInputError, Table
from cuvee.errors import DataError
from cuvee.options import use_read_options
from cuvee.utils import progress

_NULL_PARTITION_VALUES = ("", "__HIVE_DEFAULT_PARTITION__")


def read_parts(paths: list[Path], name: str, as_features: bool, root: Path | None = None) -> Table:
    """Return the files `paths` as one table, with the union of their columns in their common types.

    Empty files are skipped. Each `key=value` directory below `root` adds a column.
    """
    parts: dict[Path, Table] = {}
    for path in progress.track_progress(paths, "Reading"):
        try:
            parts[path] = read_file(path, as_features)
        except EmptyInputError:
            continue
    if not parts:
        raise EmptyInputError(name)
    parts = _align_headers(parts, as_features)
    # The columns of a text file without rows are strings, which must not widen the types of the other parts.
    parts = {path: part for path, part in parts.items() if not part.first_line or part.row_count} or parts
    first_part = next(iter(parts.values()))
    for part in parts.values():
        _check_columns_overlap(first_part, part)
    frames = [part.rows.lazy() for part in parts.values()]
    for partition_column in _parse_partition_values(list(parts), root) if root else ():
        frames = [
            frame
            if partition_column.name in part.columns
            else frame.with_columns(pl.lit(value, partition_column.dtype).alias(partition_column.name))
            for frame, part, value in zip(frames, parts.values(), partition_column, strict=True)
        ]
    rows = pl.concat(_convert_conflicting_columns(frames), how="diagonal_relaxed")
    is_lazy = any(isinstance(part.rows, pl.LazyFrame) for part in parts.values())
    encoding = next((part.encoding for part in parts.values() if part.encoding), None)
    return Table(
        rows if is_lazy else rows.collect(), name, first_part.has_header, types=first_part.types, encoding=encoding
    )


def _align_headers(parts: dict[Path, Table], as_features: bool) -> dict[Path, Table]:
    """Reread the text parts whose first row is data: all of them, or all but those with the first part's header."""
    first_part = next(iter(parts.values()))
    shared_names = set(first_part.columns)
    mismatched_paths = [
        path for path, part in parts.items() if part.first_line and shared_names.isdisjoint(part.columns[:2])
    ]
    if not (first_part.first_line and mismatched_paths):
        return parts
    has_header = first_part.has_header and count_common_names(first_part.columns) > 0
    aligned = dict(parts)
    for path in mismatched_paths if has_header else parts:
        part = parts[path]
        if count_common_names(part.columns) > 0 or len(part.columns) != len(first_part.columns):
            continue
        if part.has_header:
            with use_read_options({"has_header": False}):
                part = read_file(path, as_features)
        if has_header:
            part = replace(part, rows=part.rows.rename(dict(zip(part.columns, first_part.columns, strict=True))))
        aligned[path] = part
    return aligned


def _check_columns_overlap(first_part: Table, part: Table) -> None:
    """Raise DataError unless the parts differ at most by added or omitted columns that have names."""
    expected, actual = set(first_part.columns), set(part.columns)
    is_nested = expected <= actual or actual <= expected
    # A common name that is replaced by another, such as rating by score, is a renamed column.
    is_renamed = count_common_names(list(expected - actual)) and count_common_names(list(actual - expected))
    is_compatible = is_nested or (len(expected & actual) > 1 and not is_renamed)
    if expected != actual and not (first_part.has_header and is_compatible):
        raise DataError(f"{part.name} has other columns than {first_part.name}, so they are not parts of one table.")


def _convert_conflicting_columns(frames: list[pl.LazyFrame]) -> list[pl.LazyFrame]:
    """Return `frames` with strings in each column whose types have no lossless common type."""
    schemas = [frame.collect_schema() for frame in frames]
    dtypes_by_column = defaultdict(set)
    for schema in schemas:
        for column, dtype in schema.items():
            dtypes_by_column[column].add(dtype)
    conflicting = {column for column, dtypes in dtypes_by_column.items() if not _have_common_type(dtypes - {pl.Null()})}
    return [
        frame.with_columns(_convert_to_string(column, schema[column]) for column in schema if column in conflicting)
        for frame, schema in zip(frames, schemas, strict=True)
    ]


def _have_common_type(dtypes: set[pl.DataType]) -> bool:
    """Return whether Polars combines `dtypes` safely. It would mix dates with integers, and round UInt64 to floats."""
    if len(dtypes) < 2 or all(dtype.is_numeric() and dtype != pl.UInt64 for dtype in dtypes):
        return True
    if len({dtype.base_type() for dtype in dtypes}) > 1:
        return False
    try:
        pl.concat([pl.DataFrame(schema={"value": dtype}) for dtype in dtypes], how="vertical_relaxed")
    except pl.exceptions.PolarsError:
        return False
    return True


def _convert_to_string(column: str, dtype: pl.DataType) -> pl.Expr:
    if dtype.is_nested() or dtype == pl.Duration:
        return pl.struct(column).struct.json_encode().alias(column)
    return pl.col(column).cast(pl.String)


def _parse_partition_values(paths: list[Path], root: Path) -> list[pl.Series]:
    """Return a column for each key of the `key=value` directories below `root`, with a value for each path."""
    values_by_path = [
        dict(directory.split("=", 1) for directory in path.parent.relative_to(root).parts if "=" in directory)
        for path in paths
    ]
    columns = []
    for key in dict.fromkeys(key for values in values_by_path for key in values):
        encoded = [values.get(key, "") for values in values_by_path]
        decoded = [None if value in _NULL_PARTITION_VALUES else unquote(value) for value in encoded]
        columns.append(infer_column_type(pl.Series(unquote(key), decoded, pl.String)))
    return columns
