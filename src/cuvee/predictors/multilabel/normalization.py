"""The weighting and scaling of documents' features."""

from dataclasses import replace
from typing import TYPE_CHECKING, Self

import numpy as np

from cuvee.arrays import Floats, as_floats
from cuvee.data.dataset import Features
from cuvee.data.encoding.kernel_approximation import compute_squared_norms
from cuvee.data.sparse import Sparse
from cuvee.stored import require, stored

if TYPE_CHECKING:
    from scipy.sparse import csr_array


def normalize_rows(matrix: csr_array) -> csr_array:
    """Return `matrix` with each non-empty row scaled to unit length."""
    norms = np.sqrt(compute_squared_norms(matrix)) + np.float32(1e-12)
    return _replace_values(matrix, matrix.data / norms.repeat(np.diff(matrix.indptr)))


def _replace_values(matrix: csr_array, values: Floats) -> csr_array:
    from scipy.sparse import csr_array

    return csr_array((as_floats(values), matrix.indices, matrix.indptr), shape=matrix.shape)


@stored("cuvee.document_normalizer")
class DocumentNormalizer:
    """Maps each value x of feature j to sign(x) |x|^exponent × feature_weights[j], then each row to unit length."""

    exponent: float
    feature_weights: Floats
    uses_idf: bool

    @classmethod
    def fit(cls, documents: csr_array, exponent: float, uses_idf: bool) -> Self:
        """Return the normalizer with these settings.

        With `uses_idf`, a feature's mean non-zero value becomes its inverse document frequency, whatever weighting
        it had before.
        """
        document_count, feature_count = documents.shape
        weights = np.ones(feature_count)
        if uses_idf:
            frequencies = np.maximum(np.bincount(documents.indices, minlength=feature_count), 1)
            means = np.bincount(documents.indices, np.abs(documents.data) ** exponent, feature_count) / frequencies
            np.divide(np.log1p(document_count / frequencies), means, out=weights, where=means > 0)
        return cls(exponent=exponent, feature_weights=as_floats(weights), uses_idf=uses_idf)

    def normalize_matrix(self, documents: csr_array) -> csr_array:
        """Return the normalized rows."""
        magnitudes = np.abs(documents.data) ** self.exponent * self.feature_weights[documents.indices]
        return normalize_rows(_replace_values(documents, np.copysign(magnitudes, documents.data)))

    def normalize_features(self, features: Features) -> Features:
        """Return `features` with normalized rows."""
        return replace(features, matrix=Sparse.from_scipy(self.normalize_matrix(features.matrix.scipy)))

    def __str__(self) -> str:
        steps = ["square root"] * (self.exponent != 1) + ["inverse document frequency"] * self.uses_idf
        return ", ".join([*steps, "unit length"])

    def check(self) -> None:
        require(
            self.feature_weights.ndim == 1 and self.exponent > 0, "DocumentNormalizer must have a vector of weights"
        )
