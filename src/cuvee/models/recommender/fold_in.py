"""Fold-in: serving users from rows that the model was not trained on."""

from dataclasses import replace

import numpy as np
import polars as pl

from cuvee.arrays import as_codes, concatenate_ranges
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Queries
from cuvee.data.io import Source, open_table
from cuvee.data.schema import Schema
from cuvee.data.schema.feature_tables import take_feature_rows
from cuvee.errors import DataError, SettingError
from cuvee.models.recommender.state import ModelState, build_choice_events
from cuvee.options import format_option
from cuvee.protocols import FittedPredictor, SupportsFoldIn, implements
from cuvee.stored import replace_keeping
from cuvee.training.ensemble import Ensemble


def fold_in_history(model: ModelState, history: Source, users: Source = None) -> ModelState:
    """Return the model with the users of `history` in place of its own."""
    return _fold_in_rows(model, *_encode_history(model, history, users))


def fold_in_recent(
    model: ModelState, recent: Source, users: Source = None, user_id: pl.Series | None = None
) -> ModelState:
    """Return the model with only the users of `recent`, who have their stored rows followed by those of `recent`.

    `user_id` names the user of a table that has no user column.
    """
    schema, rows = _encode_history(model, recent, users)
    user_ids = schema.get_vocabulary(USER).decode(np.arange(1, rows.sizes[USER], dtype=np.int32))
    if schema.roles.user is None:
        user_ids = user_ids.clear(1) if user_id is None else user_id
    stored_users = model.schema.get_vocabulary(USER).encode(user_ids)
    if schema.roles.user is None and users is None and (features := model.data.modes[USER].features):
        user_mode = replace(rows.modes[USER], features=take_feature_rows(features, as_codes([UNKNOWN, *stored_users])))
        modes = user_mode, *rows.modes[ITEM:]
        schema, rows = replace(schema, modes=modes), replace(rows, modes=modes)
    indptr, row_order = model.data.group_by(USER)
    lengths = indptr[stored_users + 1] - indptr[stored_users]
    stored = model.data.take(row_order[concatenate_ranges(indptr[stored_users], lengths)])
    new_codes = as_codes(np.arange(1, rows.sizes[USER]).repeat(lengths))
    stored = replace(stored, modes=rows.modes, codes=(new_codes, *stored.codes[ITEM:]))
    if rows.feedback_type.keeps_latest_duplicate and len(rows.modes) == 2:
        stored = stored.take(~rows.seen_pairs.contains(*stored.codes))
    return _fold_in_rows(model, schema, stored.concatenate(rows))


def _encode_history(model: ModelState, history: Source, users: Source) -> tuple[Schema, Dataset]:
    schema, rows = model.schema.encode_history(history, users=users if model.schema.encoders[USER] else None)
    if rows.weight is None and model.data.weight is not None:
        rows = replace(rows, weight=np.full(len(rows), model.default_weight, np.float32))
    return schema, rows


def _fold_in_rows(model: ModelState, schema: Schema, rows: Dataset) -> ModelState:
    # The training rows still determine how well each item is known, and what a typical weight is.
    counts = np.bincount(rows.codes[USER], minlength=rows.sizes[USER]), *model.data.counts[ITEM:]
    rows = replace(
        rows, global_counts=counts, global_mean_weight=model.data.mean_weight, event_values=model.data.event_values
    )
    choice_ensemble = model.choice_ensemble and _fold_in_ensemble(
        model.choice_ensemble, build_choice_events(rows, model.ensemble)
    )
    ensemble = _fold_in_ensemble(model.ensemble, rows)
    return replace(model, schema=schema, data=rows, ensemble=ensemble, choice_ensemble=choice_ensemble)


def _fold_in_ensemble(ensemble: Ensemble, rows: Dataset) -> Ensemble:
    def fold_in_predictor(predictor: FittedPredictor) -> FittedPredictor:
        if not implements(predictor, SupportsFoldIn):
            raise SettingError(
                f"{type(predictor).__name__} has no method fold_in_users, so this model cannot serve "
                f"{format_option('history')} or {format_option('recent')}. Add the rows with update."
            )
        return predictor.fold_in_users(rows)

    return replace_keeping(ensemble, "search_plans", predictors=tuple(map(fold_in_predictor, ensemble.predictors)))


def encode_queries(
    model: ModelState, source: Source, history: Source, users: Source, items: Source
) -> tuple[ModelState, pl.DataFrame, Queries]:
    """Return the model that serves the queries, the queries as given, and the queries in that model's codes."""
    if history is None:
        frame, queries = model.schema.encode_queries(source, users=users, items=items)
        return model, frame, replace(queries, is_next_event=model.data.is_time_ordinal)
    serving, table = fold_in_history(model, history, users), open_table(source)
    frame, queries = serving.schema.encode_queries(table, items=items)
    if column := serving.schema.roles.match_table(table).user:
        check_users_in_history(model, frame[column].filter(queries.codes[USER] == UNKNOWN))
    elif (column := model.schema.roles.match_table(table).user) and table.has_header and frame[column].n_unique() > 1:
        raise DataError(f"The history has no user column, so it is one user's, but {table.name} has several users.")
    return serving, frame, replace(queries, is_next_event=True)


def check_users_in_history(model: ModelState, missing_user_ids: pl.Series) -> None:
    """Raise DataError if a user in `missing_user_ids` has training rows, since they would be served as a new user."""
    if len(missing_user_ids):
        known_ids = missing_user_ids.filter(model.schema.get_vocabulary(USER).encode(missing_user_ids) != UNKNOWN)
        if len(known_ids):
            raise DataError(
                f"User {known_ids[0]!r} has training rows but no rows in {format_option('history')}. "
                f"Add them, or use {format_option('recent')} to extend the stored rows."
            )
