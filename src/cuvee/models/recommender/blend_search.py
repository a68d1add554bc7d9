"""Retrieval by the blend itself, as far as it is linear in vectors and in estimates that depend only on the item.

The blend's best items are often good in several ways and the best in none, so separate searches miss them.
"""

from dataclasses import dataclass
from typing import NamedTuple, Self, cast

import numpy as np

from cuvee.arrays import Codes, Floats, as_floats
from cuvee.blending.segments import COLD_USER, get_list_segment, group_by_segment
from cuvee.data.dataset import ITEM, USER, Queries
from cuvee.models.recommender.state import Scorer
from cuvee.protocols import (
    Eligibility,
    FittedPredictor,
    SupportsItemOrder,
    SupportsQueryVectors,
    estimate_all,
    implements,
)
from cuvee.retrieval.candidates import select_retrievers
from cuvee.retrieval.inner_product_index import InnerProductIndex
from cuvee.retrieval.top_k import Retriever, build_user_queries
from cuvee.utils.parallel import QUERY_BATCH_SIZE, map_batches

_MIN_RELATIVE_WEIGHT = 0.25
"""A predictor outside the linear part retrieves if its largest weight is this fraction of any such predictor's."""
_MAX_INDEX_ENTRIES = 2**23
"""Beyond this many numbers, the index has only the first predictor's vectors, since a search may read all of it."""


class _SegmentPlan(NamedTuple):
    """How one segment's blend is searched. Predictors are given by position, so a plan serves folded-in users too."""

    vector_weights: dict[int, Floats]
    """For each predictor in `item_index`, the weights of its raw estimates."""
    unknown_vector: Floats
    """The query vector of an unknown user, whose scores are the biases of `item_index`."""
    item_index: InnerProductIndex
    retrievers: list[int]

    @classmethod
    def build(cls, scorer: Scorer, segment: int) -> Self:
        predictors, blend = scorer.ensemble.predictors, scorer.ensemble.blend
        unknown, item_count = build_user_queries(np.zeros(1, np.int32), len(scorer.data.modes)), scorer.data.sizes[ITEM]
        weights = blend.segment_blends[segment].linear_weights
        boundaries = np.cumsum([len(predictor.estimate(unknown).values) for predictor in predictors])
        by_predictor = np.split(weights, boundaries)
        raw_weights = np.split(weights[:-1] * blend.transform.slopes, boundaries)

        def score_items(batch: slice) -> Floats:
            items = np.arange(batch.start, batch.stop, dtype=np.int32)
            table = estimate_all(predictors, unknown.take(np.zeros_like(items), items))
            return as_floats(blend.transform.standardize_estimates(table.values) @ weights)

        vector_weights: dict[int, Floats] = {}
        item_vectors = [np.zeros((item_count, 0), np.float32)]
        for position, predictor in enumerate(predictors):
            if implements(predictor, SupportsQueryVectors) and raw_weights[position].any():
                size = sum(vectors.size for vectors in (*item_vectors, predictor.item_vectors))
                if not vector_weights or size <= _MAX_INDEX_ENTRIES:
                    vector_weights[position] = as_floats(raw_weights[position])
                    item_vectors.append(predictor.item_vectors)
        bias = np.concatenate(map_batches(score_items, item_count, QUERY_BATCH_SIZE))
        strengths = {
            position: float(by_predictor[position].max(initial=0))
            for position, predictor in enumerate(predictors)
            if select_retrievers([predictor]) and position not in vector_weights
            if not implements(predictor, SupportsItemOrder)
        }
        if not select_retrievers(predictors):  # as in training, the first one then scores every item
            strengths = {0: 1.0}
        threshold = _MIN_RELATIVE_WEIGHT * max(strengths.values(), default=0)
        return cls(
            vector_weights,
            _compute_query_vectors(predictors, vector_weights, unknown),
            InnerProductIndex.build(np.hstack(item_vectors), bias),
            [position for position, strength in strengths.items() if strength > 0 and strength >= threshold],
        )


def _compute_query_vectors(
    predictors: tuple[FittedPredictor, ...], vector_weights: dict[int, Floats], queries: Queries
) -> Floats:
    parts = [np.zeros((len(queries), 0), np.float32)]
    for position, weights in vector_weights.items():
        predictor = predictors[position]
        assert implements(predictor, SupportsQueryVectors)
        parts.append(predictor.compute_query_vectors(queries, weights))
    return np.concatenate(parts, axis=1)


@dataclass(frozen=True)
class BlendSearch:
    """The retriever for the linear part of a listwise blend."""

    scorer: Scorer
    candidate_fraction = 2.0

    def list_retrievers(self, queries: Queries) -> list[Retriever]:
        """Return this search and the other retrievers, which depend only on the kind of list."""
        predictors, positions = self.scorer.ensemble.predictors, self._get_plan(get_list_segment(queries)).retrievers
        if len(queries.codes) > 2:  # only contexts personalize the lists of unknown users
            positions = sorted({*positions, *self._get_plan(COLD_USER).retrievers})
        return [self, *[predictors[position] for position in positions]]

    def find_top_items(self, queries: Queries, count: int, eligible: Eligibility) -> Codes:
        items = np.empty((len(queries), count), np.int32)
        for segment, rows in group_by_segment(self.scorer.assign_segments(queries)):
            plan, selected = self._get_plan(segment), queries if isinstance(rows, slice) else queries.take(rows)
            vectors = _compute_query_vectors(self.scorer.ensemble.predictors, plan.vector_weights, selected)
            items[rows] = plan.item_index.search(
                vectors - plan.unknown_vector, selected.codes[USER], count, eligible
            ).items
        return items

    def _get_plan(self, segment: int) -> _SegmentPlan:
        plans = self.scorer.ensemble.search_plans
        if segment not in plans:
            plans[segment] = _SegmentPlan.build(self.scorer, segment)
        return cast(_SegmentPlan, plans[segment])
