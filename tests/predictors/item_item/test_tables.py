"""Each item-item table against a dense NumPy twin, and against planted structure."""

from dataclasses import replace

import numpy as np
import pytest
from event_datasets import CLUSTER_COUNT, estimate_all_pairs, generate_chain_events, generate_clustered_events
from scipy.optimize import nnls
from scipy.sparse import csr_array

import cuvee
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.predictors.item_item import ease
from cuvee.predictors.item_item.products import multiply_top_k, solve_neighborhood_ridges
from cuvee.predictors.item_item.transitions import count_neighbors
from cuvee.utils.linalg import invert_positive_definite

DATA = generate_clustered_events()
PAIRS = DATA.pairs.scipy.toarray().astype(np.float64)


def to_sparse(matrix):
    return Sparse.from_scipy(csr_array(matrix.astype(np.float32)))


@pytest.mark.parametrize(
    "predictor",
    [cuvee.EASE(), cuvee.RandomWalk(), cuvee.CloseTogether(), cuvee.SamePeriod(), cuvee.GraphFilter(rank=6)],
    ids=lambda predictor: type(predictor).__name__,
)
def test_planted_clusters_are_recovered(predictor):
    scores = np.where(PAIRS > 0, -np.inf, estimate_all_pairs(predictor.fit(DATA, 0)))[1:]
    users = np.arange(1, len(PAIRS))
    assert np.mean(scores.argmax(axis=1) % CLUSTER_COUNT == users % CLUSTER_COUNT) > 0.95


@pytest.mark.parametrize(
    "predictor",
    [cuvee.UpNext(), cuvee.NextItemRidge(), cuvee.NearbyItems(), cuvee.SequenceFactorization(rank=16, epochs=20)],
    ids=lambda predictor: type(predictor).__name__,
)
def test_the_planted_next_item_is_among_the_best_two(predictor):
    data = generate_chain_events()
    scores = np.where(data.pairs.scipy.toarray() > 0, -np.inf, estimate_all_pairs(predictor.fit(data, 0)))[1:, 1:]
    next_columns = data.codes[1][9::10] % 60
    assert np.mean((np.argsort(-scores, axis=1)[:, :2] == next_columns[:, None]).any(axis=1)) > 0.95


@pytest.mark.parametrize("item_power", [0.0, 0.2])
def test_ease_equals_the_closed_form(item_power):
    lengths = PAIRS.sum(axis=1)
    weights = np.maximum(lengths, 1) ** -0.25
    gram = PAIRS.T @ (PAIRS * (weights * lengths.sum() / (weights @ lengths))[:, None])
    inverse = np.linalg.inv(gram + np.diag(gram.diagonal() / 2 + 30))
    factors = np.maximum(PAIRS.sum(axis=0), 1) ** item_power
    expected = (np.eye(len(gram)) - inverse / inverse.diagonal()) * factors[:, None] / factors
    table = cuvee.EASE(penalty=30, item_power=item_power).build_table(DATA)
    np.testing.assert_allclose(table.scipy.toarray(), expected, atol=1e-5)


def test_ease_outside_the_head_still_recovers_the_clusters(monkeypatch):
    monkeypatch.setattr(ease, "MIN_HEAD_SIZE", 8)
    monkeypatch.setattr(ease, "MAX_HEAD_SIZE", 8)
    table = cuvee.EASE(penalty=30, item_power=0).build_table(DATA).scipy.toarray()[1:-1]
    assert (table.argmax(axis=1) % CLUSTER_COUNT == np.arange(1, len(table) + 1) % CLUSTER_COUNT).all()


def test_random_walk_equals_the_transition_probabilities():
    counts, lengths = (np.maximum(PAIRS.sum(axis=axis), 1) for axis in (0, 1))
    expected = (PAIRS.T / counts[:, None]) @ (PAIRS / lengths[:, None]) / counts**0.4
    np.fill_diagonal(expected, 0)
    np.testing.assert_allclose(cuvee.RandomWalk(discount=0.4).build_table(DATA).scipy.toarray(), expected, atol=1e-6)


def test_scores_are_normalized_products_of_profile_and_table():
    fitted = cuvee.RandomWalk(discount=0.4).fit(DATA, 0)
    products = PAIRS @ fitted.table.scipy.toarray()
    expected = np.arcsinh(6 * products / (np.linalg.norm(products, 4, axis=1, keepdims=True) + 1e-20))
    np.testing.assert_allclose(estimate_all_pairs(fitted), expected, atol=1e-4)


@pytest.mark.parametrize("density", [0.15, 0.4, 0.9], ids=["sparse rows", "both kinds", "dense rows"])
def test_truncated_product_keeps_each_rows_largest_entries(density):
    random = np.random.default_rng(0)
    left, right = (random.random(shape) * (random.random(shape) < density) for shape in ((30, 20), (20, 50)))
    expected = left @ right
    expected[expected < np.sort(expected, axis=1)[:, [-5]]] = 0
    product = multiply_top_k(to_sparse(left), to_sparse(right), 5)
    np.testing.assert_allclose(product.scipy.toarray(), expected, atol=1e-5)


def test_neighbor_count_bounds_the_sources_of_each_item(monkeypatch):
    monkeypatch.setattr(ease, "_MIN_HEAD_COVERAGE", 2)
    table = ease.EASE(penalty=10.0, item_power=0.0, neighbor_count=5).build_table(DATA)
    assert np.bincount(table.indices).max() == 5
    with pytest.raises(SettingError, match="neighbor_count"):
        ease.EASE(neighbor_count=0)


def test_window_counts_equal_a_loop_over_the_events():
    before, after = np.array([0.5, 0.25]), np.array([3.0, 2.0, 1.0])
    expected = np.zeros((DATA.sizes[1], DATA.sizes[1]))
    for user in range(1, DATA.sizes[0]):
        rows = np.flatnonzero(DATA.codes[0] == user)
        items = DATA.codes[1][rows[np.argsort(DATA.time[rows])]]
        for lag, weight in enumerate(after, 1):
            np.add.at(expected, (items[:-lag], items[lag:]), weight)
        for lag, weight in enumerate(before, 1):
            np.add.at(expected, (items[lag:], items[:-lag]), weight)
    table = count_neighbors(DATA, before, after, np.ones(DATA.sizes[1]), 100)
    np.testing.assert_allclose(table.scipy.toarray(), expected, atol=1e-4)


def test_local_ridges_equal_non_negative_least_squares():
    gram = (PAIRS.T @ PAIRS)[1:21, 1:21]
    diagonal = 2 * gram.diagonal() + 30
    np.fill_diagonal(gram, 0)
    table = solve_neighborhood_ridges(to_sparse(gram), to_sparse(gram), diagonal).scipy.toarray()
    for target in range(20):
        sources = np.flatnonzero(gram[target])
        root = np.linalg.cholesky((gram + np.diag(diagonal))[np.ix_(sources, sources)])
        expected = nnls(root.T, np.linalg.solve(root, gram[target, sources]))[0]
        np.testing.assert_allclose(table[sources, target], expected, atol=2e-3)


def test_blocked_inverse_equals_lapack():
    factor = np.random.default_rng(0).standard_normal((700, 700))
    matrix = factor @ factor.T / 700 + np.eye(700)
    inverse = np.tril(matrix).astype(np.float32)
    invert_positive_definite(inverse)
    np.testing.assert_allclose(inverse, np.linalg.inv(matrix), atol=1e-4)


def test_a_sequence_predictor_without_times_names_the_option():
    with pytest.raises(cuvee.SettingError, match="UpNext needs a time column"):
        cuvee.UpNext().fit(replace(DATA, time=None), 0)
