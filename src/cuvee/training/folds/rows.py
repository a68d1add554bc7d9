"""Folds for ratings and clicks: random rows, the latest rows, and whole users and items."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from cuvee.arrays import Codes, Mask, as_codes
from cuvee.blending.segments import COLD_BOTH, COLD_ITEM, COLD_USER, assign_segments
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset
from cuvee.protocols import FittedPredictor
from cuvee.training.folds.base import FoldStrategy, ValidationRows, assign_to_folds, simulate_cold_start

_MIN_ROW_COUNT = 100
_ROW_FRACTION, _USER_FRACTION, _ITEM_FRACTION = 0.08, 0.01, 0.02
_LATEST_FRACTION, _MAX_LATEST_FRACTION = 0.02, 0.1
_ROWS_PER_COLD_USER = 30
_ANONYMOUS_STRIDE = 16
_FULL_FRACTION_ROW_COUNT = 2_500_000
"""Above this row count the fractions shrink, since the combiner has enough rows."""


@dataclass(frozen=True)
class RowFold:
    is_held_out: Mask
    is_random: Mask
    """The held-out rows that were not selected only for being late."""
    seed: int

    def select_training_rows(self, data: Dataset) -> Dataset:
        return data.select_training_rows(~self.is_held_out)

    def build_validation_rows(
        self, data: Dataset, train: Dataset, predictors: Sequence[FittedPredictor]
    ) -> list[ValidationRows]:
        """Estimating is cheap beside fitting, so rows are also asked without their time, and without their IDs."""
        held_out = self._subsample_cold_users(data, train, as_codes(np.flatnonzero(self.is_held_out)))
        untimed = held_out[self.is_random[held_out]] if data.time is not None else held_out[:0]
        # After resampling, combiners need no row weights.
        held_out, untimed = data.resample_by_weight(held_out), data.resample_by_weight(untimed)
        rows = np.concatenate([held_out, untimed, held_out[::_ANONYMOUS_STRIDE]])
        anonymous_start = len(held_out) + len(untimed)

        queries = data.queries.take(rows)
        for mode in (USER, ITEM):
            if data.modes[mode].has_ids:
                queries.codes[mode][anonymous_start:] = UNKNOWN
        if queries.time is not None:
            queries.time[len(held_out) : anonymous_start] = np.nan
        segments = assign_segments(train, queries)
        is_cold = [np.isin(segments, (COLD_USER, COLD_BOTH)), segments == COLD_ITEM]
        groups = np.select(is_cold, [data.codes[USER][rows], data.codes[ITEM][rows]], rows)
        return [ValidationRows(queries, data.target[rows], segments, rows, groups)]

    def _subsample_cold_users(self, data: Dataset, train: Dataset, rows: Codes) -> Codes:
        """A real user is new for only a few rows, so one active held-out user must not dominate the segment."""
        if not data.modes[USER].has_ids:
            return rows
        users = data.codes[USER][rows]
        probabilities = np.where(train.counts[USER][users] > 0, 1, _ROWS_PER_COLD_USER / data.counts[USER][users])
        return rows[np.random.default_rng(self.seed).random(len(rows)) < probabilities]


class RowFolds(FoldStrategy):
    """Every query segment is represented, and no target influences which rows are held out."""

    def split(self, data: Dataset, fold_count: int, seed: int) -> list[RowFold]:
        if data.total_row_count < _MIN_ROW_COUNT:
            return []
        random = np.random.default_rng(seed)
        scale = min(1.0, _FULL_FRACTION_ROW_COUNT / data.total_row_count)
        row_folds = assign_to_folds(len(data), scale * _ROW_FRACTION, fold_count, random)
        cold_rows = simulate_cold_start(data, scale * _USER_FRACTION, scale * _ITEM_FRACTION, fold_count, random)
        # The first fold takes the latest rows for all folds, so that its predictors see nothing of that period.
        is_late = np.zeros(len(data), np.bool_)
        if data.time is not None and not np.isnan(data.time).all():
            late_fraction = scale * min(fold_count * _LATEST_FRACTION, _MAX_LATEST_FRACTION)
            is_late = data.time > np.nanquantile(data.time, 1 - late_fraction)

        folds = []
        for index, is_cold in enumerate(cold_rows):
            is_random = (row_folds == index) | is_cold
            is_held_out = is_random | is_late if index == 0 else is_random
            held_out_count = data.communicator.all_reduce_sum("held-out row count", np.count_nonzero(is_held_out))
            if 0 < held_out_count < data.total_row_count:
                folds.append(RowFold(is_held_out, is_random, seed + index))
        return folds
