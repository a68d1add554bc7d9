"""Result tables in Markdown."""

from typing import Any

type Row = dict[str, Any]

_TRAILING_COLUMNS = ("peak (MiB)", "note", "settings", "search")


def format_value(column: str, value: object) -> str:
    """Return a metric with four decimals, and a time, size or ratio, whose column ends in a unit, with three digits."""
    if not isinstance(value, float):
        return str(value)
    if not column.endswith(")"):
        return f"{value:.4f}"
    return f"{value:.0f}" if value >= 100 else f"{value:#.3g}"


def format_markdown(rows: list[Row]) -> str:
    """Return a table with a column for each key of any row, except "failed"."""
    keys = dict.fromkeys(key for row in rows for key in row if key != "failed")
    columns = [key for key in keys if key not in _TRAILING_COLUMNS] + [key for key in _TRAILING_COLUMNS if key in keys]
    body = [[format_value(column, row.get(column, "")) for column in columns] for row in rows]
    lines = [columns, ["---"] * len(columns), *body]
    widths = [max(map(len, cells)) for cells in zip(*lines, strict=True)]
    return "\n".join(f"| {' | '.join(map(str.ljust, line, widths, strict=True))} |" for line in lines)
