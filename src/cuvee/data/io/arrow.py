"""Parquet and Arrow inputs, including the Arrow types that Polars rejects or misreads."""

import io
import json
import re
from contextlib import suppress
from dataclasses import replace
from importlib.util import find_spec
from pathlib import Path
from typing import Any

import polars as pl

from cuvee.data.column_names import INDEX_COLUMN_NAMES
from cuvee.data.io.header_detection import build_frame
from cuvee.data.io.table import Table, translate_read_errors
from cuvee.utils.optional_dependencies import require_extra

_DASK_INDEX = "__null_dask_index__"
_NEEDS_PYARROW = re.compile(r'"period\[|"timezone": "(UTC)?[-+]')
"""Matches the pandas metadata of a Period column or of a fixed time zone offset."""
_UUID_BYTES = 16


def read_parquet(source: Path | bytes, name: str) -> Table:
    """Return a lazy table, or an eager one that PyArrow reads if the file has a type that Polars does not support."""

    def open_source() -> Path | io.BytesIO:
        return source if isinstance(source, Path) else io.BytesIO(source)

    rows: pl.DataFrame | pl.LazyFrame | None = None
    with suppress(pl.exceptions.PanicException):  # Polars panics on an unsupported type, such as an interval.
        if not _NEEDS_PYARROW.search(pl.read_parquet_metadata(open_source()).get("pandas", "")):
            scan = pl.scan_parquet(open_source(), glob=False, hive_partitioning=False)
            scan.collect_schema()
            rows = scan
    if rows is None:
        require_extra("arrow", "pyarrow")
        from pyarrow.parquet import ParquetFile

        rows = convert_arrow_table(ParquetFile(open_source()).read())
    column_names = rows.collect_schema().names()
    if _DASK_INDEX in column_names and INDEX_COLUMN_NAMES[0] not in column_names:
        rows = rows.rename({_DASK_INDEX: INDEX_COLUMN_NAMES[0]})
    return Table(rows, name)


def read_ipc(content: bytes, name: str) -> Table:
    """Return the table in an Arrow IPC file or stream."""
    is_file = content.startswith(b"ARROW1")
    if find_spec("pyarrow") is None:
        return Table(pl.read_ipc(content) if is_file else pl.read_ipc_stream(content), name)
    from pyarrow import ipc

    return Table(convert_arrow_table((ipc.open_file if is_file else ipc.open_stream)(content).read_all()), name)


def read_arrow_stream(stream: Any) -> pl.DataFrame:
    """Return the rows of any object with the Arrow C stream interface. A stream of scalars gives one column."""
    if find_spec("pyarrow") is None:
        return pl.DataFrame(stream)
    import pyarrow as pa

    values = pa.chunked_array(stream)
    if not pa.types.is_struct(values.type):
        return convert_arrow_column("column_1", values).to_frame()
    return convert_arrow_table(pa.Table.from_arrays(values.flatten(), schema=pa.schema(values.type.fields)))


def convert_arrow_table(table: Any) -> pl.DataFrame:
    """Return a PyArrow table as a Polars table."""
    fields_and_columns = zip(table.schema, table.columns, strict=True)
    columns = [convert_arrow_column(field.name, column, field.metadata) for field, column in fields_and_columns]
    return build_frame(columns, "the table")


def convert_arrow_column(name: str, values: Any, metadata: dict[bytes, bytes] | None = None) -> pl.Series:
    """Return an Arrow array as a Polars column. `metadata` is its field's, which names an unregistered extension."""
    import pyarrow as pa

    values = pa.chunked_array([pa.array(values)] if hasattr(values, "__arrow_c_array__") else values)
    metadata, period_frequency = metadata or {}, None
    if metadata.get(b"ARROW:extension:name") == b"pandas.period":
        period_frequency = json.loads(metadata[b"ARROW:extension:metadata"])["freq"]
    elif isinstance(values.type, pa.BaseExtensionType):
        period_frequency = values.type.freq if values.type.extension_name == "pandas.period" else None
        values = pa.chunked_array([chunk.storage for chunk in values.chunks], values.type.storage_type)
    if period_frequency:
        import pandas as pd

        ordinals = values.fill_null(pd.NaT.value).to_numpy()
        values = pa.array(pd.PeriodIndex.from_ordinals(ordinals, freq=period_frequency).to_timestamp())
    elif pa.types.is_timestamp(values.type) and re.match(r"(UTC)?[-+]", values.type.tz or ""):
        values = values.cast(pa.timestamp(values.type.unit, "UTC"))
    elif re.search(r"_interval|tz=[-+]|decimal256|union<|run_end_encoded|list_view", str(values.type)):
        return pl.Series(name, [None if value is None else str(value) for value in values.to_pylist()], pl.String)
    return pl.Series(values).rename(name)


def decode_binary_columns(table: Table) -> Table:
    """Return `table` with UUIDs and unannotated strings as text, so that they match IDs from other sources."""
    with translate_read_errors(table.name):
        dtypes = table.rows.dtypes if isinstance(table.rows, pl.DataFrame) else table.rows.collect_schema().dtypes()
    conversions = []
    for index, dtype in enumerate(dtypes):
        if dtype != pl.Binary or not (sample := table.sample_column(table.columns[index]).drop_nulls().to_list()):
            continue
        if all(value.decode(errors="surrogateescape").isprintable() for value in sample):
            conversions.append(pl.nth(index).cast(pl.String))
        elif all(len(value) == _UUID_BYTES for value in sample):
            digits = pl.nth(index).bin.encode("hex")
            conversions.append(digits.str.replace(r"^(.{8})(.{4})(.{4})(.{4})(.{12})$", "$1-$2-$3-$4-$5"))
    return replace(table, rows=table.rows.with_columns(conversions)) if conversions else table
