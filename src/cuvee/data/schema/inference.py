"""The reading of training tables into a `Schema` and a `Dataset`."""

from collections.abc import Mapping, Sequence
from dataclasses import replace
from typing import Any, NamedTuple, Unpack

import numpy as np

from cuvee.arrays import Codes, Mask
from cuvee.data.column_names import find_column
from cuvee.data.dataset import ITEM, USER, Dataset, Mode
from cuvee.data.encoding import Bins, FeatureType, check_feature_type, infer_type
from cuvee.data.encoding.numeric import find_stored_separator
from cuvee.data.feedback import CLICKS, FEEDBACK_TYPES, IMPLICIT, RATINGS, FeedbackName, FeedbackType
from cuvee.data.io import Source, Table, check_not_wide, open_table
from cuvee.data.io.conversion import get_table_library
from cuvee.data.limits import check_row_count
from cuvee.data.parsing.options import ParseOptions
from cuvee.data.schema.base import SINGLE_ID
from cuvee.data.schema.column_roles import ColumnChoice, ColumnRoles, infer_roles
from cuvee.data.schema.contexts import Context, fit_context, is_row_identifier
from cuvee.data.schema.deduplication import keep_latest_rows
from cuvee.data.schema.event_types import check_no_event_column, find_event_column, fit_event_types, list_target_events
from cuvee.data.schema.feature_tables import FeatureTable, fit_table_encoder, take_feature_rows
from cuvee.data.schema.item_table import update_item_table
from cuvee.data.schema.rating_scale import UNBOUNDED, check_missing_value_codes, compute_rating_bounds
from cuvee.data.schema.row_values import (
    RowValues,
    check_weights,
    convert_clicks,
    find_negative_label,
    keep_zeros,
    read_row_values,
)
from cuvee.data.schema.schema import Schema
from cuvee.data.schema.summary import LINE_SEPARATOR, describe_encoding, describe_table
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError, SettingError
from cuvee.options import CommonOptions, format_option, get_read_options
from cuvee.utils import progress
from cuvee.utils.entry_points import entry_point
from cuvee.utils.formatting import format_count, format_names

_BYTES_PER_ROW = 32
"""The ID codes, the target, the time, and the column that is being converted."""


@entry_point(solving=False)
def load(
    source: Source,
    *,
    user: ColumnChoice = None,
    item: ColumnChoice = None,
    target: ColumnChoice = None,
    time: ColumnChoice = None,
    weight: ColumnChoice = None,
    event: ColumnChoice = None,
    target_event: Any = None,
    context: Sequence[str] | bool = (),
    users: Source = None,
    items: Source = None,
    feedback: FeedbackName | None = None,
    types: Mapping[str, str] | None = None,
    **options: Unpack[CommonOptions],
) -> tuple[Schema, Dataset]:
    """Read training data, and log a summary of how it was interpreted.

    Parameters
    ----------
    source
        The table of observations.
    user, item, target, time, weight, event
        The column in each role. None infers it, and False uses no column.
    target_event
        The value, or the values, of the `event` column that recommendations predict.
    context
        Further columns that the target depends on. True selects every column that has no other role.
    users, items
        Tables of user and item features.
    feedback
        "ratings", "clicks" or "implicit". By default it is inferred from the target.
    types
        The feature type of context and feature columns, by name, where it must not be inferred.
    **options
        The read options, `threads` and `quiet`.

    Returns
    -------
    tuple of Schema and Dataset
        The schema, which encodes later tables, and the observations as codes.

    Raises
    ------
    DataError
        If a table is invalid, or has two readings that no option decides between.
    SettingError
        If the options are invalid or contradict each other.
    """
    feature_types = {name: check_feature_type(name, kind) for name, kind in (types or {}).items()}
    table = open_table(source)
    if not table.row_count:
        raise DataError(f"There are no rows in {table.name}.")
    if item is None and context is not True:
        check_not_wide(table)
    if list_target_events(target_event) and not event:
        event = find_event_column(table, table.columns if event is None else ())
    choices = {"user": user, "item": item, "target": target, "time": time, "weight": weight, "event": event}
    roles = infer_roles(table, choices, context, feedback)
    check_row_count(table.row_count, _BYTES_PER_ROW + 4 * len(roles.context), table.name)

    settings = _Settings(feedback, target_event, feature_types, context is True, event is None)
    schema, data, lines = _read_main_table(table, roles, settings)
    typed_columns = [str(column) for column in roles.context]
    for mode, feature_source in ((USER, users), (ITEM, items)):
        if feature_source is not None:
            feature_table = schema.read_feature_table(mode, feature_source)
            schema, description = _add_features(schema, mode, feature_table, feature_types)
            lines += [description, *describe_encoding(feature_table.table, [feature_table.ids])]
            typed_columns += feature_table.table.columns
    if unmatched := [name for name in feature_types if find_column(typed_columns, name) is None]:
        raise SettingError(
            f"{format_option('types')} must name context or feature columns, got {format_names(unmatched)}."
        )

    schema = replace(schema, summary=LINE_SEPARATOR.join(lines), library=get_table_library(source))
    progress.log_info(schema.summary)
    return schema, replace(data, modes=schema.modes)


class _Settings(NamedTuple):
    feedback: FeedbackName | None
    target_event: Any
    types: Mapping[str, FeatureType]
    uses_all_columns: bool
    detects_events: bool


def _read_main_table(table: Table, roles: ColumnRoles, settings: _Settings) -> tuple[Schema, Dataset, list[str]]:
    """Return the schema and the dataset without feature tables, and the lines of their summary."""
    event_names, is_target_event = (
        fit_event_types(table[roles.event], settings.target_event) if roles.event else ((), None)
    )
    values, parse_options = read_row_values(table, roles, ParseOptions().with_read_options(), event_names)
    feedback, negative_label = _infer_feedback(table, roles, values, settings)
    if roles.target and not feedback.has_target:
        roles = replace(roles, target=None, indicator=roles.target)
    values = _convert_targets(table, roles, values, feedback, negative_label)

    vocabularies, id_codes, rows, reasons = _read_ids(table, roles, values)
    values = values.take(rows)
    if values.time is not None and np.isnan(np.fmax.reduce(values.time)):
        values, roles = values._replace(time=None), replace(roles, time=None, clock=None)
    contexts, context_codes = _read_contexts(table, roles, rows, settings, keep_zeros(parse_options))
    roles = replace(roles, context=tuple(context.mode.name for context in contexts))
    bins = [context.vocabulary for context in contexts if isinstance(context.vocabulary, Bins)]
    decimal = find_stored_separator([parse_options, *(entry.parse_options for entry in bins)])
    id_modes = [
        Mode(name=name, size=vocabulary.size, has_ids=column is not None)
        for name, column, vocabulary in zip(("user", "item"), roles.modes, vocabularies, strict=False)
    ]
    schema = Schema(
        roles=replace(roles, ignored=tuple(roles.get_unused_columns(table))),
        feedback=feedback.name,
        modes=(*id_modes, *(context.mode for context in contexts)),
        vocabularies=(*vocabularies, *(context.vocabulary for context in contexts)),
        encoders=(None, None),
        context_encoders=tuple(context.encoder for context in contexts),
        parse_options=replace(parse_options, decimal=decimal),
        rating_bounds=compute_rating_bounds(values.target) if feedback is RATINGS else UNBOUNDED,
        summary="",
        negative_label=negative_label,
        keeps_duplicates=settings.uses_all_columns or not (roles.user and roles.item),
        event_names=event_names,
        is_target_event=is_target_event,
    )
    data = Dataset(
        modes=schema.modes,
        codes=(*id_codes, *context_codes),
        feedback=feedback.name,
        is_target_event=is_target_event,
        **values._asdict(),
    )
    if data.weight is not None and data.weight.min() < 0 and not len(data.pairs.values):
        raise DataError(f"No row of {table.name} can be used: no pair has a total weight of more than 0.")
    if schema.keeps_latest_duplicate:
        data = keep_latest_rows(data)

    lines = list(describe_table(table, schema, data))
    if reasons:
        lines.append(f"left out: {', '.join(reasons)}")
    if duplicate_count := len(values.target) - len(data):
        lines.append(f"repeated pairs: {format_count(duplicate_count, 'row')}, the latest rating counts")
    string_ids = (vocabulary.canonical_ids for vocabulary in vocabularies if len(vocabulary.text))
    return schema, data, [*lines, *describe_encoding(table, string_ids)]


def _infer_feedback(
    table: Table, roles: ColumnRoles, values: RowValues, settings: _Settings
) -> tuple[FeedbackType, int]:
    """Return the feedback type and, for clicks, the target of an impression without a click."""
    if roles.target is None:
        return IMPLICIT, 0
    negative_label = find_negative_label(values.target)
    if settings.feedback:
        feedback = FEEDBACK_TYPES[settings.feedback]
        return feedback, (negative_label or 0) if feedback.has_binary_target else 0
    if negative_label is not None:
        return CLICKS, negative_label
    minimum = np.fmin.reduce(values.target)
    if minimum != np.fmax.reduce(values.target):
        return RATINGS, 0
    if minimum <= 0 or not (roles.user and roles.item):
        raise DataError(
            f"The target {roles.target!r} is {minimum:g} in every row of {table.name}. Name another column with "
            f"{format_option('target')}, or pass {format_option('feedback', 'implicit')} if every row is an event."
        )
    if settings.detects_events:
        check_no_event_column(table, roles.ignored)
    return IMPLICIT, 0


def _convert_targets(
    table: Table, roles: ColumnRoles, values: RowValues, feedback: FeedbackType, negative_label: int
) -> RowValues:
    """Return `values` with the targets that `feedback` has. Raise DataError for invalid targets and weights."""
    check_weights(table, roles, values)
    if roles.target is None:
        return values._replace(target=np.sign(values.target))  # A constant becomes 1, and NaN stays.
    if feedback.has_binary_target:
        return values._replace(target=convert_clicks(table, roles.target, values.target, negative_label))
    if get_read_options().get("missing_values") is None:
        check_missing_value_codes(table, roles.target, values.target)
    return values


def _read_ids(
    table: Table, roles: ColumnRoles, values: RowValues
) -> tuple[list[Vocabulary], list[Codes], Mask | slice, list[str]]:
    """Return the user and item vocabularies and codes of the usable rows, those rows, and why others are not."""
    columns = [
        Vocabulary().extend_and_encode(table[name]) if name else (SINGLE_ID, np.ones(table.row_count, np.int32))
        for name in (roles.user, roles.item)
    ]
    rows, reasons = values.find_usable_rows({"a user": columns[USER][1], "an item": columns[ITEM][1]})
    if not isinstance(rows, slice):
        if not rows.any():
            raise DataError(f"No row of {table.name} can be used: it has {', '.join(reasons)}.")
        # An unusable row, such as a footer, must not leave its IDs in the vocabularies.
        columns = [vocabulary.restrict_to(codes[rows]) for vocabulary, codes in columns]
    return [vocabulary for vocabulary, _ in columns], [codes for _, codes in columns], rows, reasons


def _read_contexts(
    table: Table, roles: ColumnRoles, rows: Mask | slice, settings: _Settings, options: ParseOptions
) -> tuple[list[Context], list[Codes]]:
    """Return the contexts and their codes in `rows`. One column is in memory at a time."""
    declared_types = {**table.types, **settings.types}
    contexts, codes = [], []
    for name in map(str, roles.context):
        column, key = table[name], find_column(declared_types, name)
        kind = check_feature_type(name, declared_types[key]) if key else infer_type(column, options)
        is_useless = kind == "ignore" or (kind == "categorical" and not key and is_row_identifier(column))
        if settings.uses_all_columns and is_useless:
            continue
        with table.locate_errors():
            context, column_codes = fit_context(column, kind, key is not None, options)
        contexts.append(context)
        codes.append(column_codes[rows])
    return contexts, codes


def _add_features(
    schema: Schema, mode: int, feature_table: FeatureTable, types: Mapping[str, str]
) -> tuple[Schema, str]:
    """Return `schema` with the IDs and features of `feature_table` in `mode`, and a line that describes them."""
    observed, name = schema.get_vocabulary(mode), schema.modes[mode].name
    feature_table.check_overlap(observed, name)
    vocabulary = observed.extend(feature_table.ids)
    rows = feature_table.get_rows_by_code(vocabulary)
    encoder = fit_table_encoder(
        feature_table.table, types, keep_zeros(ParseOptions().with_read_options()), integer_categories=True
    )
    features = take_feature_rows(feature_table.encode(encoder), rows) if encoder.column_encoders else None
    schema = replace(
        schema.replace_mode(mode, Mode(name=name, size=vocabulary.size, features=features), vocabulary),
        encoders=(*schema.encoders[:mode], encoder, *schema.encoders[mode + 1 :]),
        item_table=update_item_table(None, feature_table, vocabulary) if mode == ITEM else schema.item_table,
    )
    coverage = f"{np.count_nonzero(rows[: observed.size]):,} of the {name}s"
    if vocabulary.size > observed.size:
        coverage += f" and {vocabulary.size - observed.size:,} more"
    return schema, f"{name} features, by {feature_table.ids.name}, for {coverage}: {encoder}"
