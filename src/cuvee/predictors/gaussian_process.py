"""A Gaussian process for each user, over items and time."""

from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import LANES, Doubles, Floats
from cuvee.data.dataset import ITEM, USER, Dataset, Queries
from cuvee.data.feedback import EXPLICIT_FEEDBACK, FeedbackName
from cuvee.data.sparse import Sparse, build_indptr
from cuvee.kernels.gaussian_process import compute_posterior_means, fill_covariances
from cuvee.predictors.baseline import Biases
from cuvee.predictors.factorization.gibbs import Gibbs
from cuvee.predictors.factorization.predictor import Factorization
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import require, stored
from cuvee.utils.parallel import parallel_map, split_by_work

_NOISE_VARIANCE = 0.55
"""Only its ratio to the covariances matters, so it suits a target of any scale."""
_MAX_ROWS_PER_USER = 1500
"""Only a user's latest rows are used, since the cost of the solve is cubic in their number."""
_ROWS_PER_BATCH = 10_000


@stored("cuvee.gaussian_process")
class GaussianProcess:
    """The baseline plus k(query, rows) (K + noise)⁻¹ y, where y holds the residuals of the user's rows.

    The covariance grows with the items' cosine similarity (Paterek, 2007) and with proximity in time. Unlike a mean
    over neighbors, the solve discounts redundant rows, and separates a session bias from a lasting preference.

    Parameters
    ----------
    factorization
        The factorization whose item vectors give the cosine similarities.
    """

    supported_feedback: ClassVar[tuple[FeedbackName, ...]] = EXPLICIT_FEEDBACK

    factorization: Factorization = Factorization(solver=Gibbs(sweeps=24))

    def fit(self, data: Dataset, seed: int) -> FittedGaussianProcess:
        """Return the posterior of each user's process."""
        check_feedback(self, data)
        item_vectors = self.factorization.fit(data, seed).get_unit_vectors(ITEM)
        return FittedGaussianProcess.from_dataset(data, Biases.fit(data), item_vectors)


@stored("cuvee.fitted_gaussian_process")
class FittedGaussianProcess:
    biases: Biases
    item_vectors: Floats
    """Of unit length."""
    dual_coefficients: Sparse
    """Users by items: (K + noise)⁻¹ y."""
    times: Doubles
    """The time of each entry of `dual_coefficients`."""

    @classmethod
    def from_dataset(cls, data: Dataset, biases: Biases, item_vectors: Floats) -> Self:
        """Solve for the dual coefficients of each user of `data`."""
        (indptr, rows), counts = data.group_by(USER), data.counts[USER]
        rows = rows[np.repeat(indptr[1:], counts) - np.arange(len(rows)) <= _MAX_ROWS_PER_USER]
        indptr, items = build_indptr(np.minimum(counts, _MAX_ROWS_PER_USER)), data.codes[ITEM][rows]
        times, residuals = _get_times(data.queries)[rows], (data.target - biases.predict(data.queries))[rows]
        weights = np.ones(len(rows)) if data.relative_weight is None else data.relative_weight[rows] + 1e-9
        coefficients = np.empty_like(residuals)

        def solve_batch(users: slice) -> None:
            for user in users.start + np.flatnonzero(counts[users]):
                entries = slice(indptr[user], indptr[user + 1])
                covariances = np.empty((entries.stop - entries.start,) * 2)
                fill_covariances(item_vectors, items[entries], times[entries], covariances)
                covariances.flat[:: len(covariances) + 1] += _NOISE_VARIANCE / weights[entries]
                coefficients[entries] = np.linalg.solve(covariances, residuals[entries])

        parallel_map(solve_batch, split_by_work(indptr, _ROWS_PER_BATCH))
        matrix = Sparse(indptr=indptr, indices=items, values=coefficients, column_count=len(item_vectors))
        return cls(biases=biases, item_vectors=item_vectors, dual_coefficients=matrix, times=times)

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.biases.sizes

    def estimate(self, queries: Queries) -> Estimates:
        """Return the baseline plus each query's posterior mean."""
        means, (users, items) = np.empty(len(queries), np.float32), queries.codes[:2]
        coefficients = self.dual_coefficients.arrays
        compute_posterior_means(self.item_vectors, coefficients, self.times, users, items, _get_times(queries), means)
        return Estimates({"gaussian process": self.biases.predict(queries) + means})

    def fold_in_users(self, history: Dataset) -> Self:
        """Return the predictor for the users of `history`."""
        return self.from_dataset(history, self.biases.fold_in_users(history), self.item_vectors)

    def check(self) -> None:
        (item_count, embedding_dim), matrix = self.item_vectors.shape, self.dual_coefficients
        require(
            item_count == self.sizes[ITEM] and embedding_dim % LANES == 0,
            "FittedGaussianProcess.item_vectors must have a padded row for each item",
        )
        require(
            (len(matrix), matrix.column_count) == self.sizes and self.times.shape == matrix.values.shape,
            "FittedGaussianProcess.dual_coefficients must be users by items, with a time for each entry",
        )


def _get_times(queries: Queries) -> Doubles:
    return np.full(len(queries), np.nan) if queries.time is None else queries.time
