"""Limits on the size of an input table."""

from cuvee.errors import DataError
from cuvee.utils.memory import check_available_memory

MAX_ROWS = 2**31 - 1
"""Row indices are 32-bit integers."""
MAX_COLUMNS = 20_000
MAX_LINE_BYTES = 2**21
_MEMORY_PER_FILE_BYTE = 3
"""The content of a file stays in memory while it is parsed, and the parsed columns are larger than the text."""


def check_row_count(row_count: int, bytes_per_row: int, name: str) -> None:
    """Raise an error if the table `name` has more than `MAX_ROWS` rows, or more than fit in the available memory."""
    if row_count > MAX_ROWS:
        raise DataError(f"There are {row_count:,} rows in {name}, and the limit is {MAX_ROWS:,}. Use a sample of them.")
    check_available_memory(
        row_count * bytes_per_row, f"Reading the {row_count:,} rows of {name}", "Use fewer rows or a larger machine."
    )


def check_file_size(byte_count: int, name: str) -> None:
    """Raise an error if parsing `byte_count` uncompressed bytes of `name` would exceed the available memory."""
    check_available_memory(
        byte_count * _MEMORY_PER_FILE_BYTE, f"Reading {name}", "Save it as Parquet, or use fewer rows."
    )
