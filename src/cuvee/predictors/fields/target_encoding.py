"""Target and count encodings of fields and of crosses of fields."""

from collections.abc import Sequence
from itertools import combinations
from typing import NamedTuple, Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_floats
from cuvee.data.dataset import Dataset, Selection
from cuvee.kernels.cross_statistics import (
    Keys,
    accumulate_statistics,
    compute_out_of_fold_statistics,
    find_entries,
    hash_codes,
)
from cuvee.predictors.fields.inputs import TargetScale, has_codes
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map

type Cross = tuple[int, ...]
"""The indices of one or more modes."""

_ENTRIES_PER_KEY = 1.5
_FIXED_POINT_SCALE = 1024
_PRIOR_COUNT = 2
_SELECTION_PRIOR_COUNT = 10
_BACKFITTING_SWEEPS = 2


class Folds(NamedTuple):
    """Consecutive groups of `rows`. The first is for validation, and so counts toward no other fold's encodings."""

    rows: Codes
    indptr: Longs
    is_ordered: bool
    """Whether each fold is later than the next, so that only the folds after it count toward its encodings."""


def compute_row_statistics(data: Dataset, target_scale: TargetScale, rows: Selection = slice(None)) -> Floats:
    """Return each row's weighted standardized target, and its weight.

    Both are rounded so that their sums are exact. A rounding error that is left after subtracting a row would reveal
    that row's target.
    """
    standardized = (data.target[rows] - target_scale.mean) / target_scale.scale
    weights = np.ones_like(standardized) if data.relative_weight is None else data.relative_weight[rows]
    statistics = np.column_stack([weights * standardized, weights])
    return as_floats(np.rint(statistics * _FIXED_POINT_SCALE) / _FIXED_POINT_SCALE)


def _compute_keys(codes: Sequence[Codes], cross: Cross) -> Keys:
    keys = np.zeros(len(codes[0]), np.uint32)
    for mode in cross:
        hash_codes(np.ascontiguousarray(codes[mode]), keys)
    return keys


def _build_table(keys: Keys, values: Floats, max_key_count: int) -> tuple[Keys, Doubles]:
    size = int(_ENTRIES_PER_KEY * max_key_count) + 2
    table, statistics = np.zeros(size, np.uint32), np.zeros((size, 2))
    accumulate_statistics(keys, values, max_key_count, table, statistics)
    return table, statistics


def _write_encodings(statistics: Floats, encodings: Floats) -> None:
    encodings[0] = statistics[:, 0] / (statistics[:, 1] + _PRIOR_COUNT)
    encodings[1] = statistics[:, 1]


@stored("cuvee.cross_table")
class CrossTable:
    """The centered target sum and the count of each combination of the codes of `modes`."""

    modes: Cross
    keys: Keys
    statistics: Floats

    @classmethod
    def fit(cls, codes: Sequence[Codes], modes: Cross, row_statistics: Floats, max_key_count: int) -> Self:
        """Tabulate the first `max_key_count` combinations, among which are the frequent ones. The rest are unknown."""
        keys = _compute_keys(codes, modes)
        table, statistics = _build_table(keys, row_statistics, min(max_key_count, len(keys)))
        if 2 * len(entries := np.flatnonzero(table)) < len(table):
            table, statistics = _build_table(table[entries], as_floats(statistics[entries]), len(entries))
        return cls(modes=modes, keys=table, statistics=as_floats(statistics))

    def encode(self, codes: Sequence[Codes], encodings: Floats) -> None:
        """Write the shrunken mean and the count of each query's combination to the first two rows of `encodings`."""
        _write_encodings(self.statistics.take(self._find_entries(codes), axis=0), encodings)

    def encode_out_of_fold(self, codes: Sequence[Codes], values: Floats, folds: Folds, encodings: Floats) -> None:
        """Encode `folds.rows`, whose `codes` and row statistics (`values`) are given, without their own targets."""
        result = np.empty_like(values)
        entries, statistics = self._find_entries(codes), self.statistics.astype(np.float64)
        compute_out_of_fold_statistics(entries, values, folds.indptr, folds.is_ordered, statistics, result)
        _write_encodings(result, encodings)

    def _find_entries(self, codes: Sequence[Codes]) -> Codes:
        entries = np.empty(len(codes[0]), np.int32)
        find_entries(self.keys, _compute_keys(codes, self.modes), entries)
        return entries

    def check(self) -> None:
        is_valid = self.keys.ndim == 1 and len(self.keys) > 0 and self.statistics.shape == (len(self.keys), 2)
        require(is_valid, "CrossTable.statistics must have a row for each key")


def select_crosses(sample: Dataset, max_count: int) -> list[Cross]:
    """Return every field with codes, and the `max_count` pairs and triples that best explain the additive residuals."""
    fields = [index for index, mode in enumerate(sample.modes) if has_codes(mode)]
    crosses: list[Cross] = list(combinations(fields, 2))
    if len(crosses) + len(fields) * len(crosses) // 3 <= max_count:
        crosses += combinations(fields, 3)
    if len(crosses) > max_count:
        residuals = _compute_additive_residuals(sample, fields)
        squares = np.column_stack([residuals, residuals**2])
        scores = parallel_map(lambda cross: _score_cross(_compute_keys(sample.codes, cross), squares), crosses)
        crosses = [crosses[index] for index in np.argsort(-np.array(scores), kind="stable")[:max_count]]
    return [(field,) for field in fields] + crosses


def _compute_additive_residuals(sample: Dataset, fields: Sequence[int]) -> Floats:
    residuals = sample.target - sample.target.mean(dtype=np.float64)
    for field in [*fields] * _BACKFITTING_SWEEPS:
        codes = sample.codes[field]
        residuals -= (np.bincount(codes, residuals) / (np.bincount(codes) + _SELECTION_PRIOR_COUNT))[codes]
    return as_floats(residuals)


def _score_cross(keys: Keys, residuals_and_squares: Floats) -> float:
    """Return the z-score of the sum of products of residuals over the pairs of rows that have the same key."""
    sums, squares = _build_table(keys, residuals_and_squares, len(keys))[1].T
    products = sums**2 - squares
    return float(products.sum() / (np.linalg.norm(products) + 1e-12))
