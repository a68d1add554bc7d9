"""Best-first growth of one tree on binned features."""

from dataclasses import dataclass
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_codes, as_floats
from cuvee.kernels.boosting import (
    BIN_COUNT,
    Bins,
    add_binned_tree,
    build_histogram,
    find_best_split,
    pack_derivatives,
    partition_rows,
)
from cuvee.utils.parallel import parallel_map, split_range

_FIXED_POINT_TOTAL = 2.0**30
"""The sum of the absolute gradients, and of the Hessians, in fixed point. It leaves a bit for rounding."""
_ENTRIES_PER_BATCH = 1_000_000
_BLOCK_SIZE = 4096


class BinnedTree(NamedTuple):
    """One tree in the layout of `TreeEnsemble`, with bins for thresholds."""

    split_leaves: Bins
    split_columns: Codes
    split_bins: Bins
    leaf_values: Floats
    gains: Doubles

    def add_to_scores(self, column_bins: Bins, scores: Floats) -> None:
        """Add each row's leaf value to `scores`. `column_bins` is the transposed bin matrix."""
        splits = self.split_leaves, self.split_columns, self.split_bins
        add_binned_tree(column_bins, *splits, self.leaf_values, np.empty(_BLOCK_SIZE, np.uint8), scores)


class _Leaf(NamedTuple):
    """A leaf's rows and histogram, its best split, and its total derivatives in fixed point."""

    rows: Codes
    histogram: Longs
    gain: float
    column: int
    last_left_bin: int
    gradient: int
    hessian: int


@dataclass(frozen=True, kw_only=True)
class TreeGrower:
    """The binned training rows, in both memory orders, and the limits of a tree."""

    bins: Bins
    column_bins: Bins
    max_leaves: int
    min_leaf_rows: int
    regularization: float
    column_fraction: float
    max_tree_columns: int | None
    learning_rate: float

    def grow_tree(self, rows: Codes, gradients: Floats, hessians: Floats, rng: np.random.Generator) -> BinnedTree:
        """Return the tree of Newton steps on `rows`, which are reordered in place."""
        totals = np.array([np.abs(gradients).sum(), hessians.sum()], np.float64)
        scales = _FIXED_POINT_TOTAL / np.where(totals > 0, totals, 1)
        packed, buffer = np.empty(len(gradients), np.int64), np.empty_like(rows)
        pack_derivatives(gradients, hessians, scales, int(rng.integers(2**62)), packed)
        regularization = max(self.regularization * float(scales[1]), 1.0)
        columns = as_codes(np.sort(rng.permutation(len(self.column_bins))[: self.max_tree_columns]))
        column_samples = iter(self._sample_split_columns(len(columns), rng))

        def create_leaf(rows: Codes, histogram: Longs) -> _Leaf:
            min_fraction = self.min_leaf_rows / max(len(rows), 1)
            gain, index, *rest = find_best_split(histogram, next(column_samples), min_fraction, regularization)
            return _Leaf(rows, histogram, gain, int(columns[index]), *rest)

        leaves = [create_leaf(rows, self._build_histogram(packed, columns, rows))]
        leaf_gains = [leaves[0].gain]
        splits = []
        while len(leaves) < self.max_leaves and (gain := max(leaf_gains)) > 0:
            index = leaf_gains.index(gain)
            parent = leaves[index]
            splits.append((index, parent.column, parent.last_left_bin, gain))
            left_count = partition_rows(self.column_bins[parent.column], parent.last_left_bin, parent.rows, buffer)
            left_rows, right_rows = parent.rows[:left_count], parent.rows[left_count:]
            # Only the smaller child is scanned. The other's histogram is the difference from the parent's.
            is_left_smaller = len(left_rows) <= len(right_rows)
            smaller = self._build_histogram(packed, columns, left_rows if is_left_smaller else right_rows)
            larger = np.subtract(parent.histogram, smaller, out=parent.histogram)
            leaves[index] = create_leaf(left_rows, smaller if is_left_smaller else larger)
            leaves.append(create_leaf(right_rows, larger if is_left_smaller else smaller))
            leaf_gains[index] = leaves[index].gain
            leaf_gains.append(leaves[-1].gain)

        steps = np.array([-leaf.gradient / (leaf.hessian + regularization) for leaf in leaves]) * scales[1] / scales[0]
        split_leaves, split_columns, split_bins, gains = np.array(splits).reshape(-1, 4).T
        return BinnedTree(
            split_leaves=split_leaves.astype(np.uint8),
            split_columns=as_codes(split_columns),
            split_bins=split_bins.astype(np.uint8),
            leaf_values=as_floats(self.learning_rate * steps),
            gains=gains * scales[1] / scales[0] ** 2 / 2,
        )

    def _sample_split_columns(self, column_count: int, rng: np.random.Generator) -> Longs:
        """Return the candidates of each node, as indices into the tree's columns."""
        columns = np.tile(np.arange(column_count), (2 * self.max_leaves, 1))
        if self.column_fraction == 1:
            return columns
        return rng.permuted(columns, axis=1)[:, : max(1, round(self.column_fraction * column_count))].copy()

    def _build_histogram(self, packed: Longs, columns: Codes, rows: Codes) -> Longs:
        column_count = len(columns)

        def process_batch(batch: slice) -> Longs:
            histogram = np.empty((column_count, BIN_COUNT), np.int64)
            build_histogram(self.bins, packed, rows[batch], columns, histogram)
            return histogram

        batch_size = max(_ENTRIES_PER_BATCH // column_count, 32 * BIN_COUNT)
        if len(rows) <= batch_size:
            return process_batch(slice(None))
        histogram, *others = parallel_map(process_batch, split_range(len(rows), batch_size))
        for other in others:
            histogram += other
        return histogram
