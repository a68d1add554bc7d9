"""Folds for tasks, labels and series, whose examples have features and no IDs."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Codes, Mask, as_codes
from cuvee.blending.segments import COLD_USER, WARM
from cuvee.data.dataset import UNKNOWN, Dataset, Queries, QueryFeatures
from cuvee.predictors.multitask.features import EXAMPLE, TASK
from cuvee.protocols import FittedPredictor
from cuvee.training.folds.base import FoldStrategy, ValidationRows

_MAX_VALIDATION_ROWS = 300_000
_COLD_START_STRIDE = 4


def build_feature_queries(data: Dataset, rows: Codes | slice = slice(None)) -> Queries:
    """Return `rows` as queries in which each entity without an ID is given by its features, as it is in use."""
    queries = data.queries.take(rows)
    features = {index: mode.features for index, mode in enumerate(data.modes) if mode.features and not mode.has_ids}
    return Queries(
        codes=tuple(np.zeros_like(codes) if mode in features else codes for mode, codes in enumerate(queries.codes)),
        query_features={mode: QueryFeatures(matrix, queries.codes[mode]) for mode, matrix in features.items()},
    )


def assign_task_segments(has_rows: Mask, queries: Queries) -> Codes:
    """Return the segment of each query: cold if its task has no training rows."""
    return as_codes(np.where(has_rows[queries.codes[TASK]], WARM, COLD_USER))


@dataclass(frozen=True)
class ExampleFold:
    is_held_out: Mask
    max_row_count: int
    simulates_cold_start: bool
    seed: int

    def select_training_rows(self, data: Dataset) -> Dataset:
        return data.select_training_rows(~self.is_held_out)

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> list[ValidationRows]:
        held_out = as_codes(np.flatnonzero(self.is_held_out))
        if len(held_out) > self.max_row_count:
            held_out = np.sort(np.random.default_rng(self.seed).choice(held_out, self.max_row_count, replace=False))
        rows = np.concatenate([held_out, held_out[::_COLD_START_STRIDE]]) if self.simulates_cold_start else held_out
        queries, tasks = build_feature_queries(data, rows), data.codes[TASK][rows]
        is_cold = np.arange(len(rows)) >= len(held_out)
        queries.codes[TASK][is_cold] = UNKNOWN
        if features := data.modes[TASK].features:
            queries.query_features[TASK] = QueryFeatures(features, as_codes(tasks * is_cold))
        segments = assign_task_segments(train.counts[TASK] > 0, queries)
        groups = as_codes(np.where(is_cold, tasks, data.codes[EXAMPLE][rows]))
        return [ValidationRows(queries, data.target[rows], segments, rows, groups)]


@dataclass(frozen=True)
class ExampleFolds(FoldStrategy):
    """Each of `masks` is held out in turn. Some of its rows may be asked again as those of a cold-start task."""

    masks: Sequence[Mask]
    simulates_cold_start: bool = True

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[ExampleFold]:
        masks = [mask for mask in self.masks[:fold_count] if mask.any() and not mask.all()]
        return [
            ExampleFold(mask, _MAX_VALIDATION_ROWS // len(masks), self.simulates_cold_start, seed) for mask in masks
        ]


def draw_random_masks(example_count: int, fold_count: int, fraction: float, seed: int) -> list[Mask]:
    """Return `fold_count` disjoint random subsets, each with `fraction` of the examples."""
    folds = np.random.default_rng(seed).permutation(example_count) // max(1, round(fraction * example_count))
    return [folds == fold for fold in range(fold_count)]
