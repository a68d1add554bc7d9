"""The Cholesky kernel against NumPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cuvee.arrays import pad_columns
from cuvee.kernels.normal_equations import factorize


@pytest.fixture
def rng():
    return np.random.default_rng(0)


@pytest.mark.parametrize("dim", [8, 16, 40])
def test_factorize_computes_the_cholesky_factor(rng, dim):
    rows = rng.normal(size=(3 * dim, dim))
    matrix, scales = pad_columns(rows.T @ rows), np.zeros(dim, np.float32)
    factorize(matrix, np.zeros(dim, np.float32), scales)
    upper = np.linalg.cholesky(rows.T @ rows).T
    assert_allclose(np.triu(matrix), upper, atol=1e-3)
    assert_allclose(scales, 1 / np.diag(upper), rtol=1e-4)
