"""Tables on the terminal, or as JSON."""

import json
import sys
from collections.abc import Mapping
from typing import TYPE_CHECKING

import click

if TYPE_CHECKING:
    import polars as pl
    from rich.table import Table

_COLUMN_GAP = 2
JSON_FLAG = click.Option(["--json", "as_json"], is_flag=True, help="Print JSON.")


def print_tables(tables: Mapping[str, pl.DataFrame], as_json: bool = False) -> None:
    """Print titled `tables` on standard output, or one JSON object of them."""
    if as_json:
        print(json.dumps({title: json.loads(table.write_json()) for title, table in tables.items()}, indent=2))
        return
    from rich.console import Console
    from rich.text import Text

    console = Console(width=None if sys.stdout.isatty() else 200)
    for title, table in tables.items():
        console.print(Text(title[:1].upper() + title[1:], style="table.title"))
        for block in _split_columns(_collapse_interval(table), console.width):
            console.print(_render_table(block))


def _split_columns(table: pl.DataFrame, max_width: int) -> list[pl.DataFrame]:
    """Return blocks of columns that fit in `max_width`, so that no number wraps. Each repeats the first column.

    A table with further string columns stays in one block, because their cells can wrap instead.
    """
    if table.width < 2 or not all(dtype.is_numeric() for dtype in table.dtypes[1:]):
        return [table]
    widths = {
        column.name: _COLUMN_GAP + max(len(_format_cell(cell)) for cell in (column.name, *column)) for column in table
    }
    label, first_name, *names = table.columns
    blocks = [[label, first_name]]
    for name in names:
        if sum(widths[other] for other in (*blocks[-1], name)) > max_width:
            blocks.append([label])
        blocks[-1].append(name)
    return [table[block] for block in blocks]


def _render_table(table: pl.DataFrame) -> Table:
    from rich import box
    from rich.table import Column, Table
    from rich.text import Text

    columns = [
        Column(Text(column.name), justify="right" if column.dtype.is_numeric() else "left", overflow="fold")
        for column in table
    ]
    rendered = Table(*columns, box=box.SIMPLE_HEAD, pad_edge=False, collapse_padding=True)
    for row in table.iter_rows():
        rendered.add_row(*(Text(_format_cell(value)) for value in row))
    return rendered


def _collapse_interval(table: pl.DataFrame) -> pl.DataFrame:
    """Return `table` with its confidence interval as one ± column, which fits a terminal."""
    if "difference_upper" not in table.columns:
        return table
    margins = table["difference_upper"] - table["difference"]
    return table.with_columns(margins).rename({"difference_upper": "±"}).drop("difference_lower")


def _format_cell(value: object) -> str:
    return "" if value is None or value != value else f"{value:.4f}" if isinstance(value, float) else str(value)
