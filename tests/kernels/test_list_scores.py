"""The kernels that score a list's candidates, against NumPy."""

import numpy as np
import pytest
from scipy.sparse import random_array

from cuvee.arrays import as_codes, as_floats
from cuvee.blending.blend import add_derived_signals
from cuvee.data.sparse import Sparse
from cuvee.data.user_runs import UserRuns
from cuvee.kernels.blending import compress_scores
from cuvee.kernels.sparse_matmul import allocate_second_hop, allocate_workspace, compute_product_entries


def test_compressed_scores_equal_arcsinh_over_the_whole_range():
    magnitudes = np.r_[0, np.geomspace(1e-30, 1e17, 3000)]
    estimates, out = as_floats([magnitudes, -magnitudes]), np.empty((len(magnitudes), 3), np.float32)
    compress_scores(estimates, as_floats([0, 0]), as_floats([1, 0.5]), 4.0, out.ravel())
    expected = np.column_stack([4 * np.arcsinh(magnitudes), -4 * np.arcsinh(2 * magnitudes), np.ones(len(out))])
    np.testing.assert_allclose(out, expected, rtol=2e-6)


def test_derived_signals_equal_their_formulas():
    random = np.random.default_rng(0)
    signals, values, weights = (as_floats(random.normal(size=shape)) for shape in ((9, 2), (9, 11), 11))
    scores = values @ weights
    deviations = np.sqrt(np.square(values[:, :-1] - scores[:, None]).mean(axis=1))
    expected = np.column_stack([scores, scores**2, deviations, signals])
    np.testing.assert_allclose(add_derived_signals(signals, values, weights), expected, rtol=1e-4, atol=1e-5)


@pytest.mark.parametrize("density", [0.004, 0.3])  # rows whose columns are listed, and dense rows
def test_normalized_product_entries_and_the_second_hop_equal_dense_products(density):
    random, size = np.random.default_rng(1), 400
    left, right = random_array((6, size), density=0.02, rng=random), random_array((size, size), density=density, rng=1)
    runs, columns = as_codes(np.arange(3).repeat(size)), as_codes(np.tile(np.arange(size), 3))
    out, workspace = np.empty((4, len(runs)), np.float32), allocate_workspace(size)
    arrays = Sparse.from_scipy(left).arrays, runs, Sparse.from_scipy(right).arrays
    compute_product_entries(*arrays, columns, True, workspace, allocate_second_hop(True), out)

    first, second = (left @ right).toarray().reshape(3, 2, size).transpose(1, 0, 2)
    products = np.array([first, second, (first * (first >= np.sort(first)[:, -20:-19])) @ right])
    norms = np.linalg.norm(products, 4, axis=2, keepdims=True)
    np.testing.assert_allclose(out[:3], np.arcsinh(6 * products / norms).reshape(3, -1), rtol=1e-4)
    np.testing.assert_allclose(out[3], np.log(norms[0] + 1e-3).repeat(size), atol=1e-5)
    assert not workspace[0].any()


@pytest.mark.parametrize(("users", "run_users"), [([5] * 9 + [2] * 9, [5, 2]), ([5, 2, 5, 2, 7], [2, 5, 7]), ([], [])])
def test_queries_are_sorted_by_user_unless_their_runs_are_long(users, run_users):
    runs = UserRuns.from_users(as_codes(users))
    assert runs.users.tolist() == run_users
    assert runs.unsort(runs.users[runs.rows]).tolist() == users


@pytest.mark.parametrize("entry_count", [0, 50, 3000])
def test_entries_of_one_pair_are_summed(entry_count):
    random, expected = np.random.default_rng(2), np.zeros((9, 7))
    rows, columns, values = random.integers(0, 7, (3, entry_count), dtype=np.int32)
    np.add.at(expected, (rows, columns), values)
    matrix = Sparse.from_entries(rows, columns, as_floats(values), expected.shape)
    assert matrix.scipy.has_canonical_format
    assert np.array_equal(matrix.scipy.toarray(), expected)
