"""The addition of rows, IDs and features to a schema and its dataset."""

from dataclasses import replace
from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Mask
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset
from cuvee.data.io import Source, Table, open_table
from cuvee.data.schema.base import FIRST_CONTEXT, BaseSchema
from cuvee.data.schema.column_roles import ColumnRoles
from cuvee.data.schema.deduplication import keep_latest_rows
from cuvee.data.schema.feature_tables import pad_feature_rows
from cuvee.data.schema.item_table import update_item_table
from cuvee.data.schema.replay_detection import are_members, find_replayed_rows, hash_rows
from cuvee.data.schema.table_matching import (
    build_absent_column_error,
    build_later_dataset,
    encode_mode,
    match_observation_columns,
    require_role,
)
from cuvee.data.vocabulary import Vocabulary
from cuvee.utils import progress
from cuvee.utils.collectives import Communicator
from cuvee.utils.formatting import format_count


def extend[S: BaseSchema](
    schema: S, data: Dataset, source: Source, users: Source, items: Source, communicator: Communicator
) -> tuple[S, Dataset]:
    """Return `schema` and `data` with the rows of `source` appended and the features of `users` and `items`.

    On partitions, `source` and `users` hold only this partition's users, and `items` is the same on all.
    """
    if source is None:
        extended = _add_feature_tables(schema, users, items)
        return extended, replace(data, modes=extended.modes)

    table = open_table(source, parse_options=schema.parse_options).restore_header_row(schema.get_vocabulary(USER))
    roles = _match_update_columns(schema, table)
    extended, codes = _add_ids(_add_shared_ids(schema, table, roles, communicator), table, roles)
    extended = _add_feature_tables(extended, users, items)
    new, reasons = build_later_dataset(extended, table, roles, codes)
    row_count = len(new)
    if schema.keeps_latest_duplicate:  # Otherwise a rating that lost to a replayed one would replace it.
        new = keep_latest_rows(new)
    is_stored = _find_stored_rows(schema, new, data)
    combined = _concatenate_rows(replace(data, modes=extended.modes), new.take(~is_stored))

    if is_stored.any():
        reasons.append(f"{format_count(np.count_nonzero(is_stored), 'row')} that the model already holds")
    new_ids = [
        format_count(extended.sizes[mode] - schema.sizes[mode], f"new {schema.modes[mode].name}")
        for mode in (USER, ITEM)
    ]
    message = f"Read {format_count(row_count, 'row')} from {table.name}, with {' and '.join(new_ids)}."
    if reasons:
        message += f" Left out: {', '.join(reasons)}."
    if row_count and not (schema.keeps_latest_duplicate or roles.time):
        message += " They have no times, so any that were given before count again."
    progress.log_info(message)
    return extended, keep_latest_rows(combined) if schema.keeps_latest_duplicate else combined


def _match_update_columns(schema: BaseSchema, table: Table) -> ColumnRoles:
    """Return the roles of the columns of `table`. Its rows stay in the model, so no column has a default."""
    roles = match_observation_columns(schema, table)
    require_role(schema, table, roles, "weight", "Add it; an empty cell is a weight of 1.")
    require_role(schema, table, roles, "event")
    require_role(schema, table, roles, "time", "Add it; an empty cell is an unknown time.")
    for mode, column in zip(schema.modes[FIRST_CONTEXT:], roles.context, strict=True):
        if column is None:
            raise build_absent_column_error(table, mode.name, "a context", "Add it; an empty cell is a missing value.")
    return roles


def _add_shared_ids[S: BaseSchema](schema: S, table: Table, roles: ColumnRoles, communicator: Communicator) -> S:
    """Return `schema` with the new items and context values of all partitions, so that all give them the same codes."""
    if communicator.partition_count == 1:
        return schema
    is_new = np.zeros(table.row_count, np.bool_)
    for mode, column in enumerate(roles.modes[ITEM:], ITEM):
        if column is not None:
            is_new |= (encode_mode(schema, table, mode, column) == UNKNOWN) & table[
                column
            ].is_first_distinct().to_numpy()
    rows = pl.concat(communicator.all_gather("rows with new IDs", table.frame.filter(is_new)), how="vertical_relaxed")
    return _add_ids(schema, Table(rows, table.name), replace(roles, user=None))[0]


def _add_ids[S: BaseSchema](schema: S, table: Table, roles: ColumnRoles) -> tuple[S, tuple[Codes, ...]]:
    """Return `schema` with the new IDs and context values of `table`, and the table's codes."""
    codes = []
    for mode, column in enumerate(roles.modes):
        if column is None or (mode < FIRST_CONTEXT and not schema.modes[mode].has_ids):
            mode_codes = encode_mode(schema, table, mode, None)
        elif mode < FIRST_CONTEXT:
            vocabulary, mode_codes = schema.get_vocabulary(mode).extend_and_encode(table[column])
            schema = _set_vocabulary(schema, mode, vocabulary)
        else:
            with table.locate_errors():
                context, mode_codes = schema.get_context(mode).extend_and_encode(table[column])
            schema = schema.replace_mode(mode, context.mode, context.vocabulary)
        codes.append(mode_codes)
    return schema, tuple(codes)


def _set_vocabulary[S: BaseSchema](schema: S, mode: int, vocabulary: Vocabulary) -> S:
    """Return `schema` with an extended vocabulary for `mode`, whose new entities have no features."""
    old_mode = schema.modes[mode]
    features = old_mode.features and pad_feature_rows(old_mode.features, vocabulary.size)
    return schema.replace_mode(mode, replace(old_mode, size=vocabulary.size, features=features), vocabulary)


def _add_feature_tables[S: BaseSchema](schema: S, users: Source, items: Source) -> S:
    for mode, source in ((USER, users), (ITEM, items)):
        if source is None:
            continue
        feature_table = schema.read_feature_table(mode, source)
        if mode == USER:  # An item table can hold other columns only, such as the stock.
            feature_table.check_features(schema.get_encoder(mode))
        vocabulary = schema.get_vocabulary(mode).extend(feature_table.ids)
        schema = _set_vocabulary(schema, mode, vocabulary)
        if features := schema.modes[mode].features:
            features = feature_table.update_features(features, schema.get_encoder(mode), vocabulary)
            schema = schema.replace_mode(mode, replace(schema.modes[mode], features=features), vocabulary)
        if mode == ITEM:
            schema = replace(schema, item_table=update_item_table(schema.item_table, feature_table, vocabulary))
    return schema


def _find_stored_rows(schema: BaseSchema, new: Dataset, old: Dataset) -> Mask:
    """Return which rows of `new` are already in `old`, either as rows or merged into the rows of a format-1 model."""
    is_stored = np.zeros(len(new), np.bool_)
    if new.time is not None:
        is_stored = (new.time <= schema.merged_until) & (new.codes[USER] < schema.sizes[USER])
        if len(schema.merged_event_hashes):
            is_stored |= are_members(hash_rows(new), schema.merged_event_hashes)
    has_unique_rows = schema.keeps_latest_duplicate or len(schema.merged_event_hashes) > 0
    return is_stored | find_replayed_rows(new, old, has_unique_rows)


def _concatenate_rows(old: Dataset, new: Dataset) -> Dataset:
    def concatenate_optional(first: Any, second: Any) -> Any:
        return None if first is None or second is None else np.concatenate([first, second])

    weight = None
    if old.weight is not None or new.weight is not None:
        weights = [np.ones(len(rows), np.float32) if rows.weight is None else rows.weight for rows in (old, new)]
        weight = np.concatenate(weights)
    return replace(
        old,
        codes=tuple(np.concatenate(pair) for pair in zip(old.codes, new.codes, strict=True)),
        target=np.concatenate([old.target, new.target]),
        weight=weight,
        time=concatenate_optional(old.time, new.time),
        event=concatenate_optional(old.event, new.event),
    )
