"""Top-k lists in item codes: retrieve candidates under the rules, and order them by the blend."""

from collections.abc import Sequence
from dataclasses import dataclass
from functools import cached_property

import numpy as np

from cuvee.arrays import Codes, as_codes, as_longs
from cuvee.blending.blend import Blend
from cuvee.data.dataset import UNKNOWN, USER, Queries
from cuvee.data.sparse import Sparse, expand_indptr
from cuvee.models.recommender.blend_search import BlendSearch
from cuvee.models.recommender.catalog import Catalog
from cuvee.models.recommender.rules import Rules
from cuvee.models.recommender.state import Scorer
from cuvee.protocols import Eligibility, estimate_all
from cuvee.retrieval.candidates import choose_retrievers, get_candidate_depth, retrieve_candidates
from cuvee.retrieval.filters import select_best_candidates
from cuvee.retrieval.heaps import TopK
from cuvee.retrieval.top_k import Retriever
from cuvee.utils.parallel import QUERY_BATCH_SIZE, parallel_map, split_range

_SINGLE_RETRIEVER_DEPTH_FACTOR = 3
"""For ratings and clicks, one predictor retrieves all the candidates."""
_LIST_RULE_DEPTH_FACTOR = 1.2
"""Denials and caps reach further down the blend's order, where it agrees less with each predictor's."""


@dataclass(frozen=True)
class Ranker:
    """Everything that determines the lists of some queries."""

    scorer: Scorer
    queries: Queries
    k: int
    catalog: Catalog
    rules: Rules

    @property
    def eligibility(self) -> Eligibility:
        """For the model's own items."""
        excluded = self.scorer.data.get_excluded_pairs(self.queries.include_seen)
        return Eligibility(self.rules.allowed[: self.catalog.known_size], excluded)

    def split_batches(self) -> list[slice]:
        """Return ranges of queries whose candidates fit in about one batch of the blend."""
        candidate_count = 2 * self._depth + self.catalog.size - self.catalog.known_size
        if self.rules.allowed_pairs is not None:
            candidate_count = int(np.diff(self.rules.allowed_pairs.indptr).max(initial=0)) // 4 + 1
        return split_range(len(self.queries), 1 + QUERY_BATCH_SIZE // candidate_count) or [slice(0, 0)]

    def rank_all(self, blends: Sequence[Blend] = ()) -> list[TopK]:
        """Return `rank_batch` for all queries."""
        batches = parallel_map(lambda batch: self.rank_batch(batch, blends), self.split_batches())
        return [TopK.concatenate(lists) for lists in zip(*batches, strict=True)]

    def rank_batch(self, batch: slice, blends: Sequence[Blend] = ()) -> list[TopK]:
        """Return the lists of the queries `batch` under each of `blends`, or by default under the scorer's blend.

        Their scores are predictions, which do not depend on the candidates.
        """
        queries = self.queries if batch == slice(0, len(self.queries)) else self.queries.take(batch)
        candidates = self._list_candidates(queries, batch) if len(queries) else np.zeros((0, 0), np.int32)
        rows, columns = candidates.nonzero()
        items, blends = candidates[rows, columns], blends or [self.scorer.ensemble.blend]
        scores = [np.zeros(0, np.float32)] * len(blends)
        if len(items):
            pairs = self.catalog.pair_queries(queries, rows, items)
            table = estimate_all(self.scorer.ensemble.predictors, pairs)
            scores = self.scorer.compute_list_scores(pairs, table, blends)
        results, shape = [], (len(queries), self.k)
        for blend, blended in zip(blends, scores, strict=True):
            lists = select_best_candidates(as_longs(rows), items, blended, shape, self.rules.allowed, self.rules.caps)
            results.append(TopK(lists.items, blend.transform.restore_target(lists.scores)))
        return results

    @cached_property
    def _depth(self) -> int:
        blend = self.scorer.ensemble.blend
        if len(blend.names) == 1:
            return self.k
        factor = _SINGLE_RETRIEVER_DEPTH_FACTOR if self.scorer.data.feedback_type.has_target else 1
        has_list_rules = self.rules.denied_pairs is not None or self.rules.caps is not None
        return round(factor * get_candidate_depth(self.k) * (_LIST_RULE_DEPTH_FACTOR if has_list_rules else 1))

    def _list_retrievers(self) -> Sequence[Retriever]:
        ensemble = self.scorer.ensemble
        if ensemble.blend.is_listwise:
            return BlendSearch(self.scorer).list_retrievers(self.queries)
        return choose_retrievers(ensemble.predictors)

    def _list_candidates(self, queries: Queries, batch: slice) -> Codes:
        """Return a row of eligible items for each query, in ascending order apart from gaps of `UNKNOWN`."""
        eligible = self.eligibility
        if self.rules.allowed_pairs is not None:
            items = _pad_rows(self.rules.allowed_pairs, batch)
        elif np.count_nonzero(self.rules.allowed) <= 2 * self._depth:
            items = np.tile(as_codes(np.flatnonzero(self.rules.allowed)), (len(queries), 1))
        else:
            list_filter = self.rules.build_list_filter(batch, self.k)
            items = retrieve_candidates(self._list_retrievers(), queries, self._depth, eligible, list_filter)
            if self.catalog.size == self.catalog.known_size:
                return items
            new_items = self.catalog.known_size + np.flatnonzero(self.rules.allowed[self.catalog.known_size :])
            items = np.hstack([items, np.tile(as_codes(new_items), (len(items), 1))])
        rows = np.arange(len(items), dtype=np.int32).repeat(items.shape[1])
        is_excluded = eligible.seen.contains(queries.codes[USER][rows], items.ravel())
        if self.rules.denied_pairs is not None:
            is_excluded |= self.rules.denied_pairs.contains(rows + batch.start, items.ravel())
        return np.where(self.rules.allowed[items] & ~is_excluded.reshape(items.shape), items, np.int32(UNKNOWN))


def _pad_rows(matrix: Sparse, rows: slice) -> Codes:
    """Return the column indices of `rows` as a dense matrix, padded with `UNKNOWN`."""
    indptr = matrix.indptr[rows.start : rows.stop + 1]
    row_indices, entries = expand_indptr(indptr), np.arange(indptr[0], indptr[-1])
    result = np.full((len(indptr) - 1, np.diff(indptr).max()), UNKNOWN, np.int32)
    result[row_indices, entries - indptr[row_indices]] = matrix.indices[entries]
    return result
