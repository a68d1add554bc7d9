"""The training rows of all tasks, with each task's loss and its quadratic model."""

from dataclasses import dataclass
from functools import cached_property
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, as_floats, sigmoid
from cuvee.data.sparse import expand_indptr
from cuvee.utils.parallel import parallel_map, split_by_work, split_range

_ROWS_PER_BATCH = 20_000
_MIN_CURVATURE = 1e-4


class Moments(NamedTuple):
    """For each task, XᵀX, Xᵀy and yᵀy over its weighted rows."""

    grams: Doubles
    rhs: Doubles
    target_squares: Doubles

    def compute_squared_errors(self, weights: Doubles) -> Doubles:
        """Return |X w − y|² for each task."""
        return self.target_squares + np.vecdot(weights, np.matvec(self.grams, weights) - 2 * self.rhs)


@dataclass(frozen=True)
class TaskRows:
    """Task t has the rows `indptr[t]:indptr[t + 1]`, and at least one."""

    indptr: Longs
    features: Floats
    target: Floats
    row_weights: Floats
    is_binary: bool

    def compute_moments(self, weights: Doubles) -> Moments:
        """Return the moments. For a binary target they define the Newton step on the log loss from `weights`."""
        task_count, dim = weights.shape
        sums = np.zeros((task_count, dim + 1, dim + 1))

        def accumulate_moments(tasks: slice) -> None:
            for task in range(tasks.start, tasks.stop):
                rows = slice(self.indptr[task], self.indptr[task + 1])
                features, target, row_weights = self.features[rows], self.target[rows], self.row_weights[rows]
                if self.is_binary:
                    log_odds = features @ as_floats(weights[task])
                    probabilities = sigmoid(log_odds)
                    curvatures = np.maximum(probabilities * (1 - probabilities), _MIN_CURVATURE)
                    target, row_weights = log_odds + (target - probabilities) / curvatures, row_weights * curvatures
                for batch in split_range(len(target), _ROWS_PER_BATCH):
                    augmented = np.column_stack([features[batch], target[batch]]).astype(np.float64)
                    augmented *= np.sqrt(row_weights[batch])[:, None]
                    sums[task] += augmented.T @ augmented

        parallel_map(accumulate_moments, split_by_work(self.indptr, _ROWS_PER_BATCH, 50))
        return Moments(sums[:, :dim, :dim], sums[:, :dim, dim], sums[:, dim, dim])

    def compute_scores(self, weights: Doubles) -> Doubles:
        """Return the inner product of each row with the weights of its task."""
        single_precision = as_floats(weights)

        def score_batch(rows: slice) -> Floats:
            return np.vecdot(self.features[rows], single_precision[self.task_indices[rows]])

        batches = split_range(len(self.target), _ROWS_PER_BATCH)
        return np.concatenate(parallel_map(score_batch, batches), dtype=np.float64)

    def compute_log_losses(self, log_odds: Doubles) -> Doubles:
        """Return the total weighted log loss of each task."""
        losses = self.row_weights * (np.logaddexp(0, log_odds) - self.target * log_odds)
        return np.add.reduceat(losses, self.indptr[:-1])

    @cached_property
    def task_indices(self) -> Codes:
        """The task of each row."""
        return expand_indptr(self.indptr)
