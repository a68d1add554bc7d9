"""Folds for time series: later forecast origins for forecasts, and simulated gaps for imputation."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Doubles, Mask, as_codes, as_floats
from cuvee.blending.out_of_fold import HeldOut
from cuvee.blending.segments import WARM
from cuvee.blending.target_transform import TargetTransform
from cuvee.data.dataset import Dataset
from cuvee.predictors.time_series.imputation import ImputedPanel, get_entries
from cuvee.protocols import FittedPredictor
from cuvee.training.folds.base import FoldStrategy, ValidationRows
from cuvee.training.folds.examples import ExampleFold

_MAX_FORECAST_ROWS = 60_000
_GAP_ROWS_PER_FOLD = 30_000
_MAX_GAP_FOLDS = 8
_MAX_GAP_FRACTION = 0.03
_RUN_RATE = 20
"""The probability that a series gets a run of missing values, relative to that of a single missing entry."""
_TRAILING_RUN_FRACTION = 0.3
_BLOCKS_PER_SERIES = 8
_MAX_TARGET, _MAX_PREDICTION = 8, 1e6


@dataclass(frozen=True)
class _CutoffFold(ExampleFold):
    is_training: Mask

    def select_training_rows(self, data: Dataset) -> Dataset:
        return data.select_training_rows(self.is_training)


@dataclass(frozen=True)
class CutoffFolds(FoldStrategy):
    """One fold that trains on the targets up to a cutoff, and validates the forecasts from origins at or after it."""

    is_training: Mask
    is_held_out: Mask

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[ExampleFold]:
        if not (self.is_training.any() and self.is_held_out.any()):
            return []
        return [_CutoffFold(self.is_held_out, _MAX_FORECAST_ROWS, True, seed, self.is_training)]


@dataclass(frozen=True)
class _GapFold:
    values: Doubles
    is_held_out: Mask

    def select_training_rows(self, data: Dataset) -> Dataset:
        return data.select_training_rows(~self.is_held_out)

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> list[ValidationRows]:
        (imputed,) = predictors
        assert isinstance(imputed, ImputedPanel)
        rows = as_codes(np.flatnonzero(self.is_held_out))
        queries = data.queries.take(rows)
        steps, series = get_entries(queries)
        level, scale = imputed.get_level_and_scale(queries)
        target = as_floats(np.clip((self.values[steps, series] - level) / scale, -_MAX_TARGET, _MAX_TARGET))
        groups = as_codes(series * _BLOCKS_PER_SERIES + steps * _BLOCKS_PER_SERIES // len(self.values))
        return [ValidationRows(queries, target, np.full_like(rows, WARM), rows, groups)]


@dataclass(frozen=True)
class GapFolds(FoldStrategy):
    """Each fold hides single entries of `values`, runs of any length, and the ends of some series."""

    values: Doubles

    @property
    def fold_count(self) -> int:
        """The number of folds that gives enough validation rows."""
        return int(np.clip(10 * _GAP_ROWS_PER_FOLD / self.values.size, 1, _MAX_GAP_FOLDS))

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[_GapFold]:
        random, entries = np.random.default_rng(seed), get_entries(data.queries)
        masks = [self._draw_gaps(random)[entries] for _ in range(fold_count)]
        return [_GapFold(self.values, mask) for mask in masks if mask.any() and not mask.all()]

    def fit_transform(self, data: Dataset, table: HeldOut | None) -> TargetTransform:
        """Return the identity, since the estimates are standardized for each series."""
        levels = as_floats([-_MAX_PREDICTION, _MAX_PREDICTION])
        return TargetTransform(
            feedback=data.feedback, levels=levels, is_discrete=False, mean=as_floats([0]), scale=as_floats([1])
        )

    def _draw_gaps(self, random: np.random.Generator) -> Mask:
        step_count, series_count = self.values.shape
        fraction = min(_MAX_GAP_FRACTION, _GAP_ROWS_PER_FOLD / self.values.size)
        is_hidden = random.random(self.values.shape) < fraction
        for column in np.flatnonzero(random.random(series_count) < _RUN_RATE * fraction):
            length = int(np.ceil((step_count / 6) ** random.random() ** 0.5))
            is_trailing = random.random() < _TRAILING_RUN_FRACTION
            start = step_count - length if is_trailing else random.integers(step_count - length + 1)
            is_hidden[start : start + length, column] = True
        return is_hidden
