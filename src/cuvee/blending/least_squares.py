"""The weighted least-squares problem that a combiner is given, and its regional normal equations."""

from dataclasses import dataclass, replace
from functools import cached_property
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, allocate_aligned, as_doubles, as_floats, pad_columns
from cuvee.data.dataset import Selection
from cuvee.data.sparse import group_rows
from cuvee.kernels.normal_equations import BATCH
from cuvee.kernels.trees import add_region_grams

_REGULARIZATION = 25.0
_WHITENING_POWER = -0.15


@dataclass(frozen=True, kw_only=True)
class BlendProblem:
    """Find weights that minimize Σ importance · (target − Σ weights · values)². All columns are standardized.

    Other losses arrive as their quadratic approximations, so a combiner needs to know only this one.
    """

    names: tuple[str, ...]
    values: Floats
    """A column for each of `names`, then a column of ones."""
    signals: Floats
    target: Floats
    importance: Floats
    groups: Codes
    levels: Floats
    """Values that the target can take."""
    prior_weights: Doubles
    """The weights toward which the solution is regularized."""

    def __len__(self) -> int:
        return len(self.target)

    def take(self, rows: Selection) -> Self:
        """Return the rows that `rows` selects."""
        columns = {name: getattr(self, name)[rows] for name in ("values", "signals", "target", "importance", "groups")}
        return replace(self, **columns)

    def assign_folds(self, fold_count: int, seed: int) -> Codes:
        """Return a random fold index for each row, the same for all rows of a group."""
        distinct, inverse = np.unique(self.groups, return_inverse=True)
        return (np.random.default_rng(seed).permutation(len(distinct)) % fold_count).astype(np.int32)[inverse]

    def compute_losses(self, weights: Floats) -> Floats:
        """Return each row's weighted squared error under `weights`."""
        return self.importance * np.square(self.target - apply_weights(weights, self.values))

    @property
    def regularization(self) -> float:
        return _REGULARIZATION + 1e-6 * len(self)

    @cached_property
    def normal_equations(self) -> tuple[Doubles, Doubles]:
        weighted = self.values.T * as_doubles(self.importance)
        return as_doubles(weighted @ self.values), as_doubles(weighted @ self.target)

    @cached_property
    def coefficients(self) -> Doubles:
        """The global weights: the ridge solution that is regularized toward `prior_weights`."""
        gram, rhs = self.normal_equations
        penalty = self.regularization * np.eye(len(gram))
        return self.prior_weights + np.linalg.solve(gram + penalty, rhs - gram @ self.prior_weights)

    @cached_property
    def basis(self) -> Floats:
        """The directions, as rows, in which local combiners change the weights.

        The estimates are highly correlated, so a plain ridge penalty would suppress their differences, which carry the
        gain. These directions are uncorrelated and partly whitened.
        """
        eigenvalues, eigenvectors = np.linalg.eigh(self.normal_equations[0] / len(self))
        return as_floats((eigenvectors * (np.maximum(eigenvalues, 0) + 1e-4) ** _WHITENING_POWER).T)

    @cached_property
    def design_matrix(self) -> Floats:
        """Each row's values in `basis`, then its residual under `coefficients`, all multiplied by √importance."""
        residuals = self.target - self.values @ as_floats(self.coefficients)
        columns = np.column_stack([self.values @ self.basis.T, residuals])
        return pad_columns(columns * np.sqrt(self.importance)[:, None])

    def compute_grams(self, regions: Codes, region_count: int) -> Doubles:
        """Return the Gram matrix of each region's rows of `design_matrix`. Its last column is the right-hand side."""
        padded_size, size = self.design_matrix.shape[1], len(self.basis) + 1
        grams = allocate_aligned(region_count, padded_size, padded_size)
        workspace = allocate_aligned(BATCH, padded_size)
        add_region_grams(*group_rows(regions, region_count), self.design_matrix, grams, workspace)
        upper = np.triu(grams[:, :size, :size]).astype(np.float64)
        return upper + np.triu(upper, 1).mT


def apply_weights(weights: Floats, values: Floats) -> Floats:
    """Return the dot product of each row of `values` with its row of `weights`."""
    return np.einsum("ij,ij->i", np.broadcast_to(weights, values.shape), values)


def solve_regularized(grams: Doubles, prior_changes: Doubles, regularization: float) -> Doubles:
    """Return each region's change of the weights in the basis, regularized toward `prior_changes`."""
    size = grams.shape[-1] - 1
    rhs = grams[:, :size, size] + regularization * prior_changes
    matrices = grams[:, :size, :size] + regularization * np.eye(size)
    return as_doubles(np.linalg.solve(matrices, rhs[..., None])[..., 0])


def compute_squared_errors(grams: Doubles, changes: Doubles) -> Doubles:
    """Return each region's loss after its change of the weights."""
    augmented = np.concatenate([changes, -np.ones_like(changes[..., :1])], axis=-1)
    return np.einsum("...i,...ij,...j->...", augmented, grams, augmented)
