"""`recommend_users`: the users who are most likely to choose an item."""

from typing import Any

import numpy as np
import polars as pl

from cuvee.arrays import Codes, as_codes
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Queries
from cuvee.data.id_arguments import is_table, read_ids, read_pairs
from cuvee.data.io import open_table
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.models.recommender.catalog import Catalog
from cuvee.models.recommender.prediction import classify_entities
from cuvee.models.recommender.recommendation import ListOptions, build_list_queries, check_has_ids, select_scorer
from cuvee.models.recommender.state import ModelState, Scorer
from cuvee.options import format_option
from cuvee.protocols import SupportsVectors
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range
from cuvee.utils.progress import log_info

_BASES = ("nothing", "item features", "item history")
_MAX_EXHAUSTIVE_PAIRS = 2_000_000
"""Beyond this many pairs of items and users, the factorization retrieves the candidates."""
_MIN_CANDIDATES_PER_RESULT = 20


def recommend_users(model: ModelState, items: Any, options: ListOptions) -> pl.DataFrame:
    """Return the `options.k` eligible users with the highest scores for each of `items`."""
    for mode in (USER, ITEM):
        check_has_ids(model, "recommend_users", mode)
    table = open_table(items, as_features=True) if is_table(items) else None
    item_ids = read_ids(table or items, model.schema, ITEM).rename("item")
    catalog = Catalog.build(model.schema, table if table and len(table.columns) > 1 else None)
    item_codes = catalog.vocabulary.encode(item_ids)
    if not item_codes.all():
        unknown_ids = item_ids.filter(item_codes == UNKNOWN)
        log_info(
            f"Unknown items get a generic audience: {len(unknown_ids):,} of {len(item_ids):,}, "
            f"such as {unknown_ids[0]!r}."
        )

    scorer, user_count = select_scorer(model, options.rank_by), model.data.sizes[USER]
    queries = build_list_queries(model, np.arange(user_count, dtype=np.int32), options)
    allow, deny = (
        _read_user_rule(name, value, model, catalog)
        for name, value in zip(("allow", "deny"), options.rules, strict=False)
    )
    excluded = scorer.data.get_excluded_pairs(options.include_seen)
    max_candidates = max(_MAX_EXHAUSTIVE_PAIRS // max(len(item_codes), 1), _MIN_CANDIDATES_PER_RESULT * options.k)

    # A listwise score says which item a user chooses, given that the user chooses any. Active users choose more.
    is_listwise = scorer.ensemble.blend.is_listwise
    log_activity = np.log1p(np.diff(scorer.data.pairs.indptr)) if is_listwise else np.zeros(user_count)

    def list_candidates(item: int) -> Codes:
        is_eligible = ~excluded.contains(queries.codes[USER], np.full(user_count, item, np.int32))
        is_eligible[UNKNOWN] = False
        for rule, is_allow in ((allow, True), (deny, False)):
            if rule is not None:
                is_eligible &= _match_users(rule, item) == is_allow
        item_query = catalog.pair_queries(queries, np.zeros(1, np.int64), as_codes([item]))
        return _preselect(scorer, item_query, as_codes(np.flatnonzero(is_eligible)), max_candidates)

    candidates = parallel_map(list_candidates, item_codes.tolist())
    lists = np.repeat(np.arange(len(item_codes)), [len(users) for users in candidates])
    users = np.concatenate([as_codes([]), *candidates])
    # A predictor shares its work among consecutive queries of one user.
    order = np.argsort(users, kind="stable")
    lists, users = lists[order], users[order]

    def score_batch(batch: slice) -> np.ndarray:
        pairs = catalog.pair_queries(queries, users[batch].astype(np.int64), item_codes[lists[batch]])
        _, segments, output = scorer.estimate(pairs)
        if is_listwise:
            added_terms = scorer.compute_rating_terms(pairs, segments) + log_activity[users[batch]]
            return np.tile(output.scores + added_terms, (2, 1))
        return np.array([output.scores, output.prediction])

    scores, predictions = np.hstack(
        [np.zeros((2, 0)), *parallel_map(score_batch, split_range(len(users), QUERY_BATCH_SIZE))]
    )
    order = np.lexsort((-scores, lists))
    ranks = np.arange(len(order)) - np.searchsorted(lists[order], lists[order]) + 1
    order, ranks = order[ranks <= options.k], ranks[ranks <= options.k]
    item_queries = catalog.pair_queries(queries, np.zeros(len(item_codes), np.int64), item_codes)
    result = pl.DataFrame(
        {
            "item": item_ids.gather(lists[order]),
            "user": model.schema.get_vocabulary(USER).decode(users[order]),
            "rank": ranks,
            "score": predictions[order],
            "basis": pl.Series(_BASES).gather(classify_entities(model.data, item_queries, ITEM)[lists[order]]),
        }
    )
    return catalog.append_columns(result, item_codes[lists[order]], options.item_columns)


def _read_user_rule(name: str, value: Any, model: ModelState, catalog: Catalog) -> Sparse | None:
    """Return the matrix of items by users that `value` names, or a single row if it names users for every item."""
    if value is None:
        return None
    if isinstance(value, list) and len(value) == 1 and is_table(value[0]):
        value = value[0]
    elif isinstance(value, list) and value and all(map(is_table, value)):
        raise SettingError(f"{format_option(name)} must be one table in recommend_users, got {len(value)}.")
    vocabulary = model.schema.get_vocabulary(USER)
    table, pairs = read_pairs(value, model.schema) if is_table(value) else (value, None)
    if pairs is None:
        users = vocabulary.encode(read_ids(table, model.schema, USER))
        return Sparse.from_pairs(np.zeros_like(users), users, (1, vocabulary.size))
    users, items = vocabulary.encode(pairs[USER]), catalog.vocabulary.encode(pairs[ITEM])
    return Sparse.from_pairs(items, users * (items != UNKNOWN), (catalog.size, vocabulary.size))


def _match_users(rule: Sparse, item: int) -> np.ndarray:
    row = item if len(rule) > 1 else 0
    matches = np.zeros(rule.column_count, np.bool_)
    matches[rule.indices[rule.indptr[row] : rule.indptr[row + 1]]] = True
    return matches


def _preselect(scorer: Scorer, item_query: Queries, users: Codes, max_count: int) -> Codes:
    """Return the `max_count` of `users` whose vectors match the item's best, or all if there are no vectors."""
    vectors = scorer.ensemble.find_predictor(SupportsVectors)  # type: ignore[type-abstract]
    if len(users) <= max_count or vectors is None:
        return users
    user_vectors, user_bias = vectors.get_vectors(USER)
    scores = (user_vectors @ vectors.compute_vectors(item_query, ITEM)[0, : user_vectors.shape[1]] + user_bias)[users]
    return np.sort(users[np.argpartition(-scores, max_count)[:max_count]])
