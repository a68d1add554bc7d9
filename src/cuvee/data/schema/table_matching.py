"""The reading of later tables, such as queries, test rows, histories and updates, as the training table was read."""

from collections.abc import Callable
from dataclasses import replace
from functools import partial

import numpy as np
import polars as pl

from cuvee.arrays import Codes
from cuvee.data.column_names import find_column
from cuvee.data.dataset import ITEM, USER, Dataset
from cuvee.data.encoding import Bins
from cuvee.data.feedback import FEEDBACK_TYPES
from cuvee.data.io import Source, Table, open_table
from cuvee.data.schema.base import FIRST_CONTEXT, BaseSchema
from cuvee.data.schema.column_content import classify_column, has_timestamps, is_identifier_name, read_sample
from cuvee.data.schema.column_roles import ColumnRoles
from cuvee.data.schema.rating_scale import check_rating_bounds
from cuvee.data.schema.row_values import RowValues, check_weights, convert_clicks, read_row_values
from cuvee.errors import DataError
from cuvee.options import get_read_options
from cuvee.utils.formatting import format_names

_MIN_MATCH_FRACTION = 0.8
"""A column may be a renamed context if this fraction of its values are values of that context."""


def open_later_table(schema: BaseSchema, source: Source) -> Table:
    """Return `source` in memory, with a first row that was mistaken for a header restored."""
    vocabularies = [schema.get_vocabulary(mode) for mode in (USER, ITEM)]
    table = open_table(source, parse_options=schema.parse_options).restore_header_row(*vocabularies)
    if len(table.columns) == 1 and not find_column(table.columns, *filter(None, schema.roles.modes)):
        table = table.restore_header_row()  # A list of items can start with a new one.
    if not table.columns:
        names = filter(None, (schema.roles.user, schema.roles.item, schema.roles.target))
        return Table(pl.DataFrame(schema=dict.fromkeys(names, pl.Int64)))
    return replace(table, rows=table.frame)


def match_query_columns(
    schema: BaseSchema, table: Table, *, has_user: bool = True, requires_user: bool = True
) -> ColumnRoles:
    """Return the roles of the columns of `table`. Raise DataError if an ID column is absent or a context is renamed."""
    roles = schema.roles.match_table(table, has_user)
    if requires_user:
        require_role(schema, table, roles, "user")
    require_role(schema, table, roles, "item")
    if not table.has_header and None in roles.context and roles.get_unused_columns(table):
        raise build_unnamed_context_error(table)
    for mode, column in enumerate(roles.context, FIRST_CONTEXT):
        if column is None:
            is_candidate = partial(_fits_context, schema, mode, table)
            _check_not_renamed(table, roles, schema.modes[mode].name, "a context", is_candidate)
    return roles


def match_observation_columns(
    schema: BaseSchema, table: Table, *, has_user: bool = True, requires_user: bool = True
) -> ColumnRoles:
    """Return `match_query_columns`, and raise DataError if the target is absent or another column is renamed."""
    roles = match_query_columns(schema, table, has_user=has_user, requires_user=requires_user)
    require_role(schema, table, roles, "target")
    event_names = {name.lower() for name in schema.event_names}

    def has_weights(name: str) -> bool:
        return not is_identifier_name(name) and classify_column(table, name) == "number"

    def has_event_types(name: str) -> bool:
        sample = read_sample(table, name)
        return len(sample) > 0 and {str(value).lower() for value in sample} <= event_names

    tests = {"time": lambda name: has_timestamps(table, name), "weight": has_weights, "event": has_event_types}
    for role, is_candidate in tests.items():
        if (column := getattr(schema.roles, role)) and getattr(roles, role) is None:
            _check_not_renamed(table, roles, column, f"the {role}", is_candidate)
    return roles


def require_role(schema: BaseSchema, table: Table, roles: ColumnRoles, role: str, advice: str = "") -> None:
    """Raise DataError if the training table had a column in `role` and `table` has none."""
    if (column := getattr(schema.roles, role)) and getattr(roles, role) is None:
        raise build_absent_column_error(table, column, f"the {role}", advice)


def build_absent_column_error(table: Table, column: str, purpose: str, advice: str = "") -> DataError:
    """Return the error for a `table` without `column`."""
    message = f"No column {column!r} ({purpose}) in {table.name}. Its columns are {format_names(table.columns)}."
    return DataError(f"{message} {advice}".rstrip())


def build_unnamed_context_error(table: Table) -> DataError:
    """Return the error for a `table` without a header whose columns could be contexts."""
    return DataError(f"Name the columns of {table.name}, so that its context columns can be identified.")


def _check_not_renamed(
    table: Table, roles: ColumnRoles, column: str, purpose: str, is_candidate: Callable[[str], bool]
) -> None:
    """Raise DataError if a column that the training table did not have could be the absent `column`."""
    if candidate := next(filter(is_candidate, roles.get_unrecognized_columns(table)), None):
        advice = f"If {candidate!r} is that column, rename it. Otherwise add an empty column {column!r}."
        raise build_absent_column_error(table, column, purpose, advice)


def _fits_context(schema: BaseSchema, mode: int, table: Table, name: str) -> bool:
    """Return whether most values of column `name` are values that the context `mode` had in training."""
    context, sample = schema.get_context(mode), read_sample(table, name)
    if sample.is_empty() or (is_identifier_name(name) and not is_identifier_name(context.mode.name)):
        return False
    try:
        if isinstance(context.vocabulary, Bins):
            is_match = context.vocabulary.find_values_in_range(sample)
        else:
            is_match = context.encode(sample) > 0
    except DataError:
        return False
    return bool(is_match.mean() >= _MIN_MATCH_FRACTION)


def encode_mode(schema: BaseSchema, table: Table, mode: int, column: str | None) -> Codes:
    """Return the codes of `column` in `mode`. An absent user or item is the mode's one entity."""
    is_context = mode >= FIRST_CONTEXT
    if column is None or not (is_context or schema.modes[mode].has_ids):
        return np.full(table.row_count, 0 if is_context else 1, np.int32)
    with table.locate_errors():
        return (schema.get_context(mode) if is_context else schema.get_vocabulary(mode)).encode(table[column])


def read_later_values(schema: BaseSchema, table: Table, roles: ColumnRoles) -> RowValues:
    """Return the targets, weights, times and event types of `table`. Rows without a type are target events."""
    options = schema.parse_options.with_read_options()
    values, _ = read_row_values(table, roles, options, schema.event_names)
    check_weights(table, roles, values)
    if roles.target and FEEDBACK_TYPES[schema.feedback].has_binary_target:
        values = values._replace(target=convert_clicks(table, roles.target, values.target, schema.negative_label))
    elif roles.target:
        allows_zero = get_read_options().get("missing_values") is not None
        check_rating_bounds(table, roles.target, values.target, schema.rating_bounds, allows_zero)
    if schema.is_target_event is not None and values.event is None:
        values = values._replace(event=np.full(table.row_count, schema.is_target_event.argmax(), np.int32))
    return values


def build_later_dataset(
    schema: BaseSchema, table: Table, roles: ColumnRoles, codes: tuple[Codes, ...], item_noun: str = "an item"
) -> tuple[Dataset, list[str]]:
    """Return the usable rows of `table`, whose codes are `codes`, and a description of the others."""
    values = read_later_values(schema, table, roles)
    if schema.roles.time and values.time is None:
        values = values._replace(time=np.full(table.row_count, np.nan))
    rows, reasons = values.find_usable_rows({"a user": codes[USER], item_noun: codes[ITEM]})
    data = Dataset(
        modes=schema.modes,
        codes=tuple(mode_codes[rows] for mode_codes in codes),
        feedback=schema.feedback,
        is_target_event=schema.is_target_event,
        **values.take(rows)._asdict(),
    )
    return data, reasons
