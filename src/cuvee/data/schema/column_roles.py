"""The roles of a table's columns: user, item, target, time, weight, event type and context."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Literal

from cuvee.data.column_names import COMMON_NAMES, INDEX_COLUMN_NAMES, find_column
from cuvee.data.feedback import FEEDBACK_TYPES, FeedbackName
from cuvee.data.io import Table
from cuvee.data.parsing.numbers import format_value, is_string_column, normalize_text
from cuvee.data.schema.column_content import (
    classify_column,
    has_timestamps,
    is_identifier_name,
    read_sample,
    resembles_counts,
)
from cuvee.data.schema.event_types import check_no_event_column
from cuvee.data.schema.role_candidates import (
    assign_roles_by_position,
    check_id_column_order,
    find_clock_column,
    find_column_by_name,
    find_time_column,
    format_id_options,
)
from cuvee.errors import DataError, SettingError
from cuvee.options import format_option
from cuvee.stored import stored
from cuvee.utils.formatting import format_names

type ColumnChoice = str | Literal[False] | None
"""A column name, None to infer the column, or False to use no column."""

_SINGLE_COLUMN_ROLES = ("user", "item", "target", "time", "clock", "weight", "event", "indicator")
_MATRIX_VALUE_COLUMN = "value"
"""The entries of a matrix, which are targets, or weights if the feedback is declared implicit."""


@stored("cuvee.roles")
class ColumnRoles:
    """The name of the column in each role, or None where no column has it."""

    user: str | None = None
    item: str | None = None
    target: str | None = None
    time: str | None = None
    clock: str | None = None
    """The time of day, where `time` holds only the date."""
    weight: str | None = None
    event: str | None = None
    indicator: str | None = None
    """A target that was constant in training. In later tables, only the rows in which it is positive are events."""
    context: tuple[str | None, ...] = ()
    ignored: tuple[str, ...] = ()
    """The training table's other columns. In a later table, such a column is not a renamed one."""

    @property
    def modes(self) -> tuple[str | None, ...]:
        """The column of each mode."""
        return (self.user, self.item, *self.context)

    @property
    def columns(self) -> list[str]:
        """The columns that have a role."""
        return [name for name in (*(getattr(self, role) for role in _SINGLE_COLUMN_ROLES), *self.context) if name]

    def get_unused_columns(self, table: Table) -> list[str]:
        """Return the columns of `table` that have no role."""
        used = set(self.columns)
        return [column for column in table.columns if column not in used]

    def get_unrecognized_columns(self, table: Table) -> list[str]:
        """Return the columns of `table` that have no role and were not in the training table."""
        return [column for column in self.get_unused_columns(table) if not find_column(self.ignored, column)]

    def match_table(self, table: Table, has_user: bool = True) -> ColumnRoles:
        """Return the columns of a later table that have these roles, by the same name or else by a common one.

        Without a header, the columns are the user (if `has_user`), the item, and then the target and the time.
        """
        if not table.has_header and not all(name in table.columns for name in self.columns):
            by_position = assign_roles_by_position(table, has_user)
            number_column = by_position.get("target")
            return ColumnRoles(
                user=by_position.get("user"),
                item=by_position.get("item"),
                target=self.target and number_column,
                time=self.time and by_position.get("time"),
                weight=None if self.target else self.weight and number_column,
                context=(None,) * len(self.context),
            )
        columns = table.columns
        matches = {role: find_column(columns, name) for role in _SINGLE_COLUMN_ROLES if (name := getattr(self, role))}
        context = tuple(name and find_column(columns, name) for name in self.context)
        for role in [role for role, name in matches.items() if name is None and role in COMMON_NAMES]:
            excluded = (*matches.values(), *context, *self.ignored)
            matches[role] = find_column([name for name in columns if name not in excluded], *COMMON_NAMES[role])
        return ColumnRoles(**matches, context=context, ignored=self.ignored)


def infer_roles(
    table: Table,
    choices: Mapping[str, ColumnChoice],
    context: Sequence[str] | bool | None,
    feedback: FeedbackName | None,
) -> ColumnRoles:
    """Return the roles that `choices` and `context` name, with the others inferred from names and values.

    `context=True` makes every remaining column a context. Raise DataError where the table has two readings.
    """
    roles = _resolve_named_columns(table, choices, context)
    is_implicit = bool(roles.event) or (feedback is not None and not FEEDBACK_TYPES[feedback].has_target)
    _check_named_columns(roles, feedback, is_implicit)
    inferred = [role for role in COMMON_NAMES if choices.get(role) is None and not (role == "target" and is_implicit)]
    if table.has_header:
        roles = _infer_from_names(table, roles, inferred, is_implicit)
    elif False not in (choices.get("user"), choices.get("item")):
        roles = _infer_from_positions(table, roles, inferred)
    _check_id_columns(table, roles, inferred)
    roles = _add_clock_column(table, roles)

    if roles.target is None:
        if not (roles.user and roles.item) or (feedback and not is_implicit):
            raise _build_missing_target_error(table, roles, feedback)
        if choices.get("event") is None and context is not True:
            check_no_event_column(table, roles.get_unused_columns(table))
        if not is_implicit:
            _check_no_target_candidate(table, roles, [role for role, choice in choices.items() if choice is False])
    if context is True:
        index_names = INDEX_COLUMN_NAMES if table.has_header else ()
        roles = replace(roles, context=tuple(c for c in roles.get_unused_columns(table) if c not in index_names))
    return replace(roles, ignored=tuple(roles.get_unused_columns(table)))


def infer_id_and_time_roles(
    table: Table, choices: Mapping[str, ColumnChoice], required_role: str | None
) -> ColumnRoles:
    """Return the time column and the ID columns of `table`. Only `required_role` must have a column."""
    roles = _resolve_named_columns(table, choices, ())
    inferred = [role for role, choice in choices.items() if choice is None]
    if table.has_header:
        unused = roles.get_unused_columns(table)
        for role in {"user", "item"}.intersection(inferred) - {required_role}:  # Any candidate serves to find the time.
            roles = _set_role(roles, role, find_column(unused, *COMMON_NAMES[role]))
        roles = _infer_from_names(table, roles, [role for role in inferred if role in (required_role, "time")], True)
    else:
        roles = _infer_from_positions(table, roles, inferred)
    if required_role and getattr(roles, required_role) is None:
        raise DataError(_format_unknown_role(table, required_role))
    return _add_clock_column(table, roles)


def _resolve_named_columns(
    table: Table, choices: Mapping[str, ColumnChoice], context: Sequence[str] | bool | None
) -> ColumnRoles:
    context_names = [context] if isinstance(context, str) else () if isinstance(context, bool | None) else context
    for role, name in [*choices.items(), *(("context", name) for name in context_names)]:
        if not (isinstance(name, str) or name is None or name is False):
            raise SettingError(f"{format_option(role)} must be a column name or False, got {name!r}.")
    named = {role: table.require_column(name, f"the {role}") for role, name in choices.items() if name}
    contexts = tuple(table.require_column(name, "a context") for name in context_names)
    return ColumnRoles(**named, context=contexts, ignored=())


def _check_named_columns(roles: ColumnRoles, feedback: FeedbackName | None, is_implicit: bool) -> None:
    if duplicates := [name for name in roles.columns if roles.columns.count(name) > 1]:
        raise SettingError(f"Column {duplicates[0]!r} is given two roles. Name each column once.")
    if roles.event and feedback and FEEDBACK_TYPES[feedback].has_target:
        raise SettingError(f"{format_option('event')} requires implicit feedback, got {feedback!r}.")
    if is_implicit and roles.target:
        raise SettingError(
            f"Implicit feedback has no target. If {roles.target!r} counts events, "
            f"pass {format_option('weight', roles.target)}."
        )


def _infer_from_names(table: Table, roles: ColumnRoles, inferred: Sequence[str], is_implicit: bool) -> ColumnRoles:
    for role in [role for role in inferred if role != "time"]:
        unused = roles.get_unused_columns(table)
        column = find_column_by_name(table, role, unused)
        if column is None and role == ("weight" if is_implicit else "target"):
            column = find_column(unused, _MATRIX_VALUE_COLUMN)
            if column and role == "target" and resembles_counts(table, column):
                column = None
        if column and role in ("target", "weight"):
            _check_numeric(table, role, column)
        roles = _set_role(roles, role, column)
    if "time" not in inferred:
        return roles
    id_columns = [name for name in (roles.user, roles.item) if name]
    return replace(roles, time=find_time_column(table, roles.get_unused_columns(table), id_columns))


def _check_numeric(table: Table, role: str, column: str) -> None:
    """Raise DataError if `column`, which only its name suggests for `role`, holds only words."""
    sample = read_sample(table, column)
    has_strings = is_string_column(sample) and normalize_text(sample).is_not_null().any()
    if has_strings and not sample.cast(str).str.contains(r"\d").any() and classify_column(table, column) == "other":
        raise DataError(
            f"Column {column!r} of {table.name} is named like the {role}, but holds values such as "
            f"{format_value(sample.first())}. Convert it to numbers, or pass {format_option(role, False)} to ignore it."
        )


def _infer_from_positions(table: Table, roles: ColumnRoles, inferred: Sequence[str]) -> ColumnRoles:
    for role, column in assign_roles_by_position(table).items():
        if (
            role in inferred
            and column not in roles.columns
            and not (role == "target" and resembles_counts(table, column))
        ):
            roles = _set_role(roles, role, column)
    is_file = table.first_line is not None
    if is_file and roles.user and roles.item and "user" in inferred and "item" in inferred:
        check_id_column_order(table, roles.user, roles.item)
    return roles


def _set_role(roles: ColumnRoles, role: str, column: str | None) -> ColumnRoles:
    return replace(roles, **{role: column})  # type: ignore[arg-type]


def _add_clock_column(table: Table, roles: ColumnRoles) -> ColumnRoles:
    """Return `roles` with both columns, if the date and the time of day are in separate ones."""
    if roles.time is None:
        return roles
    unused = roles.get_unused_columns(table)
    content = classify_column(table, roles.time)
    if content == "clock" and (date := find_time_column(table, unused, ())):
        return replace(roles, time=date, clock=roles.time)
    return replace(roles, clock=find_clock_column(table, unused)) if content in ("date", "epoch") else roles


def _check_id_columns(table: Table, roles: ColumnRoles, inferred: Sequence[str]) -> None:
    absent = [role for role in ("user", "item") if role in inferred and getattr(roles, role) is None]
    if absent:
        declined = format_id_options(False, False) if len(absent) == 2 else format_option(absent[0], False)
        raise DataError(
            f"{_format_unknown_role(table, absent[0])} If the table has none, pass {declined}, "
            f"with {format_option('context', True)} to use every other column as a field."
        )


def _format_unknown_role(table: Table, role: str) -> str:
    return (
        f"Cannot tell which column of {table.name} is the {role}. Its columns are {format_names(table.columns)}. "
        f"Name one with {format_option(role, 'COLUMN')}."
    )


def _build_missing_target_error(table: Table, roles: ColumnRoles, feedback: FeedbackName | None) -> DataError:
    reason = format_option("feedback", feedback) if roles.user and roles.item else "A table without users or items"
    candidates = format_names(roles.get_unused_columns(table)) or "the columns"
    return DataError(f"{reason} requires a target. Name one of {candidates} with {format_option('target', 'COLUMN')}.")


def _check_no_target_candidate(table: Table, roles: ColumnRoles, declined_roles: Sequence[str]) -> None:
    """Raise DataError if a table that would be read as an event log has an unused column that could be a target."""
    if "target" in declined_roles or (roles.weight and not find_column([roles.weight], *COMMON_NAMES["weight"])):
        return
    declined_names = [name for role in declined_roles for name in COMMON_NAMES.get(role, ())]
    contents = {
        name: classify_column(table, name)
        for name in roles.get_unused_columns(table)
        if not (is_identifier_name(name) or find_column([name], *declined_names))
    }
    # A duration or a counter that lost the time role to a date is not a likely target.
    numeric = [
        name
        for name, content in contents.items()
        if content == "number" and not (roles.time and find_column([name], *COMMON_NAMES["time"]))
    ]
    ignore_option = format_option("feedback", "implicit")
    if numeric:
        column = numeric[0] if len(numeric) == 1 else "COLUMN"
        raise DataError(
            f"No column of {table.name} is clearly a rating, but {format_names(numeric)} "
            f"hold{'s' * (len(numeric) == 1)} numbers. Pass {format_option('target', column)} to predict them, "
            f"{format_option('weight', column)} if they count events, or {ignore_option} to ignore them."
        )
    epochs = [name for name, content in contents.items() if content == "epoch"]
    if roles.time or "time" in declined_roles:
        return
    if epochs := [name for name in epochs if len(epochs) > 1 or not has_timestamps(table, name)]:
        raise DataError(
            f"Column {epochs[0]!r} of {table.name} holds numbers as large as Unix timestamps. Pass "
            f"{format_option('time', epochs[0])} if they are the times of the rows, or {ignore_option} to ignore them."
        )
