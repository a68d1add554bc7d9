"""`recommend`: from the caller's users and options to tables of lists."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Longs, as_floats
from cuvee.data.column_names import find_column
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Queries, QueryFeatures
from cuvee.data.id_arguments import is_table, read_ids
from cuvee.data.id_columns import gather_rows
from cuvee.data.io import Source, Table, open_table
from cuvee.data.io.dataframes import as_series
from cuvee.data.io.list_columns import split_into_lists
from cuvee.data.splitting import parse_time_argument
from cuvee.errors import SettingError
from cuvee.models.recommender.catalog import Catalog
from cuvee.models.recommender.explanation import find_contributing_items
from cuvee.models.recommender.fold_in import check_users_in_history, fold_in_history, fold_in_recent
from cuvee.models.recommender.prediction import classify_entities
from cuvee.models.recommender.ranking import Ranker
from cuvee.models.recommender.rules import RuleOptions, Rules
from cuvee.models.recommender.state import ModelState, Scorer, is_liked
from cuvee.options import format_option
from cuvee.utils.formatting import format_date, format_names
from cuvee.utils.parallel import parallel_map, split_range
from cuvee.utils.progress import log_info, track_progress

LAST_EVENT = "last_event"
_BASES = pl.Series("basis", ["nothing", "user features", "user history"])
"""Indexed by what is known of the user."""
_BATCHES_PER_TABLE = 32
_REASON_DEPTH_FACTOR = 4
"""Some of the most influential items lower the score, or have low ratings."""
_POSITION = "\0position"


@dataclass(frozen=True, kw_only=True)
class ListOptions:
    """The options of `recommend` that do not say whose lists are requested."""

    k: int = 10
    rules: RuleOptions = RuleOptions()  # noqa: RUF009
    include_seen: bool = False
    context: Mapping[str, Any] | None = None
    query_time: Any = None
    rank_by: str | None = None
    items: Source = None
    item_columns: Sequence[str] | None = None
    because: int = 0


class _UserGroup(NamedTuple):
    """Requested users who are served by one model."""

    model: ModelState
    ids: pl.Series
    codes: Codes
    features: QueryFeatures | None
    is_folded_in: bool


def recommend_items(
    model: ModelState, users: Any, history: Source, recent: Source, options: ListOptions
) -> Iterator[pl.DataFrame]:
    """Yield the lists of `users` in their order, a bounded number of users at a time."""
    check_has_ids(model, "recommend", ITEM)
    if options.query_time is not None and options.query_time != LAST_EVENT:
        _parse_query_time(model, options.query_time)  # a folded-in model lacks the training rows' times
    groups = _resolve_users(model, users, history, recent)
    catalog = Catalog.build(model.schema, options.items)
    if len(groups) == 1:
        yield from _build_tables(groups[0][0], catalog, options)
        return
    tables = [
        table.with_columns(pl.Series(_POSITION, positions).gather(table[_POSITION]))
        for group, positions in groups
        for table in _build_tables(group, catalog, options, with_positions=True)
    ]
    yield pl.concat(tables, how="vertical_relaxed").sort(_POSITION, maintain_order=True).drop(_POSITION)


def check_has_ids(model: ModelState, method: str, mode: int) -> None:
    """Raise SettingError if the model was fitted without the IDs of `mode`."""
    if not model.data.modes[mode].has_ids:
        name = model.data.modes[mode].name
        raise SettingError(f"{method} needs {name} IDs, but the model was fitted with {format_option(name, False)}.")


def _resolve_users(model: ModelState, users: Any, history: Source, recent: Source) -> list[tuple[_UserGroup, Longs]]:
    """Return the groups of requested users, each with their positions in the request."""
    if history is not None and recent is not None:
        raise SettingError(f"Give {format_option('history')} or {format_option('recent')}, not both.")
    table = open_table(users, as_features=True) if is_table(users) else None
    encoder = model.schema.encoders[USER]
    features = table if table and encoder and find_column(table.columns, *encoder.columns) else None
    rows = history if recent is None else recent
    if rows is not None and not model.data.modes[USER].has_ids:
        check_has_ids(model, "A history", USER)

    # A feature table that describes the one user of a history needs no ID column.
    has_no_ids = users is None or (rows is not None and features is not None and not _has_id_column(model, features))
    ids = None if has_no_ids else read_ids(table or users, model.schema, USER)
    serving = model
    if history is not None:
        serving = fold_in_history(model, history, features)
    elif recent is not None:
        serving = fold_in_recent(model, recent, features, ids if ids is not None and len(ids) == 1 else None)
        if ids is not None and len(ids) > 1 and not len(serving.data):  # no user has a recent row
            return [(_group_stored_users(model, ids, features, True), np.arange(len(ids)))]
    vocabulary = serving.schema.get_vocabulary(USER)
    if ids is None or serving.schema.roles.user is None:
        codes = np.arange(1, vocabulary.size, dtype=np.int32)
        if ids is not None and len(ids) != len(codes):
            raise SettingError(f"A table without a user column is one user's, but {len(ids):,} users are requested.")
        group = _UserGroup(serving, vocabulary.decode(codes) if ids is None else ids, codes, None, rows is not None)
        return [(group, np.arange(len(codes)))]

    codes = vocabulary.encode(ids)
    is_served = codes != UNKNOWN
    if is_served.all():
        return [(_UserGroup(serving, vocabulary.decode(codes), codes, None, rows is not None), np.arange(len(ids)))]
    if history is not None:
        check_users_in_history(model, ids.filter(~is_served))
        return [(_UserGroup(serving, ids, codes, None, True), np.arange(len(ids)))]
    if recent is None:
        return [(_group_stored_users(model, ids, features, False), np.arange(len(ids)))]
    return [
        (_UserGroup(serving, ids.filter(is_served), codes[is_served], None, True), np.flatnonzero(is_served)),
        (_group_stored_users(model, ids.filter(~is_served), features, True), np.flatnonzero(~is_served)),
    ]


def _has_id_column(model: ModelState, table: Table) -> bool:
    return bool(model.schema.roles.match_table(table).user or find_column(table.columns, "id"))


def _group_stored_users(model: ModelState, ids: pl.Series, features: Table | None, is_next_event: bool) -> _UserGroup:
    codes = model.schema.get_vocabulary(USER).encode(ids)
    if features is None and not codes.all():
        unknown_ids = ids.filter(codes == UNKNOWN)
        log_info(
            f"Unknown users get non-personalized recommendations: {len(unknown_ids):,} of {len(ids):,}, "
            f"such as {unknown_ids[0]!r}."
        )
    query_features = model.schema.encode_query_features(USER, ids, features) if features else None
    return _UserGroup(model, ids, codes, query_features, is_next_event)


def build_list_queries(model: ModelState, users: Codes, options: ListOptions, is_folded_in: bool = False) -> Queries:
    """Return a query for each of `users`, in the context and at the time that `options` give."""
    codes = [users, *[np.zeros(len(users), np.int32)] * (len(model.data.modes) - 1)]
    query_features = {}
    context_names = [mode.name for mode in model.data.modes[ITEM + 1 :]]
    for requested_name, value in (options.context or {}).items():
        if (name := find_column(context_names, requested_name)) is None:
            available = format_names(context_names) or "none"
            raise SettingError(f"The model has no context {requested_name!r}. Its contexts are: {available}.")
        mode, column = ITEM + 1 + context_names.index(name), as_series(name, [value])
        with Table(column.to_frame(), "the context").locate_errors():
            code, features = model.schema.encode_context(mode, column)
        codes[mode] = code.repeat(len(users))
        if features is not None:
            query_features[mode] = QueryFeatures(features.features, features.rows.repeat(len(users)))
        elif code[0] == UNKNOWN and value is not None:
            log_info(f"The model has no value {value!r} of {name}, so that context counts as missing.")

    time = None
    is_next_event = is_folded_in or model.data.is_time_ordinal
    if options.query_time == LAST_EVENT:
        is_next_event = True
    elif options.query_time is not None:
        time = np.full(len(users), _parse_query_time(model, options.query_time))
        is_next_event = model.data.is_time_ordinal and not is_folded_in
    return Queries(
        codes=tuple(codes),
        time=time,
        query_features=query_features,
        is_next_event=is_next_event,
        include_seen=options.include_seen,
    )


def _parse_query_time(model: ModelState, value: Any) -> float:
    if model.schema.roles.time is None:
        raise SettingError(f"{format_option('query_time', value)} needs a model that was fitted with a time column.")
    time = parse_time_argument("query_time", value, model.schema.parse_options)
    if time < model.end_time:
        raise SettingError(
            f"{format_option('query_time')} must not precede the model's last row ({format_date(model.end_time)}), "
            f"since the model knows the rows in between, got {value!r}. Use backtest to evaluate an earlier time."
        )
    return time


def select_scorer(model: ModelState, rank_by: str | None) -> Scorer:
    """Return the scorer that orders lists under the option `rank_by`."""
    if rank_by == "rating" and not model.data.feedback_type.has_target:
        raise SettingError(f"{format_option('rank_by', 'rating')} needs a model of ratings, got implicit feedback.")
    return model.scorer if rank_by == "rating" else model.list_scorer


def _build_tables(
    group: _UserGroup, catalog: Catalog, options: ListOptions, with_positions: bool = False
) -> Iterator[pl.DataFrame]:
    model, user_ids = group.model, group.ids.rename("user")
    queries = build_list_queries(model, group.codes, options, group.is_folded_in)
    if group.features is not None:
        queries.query_features[USER] = group.features
    scorer = select_scorer(model, options.rank_by)
    rules = Rules.build(options.rules, catalog, user_ids)
    ranker = Ranker(scorer, queries, min(options.k, catalog.size), catalog, rules)

    def build_table(batch: slice) -> pl.DataFrame:
        lists, batch_queries = ranker.rank_batch(batch)[0], queries.take(batch)
        rows, positions = lists.items.nonzero()
        items = lists.items[rows, positions]
        columns = [
            gather_rows(user_ids, rows + batch.start),
            catalog.vocabulary.decode(items).alias("item"),
            pl.Series("rank", positions + 1),
            pl.Series("score", lists.scores[rows, positions].astype(np.float64)),
        ]
        if options.because:
            columns += _list_contributing_items(
                model, scorer, catalog, catalog.pair_queries(batch_queries, rows, items), options.because
            )
        if scorer.ensemble is not model.ensemble:
            pairs = replace(catalog.pair_queries(batch_queries, rows, items), is_next_event=False)
            ratings = model.scorer.estimate(pairs).blended.prediction
            columns.append(pl.Series("expected_rating", ratings.astype(np.float64)))
        columns.append(gather_rows(_BASES, classify_entities(model.data, batch_queries, USER)[rows]))
        if with_positions:
            columns.append(pl.Series(_POSITION, rows + batch.start))
        return catalog.append_columns(columns[0].to_frame().hstack(columns[1:]), items, options.item_columns)

    batches = ranker.split_batches()
    if len(batches) == 1:
        yield build_table(batches[0])
        return
    for step in track_progress(split_range(len(batches), _BATCHES_PER_TABLE), "Recommending"):
        yield pl.concat(parallel_map(build_table, batches[step]))


def _list_contributing_items(
    model: ModelState, scorer: Scorer, catalog: Catalog, pairs: Queries, count: int
) -> list[pl.Series]:
    """Return the IDs, and the titles if there are any, of the user's `count` items that raise each score most."""
    items, contributions = find_contributing_items(scorer.ensemble, pairs, _REASON_DEPTH_FACTOR * count)
    is_reason = contributions > 0
    if scorer.ensemble is model.choice_ensemble:  # any rating raises these scores, but a low one is no reason to show
        users = pairs.codes[USER][is_reason.nonzero()[0]]
        is_reason[is_reason.copy()] = is_liked(
            as_floats(model.data.get_mean_targets(users, items[is_reason])), model.ensemble
        )
    keep_mask = is_reason & (np.cumsum(is_reason, axis=1) <= count)
    values = {"because": catalog.vocabulary.decode(items[keep_mask])}
    if title_column := catalog.schema.title_column:
        values["because_titles"] = catalog.get_columns([title_column]).to_series().gather(items[keep_mask])
    lengths = keep_mask.sum(axis=1)
    return [split_into_lists(column, lengths).fill_null([]).alias(name) for name, column in values.items()]
