"""Histogram gradient boosting: binning, histograms, split search and tree evaluation.

A row's gradient and Hessian are fixed-point numbers in the high and low 32 bits of one integer. One addition then
updates both, and sums and differences of histograms are exact in any order.
"""

from typing import Any

import numpy as np
from numpy.typing import NDArray

from cuvee.arrays import Codes, Doubles, Floats, Longs
from cuvee.kernels.jit import inline, kernel
from cuvee.kernels.random import uniform

type Bins = NDArray[np.uint8]

BIN_COUNT = 256
_HESSIAN_MASK = 2**32 - 1


@kernel
def assign_bins(features: Floats, thresholds: Floats, bins: Bins) -> None:
    """Count the thresholds below each feature. A row of `thresholds` is sorted and padded with infinity."""
    for row in range(len(features)):
        for column in range(features.shape[1]):
            index = np.uint64(0)
            for level in range(8):
                step = np.uint64(128 >> level)
                index += step * np.uint64(features[row, column] > thresholds[column, index + step - np.uint64(1)])
            bins[row, column] = index


@kernel
def pack_derivatives(gradients: Floats, hessians: Floats, scales: Doubles, seed: int, packed: Longs) -> None:
    """Scale the gradients and Hessians, round them stochastically so that sums are unbiased, and pack them."""
    for row in range(len(packed)):
        dither = uniform(seed, row)
        gradient = np.int64(np.floor(gradients[row] * scales[0] + dither))
        packed[row] = (gradient << 32) + np.int64(hessians[row] * scales[1] + dither)


@kernel
def build_histogram(bins: Bins, packed: Longs, rows: Codes, columns: Codes, histogram: Longs) -> None:
    """Set `histogram[index, bin]` to the sum of `packed` over the `rows` that are in that bin of `columns[index]`."""
    for index in range(len(columns)):
        for bin_index in range(BIN_COUNT):
            histogram[index, bin_index] = 0
    # Four rows at a time, so that their cache misses overlap.
    unrolled_count = len(rows) // 4 * 4
    for position in range(0, unrolled_count, 4):
        row_0, row_1 = np.uint32(rows[position]), np.uint32(rows[position + 1])
        row_2, row_3 = np.uint32(rows[position + 2]), np.uint32(rows[position + 3])
        value_0, value_1, value_2, value_3 = packed[row_0], packed[row_1], packed[row_2], packed[row_3]
        for index in range(len(columns)):
            column = np.uint32(columns[index])
            histogram[index, bins[row_0, column]] += value_0
            histogram[index, bins[row_1, column]] += value_1
            histogram[index, bins[row_2, column]] += value_2
            histogram[index, bins[row_3, column]] += value_3
    for position in range(unrolled_count, len(rows)):
        for index in range(len(columns)):
            histogram[index, bins[rows[position], columns[index]]] += packed[rows[position]]


@inline
def _score_leaf(packed_sum: int, regularization: float) -> float:
    gradient = float(packed_sum >> 32)
    return gradient * gradient / ((packed_sum & _HESSIAN_MASK) + regularization)


@kernel
def find_best_split(
    histogram: Longs, columns: Longs, min_fraction: float, regularization: float
) -> tuple[float, int, int, int, int]:
    """Return the best split's gain, column and last left bin, and the leaf's total gradient and Hessian.

    Each side holds at least `min_fraction` of the Hessian. The gain is 0 if no split reduces the loss.
    """
    total = 0
    for index in range(BIN_COUNT):
        total += histogram[0, index]
    hessian = total & _HESSIAN_MASK
    min_hessian = max(1, int(min_fraction * hessian))
    parent_score = _score_leaf(total, regularization)
    best_score, best_column, best_bin = parent_score, 0, 0
    for column in columns:
        left = 0
        for index in range(BIN_COUNT - 1):
            left += histogram[column, index]
            if hessian - (left & _HESSIAN_MASK) < min_hessian:
                break
            if left & _HESSIAN_MASK >= min_hessian:
                score = _score_leaf(left, regularization) + _score_leaf(total - left, regularization)
                if score > best_score:
                    best_score, best_column, best_bin = score, column, index
    return best_score - parent_score, best_column, best_bin, total >> 32, hessian


@kernel
def partition_rows(column_bins: Bins, last_left_bin: int, rows: Codes, buffer: Codes) -> int:
    """Move the rows with a bin up to `last_left_bin` to the front of `rows`, stably, and return their count."""
    left_count = right_count = np.uint64(0)
    for position in range(len(rows)):
        row = rows[position]
        is_right = np.uint64(column_bins[np.uint32(row)] > last_left_bin)
        rows[left_count] = buffer[right_count] = row
        left_count += np.uint64(1) - is_right
        right_count += is_right
    for position in range(np.int64(right_count)):
        rows[np.int64(left_count) + position] = buffer[position]
    return int(np.int64(left_count))


@inline
def _add_tree(
    columns: NDArray[Any],
    first_row: int,
    split_leaves: NDArray[Any],
    split_columns: Codes,
    thresholds: NDArray[Any],
    leaf_values: Floats,
    leaves: NDArray[Any],
    scores: Floats,
) -> None:
    """Apply every split to every row. That has no branch and vectorizes, which is faster than following pointers."""
    row_count = len(scores)
    for row in range(row_count):
        leaves[row] = 0
    for split in range(len(split_leaves)):
        values = columns[split_columns[split], first_row:]
        leaf, threshold, new_leaf = split_leaves[split], thresholds[split], leaves.dtype.type(split + 1)
        for row in range(row_count):
            leaves[row] = new_leaf if (leaves[row] == leaf) & (values[row] > threshold) else leaves[row]
    for row in range(row_count):
        scores[row] += leaf_values[np.uint32(leaves[row])]


@kernel
def add_binned_tree(
    columns: Bins, split_leaves: Bins, split_columns: Codes, bins: Bins, values: Floats, leaves: Bins, scores: Floats
) -> None:
    """Add one tree's leaf `values` to `scores`. `columns` is the transposed bin matrix, and `leaves` a buffer."""
    for start in range(0, len(scores), len(leaves)):
        _add_tree(columns, start, split_leaves, split_columns, bins, values, leaves, scores[start:][: len(leaves)])


@kernel
def add_trees(
    features: Floats,
    indptr: Longs,
    split_leaves: Codes,
    split_columns: Codes,
    thresholds: Floats,
    leaf_values: Floats,
    columns: Floats,
    leaves: Codes,
    scores: Floats,
) -> None:
    """Add the values of all trees to `scores`. `columns` and `leaves` are buffers for one transposed block of rows."""
    for start in range(0, len(scores), len(leaves)):
        block_scores = scores[start : start + len(leaves)]
        for row in range(len(block_scores)):
            for column in range(len(columns)):
                columns[column, row] = features[start + row, column]
        for tree in range(len(indptr) - 1):
            first, stop = indptr[tree], indptr[tree + 1]
            _add_tree(
                columns,
                0,
                split_leaves[first:stop],
                split_columns[first:stop],
                thresholds[first:stop],
                leaf_values[first + tree :],
                leaves,
                block_scores,
            )
