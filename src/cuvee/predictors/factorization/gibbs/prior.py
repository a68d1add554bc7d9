"""The prior e ~ N(A φ + b, K) of one mode, and the draws of A, b and K."""

from dataclasses import replace
from typing import Self

import numpy as np

from cuvee.arrays import Codes, Doubles, Floats, Longs, allocate_aligned, as_codes, as_doubles, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Features
from cuvee.data.sparse import Sparse
from cuvee.kernels.gibbs import BLOCK_DIM, StepParameters, draw_feature_map
from cuvee.stored import require, stored
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.parallel import parallel_map, split_range

_PRIOR_SCATTER = 0.5
_INITIAL_SHRINKAGE = 10
_MAX_VARIANCE = 20.0
"""Scores have unit scale. On separable data nothing else bounds the scale of a probit."""


def build_prior_features(data: Dataset, mode: int, uses_history: bool) -> Features | None:
    """Return the features φ of `mode`.

    With `uses_history`, the last group holds implicit-feedback features, as in SVD++: 1/√count for each item that a
    user has a row with, and likewise for each user of an item.
    """
    from scipy import sparse

    if not uses_history or mode not in (USER, ITEM):
        return data.modes[mode].features
    other_mode = USER + ITEM - mode
    indptr, rows = data.group_by(mode)
    counts = data.counts[mode]
    values = as_floats(np.maximum(counts, 1) ** -0.5).repeat(counts)
    interactions = Sparse(
        indptr=indptr, indices=data.codes[other_mode][rows], values=values, column_count=data.sizes[other_mode]
    )
    table_features, name = data.modes[mode].features, "implicit feedback"
    if table_features is None:
        return Features(matrix=interactions, groups=np.zeros(interactions.column_count, np.int32), names=(name,))
    return Features(
        matrix=Sparse.from_scipy(sparse.hstack([table_features.matrix.scipy, interactions.scipy], format="csr")),
        groups=as_codes(
            np.concatenate([table_features.groups, np.full(interactions.column_count, len(table_features.names))])
        ),
        names=(*table_features.names, name),
    )


@stored("cuvee.gibbs_prior")
class Prior:
    """One sample of A, b and K."""

    matrix: Floats
    """A, with one row for each feature."""
    offset: Floats
    covariance: Doubles
    shrinkage: Floats
    """For each group of features and each dimension, the precision of A in units of K."""

    @classmethod
    def create_uninformative(cls, active_dim: int) -> Self:
        empty = np.zeros((0, active_dim), np.float32)
        return cls(
            matrix=empty, offset=np.zeros(active_dim, np.float32), covariance=np.eye(active_dim) / 10, shrinkage=empty
        )

    def replace_table_features(self, previous_count: int, features: Features | None) -> Self:
        """Return the prior for the columns of `features` instead of its first `previous_count` ones, if they differ."""
        column_count, group_count = (features.matrix.column_count, len(features.names)) if features else (0, 0)
        if column_count == previous_count:
            return self
        history_matrix, active_dim = self.matrix[previous_count:], len(self.offset)
        history_shrinkage = self.shrinkage[-1:] if len(history_matrix) else self.shrinkage[:0]
        matrix = np.vstack([np.zeros((column_count, active_dim), np.float32), history_matrix])
        shrinkage = np.vstack([np.full((group_count, active_dim), _INITIAL_SHRINKAGE, np.float32), history_shrinkage])
        return replace(self, matrix=matrix, shrinkage=shrinkage)

    def compute_means(self, features: Features | None, count: int) -> Floats:
        """Return A φ + b for each of `count` entities."""
        mapped = features.matrix.scipy @ self.matrix if features else np.zeros((count, 1), np.float32)
        return as_floats(mapped + self.offset)

    def check(self) -> None:
        active_dim = len(self.offset)
        is_valid = self.offset.shape == self.matrix.shape[1:] == self.shrinkage.shape[1:] == (active_dim,)
        require(is_valid and self.covariance.shape == (active_dim, active_dim), "the arrays of Prior")


class PriorSampler:
    """Draws the prior from the entities that have rows. `communicator` reaches the other entities of the mode."""

    def __init__(
        self,
        features: Features | None,
        active_codes: Longs,
        initial: Prior,
        communicator: Communicator = LOCAL_COMMUNICATOR,
    ) -> None:
        from scipy.sparse import vstack

        active_dim, self.communicator = len(initial.offset), communicator
        entity_counts = communicator.all_gather("entity counts", len(active_codes))
        self.count, self.first_index = sum(entity_counts), sum(entity_counts[: communicator.partition_index])
        self.groups: Codes = features.groups if features else np.zeros(0, np.int32)
        self.offset, self.covariance = initial.offset, initial.covariance
        # `initial` may lack all features, or the implicit-feedback columns of new entities.
        self.matrix = np.zeros((len(self.groups), active_dim), np.float32)
        self.matrix[: len(initial.matrix)] = initial.matrix
        self.shrinkage = np.full((len(features.names) if features else 0, active_dim), _INITIAL_SHRINKAGE, np.float32)
        self.shrinkage[: len(initial.shrinkage)] = initial.shrinkage
        self.matrix_scatter, self.matrix_degrees = np.zeros((active_dim, active_dim)), 0.0
        self.means = np.tile(self.offset, (len(active_codes), 1))
        if features:
            rows = features.matrix.scipy[active_codes]
            self.means += rows @ self.matrix
            columns = vstack(communicator.all_gather("feature rows", rows)).T.tocsr()
            columns.sum_duplicates()  # A pair may have several rows.
            self.feature_columns = Sparse.from_scipy(columns)
            self.squared_norms = as_floats(columns.power(2).sum(axis=1))

    def build_prior(self) -> Prior:
        return Prior(matrix=self.matrix, offset=self.offset, covariance=self.covariance, shrinkage=self.shrinkage)

    def draw(self, vectors: Floats, step_parameters: StepParameters, rng: np.random.Generator) -> None:
        """Draw b, K and A in this order, given the `vectors` of the entities that have rows."""
        count, active_dim = self.count, vectors.shape[1]
        residuals = vectors - self.means
        noise = np.linalg.cholesky(self.covariance) @ rng.standard_normal(active_dim)
        sums = self.communicator.all_reduce_sum("prior residual sums", np.ones(len(vectors), np.float32) @ residuals)
        shift = as_floats((sums - self.offset) / (count + 1) + noise / np.sqrt(count + 1))
        self.offset = self.offset + shift
        residuals -= shift

        scatter = (
            self.communicator.all_reduce_sum("prior scatter", residuals.T @ residuals)
            + self.matrix_scatter
            + np.eye(active_dim) * _PRIOR_SCATTER
        )
        self.covariance = _draw_inverse_wishart(scatter, count + self.matrix_degrees + active_dim + 1, rng)
        self.covariance /= max(1, self.covariance.diagonal().max() / _MAX_VARIANCE)
        if len(self.groups):
            all_residuals = self.communicator.all_concatenate("prior residuals", residuals)
            all_residuals = self._draw_matrix(all_residuals, step_parameters, rng)
            residuals = all_residuals[self.first_index : self.first_index + len(vectors)]
        self.means = vectors - residuals

    def _draw_matrix(self, residuals: Floats, step_parameters: StepParameters, rng: np.random.Generator) -> Floats:
        """Draw A and return the new residuals. Whitened dimensions are independent, so blocks run in parallel."""
        cholesky_factor = as_doubles(np.linalg.cholesky(self.covariance))
        coloring, whitening = as_floats(cholesky_factor.T), as_floats(np.linalg.inv(cholesky_factor).T)
        features = self.feature_columns

        def draw_block(task: tuple[slice, int]) -> tuple[Floats, ...]:
            columns, seed = task
            column_count = columns.stop - columns.start
            whitened = allocate_aligned(len(residuals), BLOCK_DIM)
            matrix = allocate_aligned(len(self.groups), BLOCK_DIM)
            np.matmul(residuals, whitening[:, columns], out=whitened[:, :column_count])
            np.matmul(self.matrix, whitening[:, columns], out=matrix[:, :column_count])
            shrinkage = np.ones((len(self.shrinkage), BLOCK_DIM), np.float32)
            shrinkage[:, :column_count] = self.shrinkage[:, columns]
            statistics = np.zeros((2, *shrinkage.shape), np.float32)
            conditional_means = np.empty_like(matrix)
            layout = features.indptr, features.indices, features.values, self.squared_norms, self.groups
            draw_feature_map(
                *layout,
                shrinkage,
                whitened,
                matrix,
                seed,
                step_parameters,
                statistics,
                conditional_means,
                allocate_aligned(BLOCK_DIM),
            )
            return (
                whitened[:, :column_count],
                matrix[:, :column_count],
                statistics[..., :column_count],
                conditional_means[:, :column_count],
            )

        blocks = parallel_map(
            draw_block, [(columns, draw_seed(rng)) for columns in split_range(len(cholesky_factor), BLOCK_DIM)]
        )
        whitened, matrix, statistics, conditional_means = (
            np.concatenate(arrays, axis=-1) for arrays in zip(*blocks, strict=True)
        )
        self.matrix = matrix @ coloring
        self._update_matrix_scatter(conditional_means, statistics[0].sum(axis=0), cholesky_factor)
        # Features can be informative for the bias and not for the vector, so each has its own shrinkage.
        pooled = np.add.reduceat(statistics, [0, 1], axis=-1)
        shrinkage = rng.gamma(1 + pooled[0] / 2) / (0.01 + pooled[1] / 2)
        variances = self.covariance.diagonal()
        shrinkage = np.maximum(shrinkage, np.array([variances[0], variances[1:].max()]) / _MAX_VARIANCE)
        self.shrinkage = as_floats(shrinkage.repeat([1, len(cholesky_factor) - 1], axis=1))
        return whitened @ coloring

    def _update_matrix_scatter(
        self, conditional_means: Floats, degrees_of_freedom: Floats, cholesky_factor: Doubles
    ) -> None:
        """Compute the contribution of A to the next draw of K, which lets K shrink unused dimensions.

        The rows of A have the covariance K too. Only their data-determined part counts, because draws from the prior
        would keep K at its current value.
        """
        scaled = conditional_means * np.sqrt(self.shrinkage)[self.groups]
        self.matrix_degrees = float(degrees_of_freedom.max())
        whitened_scatter = scaled.T @ scaled + np.diag(self.matrix_degrees - degrees_of_freedom)
        self.matrix_scatter = cholesky_factor @ whitened_scatter @ cholesky_factor.T


def draw_seed(rng: np.random.Generator) -> int:
    return int(rng.integers(2**62))


def _draw_inverse_wishart(scatter: Doubles, degrees: float, rng: np.random.Generator) -> Doubles:
    """Draw by Bartlett's decomposition. Importing SciPy's sampler would take longer than a small fit."""
    size = len(scatter)
    bartlett = np.tril(rng.standard_normal((size, size)), -1)
    bartlett += np.diag(np.sqrt(rng.chisquare(degrees - np.arange(size))))
    factor = np.linalg.solve(bartlett, np.linalg.cholesky(scatter).T)
    return factor.T @ factor
