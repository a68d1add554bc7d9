"""The low-rank term of a graph filter. `RandomWalk` gives the polynomial terms, and the blend their coefficients."""

from functools import cached_property
from typing import ClassVar, Self

import numpy as np

from cuvee.arrays import LANES, Floats, as_floats, pad_columns
from cuvee.data.dataset import ITEM, Dataset, Queries
from cuvee.data.feedback import IMPLICIT_FEEDBACK
from cuvee.kernels.feature_maps import map_features
from cuvee.kernels.indexing import add_pair_dots
from cuvee.predictors.item_item.base import ALL_EVENTS
from cuvee.predictors.item_item.products import binarize_pairs, scale_entries
from cuvee.predictors.sequences import Sequences
from cuvee.protocols import Estimates, check_feedback
from cuvee.stored import replace_keeping, require, stored
from cuvee.utils.linalg import multiply_dense
from cuvee.utils.validation import check_integer

_POWER_ITERATIONS = 3


@stored("cuvee.graph_filter")
class GraphFilter:
    """r Di^-½ V Vᵀ Di^½ for a row r, with the normalized matrix's top singular vectors V (Shen et al. 2021).

    Parameters
    ----------
    rank
        The number of singular vectors, which a randomized range finder approximates.
    """

    supported_feedback: ClassVar = IMPLICIT_FEEDBACK
    rank: int = 256

    def __post_init__(self) -> None:
        check_integer("rank", self.rank, 1, 2048)

    def fit(self, data: Dataset, seed: int) -> SpectralProjection:
        check_feedback(self, data)
        pairs = binarize_pairs(data)
        degrees = np.bincount(pairs.indices, minlength=pairs.column_count)
        scales = np.maximum(degrees, 1) ** -0.5
        normalized = scale_entries(pairs, np.maximum(np.diff(pairs.indptr), 1) ** -0.5, scales)
        entity_count = min(int(np.count_nonzero(counts)) for counts in (degrees, np.diff(pairs.indptr)))
        rank = max(1, min(self.rank, entity_count // 4))
        basis = np.random.default_rng(seed).standard_normal((pairs.column_count, rank), np.float32)
        for iteration in range(_POWER_ITERATIONS):
            basis = normalized.transposed.multiply(normalized.multiply(basis))
            if iteration:  # the singular values are at most 1 and decay slowly, so one unnormalized step is safe
                basis = _orthonormalize(basis)
        vectors = pad_columns(np.vstack([basis, np.zeros((1, rank), np.float32)]))
        return SpectralProjection(vectors=vectors, scales=as_floats(scales), sequences=Sequences.from_dataset(data))


def _orthonormalize(basis: Floats) -> Floats:
    eigenvalues, eigenvectors = np.linalg.eigh(multiply_dense(basis.T, basis).astype(np.float64))
    return multiply_dense(
        basis, as_floats(eigenvectors / np.sqrt(np.maximum(eigenvalues, 1e-6 * eigenvalues[-1] + 1e-30)))
    )


@stored("cuvee.spectral_projection")
class SpectralProjection:
    vectors: Floats
    """V, followed by a row of zeros, which `map_features` takes as the offset."""
    scales: Floats
    sequences: Sequences

    @property
    def sizes(self) -> tuple[int, ...]:
        return self.sequences.sizes

    def estimate(self, queries: Queries) -> Estimates:
        runs = queries.user_runs
        profiles = scale_entries(self.sequences.build_profiles((ALL_EVENTS,), runs.users), None, self.scales)
        encoded = np.empty((len(runs.users), self.vectors.shape[1]), np.float32)
        map_features(*profiles.arrays, np.arange(len(runs.users), dtype=np.int32), self.vectors, encoded)
        encoded /= np.linalg.norm(encoded, axis=1, keepdims=True) + np.float32(1e-12)
        items, products = queries.codes[ITEM], np.zeros(len(queries), np.float32)
        add_pair_dots(encoded, runs.rows, self.vectors, items[runs.order], products)
        products = runs.unsort(products)
        values = {
            "graph filter": np.arcsinh(products / self.scales[items]),
            "graph filter, cosine": products / self._norms[items],
        }
        return Estimates(values)

    def fold_in_users(self, history: Dataset) -> Self:
        return replace_keeping(self, "_norms", sequences=Sequences.from_dataset(history, self.sequences))

    @cached_property
    def _norms(self) -> Floats:
        return np.sqrt(np.einsum("ij,ij->i", self.vectors, self.vectors)) + np.float32(1e-6)

    def check(self) -> None:
        item_count, (row_count, padded_dim) = self.sequences.item_count, self.vectors.shape
        is_valid = (
            (row_count, self.scales.shape) == (item_count + 1, (item_count,))
            and padded_dim > 0
            and padded_dim % LANES == 0
        )
        require(is_valid, "SpectralProjection's arrays and the items")
