"""The choice of a column for each role that the caller did not name."""

from collections.abc import Sequence

from cuvee.data.column_names import COMMON_NAMES, NAME_TIERS, find_column, normalize_name
from cuvee.data.io import Table
from cuvee.data.schema.column_content import (
    classify_column,
    has_timestamps,
    is_function_of,
    is_time_name,
    read_leading_rows,
    read_sample,
)
from cuvee.errors import DataError
from cuvee.options import format_option

_MIN_SWAP_ITEM_COUNT = 100
_MIN_SWAP_RATIO = 10
"""A file without a header may start with the item if its second column has this many times the IDs of its first."""


def find_column_by_name(table: Table, role: str, columns: Sequence[str]) -> str | None:
    """Return the one of `columns` that has a common name of `role`. Raise DataError if two are equally likely."""
    for tier in NAME_TIERS[role]:
        matches = _find_columns(columns, tier)
        for other in matches[1:]:
            if not _are_equivalent(table, matches[0], other):
                raise DataError(
                    f"Both {matches[0]!r} and {other!r} could be the {role} column of {table.name}. "
                    f"Pass {format_option(role, matches[0])} or {format_option(role, other)}."
                )
        if matches:
            return matches[0]
    return None


def _find_columns(columns: Sequence[str], names: Sequence[str]) -> list[str]:
    return list(dict.fromkeys(match for name in names if (match := find_column(columns, name))))


def _are_equivalent(table: Table, first: str, second: str) -> bool:
    """Return whether the choice is immaterial: `first` holds the IDs of `second`, or they correspond one to one."""
    if normalize_name(first) == f"{normalize_name(second)}id":
        return True
    sample = read_sample(table, second)
    if sample.is_empty() or sample.dtype.is_nested() or sample.dtype.is_object():
        return True
    return is_function_of(table, first, second) and is_function_of(table, second, first)


def find_time_column(table: Table, columns: Sequence[str], id_columns: Sequence[str]) -> str | None:
    """Return the one of `columns` that holds the time of each row.

    Dates take precedence over small numbers, which can be durations. A column without a common name must be the only
    one with dates, and must vary within each of `id_columns`, as a date of birth or of release does not.
    """
    named = _find_columns(columns, COMMON_NAMES["time"])
    if dated := [name for name in named if classify_column(table, name) in ("date", "epoch")]:
        return dated[0]
    dated = [name for name in columns if has_timestamps(table, name)]
    if len(dated) == 1 and not any(is_function_of(table, dated[0], key) for key in id_columns):
        return dated[0]
    # A time of day without a date does not order the rows.
    return next((name for name in named if classify_column(table, name) != "clock"), None)


def find_clock_column(table: Table, columns: Sequence[str]) -> str | None:
    """Return the only one of `columns` that holds times of day, if there is exactly one."""
    candidates = [name for name in columns if not table.has_header or is_time_name(name) or "hour" in name.lower()]
    clocks = [name for name in candidates if classify_column(table, name) == "clock"]
    return clocks[0] if len(clocks) == 1 else None


def assign_roles_by_position(table: Table, has_user: bool = True) -> dict[str, str]:
    """Return the columns of a table without a header: the user, the item, then a target and a time in either order."""
    id_roles = ("user", "item") if has_user else ("item",)
    roles = dict(zip(id_roles, table.columns, strict=False))
    for name in table.columns[len(id_roles) : len(id_roles) + 2]:
        content = classify_column(table, name)
        if content in ("epoch", "date"):
            roles.setdefault("time", name)
        elif content == "number" or read_sample(table, name).is_empty():
            roles.setdefault("target", name)
    return roles


def check_id_column_order(table: Table, user: str, item: str) -> None:
    """Raise DataError if the ID counts of a file without a header suggest that the item comes before the user."""
    user_count, item_count = (column.n_unique() for column in read_leading_rows(table, user, item))
    if item_count < max(_MIN_SWAP_ITEM_COUNT, _MIN_SWAP_RATIO * user_count):
        return
    # The first rows of a file that is sorted by user have few users.
    user_count, item_count = table[user].n_unique(), table[item].n_unique()
    if item_count >= _MIN_SWAP_RATIO * user_count:
        raise DataError(
            f"Either of the first two columns of {table.name} could be the user: it has no header, {user} has "
            f"{user_count:,} IDs such as {read_sample(table, user).first()!r}, and {item} has {item_count:,} such as "
            f"{read_sample(table, item).first()!r}. Pass {format_id_options(item, user)}, "
            f"or {format_id_options(user, item)}."
        )


def format_id_options(user: str | bool, item: str | bool) -> str:
    """Return the options that select these user and item columns."""
    return f"{format_option('user', user)} and {format_option('item', item)}"
