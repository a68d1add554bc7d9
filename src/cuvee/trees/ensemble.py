"""A fitted sum of trees."""

from collections.abc import Sequence
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Floats, Longs, as_floats, as_longs
from cuvee.kernels.boosting import add_trees
from cuvee.storage.invariants import are_indices_in_range, are_parallel_vectors, is_valid_indptr
from cuvee.stored import require, stored
from cuvee.utils.parallel import map_batches

_BLOCK_SIZE = 256
"""Rows that pass through all trees together. Their features stay in the first-level cache."""
_BATCH_SIZE = 16_384


@stored("cuvee.tree_ensemble")
class TreeEnsemble:
    """Trees as sequences of splits.

    Every row starts in leaf 0. Split `s` of a tree moves the rows of leaf `split_leaves[s]` whose feature
    `split_columns[s]` exceeds `thresholds[s]` to the new leaf `s + 1`. NaN exceeds no threshold.
    """

    base_score: float
    indptr: Longs
    """Tree `t` has the splits from `indptr[t]` to `indptr[t + 1]`, and its leaves start at `indptr[t] + t`."""
    split_leaves: Codes
    split_columns: Codes
    thresholds: Floats
    leaf_values: Floats
    column_gains: Floats
    """For each feature column, the reduction of the training loss by the splits on it."""

    @classmethod
    def merge(cls, members: Sequence[Self], factors: Sequence[float]) -> Self:
        """Return the linear combination of `members`, which have the same columns."""
        terms = list(zip(members, factors, strict=True))
        return cls(
            base_score=sum(factor * member.base_score for member, factor in terms),
            indptr=as_longs(np.cumsum(np.concatenate([[0], *(np.diff(member.indptr) for member in members)]))),
            split_leaves=np.concatenate([member.split_leaves for member in members]),
            split_columns=np.concatenate([member.split_columns for member in members]),
            thresholds=np.concatenate([member.thresholds for member in members]),
            leaf_values=as_floats(np.concatenate([factor * member.leaf_values for member, factor in terms])),
            column_gains=np.sum([member.column_gains for member in members], axis=0),
        )

    @property
    def tree_count(self) -> int:
        return len(self.indptr) - 1

    @property
    def column_count(self) -> int:
        return len(self.column_gains)

    def predict(self, features: Floats) -> Floats:
        """Return the score of each row of `features`. The caller adds any initial scores that training started from."""
        features = as_floats(features)
        require(features.ndim == 2 and features.shape[1] >= self.column_count, "features must have the trees' columns")
        scores = np.full(len(features), self.base_score, np.float32)

        def score_batch(rows: slice) -> None:
            # The padding keeps the columns from mapping to the same cache sets.
            columns = np.empty((self.column_count, _BLOCK_SIZE + 16), np.float32)
            splits = self.indptr, self.split_leaves, self.split_columns, self.thresholds
            add_trees(features[rows], *splits, self.leaf_values, columns, np.empty(_BLOCK_SIZE, np.int32), scores[rows])

        map_batches(score_batch, len(features), _BATCH_SIZE)
        return scores

    def check(self) -> None:
        split_count = self.thresholds.size
        require(
            are_parallel_vectors(self.split_leaves, self.split_columns, self.thresholds),
            "TreeEnsemble must have a leaf and a column for each threshold",
        )
        require(is_valid_indptr(self.indptr, split_count), "TreeEnsemble.indptr must delimit the splits")
        require(
            self.leaf_values.shape == (split_count + self.tree_count,), "TreeEnsemble must have a value for each leaf"
        )
        require(
            self.column_gains.ndim == 1 and are_indices_in_range(self.split_columns, self.column_count),
            "TreeEnsemble.split_columns must index the columns",
        )
