"""The division of a table into training rows and test rows."""

from datetime import date
from typing import Any, Literal, Unpack

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Mask
from cuvee.data.dataset import UNKNOWN
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.conversion import convert_and_align
from cuvee.data.io.dataframes import as_series
from cuvee.data.parsing.numbers import InvalidValueError
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import parse_timestamps
from cuvee.data.schema.column_roles import ColumnChoice, infer_id_and_time_roles
from cuvee.data.schema.row_values import read_times
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError, SettingError
from cuvee.options import CommonOptions, format_option
from cuvee.utils.entry_points import entry_point

type Split = Literal["random", "time", "last_event", "user", "new users", "new items"]
type TimeArgument = str | float | date | np.datetime64


@entry_point(solving=False)
def split(
    data: Source,
    by: Split | None = None,
    *,
    share: float = 0.1,
    cutoff: TimeArgument | None = None,
    seed: int = 0,
    user: ColumnChoice = None,
    item: ColumnChoice = None,
    time: ColumnChoice = None,
    **options: Unpack[CommonOptions],
) -> tuple[Any, Any]:
    """Split a table into training rows and test rows.

    Parameters
    ----------
    data
        The table to split.
    by
        The rule that selects the test rows. The default is "time" if `cutoff` is given, and otherwise "random".

        - "random": a random `share` of the rows.
        - "time": the rows from `cutoff` on, or else the latest `share` of the rows. Rows of one time stay together.
        - "last_event": each user's rows at their latest time, or their last row if the table has no times.
        - "user": a `share` of each user's rows, the latest if the table has times.
        - "new users", "new items": all rows of a random `share` of the users or items.

        With "last_event" and "user", every user keeps at least one training row.
    share
        The fraction to select.
    cutoff
        The time at which the test rows start, as a date, a string or a number.
    seed
        The random seed.
    user, item, time
        The column in each role. None infers it.
    **options
        The read options, `threads` and `quiet`.

    Returns
    -------
    tuple of two tables
        The training rows and the test rows, each in their original order.

    Raises
    ------
    DataError
        If a column that the rule needs is absent, or if either table would be empty.
    SettingError
        If an option is invalid.
    """
    by = by or ("random" if cutoff is None else "time")
    if cutoff is not None and by != "time":
        raise SettingError(f"{format_option('cutoff')} requires {format_option('by', 'time')}, got {by!r}.")
    table, generator = open_table(data), np.random.default_rng(seed)
    if by == "random":
        is_test = generator.permutation(table.row_count) < round(share * table.row_count)
    elif by == "time":
        is_test = _select_by_time(table, {"user": user, "item": item, "time": time}, share, cutoff)
    else:
        is_test = _select_by_id(table, {"user": user, "item": item, "time": time}, by, share, generator)

    if is_test.all() or not is_test.any():
        setting = format_option("share", share) if cutoff is None else format_option("cutoff", cutoff)
        advice = "No user has rows at two times." if by == "last_event" else f"Change {setting}, or give more rows."
        raise DataError(
            f"Splitting {table.name} by {by} leaves no {'training' if is_test.any() else 'test'} rows. {advice}"
        )
    if type(data).__module__.startswith("pandas"):
        return data[~is_test], data[is_test]  # type: ignore[index]
    training_rows, test_rows = (table.frame.filter(pl.Series(mask)) for mask in (~is_test, is_test))
    return convert_and_align(training_rows, data), convert_and_align(test_rows, data)


def parse_time_argument(name: str, value: TimeArgument, options: ParseOptions) -> float:
    """Return `value`, the argument of the option `name`, as seconds since 1970."""
    try:
        seconds = float(parse_timestamps(as_series(name, [value]), options)[0][0])
    except InvalidValueError as error:
        raise SettingError(f"{format_option(name, value)} {error.problem}") from None
    if np.isnan(seconds):
        raise SettingError(f"{format_option(name)} must be a date or a time, got {value!r}.")
    return seconds


def _select_by_time(table: Table, choices: dict[str, ColumnChoice], share: float, cutoff: TimeArgument | None) -> Mask:
    times, options = read_times(
        table, infer_id_and_time_roles(table, choices, None), ParseOptions().with_read_options()
    )
    if times is None:
        raise DataError(
            f"A split by time needs a time column, and {table.name} has none. "
            f"Name it with {format_option('time', 'COLUMN')}."
        )
    if cutoff is not None:
        return times >= parse_time_argument("cutoff", cutoff, options)
    times = np.where(np.isnan(times), -np.inf, times)
    return times > np.quantile(times, 1 - share, method="inverted_cdf")


def _select_by_id(
    table: Table, choices: dict[str, ColumnChoice], by: Split, share: float, generator: np.random.Generator
) -> Mask:
    role = "item" if by == "new items" else "user"
    roles = infer_id_and_time_roles(table, choices, role)
    vocabulary, codes = Vocabulary().extend_and_encode(table[getattr(roles, role)])
    if by in ("new users", "new items"):
        id_count = vocabulary.size - 1
        return np.append(False, generator.permutation(id_count) < max(1, round(share * id_count)))[codes]
    times, _ = read_times(table, roles, ParseOptions().with_read_options())
    if times is not None:
        times = np.where(np.isnan(times), -np.inf, times)
    if by == "last_event":
        return _select_last_events(codes, np.arange(len(codes), dtype=np.float64) if times is None else times)

    tie_breakers = generator.permutation(len(codes))
    order = np.lexsort((tie_breakers, codes) if times is None else (tie_breakers, times, codes))
    row_counts = np.bincount(codes)
    test_counts = np.minimum(np.ceil(share * row_counts - 1e-9), row_counts - 1)
    is_test = np.empty(len(codes), np.bool_)
    is_test[order] = np.arange(len(codes)) >= (np.cumsum(row_counts) - test_counts)[codes[order]]
    return is_test


def _select_last_events(user_codes: Codes, times: Doubles) -> Mask:
    """Return the rows at each user's latest time, for the users who have an earlier row."""
    user_count = user_codes.max(initial=0) + 1
    first_times, last_times = np.full(user_count, np.inf), np.full(user_count, -np.inf)
    np.minimum.at(first_times, user_codes, times)
    np.maximum.at(last_times, user_codes, times)
    return (times == last_times[user_codes]) & (times > first_times[user_codes]) & (user_codes != UNKNOWN)
