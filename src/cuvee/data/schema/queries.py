"""The encoding of tables of queries."""

from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import Codes, as_codes
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Queries, QueryFeatures
from cuvee.data.io import Source, Table
from cuvee.data.parsing.numbers import format_value
from cuvee.data.schema.base import FIRST_CONTEXT, BaseSchema
from cuvee.data.schema.column_roles import ColumnRoles
from cuvee.data.schema.feature_tables import FeatureTable
from cuvee.data.schema.row_values import read_times
from cuvee.data.schema.table_matching import (
    build_unnamed_context_error,
    encode_mode,
    match_query_columns,
    open_later_table,
)
from cuvee.utils import progress

_MAX_UNKNOWN_FRACTION = 0.9
_MIN_REPORTED_ROW_COUNT = 5
"""Fewer queries than this can all be about new IDs without any mismatch of formats."""


def encode_queries(schema: BaseSchema, source: Source, users: Source, items: Source) -> tuple[pl.DataFrame, Queries]:
    """Return the table `source` and its rows as queries."""
    table = open_later_table(schema, source)
    roles = match_query_columns(schema, table)
    if not table.has_header and None in roles.context and roles.target:
        raise build_unnamed_context_error(table)
    queries = encode_query_modes(schema, table, roles, users, items)
    time, _ = read_times(table, roles, schema.parse_options.with_read_options())
    return table.frame, replace(queries, time=time)


def encode_query_modes(schema: BaseSchema, table: Table, roles: ColumnRoles, users: Source, items: Source) -> Queries:
    """Return the rows of `table` as queries without times. `users` and `items` describe unknown IDs."""
    codes, query_features = [], {}
    for mode, feature_source in ((USER, users), (ITEM, items)):
        column = roles.modes[mode]
        codes.append(encode_mode(schema, table, mode, column))
        if column is None:
            continue
        is_described = codes[mode] != UNKNOWN
        if feature_source is not None and (encoder := schema.get_encoder(mode)).column_encoders:
            feature_table = schema.read_feature_table(mode, feature_source)
            feature_table.check_features(encoder)
            query_features[mode] = encode_query_features(schema, mode, table[column], feature_table)
            is_described |= query_features[mode].rows > 0
        _log_unknown_ids(schema, mode, table[column], as_codes(np.flatnonzero(~is_described)))

    for mode, column in enumerate(roles.context, FIRST_CONTEXT):
        if column is None:
            codes.append(encode_mode(schema, table, mode, None))
            continue
        with table.locate_errors():
            context_codes, features = schema.get_context(mode).encode_with_features(table[column])
        codes.append(context_codes)
        if features:
            query_features[mode] = features
    return Queries(codes=tuple(codes), query_features=query_features)


def encode_query_features(schema: BaseSchema, mode: int, ids: pl.Series, feature_table: FeatureTable) -> QueryFeatures:
    """Return the features in `feature_table` of those of `ids` that are not in the model."""
    encoder = schema.get_encoder(mode)
    is_unknown = schema.get_vocabulary(mode).encode(ids) == UNKNOWN
    rows = feature_table.find_rows(ids) * (is_unknown & feature_table.has_features(encoder))
    return QueryFeatures(feature_table.encode(encoder), as_codes(rows))


def _log_unknown_ids(schema: BaseSchema, mode: int, ids: pl.Series, unknown_rows: Codes) -> None:
    if len(ids) >= _MIN_REPORTED_ROW_COUNT and len(unknown_rows) >= _MAX_UNKNOWN_FRACTION * len(ids):
        known_ids = schema.get_vocabulary(mode).decode(np.arange(1, min(schema.sizes[mode], 4), dtype=np.int32))
        progress.log_info(
            f"In {len(unknown_rows):,} of {len(ids):,} rows the {schema.modes[mode].name} is unknown to the model, "
            f"such as {format_value(ids[int(unknown_rows[0])])}. "
            f"The model's IDs look like {', '.join(map(format_value, known_ids))}."
        )
