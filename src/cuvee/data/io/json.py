"""JSON and JSON Lines files."""

import io
import json
from contextlib import suppress
from dataclasses import replace

import polars as pl

from cuvee.data.io.csv import LARGE_FILE_BYTES
from cuvee.data.io.dataframes import read_object
from cuvee.data.io.table import Table
from cuvee.errors import DataError


def read_json(text: bytes, name: str) -> Table:
    """Return the table in an array of objects, or in one object per line."""
    if text.lstrip().startswith(b"["):
        return replace(read_object(json.loads(text)), name=name)
    if len(text) > LARGE_FILE_BYTES:
        with suppress(pl.exceptions.PolarsError):
            return Table(pl.read_ndjson(text, infer_schema_length=None), name)
    # Unlike Polars, this loop can name the line of an error, and it accepts the NaN that Python writes.
    rows, is_blank = [], []
    for line_number, line in enumerate(io.BytesIO(text), 1):
        is_blank.append(line.isspace())
        if line.isspace():
            continue
        try:
            rows.append({**json.loads(line)})
        except ValueError, TypeError:
            raise DataError(
                f"In {name}, line {line_number} is not a JSON object. JSON Lines has one object on each line."
            ) from None
    return Table(read_object(rows).rows, name, first_line=1, blank_row_mask=pl.Series(is_blank))
