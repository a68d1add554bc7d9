"""The reading of each partition's rows into a `Dataset` whose item and context codes are the same in all partitions."""

from dataclasses import replace
from typing import Any

import polars as pl

from cuvee.cluster.shuffle import get_partition_indices
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset
from cuvee.data.io import Table
from cuvee.data.limits import check_row_count
from cuvee.data.schema import Schema, load
from cuvee.data.schema.column_roles import ColumnRoles, infer_roles
from cuvee.data.schema.event_types import find_event_column, list_target_events
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError, SettingError
from cuvee.options import format_option
from cuvee.utils.collectives import Communicator
from cuvee.utils.formatting import format_count

_ROLE_OPTIONS = ("user", "item", "target", "time", "weight", "event")
_SAMPLE_ROW_COUNT = 200_000
_MAX_DISTINCT_VALUES = 128
"""The number of distinct targets and event types that each partition adds to the sample."""
_MIN_USER_COUNT = 10
_BYTES_PER_ROW = 32


def infer_partition_roles(sample: Table, options: dict[str, Any]) -> ColumnRoles:
    """Return the column roles that the `load` options and the first rows of the table imply."""
    choices = {role: options.get(role) for role in _ROLE_OPTIONS}
    if list_target_events(options.get("target_event")) and choices["event"] is None:
        choices["event"] = find_event_column(sample, sample.columns)
    roles = infer_roles(sample, choices, options.get("context"), options.get("feedback"))
    if roles.user is None:
        raise SettingError(f"Rows are partitioned by user, which {format_option('user', False)} makes impossible.")
    return roles


def load_partition(
    communicator: Communicator, rows: pl.DataFrame, table_name: str, roles: ColumnRoles, options: dict[str, Any]
) -> tuple[Schema, Dataset]:
    """Infer a schema from a sample of all partitions, and read `rows` with it as a history. This is collective."""
    partition_name = f"partition {communicator.partition_index + 1} of {table_name}"
    check_row_count(len(rows), _BYTES_PER_ROW, partition_name)
    min_user_count = min(communicator.all_gather("user counts", rows[str(roles.user)].n_unique()))
    if min_user_count < _MIN_USER_COUNT:
        raise DataError(
            f"One of {communicator.partition_count} partitions of {table_name} has only "
            f"{format_count(min_user_count, 'user')}. Lower {format_option('partitions')}."
        )
    input_row_count = communicator.all_reduce_sum("input row count", len(rows))
    complete_rows = rows.drop_nulls([column for column in (roles.user, roles.item, roles.target) if column])
    shared_schema = _infer_shared_schema(communicator, complete_rows, f"a sample of {table_name}", roles, options)
    local_users = select_local_users(communicator, shared_schema, options.get("users"))
    schema, data = shared_schema.encode_history(Table(complete_rows, partition_name), users=local_users)
    return replace(schema, summary=_summarize_partitions(communicator, schema, data, table_name, input_row_count)), data


def _infer_shared_schema(
    communicator: Communicator, rows: pl.DataFrame, table_name: str, roles: ColumnRoles, options: dict[str, Any]
) -> Schema:
    def gather_rows(name: str, frames: list[pl.DataFrame]) -> Table:
        local_rows = pl.concat([rows.clear(), *frames])
        return Table(pl.concat(communicator.all_gather(name, local_rows), how="vertical_relaxed"), table_name)

    sample_options = options | {role: getattr(roles, role) or False for role in _ROLE_OPTIONS}
    schema, data = load(gather_rows("schema sample", _sample_rows(communicator, rows, roles)), **sample_options)
    rows_with_new_ids = [
        rows.filter(rows[column].is_first_distinct() & pl.Series(vocabulary.encode(rows[column]) == UNKNOWN))
        for column, vocabulary in zip(schema.roles.modes[ITEM:], schema.vocabularies[ITEM:], strict=True)
        if column and isinstance(vocabulary, Vocabulary)
    ]
    additions = gather_rows("rows with new IDs", rows_with_new_ids)
    return schema.extend(data, additions)[0] if additions.row_count else schema


def _sample_rows(communicator: Communicator, rows: pl.DataFrame, roles: ColumnRoles) -> list[pl.DataFrame]:
    """Return evenly spaced rows, and rows with the rare values that determine the feedback type and the scale."""
    total_row_count = communicator.all_reduce_sum("complete row count", len(rows))
    samples = [rows.gather_every(max(total_row_count // _SAMPLE_ROW_COUNT, 2 * communicator.partition_count))]
    for column in filter(None, (roles.target, roles.event)):
        samples.append(rows.filter(rows[column].is_first_distinct()).head(_MAX_DISTINCT_VALUES))
    if roles.target:
        targets = rows[roles.target].cast(pl.Float64, strict=False)
        samples += [rows.slice(index, 1) for index in (targets.arg_min(), targets.arg_max()) if index is not None]
    return samples


def select_local_users(communicator: Communicator, schema: Schema, users: Table | None) -> Table | None:
    """Return the rows of the user feature table that belong to this partition, including users without observations."""
    if users is None:
        return None
    features = schema.read_feature_table(USER, users)
    features.check_features(schema.get_encoder(USER))
    is_local = get_partition_indices(features.ids, communicator.partition_count) == communicator.partition_index
    rows = pl.DataFrame([features.ids, *features.table.frame]).filter(is_local)
    return Table(rows, users.name, types=users.types) if len(rows) else None


def _summarize_partitions(
    communicator: Communicator, schema: Schema, data: Dataset, table_name: str, input_row_count: int
) -> str:
    row_counts, roles = communicator.all_gather("row counts", len(data)), schema.roles
    user_count = communicator.all_reduce_sum("user count", data.sizes[USER] - 1)
    encoders = zip(("user", "item"), schema.encoders, strict=True)
    lines = [
        f"Read {format_count(sum(row_counts), 'row')} from {table_name} (feedback: {data.feedback})",
        f"{format_count(len(row_counts), 'partition')} by user, of {min(row_counts):,} to {max(row_counts):,} rows",
        f"user: {roles.user}, {format_count(user_count, 'user')}",
        f"item: {roles.item}, {format_count(data.sizes[ITEM] - 1, 'item')}",
        *(f"context: {column}" for column in roles.context),
        *(f"{role}: {column}" for role in ("target", "weight", "time", "event") if (column := getattr(roles, role))),
        *(f"{mode_name} features: {encoder}" for mode_name, encoder in encoders if encoder),
    ]
    if dropped_count := input_row_count - sum(row_counts):
        lines.append(f"left out as incomplete, or replaced by a later rating: {format_count(dropped_count, 'row')}")
    return "\n  ".join(lines)
