"""The encoding of histories, whose users replace those of the model."""

from dataclasses import replace

import numpy as np

from cuvee.arrays import as_codes
from cuvee.data.dataset import ITEM, USER, Dataset, Mode
from cuvee.data.io import Source, open_table
from cuvee.data.schema.base import SINGLE_ID, BaseSchema
from cuvee.data.schema.deduplication import keep_latest_rows
from cuvee.data.schema.feature_tables import FeatureTable, take_feature_rows
from cuvee.data.schema.table_matching import (
    build_later_dataset,
    encode_mode,
    match_observation_columns,
    open_later_table,
)
from cuvee.data.vocabulary import Vocabulary
from cuvee.errors import DataError
from cuvee.utils import progress


def encode_history[S: BaseSchema](schema: S, source: Source, users: Source) -> tuple[S, Dataset]:
    """Return a schema whose users are those of the history `source`, and the history's rows."""
    schema.check_has_ids(USER, "history")
    table = open_later_table(schema, source)
    has_user = table.has_header or len(table.columns) > 1 + bool(schema.roles.target)
    roles = match_observation_columns(schema, table, has_user=has_user, requires_user=False)
    vocabulary, user_codes = Vocabulary(), as_codes([])
    if roles.user:
        vocabulary, user_codes = vocabulary.extend_and_encode(table[roles.user])
    is_anonymous = vocabulary.size == 1
    if is_anonymous:
        roles = replace(roles, user=None)
        vocabulary, user_codes = SINGLE_ID, np.ones(table.row_count, np.int32)

    feature_table = None if users is None else _read_user_features(schema, users, is_anonymous)
    if feature_table and not is_anonymous:
        vocabulary = vocabulary.extend(feature_table.ids)
    history_schema = replace(
        schema,
        roles=replace(schema.roles, user=roles.user),
        modes=(_build_user_mode(schema, vocabulary, feature_table, is_anonymous), *schema.modes[ITEM:]),
        vocabularies=(vocabulary, *schema.vocabularies[ITEM:]),
    )
    other_codes = (encode_mode(schema, table, mode, column) for mode, column in enumerate(roles.modes[ITEM:], ITEM))
    data, reasons = build_later_dataset(history_schema, table, roles, (user_codes, *other_codes), "a known item")
    if reasons:
        progress.log_info(f"Left out of the history: {', '.join(reasons)}.")
    return history_schema, keep_latest_rows(data) if schema.keeps_latest_duplicate else data


def _read_user_features(schema: BaseSchema, users: Source, is_anonymous: bool) -> FeatureTable:
    encoder = schema.get_encoder(USER)
    if not is_anonymous:
        feature_table = schema.read_feature_table(USER, users)
    elif (table := open_table(users, as_features=True)).row_count == 1:
        feature_table = FeatureTable(SINGLE_ID.decode(as_codes([1])), table)
    else:
        raise DataError(f"The history has no user column, so {table.name} must have one row, got {table.row_count:,}.")
    feature_table.check_features(encoder)
    return feature_table


def _build_user_mode(
    schema: BaseSchema, vocabulary: Vocabulary, feature_table: FeatureTable | None, is_anonymous: bool
) -> Mode:
    """Return the mode of the users in `vocabulary`, with their stored features updated from `feature_table`."""
    features = schema.modes[USER].features
    if features:
        stored_codes = np.zeros(vocabulary.size, np.int32)
        if not is_anonymous:
            ids = vocabulary.decode(np.arange(vocabulary.size, dtype=np.int32))
            stored_codes = schema.get_vocabulary(USER).encode(ids)
        features = take_feature_rows(features, stored_codes)
        if feature_table:
            features = feature_table.update_features(features, schema.get_encoder(USER), vocabulary)
    return replace(schema.modes[USER], size=vocabulary.size, features=features)
