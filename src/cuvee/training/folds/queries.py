"""Folds for learning to rank, in which each query's held-out rows form one list."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Mask, as_codes, as_floats
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.target_transform import TargetTransform
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, QueryFeatures
from cuvee.protocols import FittedPredictor
from cuvee.training.folds.base import FoldStrategy, ValidationRows, assign_to_folds
from cuvee.training.folds.examples import assign_task_segments, build_feature_queries

_QUERY_FRACTION = 0.3
"""The queries that a fold validates on. Half of them are held out whole, and the others in part."""
_PARTIAL_ROW_FRACTION = 0.4
_COLD_ITEM_FRACTION = 1 / 3
_MAX_VALIDATION_ROWS = 300_000


@dataclass(frozen=True)
class QueryFold:
    is_held_out: Mask
    hides_item_ids: Mask
    """For each query, whether its items are given by their features alone, as cold-start items are."""
    is_listwise: bool

    def select_training_rows(self, data: Dataset) -> Dataset:
        return data.select_training_rows(~self.is_held_out)

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> list[ValidationRows]:
        rows = data.group_by(USER).rows
        rows = rows[self.is_held_out[rows]]
        queries, query_codes = build_feature_queries(data, rows), data.codes[USER][rows]
        if data.modes[ITEM].has_ids and (features := data.modes[ITEM].features):
            is_hidden = self.hides_item_ids[query_codes]
            queries.query_features[ITEM] = QueryFeatures(features, as_codes(queries.codes[ITEM] * is_hidden))
            queries.codes[ITEM][is_hidden] = UNKNOWN
        # A listwise loss needs gains of at least 0.
        target = as_floats(data.target[rows] - (min(data.target.min(), 0) if self.is_listwise else 0))
        segments = assign_task_segments(train.counts[USER] > 0, queries)
        return [ValidationRows(queries, target, segments, rows, query_codes)]


@dataclass(frozen=True)
class QueryFolds(FoldStrategy):
    """Validation on unseen queries, and on further items of known queries."""

    is_listwise: bool
    """Whether the blend is fitted to the order within each query. If not, it estimates the relevance."""

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[QueryFold]:
        rng, query_count = np.random.default_rng(seed), data.sizes[USER]
        fraction = min(_QUERY_FRACTION, _MAX_VALIDATION_ROWS / (fold_count * len(data)))
        row_folds = assign_to_folds(query_count, fraction, fold_count, rng)[data.codes[USER]]
        is_whole, hides_item_ids = rng.random(query_count) < 0.5, rng.random(query_count) < _COLD_ITEM_FRACTION
        is_eligible = is_whole[data.codes[USER]] | (rng.random(len(data)) < _PARTIAL_ROW_FRACTION)
        masks = [is_eligible & (row_folds == fold) for fold in range(fold_count)]
        return [QueryFold(mask, hides_item_ids, self.is_listwise) for mask in masks if mask.any() and not mask.all()]

    def fit_transform(self, data: Dataset, table: HeldOut | None) -> TargetTransform:
        if self.is_listwise and table is not None:
            return TargetTransform.from_scores(table.values)
        return TargetTransform.from_targets(data)
