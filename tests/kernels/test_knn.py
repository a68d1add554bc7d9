"""The neighbor kernels against NumPy implementations."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from cuvee.arrays import as_codes, as_floats
from cuvee.data.sparse import Sparse
from cuvee.kernels import knn_prediction
from cuvee.predictors.knn.similarity_index import CandidatePool, SimilarityIndex


@pytest.fixture
def random():
    return np.random.default_rng(0)


def generate_ratings(random, row_count, column_count, density):
    """Return a dense matrix with NaN for missing ratings, and its sparse form."""
    dense = as_floats(
        np.where(
            random.random((row_count, column_count)) < density, random.normal(size=(row_count, column_count)), np.nan
        )
    )
    return dense, Sparse.from_scipy(sparse.csr_array(np.nan_to_num(dense)))


def compute_similarities(dense, shrinkage):
    is_rated, values = ~np.isnan(dense) * 1.0, np.nan_to_num(dense).astype(float)
    shared_counts, squares, sums = is_rated @ is_rated.T, values**2 @ is_rated.T, values @ is_rated.T
    similarity = (
        values @ values.T / (np.sqrt(squares * squares.T) + 1e-30) * shared_counts / (shared_counts + shrinkage)
    )
    np.fill_diagonal(similarity, 0)
    return similarity, (sums - sums.T) / np.maximum(shared_counts, 1)


@pytest.mark.parametrize(("max_neighbors", "pool_codes"), [(60, range(60)), (5, range(60)), (60, range(1, 60, 3))])
def test_index_holds_the_most_similar_candidates_in_order(random, max_neighbors, pool_codes):
    dense, matrix = generate_ratings(random, 60, 40, 0.3)
    similarity, difference = compute_similarities(dense, 10.0)
    pool = CandidatePool(codes=as_codes(pool_codes), by_rater=Sparse.from_scipy(matrix.scipy[list(pool_codes)].T))
    index = SimilarityIndex.build(matrix, pool, 60, max_neighbors, 10.0)
    indptr, indices, values = index.similarities.arrays
    for entity in range(60):
        entries, candidates = slice(indptr[entity], indptr[entity + 1]), similarity[entity, pool_codes]
        assert_allclose(values[entries], np.sort(candidates[candidates > 0])[::-1][:max_neighbors], atol=2e-3)
        assert_allclose(values[entries], similarity[entity, indices[entries]], atol=1e-5)
        assert_allclose(index.differences[entries], difference[entity, indices[entries]], atol=1e-5)


def test_overflowing_sums_give_valid_codes():
    matrix = Sparse.from_scipy(sparse.csr_array(np.full((5, 4), 1e30)))
    assert set(
        SimilarityIndex.build(matrix, CandidatePool.select(matrix, matrix.transposed), 5, 3, 10.0).similarities.indices
    ) <= set(range(5))


def test_statistics_of_the_nearest_rated_neighbors_match_numpy(random):
    dense, matrix = generate_ratings(random, 30, 25, 0.6)
    by_rater, index = (
        matrix.transposed,
        SimilarityIndex.build(matrix, CandidatePool.select(matrix, matrix.transposed), 30, 30, 10.0),
    )
    similarity, difference = compute_similarities(dense, 10.0)
    time_matrix, rating_times = random.uniform(0, 1000, (25, 30)), np.zeros(len(by_rater.values))
    rating_times[:] = time_matrix[~np.isnan(dense.T)]
    entities, raters = as_codes(random.integers(30, size=200)), as_codes(random.integers(25, size=200))
    times = np.where(np.arange(200) % 4, random.uniform(0, 1000, 200), np.nan)
    out = np.zeros((knn_prediction.STATISTIC_COUNT, 200), np.float32)
    nearest = np.zeros((200, 2), np.int32), np.zeros((200, 2), np.float32), np.zeros((200, 2), np.float32)
    tables = (*index.similarities.arrays, index.differences), (*by_rater.arrays, rating_times)
    scratch = np.zeros(30, np.int32), np.empty(4, np.int64)
    knn_prediction.aggregate_neighbors(
        as_codes(range(200)), entities, raters, times, *tables, 0.1, 50.0, out, nearest, *scratch
    )

    for query, (entity, rater) in enumerate(zip(entities, raters, strict=True)):
        ranked = np.argsort(-similarity[entity])
        neighbors = ranked[(similarity[entity, ranked] > 0) & ~np.isnan(dense[ranked, rater])][:4]
        if not len(neighbors):
            assert not out[:, query].any()
            continue
        weights, residuals = similarity[entity, neighbors] ** 2, dense[neighbors, rater]
        slopes, recent_weights = residuals + difference[entity, neighbors], weights
        if query % 4:
            recent_weights = weights / np.sqrt(1 + np.abs(time_matrix[rater, neighbors] - times[query]) / 50)
        expected = {
            knn_prediction.NEAREST: slopes[0],
            knn_prediction.SIMILARITY: similarity[entity, neighbors[0]],
            knn_prediction.MEAN: weights @ residuals / (weights.sum() + 0.1),
            knn_prediction.SLOPE_ONE: weights @ slopes / (weights.sum() + 0.1),
            knn_prediction.RECENT_MEAN: recent_weights @ residuals / (recent_weights.sum() + 0.1),
            knn_prediction.WEIGHT: weights.sum(),
            knn_prediction.STD: np.sqrt(np.cov(slopes, aweights=weights, bias=True)),
        }
        assert_allclose(out[list(expected), query], list(expected.values()), atol=2e-3)
        assert nearest[0][query, : len(neighbors)].tolist() == neighbors[:2].tolist()


def test_interior_estimate_uses_the_rated_pairs_of_neighbors(random):
    dense, by_item = generate_ratings(random, 12, 15, 0.5)
    items, users = (
        (as_codes(random.integers(size, size=(40, 3))), *as_floats(random.uniform(0.1, 1, (2, 40, 3))))
        for size in (12, 15)
    )
    out = np.empty(40, np.float32)
    knn_prediction.estimate_interior(items, users, by_item.arrays, 0.1, out)
    pair_residuals = dense[items[0][:, :, None], users[0][:, None, :]]
    weights = np.sqrt(items[1][:, :, None] * users[1][:, None, :]) * ~np.isnan(pair_residuals)
    sums = np.nansum(weights * (items[2][:, :, None] + users[2][:, None, :] - pair_residuals), axis=(1, 2))
    assert_allclose(out, sums / (weights.sum(axis=(1, 2)) + 0.1), atol=1e-5)
