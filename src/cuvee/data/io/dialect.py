"""The delimiter and the quoting of delimited text."""

import io
import re
from collections import Counter
from itertools import dropwhile

import polars as pl

from cuvee.data.io.decoding import Buffer
from cuvee.data.io.header_detection import count_common_names, is_number
from cuvee.errors import SettingError
from cuvee.options import format_option, get_read_options

_DELIMITERS = "\t;,|"
"""In order of preference: a comma or a bar is the most likely to occur within a value."""
_SAMPLE_LINE_COUNT = 1000
_QUOTED_CELL = r'(?s)^\s*"((?:[^"]|"")*)"\s*$'
_BACKSLASH_QUOTED_CELL = re.compile(rb'(?s)"(?:[^"\\]++|\\.)*+"')


def select_delimiter(head: str) -> str:
    """Return the `delimiter` of the current call, or else the one that the first lines `head` imply."""
    delimiter = get_read_options().get("delimiter")
    if delimiter is None:
        return _infer_delimiter(head)
    if not isinstance(delimiter, str) or not delimiter or set(delimiter) & set('"\r\n'):
        raise SettingError(
            f"{format_option('delimiter')} must be a non-empty string without quotes or newlines, got {delimiter!r}."
        )
    return "\t" if delimiter in (r"\t", "tab") else delimiter


def _infer_delimiter(head: str) -> str:
    lines = [line for line in head.split("\n")[:_SAMPLE_LINE_COUNT] if line.strip() and not line.startswith("#")]
    if not lines or (count_common_names(lines[:1]) and lines[0].strip().replace("_", "").isalnum()):
        return ","  # The header names a single column, whatever its cells hold.
    other_lines = [line for line in lines if "::" not in line]
    if len(other_lines) < len(lines) / 2 and not any(set(line) & set(_DELIMITERS) for line in other_lines):
        return "::"
    # A header with common names settles it. Otherwise, the delimiter is in nearly every line below any title.
    body = lines[min(len(lines) // 2, 10) :]
    candidates = (
        [option for option in _DELIMITERS if any(count_common_names(line.split(option)) > 1 for line in lines[:10])]
        or [option for option in _DELIMITERS if sum(option in line for line in body) > 0.8 * len(body)]
        or [option for option in _DELIMITERS if option in lines[0]]
    )
    if not candidates:
        return " " if _is_space_delimited([line.split() for line in lines]) else ","
    unquoted_lines = [re.sub(r'"[^"]*"', "", line) for line in lines]

    def score_delimiter(delimiter: str) -> tuple[bool, int]:
        """Prefer a delimiter that separates a common name, and then the most lines with equal cell counts."""
        line_counts = Counter(line.count(delimiter) for line in unquoted_lines if delimiter in line)
        has_common_name = delimiter in lines[0] and count_common_names(lines[0].split(delimiter)) > 0
        return has_common_name, max(line_counts.values(), default=0)

    return max(candidates, key=score_delimiter)


def _is_space_delimited(rows: list[list[str]]) -> bool:
    """Return whether spaces separate columns, as in LIBMF's triples, rather than the words of one column."""
    last_row = rows[-1]
    is_regular = sum(len(row) == len(last_row) for row in rows) > len(rows) / 2
    has_numbers = is_number(last_row[0]) or (len(last_row) > 2 and all(is_number(row[-1]) for row in rows[1:]))
    return is_regular and len(last_row) > 1 and (has_numbers or count_common_names(rows[0]) > 1)


def has_one_row_per_line(text: Buffer, delimiter: str) -> bool:
    """Return whether all lines below any title have equally many delimiters, so that quotes can enclose none."""
    delimiter_bytes = delimiter.encode()
    counts = (line.count(delimiter_bytes) for line in io.BytesIO(text) if not line.isspace())
    table_counts = dropwhile(lambda count: count == 0, counts)
    first_count = next(table_counts, None)
    return first_count is not None and all(count == first_count for count in table_counts)


def unquote_cells(cells: pl.DataFrame) -> pl.DataFrame:
    """Return `cells` with the quoting removed from each string that is one complete quoted cell."""
    text = pl.col(pl.String)
    unquoted = text.str.extract(_QUOTED_CELL).str.replace_all('""', '"', literal=True)
    return cells.with_columns(pl.when(unquoted.is_not_null()).then(unquoted).otherwise(text))


def convert_backslash_escapes(text: Buffer) -> bytes:
    r"""Return `text` with `\"` as `""` and `\\` as `\` within quoted cells, as RFC 4180 has them."""

    def convert_cell(match: re.Match[bytes]) -> bytes:
        return re.sub(rb'\\(["\\])', lambda escape: b'""' if escape[1] == b'"' else b"\\", match[0])

    return _BACKSLASH_QUOTED_CELL.sub(convert_cell, text)
