"""The values in a table's rows other than IDs and contexts: targets, weights, times and event types."""

import re
from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Doubles, Floats, Mask, as_doubles
from cuvee.data.dataset import UNKNOWN, Selection
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import as_array, parse_numbers, reject_values
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.parsing.timestamps import SECONDS_PER_DAY, parse_timestamps
from cuvee.data.schema.column_roles import ColumnRoles
from cuvee.data.schema.event_types import MISSING_EVENT, encode_events
from cuvee.options import format_option
from cuvee.utils.formatting import format_count

_MAX_MAGNITUDE = 1e15
"""The squares of larger numbers would overflow when summed in float32."""


class RowValues(NamedTuple):
    """One entry for each row, with NaN for a missing target or time. An absent column is None."""

    target: Floats
    weight: Floats | None
    time: Doubles | None
    event: Codes | None

    def take(self, rows: Selection) -> RowValues:
        """Return the values of the rows that `rows` selects."""
        return RowValues._make(None if column is None else column[rows] for column in self)

    def find_usable_rows(self, id_codes: dict[str, Codes]) -> tuple[Mask | slice, list[str]]:
        """Return the rows that have all required values, and a description of the others for each reason.

        `id_codes` maps a noun phrase such as "a user" to codes that must not be `UNKNOWN`.
        """
        masks = {f"without {noun}": codes == UNKNOWN for noun, codes in id_codes.items()}
        masks["without a target"] = np.isnan(self.target)
        if self.weight is not None:
            masks["with weight 0"] = self.weight == 0
        if self.event is not None:
            masks["without an event type"] = self.event == MISSING_EVENT
        counts = {reason: np.count_nonzero(mask) for reason, mask in masks.items()}
        reasons = [f"{format_count(count, 'row')} {reason}" for reason, count in counts.items() if count]
        return ~np.logical_or.reduce(list(masks.values())) if reasons else slice(None), reasons


def read_row_values(
    table: Table, roles: ColumnRoles, options: ParseOptions, event_names: Sequence[str]
) -> tuple[RowValues, ParseOptions]:
    """Return the values of the columns in `roles`, and `options` with the formats that these columns determined."""
    weight, event = None, None
    options = replace(options, decimal=options.decimal or table.infer_decimal_separator(roles.target, roles.weight))
    with table.locate_errors():
        target = _read_floats(table[roles.target], options) if roles.target else np.ones(table.row_count, np.float32)
        if roles.indicator:
            target[~(_read_floats(table[roles.indicator], options) > 0)] = np.nan
        if roles.weight:
            weight = np.nan_to_num(_read_floats(table[roles.weight], keep_zeros(options)), nan=1, copy=False)
        if roles.event:
            event = encode_events(table[roles.event], event_names)
    time, options = read_times(table, roles, options)
    return RowValues(target, weight, time, event), options


def read_times(table: Table, roles: ColumnRoles, options: ParseOptions) -> tuple[Doubles | None, ParseOptions]:
    """Return each row's seconds since 1970, and `options` with the formats that the time column determined."""
    if roles.time is None:
        return None, options
    with table.locate_errors():
        seconds, time_options = parse_timestamps(table[roles.time], keep_zeros(options))
        if roles.clock and not (seconds % SECONDS_PER_DAY > 0).any():
            clock = ("1970-01-01 " + table[roles.clock].cast(pl.String).str.strip_chars()).rename(roles.clock)
            seconds = seconds + np.nan_to_num(parse_timestamps(clock, ParseOptions())[0])
    return as_doubles(seconds), replace(time_options, missing_values=options.missing_values)


def keep_zeros(options: ParseOptions) -> ParseOptions:
    """Return `options` for a column other than the target, where 0 is a value even if a target of 0 is missing."""
    if not options.missing_values:
        return options
    codes = tuple(code for code in options.missing_values if not re.fullmatch(r"-?0+(\.0*)?", code))
    return replace(options, missing_values=codes)


def _read_floats(column: pl.Series, options: ParseOptions) -> Floats:
    numbers = (
        column
        if column.dtype.is_numeric() and not options.missing_values
        else pl.Series(parse_numbers(column, options))
    )
    values = as_array(numbers, np.float32)
    if np.fmax.reduce(values, initial=0) > _MAX_MAGNITUDE or np.fmin.reduce(values, initial=0) < -_MAX_MAGNITUDE:
        parse_numbers(column, options)  # This raises a more specific error for an infinity.
        reject_values(column, np.abs(values) > _MAX_MAGNITUDE, f"is beyond ±{_MAX_MAGNITUDE:g}. Rescale the column.")
    return values


def check_weights(table: Table, roles: ColumnRoles, values: RowValues) -> None:
    """Raise DataError if a row with a target has a negative weight. For an event, that is a return or a dislike."""
    if roles.target and roles.weight and values.weight is not None and (is_negative := values.weight < 0).any():
        with table.locate_errors():
            reject_values(table[roles.weight], is_negative, "is negative, but the weight of a target must not be.")


def convert_clicks(table: Table, column: str, target: Floats, negative_label: int) -> Floats:
    """Return 0 where `target` is `negative_label` and 1 where it is 1. Raise DataError for any other value."""
    is_invalid = (target != negative_label) & (target != 0) & (target != 1) & ~np.isnan(target)
    if is_invalid.any():
        problem = (
            f"is not a click, which is {negative_label} or 1. "
            f"For other values, fit with {format_option('feedback', 'ratings')}."
        )
        with table.locate_errors():
            reject_values(table[column], is_invalid, problem)
    return np.maximum(target, 0) if negative_label else target


def find_negative_label(target: Floats) -> int | None:
    """Return 0 or -1 if `target` has exactly that value and 1, and otherwise None."""
    minimum = np.fmin.reduce(target)
    if minimum not in (0, -1) or np.fmax.reduce(target) != 1 or ((target > minimum) & (target < 1)).any():
        return None
    return int(minimum)
