"""Ridge regression of every label on the documents in which it is known, by conjugate gradients."""

from dataclasses import dataclass
from typing import Self

import numpy as np

from cuvee.arrays import Floats, Longs, as_floats, pad_columns
from cuvee.data.encoding.kernel_approximation import compute_inverse_root
from cuvee.data.sparse import Sparse
from cuvee.kernels.label_blocks import BLOCK_SIZE, add_masked_normal_product
from cuvee.predictors.multilabel.label_matrix import LabelMatrix
from cuvee.utils.conjugate_gradient import solve_conjugate_gradient
from cuvee.utils.parallel import parallel_map, split_range

_MAX_STEPS, _TOLERANCE = 40, 0.02


@dataclass(frozen=True)
class RidgeTargets:
    """The labels as regression targets: 1 or 0, minus the label's frequency."""

    labels: LabelMatrix
    frequencies: Floats
    known_counts: Longs

    @classmethod
    def from_matrix(cls, labels: LabelMatrix) -> Self:
        known_counts, present_counts = labels.count_documents()
        return cls(labels, as_floats(present_counts / np.maximum(known_counts, 1)), known_counts)

    def get_block(self, columns: slice) -> tuple[Floats, Floats]:
        """Return the mask of the known entries in `columns`, and their targets."""
        is_known, is_present = self.labels.get_dense_block(columns)
        return as_floats(is_known), as_floats((is_present - self.frequencies[columns]) * is_known)


def solve_sparse_ridge(rows: Sparse, targets: RidgeTargets, penalties: Floats) -> Floats:
    """Return features by labels: the weights, and then the intercepts. `penalties` broadcasts to that shape."""
    squared_norms = np.append(np.bincount(rows.indices, np.square(rows.values), rows.column_count), len(rows))
    penalties = np.broadcast_to(penalties, (len(squared_norms), len(targets.frequencies)))

    def solve_block(columns: slice) -> Floats:
        label_count = columns.stop - columns.start
        padding = (0, 0), (0, BLOCK_SIZE - label_count)
        mask, block_targets = (np.pad(matrix, padding) for matrix in targets.get_block(columns))
        block_penalties = np.pad(penalties[:, columns], padding, constant_values=1)

        def multiply_hessian(weights: Floats) -> Floats:
            product = pad_columns(block_penalties * weights)
            add_masked_normal_product(rows.arrays, mask, pad_columns(weights), product)
            return product

        rhs = np.vstack([rows.scipy.T @ block_targets, block_targets.sum(axis=0)])
        diagonal = as_floats(np.outer(squared_norms, mask.mean(axis=0)) + block_penalties)
        weights = solve_conjugate_gradient(
            multiply_hessian, rhs, lambda residual: residual / diagonal, _MAX_STEPS, _TOLERANCE
        )
        return weights[:, :label_count]

    return np.hstack(parallel_map(solve_block, split_range(len(targets.frequencies), BLOCK_SIZE)))


def solve_dense_ridge(rows: Floats, targets: RidgeTargets, penalty: float) -> Floats:
    """Return features by labels: the weights. If every entry is known, the preconditioner is exact."""
    halves = split_range(len(rows), -(-len(rows) // 2))
    gram = np.zeros((rows.shape[1],) * 2, np.float32)
    for partial_gram in parallel_map(lambda half: rows[half].T @ rows[half], halves):
        gram += partial_gram
    gram *= targets.known_counts.sum() / max(np.count_nonzero(targets.known_counts), 1) / len(rows)
    root = compute_inverse_root(gram, penalty + 1e-6 * float(np.trace(gram)))

    def solve_block(columns: slice) -> Floats:
        mask, block_targets = targets.get_block(columns)
        return solve_conjugate_gradient(
            lambda weights: rows.T @ (mask * (rows @ weights)) + penalty * weights,
            rows.T @ block_targets,
            lambda residual: root @ (root.T @ residual),
            _MAX_STEPS,
            _TOLERANCE / 10,
        )

    return np.hstack(parallel_map(solve_block, split_range(len(targets.frequencies), 3 * BLOCK_SIZE)))
