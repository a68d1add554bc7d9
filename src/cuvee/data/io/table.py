"""A table with its origin, so that an error can name the file and the line."""

from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field
from functools import cached_property

import numpy as np
import polars as pl

from cuvee.data.column_names import COMMON_NAMES, find_column
from cuvee.data.limits import check_row_count
from cuvee.data.parsing.numbers import InvalidValueError, find_decimal_separators, is_string_column
from cuvee.data.parsing.options import DecimalSeparator
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import CuveeError, DataError
from cuvee.options import get_read_options
from cuvee.utils.formatting import format_names

SAMPLE_ROW_COUNT = 1000


class EmptyInputError(DataError):
    """A file or stream that holds nothing but whitespace."""

    def __init__(self, name: str) -> None:
        super().__init__(f"{name} is empty.")


@dataclass(frozen=True)
class Table:
    """The rows of an input, and the metadata that its reader found."""

    rows: pl.DataFrame | pl.LazyFrame
    """Lazy for Parquet, whose columns are read one at a time and only if they are used."""
    name: str = "the table"
    has_header: bool = True
    """False if the column names are generated, so that only the column order has meaning."""
    first_line: int | None = None
    """The line number of the first row, in a text file."""
    blank_row_mask: pl.Series | None = None
    """A mask over the rows of the file that is true for the blank rows, which `rows` omits."""
    types: Mapping[str, str] = field(default_factory=dict)
    """The feature types that the file declares."""
    encoding: str | None = None
    """The encoding of a text file, unless it is UTF-8."""

    @cached_property
    def columns(self) -> list[str]:
        """The column names."""
        if isinstance(self.rows, pl.DataFrame):
            return self.rows.columns
        with translate_read_errors(self.name):
            return self.rows.collect_schema().names()

    @cached_property
    def row_count(self) -> int:
        """The number of rows."""
        return self.rows.height if isinstance(self.rows, pl.DataFrame) else self._collect(pl.len()).item()

    @cached_property
    def frame(self) -> pl.DataFrame:
        """All rows and columns, in memory."""
        if isinstance(self.rows, pl.DataFrame):
            return self.rows
        check_row_count(self.row_count, 8 * len(self.columns), self.name)
        return self._collect(pl.all())

    def __getitem__(self, column: str) -> pl.Series:
        if isinstance(self.rows, pl.DataFrame):
            return self.rows.get_column(column)
        return self._collect(pl.nth(self.columns.index(column))).to_series()

    def sample_column(self, column: str) -> pl.Series:
        """Return the first `SAMPLE_ROW_COUNT` values of `column`, for type inference."""
        if isinstance(self.rows, pl.DataFrame):
            return self[column].head(SAMPLE_ROW_COUNT)
        with translate_read_errors(self.name):
            return self.rows.select(pl.nth(self.columns.index(column))).head(SAMPLE_ROW_COUNT).collect().to_series()

    def require_column(self, requested_name: str, purpose: str) -> str:
        """Return the column that matches `requested_name`, or raise DataError with the `purpose` of the column."""
        if (column := find_column(self.columns, requested_name)) is None:
            raise DataError(
                f"No column {requested_name!r} ({purpose}) in {self.name}. "
                f"Its columns are {format_names(self.columns)}."
            )
        return column

    def infer_decimal_separator(self, *columns: str | None) -> DecimalSeparator | None:
        """Return the decimal separator of the numbers in `columns`, or None if they show none or both."""
        samples = [self.sample_column(column) for column in columns if column]
        separators = find_decimal_separators(self[sample.name] for sample in samples if is_string_column(sample))
        # The reader of a text file converts a column to floats only if it has decimal points.
        if self.first_line and any(sample.dtype.is_float() for sample in samples):
            separators.add(".")
        return separators.pop() if len(separators) == 1 else None

    def restore_header_row(self, *vocabularies: Vocabulary) -> Table:
        """Return the table with its inferred header as a data row, if the first name is an ID in `vocabularies`.

        Without `vocabularies`, any header is restored that does not start with a common name of an ID column.
        """
        is_header_inferred = self.has_header and self.first_line and get_read_options().get("has_header") is None
        first_names = self.columns[:1]
        if not (is_header_inferred and first_names):
            return self
        if find_column(first_names, *COMMON_NAMES["user"], *COMMON_NAMES["item"], "id"):
            return self
        if vocabularies and not any(vocabulary.encode(pl.Series(first_names)).any() for vocabulary in vocabularies):
            return self
        header_row = pl.DataFrame({name: [name] for name in self.columns})
        rows = pl.concat([header_row, self.frame], how="vertical_relaxed")
        rows.columns = generate_column_names(rows.width)
        return Table(rows, self.name, has_header=False, encoding=self.encoding)

    @contextmanager
    def locate_errors(self) -> Iterator[None]:
        """Convert an InvalidValueError in the block to a DataError that names the file and the line."""
        try:
            yield
        except InvalidValueError as error:
            raise DataError(f"In {self.name}, {self._format_location(error.row)}, {error.detail}") from None

    def get_source_row_indices(self) -> np.ndarray:
        """Return the index of each row among the rows of the file, blank rows included."""
        return (
            np.arange(self.row_count)
            if self.blank_row_mask is None
            else np.flatnonzero(~self.blank_row_mask.to_numpy())
        )

    def _format_location(self, row_index: int) -> str:
        if self.first_line is None:
            return f"row {row_index + 1}"
        string_columns = [column for column in self.frame.head(row_index) if column.dtype == pl.String]
        newline_count = sum(int(column.str.count_matches("\n", literal=True).sum()) for column in string_columns)
        source_index = row_index if self.blank_row_mask is None else self.get_source_row_indices()[row_index]
        return f"line {self.first_line + newline_count + source_index}"

    def _collect(self, columns: pl.Expr) -> pl.DataFrame:
        with translate_read_errors(self.name):
            return self.rows.lazy().select(columns).collect()


@contextmanager
def translate_read_errors(name: str) -> Iterator[None]:
    """Convert the exception of any parser or decompressor in the block to a DataError that names the input."""
    try:
        yield
    except CuveeError, MemoryError:
        raise
    except (Exception, pl.exceptions.PanicException) as error:
        cause = getattr(error, "strerror", None) or str(error).strip().partition("\n")[0] or type(error).__name__
        raise DataError(f"Cannot read {name}: {cause[:300].rstrip('.')}.") from error


def generate_column_names(column_count: int) -> list[str]:
    """Return the names `column_1`, `column_2`, ... for a table without a header."""
    return [f"column_{index + 1}" for index in range(column_count)]
