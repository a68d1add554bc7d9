"""Candidate retrieval: the items that a blend orders for each query."""

import math
from collections.abc import Sequence

import numpy as np

from cuvee.arrays import Codes
from cuvee.data.dataset import Queries
from cuvee.protocols import (
    DeclaresCandidateFraction,
    Eligibility,
    FittedPredictor,
    SupportsItemOrder,
    SupportsScoreAll,
    SupportsTopK,
    implements,
)
from cuvee.retrieval.filters import ListFilter
from cuvee.retrieval.top_k import Retriever, find_top_items

_DEEPENING_FACTOR = 6
_SEARCHES = SupportsTopK, SupportsItemOrder, SupportsScoreAll


def get_candidate_depth(k: int) -> int:
    """Return how far down a strong predictor's list the blend's top `k` may lie."""
    return 3 * k + 20


def select_retrievers(predictors: Sequence[FittedPredictor]) -> list[FittedPredictor]:
    """Return the predictors that can search the catalog quickly."""
    return [predictor for predictor in predictors if any(implements(predictor, search) for search in _SEARCHES)]


def choose_retrievers(predictors: Sequence[FittedPredictor]) -> Sequence[FittedPredictor]:
    """Return `select_retrievers`, or if there are none the first predictor, which then scores every item."""
    return select_retrievers(predictors) or predictors[:1]


def retrieve_candidates(
    retrievers: Sequence[Retriever],
    queries: Queries,
    depth: int,
    eligible: Eligibility,
    list_filter: ListFilter | None = None,
) -> Codes:
    """Return a row of distinct candidates for each query, with `UNKNOWN` in the gaps.

    Each of `retrievers` gives about `depth`, and a single one at least that many.
    """
    lists = []
    for predictor in retrievers:
        fraction = predictor.candidate_fraction if implements(predictor, DeclaresCandidateFraction) else 1
        count = min(math.ceil(depth * max(fraction, len(retrievers) == 1)), len(eligible.allowed))
        if list_filter is None:
            lists.append(find_top_items(predictor, queries, count, eligible))
        else:
            lists.append(_retrieve_filtered(predictor, queries, count, eligible, list_filter))
    return mask_duplicates(np.concatenate(lists, axis=1, dtype=np.int32))


def _retrieve_filtered(
    predictor: Retriever, queries: Queries, count: int, eligible: Eligibility, list_filter: ListFilter
) -> Codes:
    """Return about `count` items that pass `list_filter`, searching deeper for the lists that it leaves short."""
    result = np.empty((len(queries), count + list_filter.capped_length), np.int32)
    rows, depth = np.arange(len(queries), dtype=np.int32), list_filter.get_initial_depth(count)
    while True:
        depth = min(depth, len(eligible.allowed))
        is_short = list_filter.filter_candidates(find_top_items(predictor, queries, depth, eligible), rows, result)
        rows = rows[is_short]
        if not len(rows) or depth == len(eligible.allowed):
            return result
        queries, depth = queries.take(is_short), depth * _DEEPENING_FACTOR


def mask_duplicates(items: Codes) -> Codes:
    """Return each row of `items` sorted, with `UNKNOWN` in place of the repeats."""
    items = np.sort(items, axis=1)
    items[:, 1:] *= items[:, 1:] != items[:, :-1]
    return items
