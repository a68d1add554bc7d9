"""Delimited text.

Polars reads large, regular files. Python's `csv` reads the others, because it reports the line of an error and
rejects a malformed quote.
"""

import csv
import io
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from itertools import batched, chain, dropwhile, islice
from pathlib import Path

import numpy as np
import polars as pl

from cuvee.data.io.decoding import Buffer
from cuvee.data.io.dialect import convert_backslash_escapes, has_one_row_per_line, select_delimiter, unquote_cells
from cuvee.data.io.header_detection import (
    HEAD_ROW_COUNT,
    SQL_NULL,
    build_table,
    clean_cells,
    find_table_start,
    infer_column_type,
)
from cuvee.data.io.table import Table
from cuvee.data.limits import MAX_LINE_BYTES
from cuvee.errors import DataError
from cuvee.kernels.csv_scan import has_leading_zeros
from cuvee.options import format_option, get_read_options
from cuvee.utils import parallel

LARGE_FILE_BYTES = 2**20
"""The size above which a file is memory-mapped and parsed by Polars."""
_HEAD_BYTES = 2**16
_SCAN_BLOCK_BYTES = 2**22
_BATCH_ROW_COUNT = 2**16
_UNIT_SEPARATOR = "\x1f"
"""Replaces a delimiter of several bytes, because both parsers split at one byte."""


class QuotingError(DataError):
    """A quote that does not close at the end of its cell."""


def read_delimited(text: Buffer, name: str, path: Path | None = None) -> Table:
    """Parse UTF-8 `text`. `path` is a file with exactly these bytes, if there is one, which Polars can map."""
    csv.field_size_limit(max(csv.field_size_limit(), MAX_LINE_BYTES))
    if text.find(b"\n", 0, _HEAD_BYTES) < 0 <= text.find(b"\r", 0, _HEAD_BYTES):
        text, path = text[:].replace(b"\r", b"\n"), None
    delimiter = select_delimiter(_get_head(text, name).decode())
    if len(delimiter.encode()) > 1:
        text, path, delimiter = text[:].replace(delimiter.encode(), _UNIT_SEPARATOR.encode()), None, _UNIT_SEPARATOR
    quoted_parser = _Parser(text, name, path, delimiter)
    unquoted_parser = replace(quoted_parser, is_quoted=False)
    if not quoted_parser.contains('"'):
        return quoted_parser.parse()
    if delimiter == _UNIT_SEPARATOR:
        return unquoted_parser.parse()
    # Files with other delimiters often have no quoting, and then a title may start with a quote.
    is_quoting_optional = delimiter not in ",;"
    try:
        table = _parse_with_backslashes(quoted_parser) if quoted_parser.contains('\\"') else quoted_parser.parse()
    except QuotingError as error:
        is_unclosed = "end of data" in str(error)
        if is_quoting_optional and (not is_unclosed or has_one_row_per_line(text, delimiter)):
            return unquoted_parser.parse()
        raise
    # Two stray quotes make one valid cell of all the cells between them.
    boundaries = ["\n", delimiter] if is_quoting_optional else ["\n"]
    string_columns = (column for column in table.frame if column.dtype == pl.String)
    has_joined_cells = any(column.str.contains_any(boundaries).any() for column in string_columns)
    return unquoted_parser.parse() if has_joined_cells and has_one_row_per_line(text, delimiter) else table


def _parse_with_backslashes(parser: _Parser) -> Table:
    r"""Parse text that contains `\"`: as RFC 4180 if it is valid as such, or else with Spark's backslash escapes."""
    try:
        return parser.parse(allow_polars=False)
    except DataError as error:
        with suppress(DataError):
            return replace(parser, text=convert_backslash_escapes(parser.text), path=None).parse()
        raise error from None


def _get_head(text: Buffer, name: str) -> bytes:
    """Return the complete lines that cover the first `_HEAD_BYTES` of `text`."""
    end = text.find(b"\n", _HEAD_BYTES) + 1 or len(text)
    if end > _HEAD_BYTES + MAX_LINE_BYTES:
        raise DataError(f"A line of {name} is longer than the limit of {MAX_LINE_BYTES:,} bytes.")
    return text[:end]


@dataclass(frozen=True)
class _Parser:
    """One reading of `text`."""

    text: Buffer
    name: str
    path: Path | None
    delimiter: str
    is_quoted: bool = True
    """Whether quotes can enclose delimiters and newlines. If not, they are removed only around a whole cell."""

    def contains(self, substring: str) -> bool:
        return self.text.find(substring.encode()) >= 0

    def parse(self, allow_polars: bool = True) -> Table:
        numbered_rows = self._iterate_rows(_get_head(self.text, self.name), strict=False)
        line_numbers, head = zip(*islice(numbered_rows, HEAD_ROW_COUNT), strict=True)
        start_index, header = find_table_start(head, self.name)
        if header and not self.is_quoted:
            header = unquote_cells(pl.DataFrame({"name": header})).to_series().to_list()
        first_line = line_numbers[start_index] if start_index < len(head) else line_numbers[-1] + 1
        column_count = len(header) if header else max(map(len, head[start_index : start_index + 3]))
        decimal = get_read_options().get("decimal")
        may_group_thousands = decimal == "," or (decimal is None and self.delimiter != ",")
        cells = None
        if allow_polars and len(self.text) > LARGE_FILE_BYTES:
            sample = self._convert_rows(head[start_index:], column_count)
            dtypes = [infer_column_type(column, may_group_thousands).dtype for column in sample]
            cells = self._read_with_polars(first_line, dtypes)
        if cells is None:
            cells = self._read_with_python(first_line, column_count)
        return build_table(cells, header, self.name, first_line, may_group_thousands)

    def _iterate_rows(self, text: bytes, strict: bool = True) -> Iterator[tuple[int, list[str]]]:
        """Yield each row of `text` with the number of the line on which it starts."""
        reader = csv.reader(
            io.TextIOWrapper(io.BytesIO(text), encoding="utf-8", newline=""),
            delimiter=self.delimiter,
            quoting=csv.QUOTE_MINIMAL if self.is_quoted else csv.QUOTE_NONE,
            skipinitialspace=True,
            strict=strict,
        )
        line_number = 1
        try:
            for row in reader:
                yield line_number, row
                line_number = reader.line_num + 1
        except csv.Error as error:
            raise QuotingError(
                f"In {self.name}, line {line_number}: {error}. "
                'Close each quote at the end of its cell, and write "" for a quote within a cell.'
            ) from None

    def _read_with_python(self, first_line: int, column_count: int) -> pl.DataFrame:
        numbered_rows = dropwhile(lambda entry: entry[0] < first_line, self._iterate_rows(self.text[:]))
        batches = [self._convert_rows([], column_count)]
        for batch in batched(numbered_rows, _BATCH_ROW_COUNT, strict=False):
            for line_number, row in batch:
                if len(row) > column_count and "".join(row[column_count:]).strip():
                    raise DataError(
                        f"In {self.name}, line {line_number} has {len(row)} cells, but the table has {column_count} "
                        f"columns. Put quotes around a value that holds the delimiter, or set "
                        f"{format_option('delimiter')}."
                    )
            batches.append(self._convert_rows([row for _, row in batch], column_count))
        return pl.concat(batches)

    def _convert_rows(self, rows: Sequence[list[str]], column_count: int) -> pl.DataFrame:
        """Return `rows` as cleaned string columns, each row padded or truncated to `column_count` cells."""
        padding = [""] * column_count
        padded_rows = (row if len(row) == column_count else (row + padding)[:column_count] for row in rows)
        values = list(chain.from_iterable(padded_rows))
        columns = [pl.Series(str(index), values[index::column_count], pl.String) for index in range(column_count)]
        return self._clean_cells(pl.DataFrame(columns))

    def _clean_cells(self, cells: pl.DataFrame) -> pl.DataFrame:
        return clean_cells(cells if self.is_quoted else unquote_cells(cells))

    def _read_with_polars(self, first_line: int, dtypes: list[pl.DataType]) -> pl.DataFrame | None:
        """Return the cells, or None if the text is irregular in a way that Polars would reject or misread."""
        has_quotes, has_spaces = self.contains('"'), self.contains(" ")
        is_quoted = self.is_quoted and has_quotes
        if self.delimiter == " ":
            is_padded = self.contains("  ") or self.contains("\n ")
        else:
            is_padded = has_spaces and is_quoted and self.contains(f'{self.delimiter} "')
        if is_padded:
            return None

        def read_as(column_types: list[pl.DataType]) -> pl.DataFrame | None:
            with suppress(pl.exceptions.PolarsError):
                return pl.read_csv(
                    self.path or self.text[:],
                    has_header=False,
                    separator=self.delimiter,
                    quote_char='"' if is_quoted else None,
                    skip_lines=first_line - 1,
                    schema={str(index): dtype for index, dtype in enumerate(column_types)},
                    null_values=["", SQL_NULL] if is_quoted or self.contains("\\") else None,
                    glob=False,
                )
            return None

        text_bytes, delimiter_byte = np.frombuffer(self.text, np.uint8), np.uint8(ord(self.delimiter))
        blocks = parallel.split_range(len(text_bytes), _SCAN_BLOCK_BYTES)

        def scan_block(block: slice) -> bool:
            return has_leading_zeros(text_bytes[block.start : block.stop + 2], delimiter_byte)

        # With a numeric type, Polars would read 007 as 7.
        cells = None if any(parallel.parallel_map(scan_block, blocks)) else read_as(dtypes)
        if cells is None and (cells := read_as([pl.String()] * len(dtypes))) is None:
            return None
        if is_quoted:  # A stray quote would join lines.
            line_count = 1 + sum(np.count_nonzero(text_bytes[:-1][block] == ord("\n")) for block in blocks)
            if first_line - 1 + len(cells) != line_count:
                return None
        needs_cleaning = has_spaces or self.contains("'") or (has_quotes and not is_quoted)
        return self._clean_cells(cells) if needs_cleaning else cells
