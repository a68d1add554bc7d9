"""The vectors of the users or of the items during an ALS fit."""

from functools import cached_property
from typing import NamedTuple

import numpy as np

from cuvee.arrays import Doubles, Floats, Mask, allocate_aligned, as_floats
from cuvee.data.dataset import Features
from cuvee.data.sparse import Sparse
from cuvee.kernels.als import BATCH_SIZE, LONG_ROW_LENGTH, add_event_terms, update_vectors
from cuvee.kernels.feature_maps import map_features
from cuvee.predictors.factorization.factors import Embedding, FeatureMap
from cuvee.utils.collectives import LOCAL_COMMUNICATOR, Communicator
from cuvee.utils.conjugate_gradient import solve_conjugate_gradient
from cuvee.utils.parallel import parallel_map, split_by_work, split_range

_VECTOR_STEPS, _REGRESSION_STEPS = 2, 4
"""The numbers of conjugate-gradient steps in one iteration."""
_ENTITIES_PER_CHUNK, _EVENTS_PER_CHUNK = 4096, 50_000
_MIN_REGRESSION_SAMPLE = 10_000


class Hyperparameters(NamedTuple):
    confidence: float
    penalty: float
    feature_penalty: float


class FactorBlock:
    """The vectors and the feature map of one mode. The vector of an entity without events is zero during the fit.

    `row_communicator` reaches the partitions that hold further events of these entities, and `entity_communicator`
    those that hold the other entities of the mode.
    """

    def __init__(
        self,
        events: Sparse,
        settings: Hyperparameters,
        features: Features | None,
        padded_dim: int,
        row_communicator: Communicator = LOCAL_COMMUNICATOR,
        entity_communicator: Communicator = LOCAL_COMMUNICATOR,
    ) -> None:
        self.row_communicator, self.entity_communicator = row_communicator, entity_communicator
        self.events, self.settings = events, settings
        self.confidences = events.values * np.float32(settings.confidence)
        self.counts = row_communicator.all_reduce_sum("event counts", np.diff(events.indptr))
        self.is_active = self.counts > 0
        self.vectors = allocate_aligned(len(events), padded_dim)
        self.features = features.matrix if features else None
        self.feature_weights = np.zeros((features.matrix.column_count + 1 if features else 0, padded_dim), np.float32)
        """A, with b as its last row."""
        self.gram_diagonal: Doubles | None = None
        """The Gram matrix of `vectors` when it was last diagonalized."""

    def restore(self, embedding: Embedding) -> None:
        """Start from `embedding`, whose entities are the first ones of this block."""
        self.vectors[: len(embedding.vectors)] = embedding.vectors
        self.vectors[~self.is_active] = 0
        self.restore_feature_map(embedding.feature_map)

    def restore_feature_map(self, feature_map: FeatureMap | None) -> None:
        """Start from `feature_map` if it has the same number of features."""
        if feature_map and len(feature_map.matrix) + 1 == len(self.feature_weights):
            self.feature_weights = np.vstack([feature_map.matrix, feature_map.offset])[:, 1:].copy()

    def update(self, fixed: FactorBlock, rank: int) -> Floats:
        """Update this block given `fixed`, and return the eigenvalues of the regularized Gram matrix of `fixed`.

        Both blocks are first rotated to the eigenbasis of that matrix.
        """
        gram = fixed.compute_gram()
        eigenvalues, rotation = np.zeros(len(gram)), np.zeros(gram.shape)
        eigenvalues[:rank], rotation[:rank, :rank] = np.linalg.eigh(gram[:rank, :rank])
        # The signs of eigenvectors can differ between processors.
        for communicator in (self.entity_communicator, self.row_communicator):
            rotation = communicator.broadcast("eigenvectors", rotation)
        eigenvalues, scales = np.maximum(eigenvalues, 0), np.ones(len(gram))
        if self.gram_diagonal is not None and self.features is None and fixed.features is None:
            # Scaling the blocks inversely changes no score, and equal norms minimize the penalty.
            scales = ((self.gram_diagonal @ rotation**2 + 1e-6) / (eigenvalues + 1e-6)) ** 0.25
        fixed.transform(as_floats(rotation * scales))
        self.transform(as_floats(rotation / scales))
        fixed.gram_diagonal = eigenvalues * scales**2
        regularized = as_floats(fixed.gram_diagonal + self.settings.penalty)

        if self._regression:
            self.feature_weights = self._regression.update_weights(self.feature_weights[:-1], self.vectors)
        if self.row_communicator.partition_count == 1:
            self.solve_locally(fixed.vectors, regularized, _VECTOR_STEPS, limits_long_rows=True)
        else:
            self._solve_across_partitions(fixed.vectors, regularized)
        return regularized

    def compute_gram(self) -> Doubles:
        grams = parallel_map(lambda vectors: vectors.T @ vectors, self._split_vectors())
        return self.entity_communicator.all_reduce_sum("Gram matrix", np.array(grams, np.float64).sum(axis=0))

    def transform(self, matrix: Floats) -> None:
        """Multiply the vectors and the feature weights by `matrix`, in place."""
        parallel_map(lambda rows: np.copyto(rows, rows @ matrix), [*self._split_vectors(), self.feature_weights])

    def solve_locally(self, fixed_vectors: Floats, eigenvalues: Floats, max_steps: int, limits_long_rows: bool) -> None:
        """Take conjugate-gradient steps on each entity's normal equations, one entity at a time."""

        def solve_chunk(chunk: slice) -> None:
            priors = self.feature_weights  # Without features it has no rows.
            if self.features is not None:
                priors = self._compute_prior_means(chunk) * self.is_active[chunk, None]
            update_vectors(
                self.events.indptr[chunk.start : chunk.stop + 1],
                self.events.indices,
                self.confidences,
                fixed_vectors,
                eigenvalues,
                float(self.settings.penalty),
                priors,
                self.vectors[chunk],
                max_steps,
                limits_long_rows,
                allocate_aligned(5, len(eigenvalues) + BATCH_SIZE),
            )

        parallel_map(solve_chunk, self._event_chunks)

    def build_embedding(self, default_vector: Floats) -> Embedding:
        """Return the embedding, in which an entity without events has its prior mean, or else `default_vector`."""
        for chunk in split_range(len(self.vectors), _ENTITIES_PER_CHUNK):
            is_cold = ~self.is_active[chunk]
            cold_vectors = default_vector if self.features is None else self._compute_prior_means(chunk)[is_cold]
            self.vectors[chunk][is_cold] = cold_vectors
        feature_map = None
        if self.features is not None:
            with_bias = np.pad(self.feature_weights, ((0, 0), (1, 0)))
            feature_map = FeatureMap(matrix=with_bias[:-1], offset=with_bias[-1])
        return Embedding(vectors=self.vectors, bias=np.zeros(len(self.vectors), np.float32), feature_map=feature_map)

    @cached_property
    def _event_chunks(self) -> list[slice]:
        return split_by_work(self.events.indptr, _EVENTS_PER_CHUNK, overhead=8)

    @cached_property
    def _regression(self) -> _FeatureRegression | None:
        if self.features is None:
            return None
        communicator, penalty = self.entity_communicator, self.settings.feature_penalty
        active_count = communicator.all_reduce_sum("active entity count", self.is_active.sum())
        if not active_count:
            return None
        return _FeatureRegression(self.features, self.is_active, active_count, penalty, communicator)

    def _split_vectors(self) -> list[Floats]:
        return [self.vectors[chunk] for chunk in split_range(len(self.vectors), _ENTITIES_PER_CHUNK)]

    def _compute_prior_means(self, chunk: slice) -> Floats:
        assert self.features is not None
        codes = np.arange(chunk.start, chunk.stop, dtype=np.int32)
        means = allocate_aligned(len(codes), self.vectors.shape[1])
        map_features(*self.features.arrays, codes, self.feature_weights, means)
        return means

    def _solve_across_partitions(self, fixed_vectors: Floats, eigenvalues: Floats) -> None:
        """Take the steps of `solve_locally` for all entities at once, so that each needs one collective operation."""

        def multiply(operands: Floats, target: float = 0) -> Floats:
            def add_chunk(chunk: slice) -> None:
                events = self.events.indptr[chunk.start : chunk.stop + 1], self.events.indices, self.confidences
                scratch = allocate_aligned(2 * BATCH_SIZE)
                add_event_terms(*events, fixed_vectors, operands[chunk], np.float32(target), sums[chunk], scratch)  # type: ignore[arg-type]

            sums = allocate_aligned(*operands.shape)
            parallel_map(add_chunk, self._event_chunks)
            return self.row_communicator.all_reduce_sum("event terms", sums) + eigenvalues * operands

        residuals = -multiply(self.vectors, target=1)
        if self.features is not None:
            prior_means = self._compute_prior_means(slice(0, len(residuals))) * self.is_active[:, None]
            residuals += np.float32(self.settings.penalty) * prior_means
        self.vectors += solve_conjugate_gradient(
            lambda directions: multiply(as_floats(directions.T)).T,
            residuals.T,
            lambda columns: columns / eigenvalues[:, None],
            np.where(self.counts > LONG_ROW_LENGTH, 1, _VECTOR_STEPS),
        ).T


class _FeatureRegression:
    """The ridge regression of vectors on features, over a sample of the entities that have events."""

    def __init__(
        self, features: Sparse, is_active: Mask, active_count: int, penalty: float, communicator: Communicator
    ) -> None:
        from scipy.sparse import vstack

        stride = 1 + active_count // max(_MIN_REGRESSION_SAMPLE, 20 * (features.column_count + 1))
        self.codes = np.flatnonzero(is_active)[::stride]
        self.penalty, self.communicator = float(penalty / stride), communicator
        self.features = Sparse.from_scipy(vstack(communicator.all_gather("feature rows", features.scipy[self.codes])))
        self.preconditioner = as_floats(1 / (self.features.scipy.power(2).sum(axis=0)[:, None] + self.penalty))

    def update_weights(self, weights: Floats, vectors: Floats) -> Floats:
        """Return `weights` after a few conjugate-gradient steps, with the intercept as a further row."""
        features, targets = self.features, self.communicator.all_concatenate("regression targets", vectors[self.codes])

        def multiply_transposed(residuals: Floats) -> Floats:
            return features.transposed.multiply(residuals - residuals.mean(axis=0))

        weights = weights + solve_conjugate_gradient(
            lambda direction: multiply_transposed(features.multiply(direction)) + self.penalty * direction,
            multiply_transposed(targets - features.multiply(weights)) - self.penalty * weights,
            lambda residual: self.preconditioner * residual,
            _REGRESSION_STEPS,
        )
        return np.vstack([weights, (targets - features.multiply(weights)).mean(axis=0)])
