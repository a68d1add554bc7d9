"""Conversion of a grid of strings, from a CSV file or a spreadsheet, to named and typed columns."""

import math
import re
from collections.abc import Sequence
from statistics import median_high

import polars as pl

from cuvee.data.column_names import COMMON_NAMES, normalize_name
from cuvee.data.io.table import EmptyInputError, Table, generate_column_names
from cuvee.data.limits import MAX_COLUMNS
from cuvee.data.parsing.numbers import MISSING_MARKERS
from cuvee.errors import DataError
from cuvee.options import get_read_options
from cuvee.utils import progress
from cuvee.utils.formatting import format_names

type Row = Sequence[str]

FORMULA_PREFIX = r"[\s']*[-=+@]"
"""The start of a string that a spreadsheet would evaluate. The CSV writer prepends an apostrophe to such a string."""
HEAD_ROW_COUNT = 200
"""The number of rows from which the start of the table and the column types are inferred."""
SQL_NULL = r"\N"
_MAX_TITLE_ROWS = 20
_INTEGER_PATTERN = r"^(0|-?[1-9][0-9]*)$"
_DECIMAL_PATTERN = r"^(0|-?[1-9][0-9]{0,14})(\.0+)?$|^-?(0|[1-9][0-9]{0,14})\.[0-9]*[1-9]$"
_THOUSANDS_PATTERN = r"^-?(0|[1-9][0-9]{0,2}(\.[0-9]{3})?)$"
_NUMBER_OR_DATE = re.compile(r"[-+]?\d+([.,]\d+)?([eE][-+]?\d+)?|\d{4}-\d\d-\d\d.*")
_TOTAL_LABEL = re.compile(r"(?i)((grand )?totals?|sum):?")
_TOOL_FOOTER = re.compile(r"```|\(\d+ rows( affected)?\)")
_RECBOLE_NAME = re.compile(r"(?P<name>.+):(?P<type>token|token_seq|float|float_seq)")
_RECBOLE_TYPES = {"token": "categorical", "token_seq": "list", "float": "numeric", "float_seq": "vector"}
_ROLE_NAMES = {name for names in COMMON_NAMES.values() for name in names}


def is_number(cell: str) -> bool:
    """Return whether `cell` is a number or an ISO date, which a column name seldom is."""
    return bool(_NUMBER_OR_DATE.fullmatch(cell.strip()))


def count_common_names(row: Row) -> int:
    """Return how many cells of `row` are `id` or a common name of a column role."""
    names = (normalize_name(cell.partition(":")[0]) for cell in row)
    return sum(name == "id" or name in _ROLE_NAMES for name in names)


def find_table_start(head: Sequence[Row], name: str) -> tuple[int, Row | None]:
    """Return the index of the first data row in `head`, below any titles, and the header or None."""
    nonblank_indices = [[index for index, cell in enumerate(row) if cell.strip()] for row in head]
    if not any(nonblank_indices):
        raise EmptyInputError(name)
    median_count = median_high(len(indices) for indices in nonblank_indices if indices)
    median_last_index = median_high(indices[-1] for indices in nonblank_indices if indices)
    is_wide = get_read_options().get("layout") == "wide"
    has_header = get_read_options().get("has_header")

    def is_table_row(row_index: int) -> bool:
        row, indices = head[row_index], nonblank_indices[row_index]
        if not indices or row[0].startswith("# ") or len(row) <= median_last_index:
            return False
        # A row with many empty cells is a title, unless it holds numbers, after an ID in the case of a matrix.
        value_indices = indices[1:] if is_wide and len(indices) > 1 else indices
        return 2 * len(indices) > median_count or all(is_number(row[index]) for index in value_indices)

    def is_common_header(row_index: int) -> bool:
        return count_common_names(head[row_index]) > 1 and not any(map(is_number, head[row_index]))

    start = next(filter(is_table_row, range(len(head))), 0)
    header_index = next(filter(is_common_header, range(min(len(head), _MAX_TITLE_ROWS))), start)
    is_below_data = header_index - start > 3 and any(map(is_number, head[start]))
    if has_header is not False and not is_below_data:
        start = header_index
    if titles := [row[indices[0]] for row, indices in zip(head[:start], nonblank_indices, strict=False) if indices]:
        progress.log_info(f"Skipped the lines above the table in {name}: {format_names(titles, 3)}.")
    if has_header is None:
        has_header = _is_header(head[start], head[start + 1 :]) or (is_wide and _is_matrix_header(head[start]))
    return (start + 1, head[start]) if has_header else (start, None)


def _is_header(first_row: Row, other_rows: Sequence[Row]) -> bool:
    """Return whether `first_row` has common names, has no numbers and no recurring value, or is like `name,0,1,2,3`."""
    has_common_names = count_common_names(first_row[:1]) > 0 or count_common_names(first_row) > 1
    if not any(map(is_number, first_row)):
        pairs = (pair for row in other_rows if row != first_row for pair in zip(row, first_row, strict=False))
        return has_common_names or not any(cell and cell == name for cell, name in pairs)
    return not is_number(first_row[0]) and (has_common_names or _is_sequence(first_row))


def _is_sequence(row: Row) -> bool:
    integers = [int(cell) for cell in row if cell.isdecimal() and len(cell) < 9]
    return len(integers) > 3 and integers == list(range(integers[0], integers[0] + len(integers)))


def _is_matrix_header(row: Row) -> bool:
    """Return whether `row` lists item IDs: distinct cells that are not all ratings."""
    corner, *item_ids = (cell.strip() for cell in row)
    if len(set(item_ids)) < len(item_ids) or any(item_id.lower() in MISSING_MARKERS for item_id in item_ids):
        return False
    return not corner or _is_sequence(row) or not all(map(is_number, item_ids))


def infer_column_type(column: pl.Series, may_group_thousands: bool = False) -> pl.Series:
    """Return a string column as numbers if that would not change an ID: `007`, `1.10` and `1e5` stay strings.

    With `may_group_thousands`, so does a column like `950`, `1.234`, whose points could separate thousands.
    """

    def matches_all_values(pattern: str) -> bool:
        return column.head(100).str.contains(pattern).all() and column.str.contains(pattern).all()

    if column.dtype != pl.String or column.null_count() == len(column):
        return column
    if matches_all_values(_INTEGER_PATTERN):
        integers = column.cast(pl.Int64, strict=False)
        return integers if integers.null_count() == column.null_count() else column
    if matches_all_values(_DECIMAL_PATTERN) and not (may_group_thousands and matches_all_values(_THOUSANDS_PATTERN)):
        return column.cast(pl.Float64)
    return column


def clean_cells(cells: pl.DataFrame) -> pl.DataFrame:
    """Return `cells` without padding and without the apostrophe before a formula, and with null for empty cells."""
    text = pl.col(pl.String).str.strip_chars().str.replace(f"^'({FORMULA_PREFIX})", "$1")
    return cells.with_columns(pl.when((text != "") & (text != SQL_NULL)).then(text))


def build_table(
    cells: pl.DataFrame, header: Row | None, name: str, first_line: int, may_group_thousands: bool = False
) -> Table:
    """Return `cells` with names and types, and without blank rows, repeated headers, a footer and unused columns."""
    if cells.width > MAX_COLUMNS:
        raise DataError(f"{name} has {cells.width:,} columns, and the limit is {MAX_COLUMNS:,}. Use a vector column.")
    blank_row_mask = _find_blank_rows(cells, header)
    if blank_row_mask is not None:
        cells = cells.filter(~blank_row_mask)
    if _has_footer(cells):
        progress.log_info(f"Skipped the last row of {name}, which starts with {cells[-1, 0]!r}.")
        cells = cells[:-1]
    header_names = [re.sub(f"^'(?={FORMULA_PREFIX})", "", cell.strip()) for cell in header or ()]
    header_names += [""] * (cells.width - len(header_names))
    is_used = [bool(header_names[index]) or column.null_count() < len(column) for index, column in enumerate(cells)]
    last_used_index = max((index for index in range(cells.width) if is_used[index]), default=-1)
    columns, types = [], {}
    for index, generated_name in enumerate(generate_column_names(last_used_index + 1)):
        if header and not is_used[index]:
            continue
        column_name, column = header_names[index] or generated_name, cells.to_series(index)
        if recbole_match := _RECBOLE_NAME.fullmatch(column_name):
            column_name = recbole_match["name"]
            types[column_name] = _RECBOLE_TYPES[recbole_match["type"]]
            if recbole_match["type"].endswith("_seq"):
                column = column.cast(pl.String).str.extract_all(r"\S+")
        columns.append(infer_column_type(column, may_group_thousands).rename(column_name))
    return Table(build_frame(columns, name), name, header is not None, first_line, blank_row_mask, types)


def _find_blank_rows(cells: pl.DataFrame, header: Row | None) -> pl.Series | None:
    """Return a mask of the rows that are blank or repeat `header`, or None if there can be none."""
    is_blank = pl.all_horizontal(pl.all().is_null())
    if header and cells.width > 1 and cells.dtypes[0] == pl.String and (cells[:, 0] == header[0].strip()).any():
        matches = [pl.nth(index).cast(pl.String).eq_missing(name.strip() or None) for index, name in enumerate(header)]
        return cells.select(is_blank | pl.all_horizontal(matches)).to_series()
    return cells.select(is_blank).to_series() if all(column.has_nulls() for column in cells) else None


def _has_footer(cells: pl.DataFrame) -> bool:
    """Return whether the last row ends the output of a tool, or is labeled as a total and holds a column's sum."""
    if cells.width < 2 or len(cells) < 3 or not isinstance(label := cells[-1, 0], str):
        return False
    if not _TOTAL_LABEL.fullmatch(label):
        return bool(_TOOL_FOOTER.fullmatch(label)) and not any(cells.row(-1)[1:])
    numbers = (column.cast(pl.String).str.replace(",", ".").cast(pl.Float64, strict=False) for column in cells[:, 1:])
    return any(column[-1] and math.isclose(column[-1], column[:-1].sum(), rel_tol=1e-3) for column in numbers)


def build_frame(columns: list[pl.Series], name: str) -> pl.DataFrame:
    """Return a table of `columns` with unique names. Two different columns with the name of a role are an error."""
    if len({column.name for column in columns}) == len(columns):
        return pl.DataFrame(columns)
    columns_by_name: dict[str, pl.Series] = {}
    for column, generated_name in zip(columns, generate_column_names(len(columns)), strict=True):
        column_name = column.name
        if column_name in columns_by_name and normalize_name(column_name) in _ROLE_NAMES:
            if column.equals(columns_by_name[column_name]):  # A key that a SQL join has repeated.
                continue
            raise DataError(f"In {name}, two columns are named {column_name!r}. Rename one of them.")
        while column_name in columns_by_name:
            column_name += f" ({generated_name})"
        columns_by_name[column_name] = column
    return pl.DataFrame(columns_by_name)
