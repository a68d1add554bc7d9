"""The factorization's vectors, and nearest neighbors by their cosine."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import numpy as np
import polars as pl

from cuvee.arrays import Codes, Floats, Longs, Mask, as_codes, as_floats
from cuvee.data.column_names import find_column
from cuvee.data.dataset import ITEM, UNKNOWN, USER
from cuvee.data.id_arguments import read_ids
from cuvee.data.id_columns import canonicalize_ids, cast_ids
from cuvee.data.io import Source
from cuvee.data.sparse import Sparse
from cuvee.errors import DataError, SettingError
from cuvee.models.recommender.catalog import Catalog
from cuvee.models.recommender.recommendation import check_has_ids
from cuvee.models.recommender.rules import RuleOptions, Rules
from cuvee.models.recommender.state import ModelState
from cuvee.options import format_option
from cuvee.protocols import Eligibility, SupportsVectors
from cuvee.retrieval.filters import GroupCaps
from cuvee.retrieval.heaps import TopK
from cuvee.retrieval.inner_product_index import InnerProductIndex
from cuvee.retrieval.top_k import build_user_queries
from cuvee.utils.collectives import Communicator
from cuvee.utils.progress import log_info
from cuvee.utils.validation import check_choice

_MIN_ROW_COUNT = 5
"""An entity with fewer rows than this, and than the median, has a noisy vector and only fills a list that is short."""
_MAX_COUNT_SAMPLE = 100_000


def list_vectors(model: ModelState, mode_name: str) -> pl.DataFrame:
    """Return the ID, vector and bias of each entity of a mode."""
    mode = find_mode(model, mode_name)
    if mode in (USER, ITEM):
        check_has_ids(model, "vectors", mode)
    vectors, bias = _require_vectors(model).get_vectors(mode)
    vocabulary = model.schema.get_vocabulary(mode)
    ids = vocabulary.decode(np.arange(1, vocabulary.size, dtype=np.int32))
    return pl.DataFrame(
        {model.data.modes[mode].name: ids, "vector": pl.Series(vectors[1:].copy()), "bias": bias[1:].copy()}
    )


def find_similar(
    model: ModelState,
    ids: Any,
    k: int,
    mode_name: str,
    rule_options: RuleOptions,
    items: Source,
    item_columns: Sequence[str] | None,
    basket: bool,
) -> pl.DataFrame:
    """Return the `k` nearest neighbors of each of `ids`, or of their mean direction if they are one `basket`."""
    mode = find_mode(model, mode_name)
    if mode in (USER, ITEM):
        check_has_ids(model, "similar", mode)
    name, vocabulary = model.data.modes[mode].name, model.schema.get_vocabulary(mode)
    catalog, directions = None, _require_vectors(model).get_unit_vectors(mode)
    if mode == ITEM:
        catalog = Catalog.build(model.schema, items)
        vocabulary, rules = catalog.vocabulary, Rules.build(rule_options, catalog)
        directions = _append_new_items(model, catalog, directions)
    else:
        check_no_item_options(mode_name, *rule_options, items, item_columns)
        rules = Rules(np.arange(vocabulary.size) != UNKNOWN)

    codes = np.arange(1, vocabulary.size, dtype=np.int32)
    if ids is not None:
        requested = read_ids(ids, model.schema, mode)
        codes = vocabulary.encode(requested)
        _report_unknown_ids(name, requested, codes != UNKNOWN)
        codes = codes[codes != UNKNOWN]

    counts = np.pad(model.data.counts[mode], (0, vocabulary.size - model.data.sizes[mode]))
    is_reliable = _find_reliable_entities(counts, counts)
    is_reliable[model.data.sizes[mode] :] = True  # the caller asked for these new items
    has_vector = rules.allowed & ((counts > 0) | bool(model.data.modes[mode].features))
    queries = _Queries(codes, directions[codes], counts[codes], basket and len(codes) > 0)
    neighbors = queries.find_neighbors(directions, min(k, vocabulary.size), has_vector, is_reliable, rules.caps)
    rows, positions = np.nonzero(neighbors.items)
    similar = neighbors.items[rows, positions]
    result = queries.build_table(
        name, vocabulary.decode(codes), rows, vocabulary.decode(similar), neighbors.scores[rows, positions]
    )
    return catalog.append_columns(result, similar, item_columns) if catalog else result


def find_similar_users(model: ModelState, ids: Any, k: int, basket: bool, communicator: Communicator) -> pl.DataFrame:
    """Return, on the first partition, `find_similar` among the users of all partitions. This is collective."""
    vocabulary, counts = model.schema.get_vocabulary(USER), model.data.counts[USER]
    directions = _require_vectors(model).get_unit_vectors(USER)
    if ids is None:
        local_ids = vocabulary.decode(np.arange(1, vocabulary.size, dtype=np.int32))
        requested = (
            pl.concat(communicator.all_gather("user IDs", local_ids.to_frame()), how="vertical_relaxed")
            .to_series()
            .sort()
        )
    else:
        requested = read_ids(ids, model.schema, USER)
    codes = vocabulary.encode(requested)
    is_known = communicator.all_reduce_sum("is known", as_codes(codes != UNKNOWN)) > 0
    _report_unknown_ids("user", requested, is_known)

    # Exactly one partition has each user, so a sum gives that partition's values.
    codes = codes[is_known]
    vectors = communicator.all_reduce_sum("query vectors", directions[codes] * (codes != UNKNOWN)[:, None])
    row_counts = communicator.all_reduce_sum("query row counts", counts[codes])
    queries = _Queries(codes, vectors, row_counts, basket and len(codes) > 0)
    is_reliable = _find_reliable_entities(counts, communicator.all_sample("row counts", counts, _MAX_COUNT_SAMPLE))
    has_vector = (np.arange(vocabulary.size) != UNKNOWN) & ((counts > 0) | bool(model.data.modes[USER].features))
    neighbors = queries.find_neighbors(directions, min(k, vocabulary.size), has_vector, is_reliable, None)

    rows, positions = np.nonzero(neighbors.items)
    similar = neighbors.items[rows, positions]
    columns = {"row": rows, "is_reliable": is_reliable[similar], "score": neighbors.scores[rows, positions]}
    local_lists = pl.DataFrame(columns | {"similar": vocabulary.decode(similar)})
    lists = pl.concat(communicator.gather("similar users", local_lists), how="vertical_relaxed")
    lists = lists.sort(list(columns), descending=[False, True, True], maintain_order=True)
    lists = lists.filter(pl.int_range(pl.len()).over("row") < k)
    query_ids = cast_ids(canonicalize_ids(requested.filter(is_known)), str(lists["similar"].dtype))
    return queries.build_table("user", query_ids, lists["row"].to_numpy(), lists["similar"], lists["score"].to_numpy())


def check_no_item_options(mode_name: str, *options: Any) -> None:
    """Raise SettingError if any of `options`, which apply only to items, is given for the mode `mode_name`."""
    if any(option is not None for option in options):
        raise SettingError(f"Rules and item tables apply only with {format_option('mode', 'item')}, got {mode_name!r}.")


class _Queries(NamedTuple):
    """The entities whose neighbors are requested. Each has a list, unless they are one basket."""

    codes: Codes
    """`UNKNOWN` for a user of another partition."""
    directions: Floats
    row_counts: Longs
    is_basket: bool

    def find_neighbors(
        self, directions: Floats, k: int, has_vector: Mask, is_reliable: Mask, caps: GroupCaps | None
    ) -> TopK:
        """Return each list's nearest rows of `directions`, with the reliable ones first."""
        lists = np.zeros_like(self.codes) if self.is_basket else np.arange(len(self.codes), dtype=np.int32)
        vectors = _normalize_rows(self.directions.sum(axis=0, keepdims=True)) if self.is_basket else self.directions
        excluded = Sparse.from_pairs(lists, self.codes, (len(vectors), len(directions)))
        return _search(directions, vectors, k, excluded, (has_vector & is_reliable, has_vector & ~is_reliable), caps)

    def build_table(self, name: str, ids: pl.Series, lists: Longs, similar: pl.Series, scores: Floats) -> pl.DataFrame:
        """Return the result for the queries `ids`. `lists` has the ascending list index of each of `similar`."""
        has_rows = np.array([self.row_counts.any()]) if self.is_basket else self.row_counts > 0
        return pl.DataFrame(
            {
                **({} if self.is_basket else {name: ids.gather(lists)}),
                "similar": similar,
                "rank": np.arange(len(lists)) - np.searchsorted(lists, lists) + 1,
                "score": scores.astype(np.float64).clip(-1, 1),
                "basis": pl.Series([f"{name} features", f"{name} history"]).gather(has_rows[lists].astype(np.int32)),
            }
        )


def _report_unknown_ids(name: str, requested: pl.Series, is_known: Mask) -> None:
    if len(unknown_ids := requested.filter(~is_known)):
        if not is_known.any():
            raise DataError(f"The model has no {name} {unknown_ids[0]!r}.")
        log_info(
            f"Unknown {name}s get no list: {len(unknown_ids):,} of {len(requested):,}, such as {unknown_ids[0]!r}."
        )


def _find_reliable_entities(counts: Longs, all_counts: Longs) -> Mask:
    return counts >= min(_MIN_ROW_COUNT, np.median(all_counts[all_counts > 0]))


def _search(
    directions: Floats, query_vectors: Floats, k: int, excluded: Sparse, tiers: Sequence[Mask], caps: GroupCaps | None
) -> TopK:
    """Return lists in which the entities of each of `tiers` follow those of the tier before."""
    index, lists = InnerProductIndex.from_unit_vectors(directions), np.arange(len(query_vectors), dtype=np.int32)
    result = TopK(np.zeros((len(lists), k), np.int32), np.zeros((len(lists), k), np.float32))
    depth, tier_count = k, 1
    while len(lists):
        searches = [
            index.search(query_vectors[lists], lists, depth, Eligibility(tier, excluded)) for tier in tiers[:tier_count]
        ]
        items, scores = (np.hstack(arrays) for arrays in zip(*searches, strict=True))
        is_exhausted = (searches[-1].items[:, -1] == UNKNOWN).all() or depth == len(directions)
        items = caps.apply(items, k) if caps else items
        order = np.argsort(items == UNKNOWN, axis=1, kind="stable")[:, :k]
        result.items[lists], result.scores[lists] = (np.take_along_axis(array, order, 1) for array in (items, scores))
        lists = lists[result.items[lists, -1] == UNKNOWN]
        if is_exhausted and tier_count == len(tiers):
            break
        depth, tier_count = (depth, tier_count + 1) if is_exhausted else (min(4 * depth, len(directions)), tier_count)
    return result


def _append_new_items(model: ModelState, catalog: Catalog, directions: Floats) -> Floats:
    if catalog.size == catalog.known_size:
        return directions
    codes: Codes = np.arange(catalog.known_size, catalog.size, dtype=np.int32)
    queries = catalog.pair_queries(
        build_user_queries(np.zeros(1, np.int32), len(model.data.modes)), np.zeros(len(codes), np.int64), codes
    )
    return np.vstack([directions, _normalize_rows(_require_vectors(model).compute_vectors(queries, ITEM))])


def _normalize_rows(vectors: Floats) -> Floats:
    return as_floats(vectors / (np.linalg.norm(vectors, axis=1, keepdims=True) + 1e-20))


def find_mode(model: ModelState, name: str) -> int:
    """Return the index of the mode that has `name` as its name or as its column's."""
    names, roles = [mode.name for mode in model.data.modes], model.schema.roles
    if match := find_column(names, name):
        return names.index(match)
    if name in (roles.user, roles.item):
        return USER if name == roles.user else ITEM
    return names.index(check_choice("mode", name, names))


def _require_vectors(model: ModelState) -> SupportsVectors:
    if (predictor := model.ensemble.find_predictor(SupportsVectors)) is None:  # type: ignore[type-abstract]
        raise SettingError("This model has no vectors. Fit one with cuvee.Factorization() among its predictors.")
    return predictor
