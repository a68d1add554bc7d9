"""The combiners' tree kernels against NumPy implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cuvee.arrays import allocate_aligned, as_codes, as_floats, pad_columns
from cuvee.data.sparse import group_rows
from cuvee.kernels.normal_equations import BATCH
from cuvee.kernels.trees import add_leaf_values, add_region_grams


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_region_gram_matrices_match_numpy(random):
    design, regions = (
        pad_columns(random.normal(size=(400, 19))),
        as_codes(random.choice([0, 2, 3], 400, p=[0.7, 0.29, 0.01])),
    )
    grams = allocate_aligned(4, 24, 24)
    add_region_grams(*group_rows(regions, 4), design, grams, allocate_aligned(BATCH, 24))
    for region in range(4):
        assert_allclose(
            np.triu(grams[region]), np.triu(design[regions == region].T @ design[regions == region]), atol=1e-3
        )


@pytest.mark.parametrize("depth", [0, 1, 4])
def test_tree_traversal_matches_numpy(random, depth):
    internal_count = 2**depth - 1
    points, directions, leaves = (
        pad_columns(random.normal(size=(rows, 11))) for rows in (100, internal_count, internal_count + 1)
    )
    thresholds, out, nodes = (
        as_floats(random.normal(size=internal_count)),
        pad_columns(np.ones((100, 16))),
        np.zeros(100, int),
    )
    add_leaf_values(points, directions, thresholds, leaves, np.zeros(100, np.int32), out)
    for _ in range(depth):
        nodes = 2 * nodes + 1 + ((points * directions[nodes]).sum(axis=1) > thresholds[nodes])
    assert_allclose(out, 1 + leaves[nodes - internal_count], atol=1e-6)
