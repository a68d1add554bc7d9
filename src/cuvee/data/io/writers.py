"""Writing of results as CSV, TSV, Parquet or JSON Lines."""

import sys
import tempfile
from collections.abc import Iterable, Iterator
from itertools import chain
from pathlib import Path
from typing import IO

import polars as pl

from cuvee.data.io.header_detection import FORMULA_PREFIX
from cuvee.errors import SettingError
from cuvee.options import format_option
from cuvee.utils.atomic_write import PathLike, write_atomically

_FORMAT_BY_SUFFIX = {
    "": "csv",
    ".csv": "csv",
    ".txt": "csv",
    ".tsv": "tsv",
    ".parquet": "parquet",
    ".jsonl": "jsonl",
    ".ndjson": "jsonl",
}
_NEGATIVE_NUMBER_PATTERN = r"^-[0-9]+([.,][0-9]+)?([eE][-+]?[0-9]+)?$"
_TEXT_BATCH_ROW_COUNT = 2**18


def get_output_format(path: PathLike | None) -> str:
    """Return the format that the suffix of `path` implies. Call it before long work to reject a bad suffix early."""
    suffix = "" if path is None else Path(path).suffix.lower()
    if suffix not in _FORMAT_BY_SUFFIX:
        raise SettingError(f"{format_option('output')} must end in .csv, .tsv, .parquet or .jsonl, got {str(path)!r}.")
    return _FORMAT_BY_SUFFIX[suffix]


def write_table(batches: Iterable[pl.DataFrame], path: PathLike | None) -> None:
    """Write `batches` to `path` atomically, one at a time. A `path` of None or "-" writes CSV to standard output."""
    output_format = get_output_format(path)
    if path is None or str(path) == "-":
        sys.stdout.flush()
        _write_text(batches, output_format, sys.stdout.buffer)
        sys.stdout.buffer.flush()
        return
    with write_atomically(path) as temporary_path, temporary_path.open("wb") as file:
        if output_format == "parquet":
            _write_parquet(iter(batches), file)
        else:
            _write_text(batches, output_format, file)


def _write_text(batches: Iterable[pl.DataFrame], output_format: str, file: IO[bytes]) -> None:
    """Write through Python's file object, so that a closed pipe or a full disk raises the standard OSError."""
    # An empty batch has no slices, but it still provides the header.
    chunks = chain.from_iterable(list(batch.iter_slices(_TEXT_BATCH_ROW_COUNT)) or [batch] for batch in batches)
    delimiter = "\t" if output_format == "tsv" else ","
    for index, chunk in enumerate(chunks):
        if output_format == "jsonl":
            file.write(chunk.write_ndjson().encode())
        else:
            file.write(_prepare_for_csv(chunk).write_csv(include_header=index == 0, separator=delimiter).encode())


def _write_parquet(batches: Iterator[pl.DataFrame], file: IO[bytes]) -> None:
    """Spool `batches` to disk first: Polars would consume the iterator on its own thread, which Ctrl-C cannot stop."""
    with tempfile.TemporaryDirectory(prefix=".cuvee-", dir=Path(file.name).parent) as spool_directory:
        spool_paths = []
        for index, batch in enumerate(chain([next(batches, pl.DataFrame())], batches)):
            spool_paths.append(Path(spool_directory, str(index)))
            batch.write_ipc(spool_paths[-1], compression="lz4")
        pl.scan_ipc(spool_paths, glob=False).sink_parquet(file)


def _prepare_for_csv(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with only types that CSV can hold, and with formulas escaped in names and values."""
    names = _escape_formulas(pl.Series(table.columns, dtype=pl.String))
    columns = (_escape_formulas(_flatten_column(column)) for column in table)
    return pl.DataFrame([column.rename(name) for name, column in zip(names, columns, strict=True)])


def _flatten_column(column: pl.Series) -> pl.Series:
    """Return a list as `a|b`, any other nested value as JSON, and a duration, bytes or a category as a string."""
    if isinstance(column.dtype, pl.List | pl.Array) and not column.dtype.inner.is_nested():
        return column.cast(pl.List(pl.String)).list.join("|")
    if column.dtype.is_nested():
        json_objects = column.to_frame("cell").to_struct().struct.json_encode()
        return json_objects.str.strip_prefix('{"cell":').str.strip_suffix("}")
    if column.dtype == pl.Duration:
        return column.dt.to_string()
    if column.dtype == pl.Binary:
        return column.bin.encode("hex")
    return column.cast(pl.String) if column.dtype in (pl.Categorical, pl.Enum) else column


def _escape_formulas(column: pl.Series) -> pl.Series:
    """Return `column` with an apostrophe before each string that a spreadsheet would evaluate."""
    if column.dtype != pl.String:
        return column
    text = pl.first()
    is_formula = text.str.contains(f"^{FORMULA_PREFIX}") & ~text.str.contains(_NEGATIVE_NUMBER_PATTERN)
    return column.to_frame().select(pl.when(is_formula).then("'" + text).otherwise(text)).to_series()
