"""The removal of users from a schema and its dataset."""

from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import Codes, as_codes
from cuvee.data.dataset import USER, Dataset, Features
from cuvee.data.encoding import Encoder
from cuvee.data.encoding.tokens import Tokens, fold_case
from cuvee.data.schema.base import FIRST_CONTEXT, BaseSchema
from cuvee.data.schema.feature_tables import take_feature_rows
from cuvee.data.schema.summary import remove_sample_ids
from cuvee.data.vocabulary import Vocabulary
from cuvee.utils.collectives import Communicator


def select_users[S: BaseSchema](
    schema: S, data: Dataset, user_codes: Codes, communicator: Communicator
) -> tuple[S, Dataset]:
    """Return `schema` and `data` with only the users `user_codes`, which ascend from 0, renumbered in that order.

    Every partition holds the tokens and context values of all users, so they are redacted collectively.
    """
    schema.check_has_ids(USER, "delete_users")
    user_codes = as_codes(user_codes)
    new_codes = np.full(schema.sizes[USER], -1, np.int32)
    new_codes[user_codes] = np.arange(len(user_codes))
    old_vocabulary, old_mode = schema.get_vocabulary(USER), schema.modes[USER]
    features = old_mode.features and take_feature_rows(old_mode.features, user_codes)
    user_mode = replace(old_mode, size=len(user_codes), features=features)
    schema = schema.replace_mode(USER, user_mode, old_vocabulary.select_ids(user_codes[1:]))
    if features:
        removed_ids = old_vocabulary.canonical_ids.filter((new_codes < 0) & (len(old_vocabulary.text) > 0))
        encoder = _redact_tokens(schema.get_encoder(USER), features, removed_ids, communicator)
        schema = replace(schema, encoders=(encoder, *schema.encoders[1:]))

    selected = data.take(new_codes[data.codes[USER]] >= 0)
    for mode in range(FIRST_CONTEXT, len(schema.modes)):
        vocabulary = schema.vocabularies[mode]
        if isinstance(vocabulary, Vocabulary) and len(vocabulary.text):
            old_counts, new_counts = (
                communicator.all_reduce_sum("context counts", rows.counts[mode]) for rows in (data, selected)
            )
            is_orphaned = (old_counts > 0) & (new_counts == 0)
            redacted = vocabulary.redact_ids(as_codes(np.flatnonzero(is_orphaned[1:]) + 1))
            schema = schema.replace_mode(mode, schema.modes[mode], redacted)

    if len(schema.merged_event_hashes) and data.time is not None:  # The hashes depend on the old user codes.
        merged_until = float(np.fmax.reduce(data.time, initial=-np.inf))
        schema = replace(schema, merged_event_hashes=np.zeros(0, np.int64), merged_until=merged_until)
    codes = (new_codes[selected.codes[USER]], *selected.codes[1:])
    schema = replace(schema, summary=remove_sample_ids(schema.summary))
    return schema, replace(selected, modes=schema.modes, codes=codes)


def _redact_tokens(encoder: Encoder, features: Features, removed_ids: pl.Series, communicator: Communicator) -> Encoder:
    """Return `encoder` without the tokens that no row of `features` has, or that are among `removed_ids`.

    Placeholders replace them, because the predictors have parameters for each feature column.
    """
    local_counts = np.bincount(features.matrix.indices, minlength=features.matrix.column_count)
    is_used = communicator.all_reduce_sum("feature counts", local_counts) > 0
    removed_ids = fold_case(pl.concat(communicator.all_gather("removed IDs", removed_ids)))
    column_encoders = list(encoder.column_encoders)
    for group, column_encoder in enumerate(column_encoders):
        if isinstance(column_encoder, Tokens):
            is_redacted = np.append(False, ~is_used[features.groups == group])
            is_redacted[column_encoder.vocabulary.encode(removed_ids)] = True
            codes = as_codes(np.flatnonzero(is_redacted[1:]) + 1)
            column_encoders[group] = replace(column_encoder, vocabulary=column_encoder.vocabulary.redact_ids(codes))
    return replace(encoder, column_encoders=tuple(column_encoders))
