"""The files of the Netflix Prize: ratings grouped under a line `movie:`, and movie titles."""

import re
from pathlib import Path

import polars as pl

from cuvee.data.io.dialect import unquote_cells
from cuvee.data.io.table import Table
from cuvee.errors import DataError

RATINGS_START = re.compile(rb"\s*\d+:[ \t]*\r?\n")
TITLES_START = re.compile(rb"\d+,(\d{4}|NULL),")
PROBE_FILE_NAME = "probe.txt"
_COLUMNS_BY_FIELD_COUNT = {1: ["user"], 2: ["user", "date"], 3: ["user", "rating", "date"]}


def find_training_files(directory: Path) -> list[Path]:
    """Return the original per-movie files in `directory`, or the combined files of later releases."""
    patterns = ("mv_*.txt*", "training_set/mv_*.txt*", "combined_data_*.txt*")
    return next((paths for pattern in patterns if (paths := sorted(directory.glob(pattern)))), [])


def read_ratings(text: bytes, name: str) -> Table:
    """Parse training lines `customer,rating,date`, qualifying lines `customer,date` or probe lines `customer`."""
    first_row = re.search(rb"(?m)^\d+(,.*)?\r?$", text)
    field_count = min(first_row[0].count(b",") + 1, 3) if first_row else 3
    column_names = _COLUMNS_BY_FIELD_COUNT[field_count]
    schema = dict.fromkeys([*column_names, "surplus"], pl.String)
    # Polars takes the number of fields from the first line, which would otherwise be a movie line.
    padded_text = b"," * field_count + b"\n" + text
    lines = pl.scan_csv(padded_text, has_header=False, schema=schema, quote_char=None, truncate_ragged_lines=True)
    first_field = pl.col("user").str.strip_chars()
    is_movie = first_field.str.ends_with(":")
    parsers = {
        "user": first_field.str.strip_suffix(":").cast(pl.Int32, strict=False),
        "rating": pl.col("rating").cast(pl.Float32, strict=False),
        "date": pl.col("date").str.to_date("%F", strict=False),
    }
    columns = [parsers[column_name] for column_name in column_names]
    is_complete = pl.all_horizontal(column.is_not_null() for column in columns) & pl.col("surplus").is_null()
    is_valid = pl.when(is_movie).then(parsers["user"].is_not_null()).otherwise(is_complete)
    is_blank = pl.all_horizontal(pl.all().is_null())
    rows = lines.select(*columns, is_movie=is_movie, is_invalid=~is_valid & ~is_blank).collect(engine="streaming")
    if rows["is_invalid"].any():
        line_number = rows["is_invalid"].arg_true()[0]
        raise DataError(
            f"In {name}, line {line_number}: expected 'movie:' or '{','.join(column_names)}' "
            "in the Netflix Prize layout."
        )
    rows = rows.with_columns(item=pl.when("is_movie").then("user").forward_fill()).filter(~pl.col("is_movie"))
    return Table(rows.select("user", "item", *column_names[1:]), name)


def read_titles(text: bytes, name: str) -> Table:
    """Parse lines `movie,year,title`, in which the title holds unquoted commas and an unknown year is `NULL`."""
    lines = pl.Series(text.decode().strip().split("\n")).str.strip_chars()
    fields = lines.str.splitn(",", 3).struct.rename_fields(["item", "year", "title"]).struct.unnest()
    rows = unquote_cells(fields).with_columns(
        pl.col("item").cast(pl.Int64), pl.col("year").cast(pl.Int64, strict=False)
    )
    return Table(rows, name)
