"""The two modes of a multitask data set, and the features of its examples."""

from typing import TYPE_CHECKING

import numpy as np

from cuvee.arrays import Codes, Floats, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Features, Queries
from cuvee.errors import SettingError

if TYPE_CHECKING:
    from scipy.sparse import csr_array

TASK, EXAMPLE = USER, ITEM
_MAX_SAMPLE_ROWS = 20_000
_OVERSAMPLING, _POWER_ITERATIONS = 10, 3


def get_example_features(data: Dataset, predictor_name: str) -> Features:
    """Return the features of the examples. Raise SettingError if the examples have IDs or no features."""
    features = data.modes[EXAMPLE].features
    if data.modes[EXAMPLE].has_ids or features is None:
        raise SettingError(
            f"{predictor_name} needs examples that have features and no IDs, as in fit_tasks and fit_labels."
        )
    return features


def get_query_examples(queries: Queries) -> tuple[csr_array, Codes]:
    """Return the feature matrix of the queries' examples, and each query's row in it."""
    features, rows = queries.query_features[EXAMPLE]
    return features.matrix.scipy, rows


def compute_principal_axes(rows: csr_array, max_axes: int) -> Floats:
    """Return up to `max_axes` orthonormal columns along which `rows` vary most, by randomized subspace iteration."""
    from scipy.linalg import qr, svd

    sample = rows[:: rows.shape[0] // _MAX_SAMPLE_ROWS + 1]
    mean, subspace_dim = as_floats(sample.mean(axis=0)), min(max_axes + _OVERSAMPLING, *sample.shape)
    axes = np.random.default_rng(0).standard_normal((sample.shape[1], subspace_dim), np.float32)
    for _ in range(_POWER_ITERATIONS):
        scores = qr(sample @ axes - mean @ axes, mode="economic")[0]
        axes = sample.T @ scores - np.outer(mean, scores.sum(axis=0))
    axes, singular_values, _ = svd(axes, full_matrices=False)
    rank = np.count_nonzero(singular_values > 1e-4 * singular_values[0] + 1e-5)
    return as_floats(axes[:, : min(max_axes, rank)])


def build_design_matrix(examples: csr_array, axes: Floats | None) -> Floats:
    """Return the dense features, projected on `axes` if there are any, with a last column of ones."""
    projected = examples.toarray() if axes is None else examples @ axes
    return np.column_stack([projected, np.ones(len(projected), np.float32)])
