"""Feature-weighted linear stacking (Sill, Takács, Mackey and Lin 2009)."""

import numpy as np

from cuvee.arrays import Doubles, Floats, Longs, as_floats
from cuvee.blending.combiners.base import register_combiner
from cuvee.blending.least_squares import BlendProblem, compute_squared_errors
from cuvee.stored import stored
from cuvee.utils.coordinate_search import run_coordinate_search
from cuvee.utils.parallel import parallel_map, split_range

_FOLD_COUNT = 3
_REGULARIZATION_GRID = tuple(100.0 * 3**power for power in range(9))
_BATCH_SIZE = 2048


@stored("cuvee.linear_weights")
class LinearWeights:
    coefficients: Floats
    slopes: Floats

    def weights(self, values: Floats, signals: Floats) -> Floats:
        return self.coefficients + signals @ self.slopes


@register_combiner("weighted")
class FeatureWeighted:
    """Weights that are linear in the signals, by ridge regression with cross-validated regularization."""

    def fit(self, problem: BlendProblem, seed: int) -> LinearWeights:
        folds = problem.assign_folds(_FOLD_COUNT, seed)
        design = problem.design_matrix
        fold_grams = parallel_map(
            lambda fold: _compute_gram(design, problem, np.flatnonzero(folds == fold)), range(_FOLD_COUNT)
        )
        total_gram = np.sum(fold_grams, axis=0)

        def score_regularization(regularization: float) -> float:
            solutions = (_solve_ridge(total_gram - gram, regularization) for gram in fold_grams)
            return -float(sum(map(compute_squared_errors, fold_grams, solutions, strict=True)))

        (regularization,) = run_coordinate_search(score_regularization, _REGULARIZATION_GRID)
        changes = as_floats(_solve_ridge(total_gram, regularization).reshape(-1, len(problem.basis)) @ problem.basis)
        return LinearWeights(coefficients=as_floats(problem.coefficients + changes[0]), slopes=changes[1:])


def _compute_gram(design: Floats, problem: BlendProblem, rows: Longs) -> Doubles:
    """Return the Gram matrix of the products of (1, signals) with the design's columns, and of the residual."""
    basis_size = len(problem.basis)
    term_count = basis_size * (1 + problem.signals.shape[1])
    gram = np.zeros((term_count + 1, term_count + 1))
    buffer = np.empty((_BATCH_SIZE, term_count + 1), np.float32)
    for batch in split_range(len(rows), _BATCH_SIZE):
        design_rows, signals = design[rows[batch]], problem.signals[rows[batch]]
        terms = buffer[: len(design_rows)]
        terms[:, :basis_size] = design_rows[:, :basis_size]
        terms[:, basis_size:term_count] = (signals[:, :, None] * design_rows[:, None, :basis_size]).reshape(
            len(terms), -1
        )
        terms[:, term_count] = design_rows[:, basis_size]
        gram += terms.T @ terms
    return gram


def _solve_ridge(gram: Doubles, regularization: float) -> Doubles:
    from scipy.linalg import cho_solve

    matrix = gram[:-1, :-1].copy()
    matrix.flat[:: len(matrix) + 1] += regularization + 1e-5 * np.diag(matrix)  # the sums were rounded to 32 bits
    lower = np.linalg.cholesky(matrix)  # SciPy's would hold the GIL
    return cho_solve((lower.T, False), gram[:-1, -1], check_finite=False)
