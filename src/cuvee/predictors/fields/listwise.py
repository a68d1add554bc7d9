"""Boosted trees that order the items of each query, which is the first mode."""

from dataclasses import replace
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import as_codes, as_floats, as_longs
from cuvee.data.dataset import ITEM, USER, Dataset, Mode, Queries
from cuvee.data.feedback import FeedbackName
from cuvee.data.sparse import build_indptr
from cuvee.predictors.fields.boosting import choose_tree_settings
from cuvee.predictors.fields.inputs import TargetScale
from cuvee.predictors.fields.target_encoding import Folds
from cuvee.predictors.fields.tree_features import TreeFeatureEncoder
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import stored
from cuvee.trees.boosting import Examples
from cuvee.trees.ensemble import TreeEnsemble
from cuvee.trees.objectives import LambdaRankLoss

_FOLD_COUNT = 6
"""Folds of whole queries. The first is for early stopping."""
_MIN_QUERIES_FOR_VALIDATION = 60


@stored("cuvee.ranking_boosting")
class RankingBoosting:
    """Boosted trees on the features, and on each item's mean relevance and row count in other queries.

    Parameters
    ----------
    is_listwise
        Whether the loss is LambdaRank. If not, it is the squared error, and the trees estimate the relevance.
    max_rows
        The approximate number of rows, in whole queries, on which the trees are trained.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = ("ratings",)

    is_listwise: bool = True
    max_rows: int = 500_000

    def fit(self, data: Dataset, seed: int) -> RankingTrees:
        """Train on a sample of the queries, with early stopping on some of them."""
        check_feedback(self, data)
        encoder = TreeFeatureEncoder.fit(data, [(ITEM,)] if data.modes[ITEM].has_ids else [], TargetScale.fit(data))
        query_codes = np.random.default_rng(seed).permutation(np.flatnonzero(data.counts[USER]))
        indptr = build_indptr(data.counts[USER][query_codes])
        indptr = indptr[: np.searchsorted(indptr, self.max_rows) + 1]
        query_positions = np.zeros(data.sizes[USER], np.int32)
        query_positions[query_codes] = np.arange(len(query_codes))
        rows = as_codes(np.argsort(query_positions[data.codes[USER]], kind="stable")[: indptr[-1]])

        query_count = len(indptr) - 1
        fold_starts = np.linspace(0, query_count, _FOLD_COUNT + 1).astype(np.int64)
        if query_count < _MIN_QUERIES_FOR_VALIDATION:
            fold_starts = np.append(0, fold_starts)
        features = encoder.encode_out_of_fold(data, Folds(rows, as_longs(indptr[fold_starts]), is_ordered=False))
        gains = as_floats(data.target - min(data.target.min(), 0))

        def select_examples(first_query: int, stop_query: int) -> Examples:
            span = slice(indptr[first_query], indptr[stop_query])
            if not self.is_listwise:
                return Examples(features[span], encoder.target_scale.create_objective(data.take(rows[span])))
            group_indptr = indptr[first_query : stop_query + 1] - span.start
            return Examples(features[span], LambdaRankLoss(gains[rows[span]], group_indptr))

        validation = select_examples(0, fold_starts[1]) if fold_starts[1] else None
        settings = choose_tree_settings(*features.shape, has_validation=validation is not None)
        if self.is_listwise:  # A query's Hessians add up to about 1, which the default penalty would swamp.
            settings = replace(settings, regularization=1)
        trees = settings.fit(select_examples(fold_starts[1], query_count), validation, seed)
        return RankingTrees(encoder=encoder, trees=trees)


@stored("cuvee.ranking_trees")
class RankingTrees:
    """A fitted `RankingBoosting`."""

    encoder: TreeFeatureEncoder
    trees: TreeEnsemble

    def estimate(self, queries: Queries) -> Estimates:
        scores = self.trees.predict(self.encoder.encode(queries))
        return Estimates({"boosted trees": self.encoder.target_scale.restore(scores)})

    def compact(self, modes: tuple[Mode, ...]) -> Self:
        return replace(self, encoder=self.encoder.compact(modes))
