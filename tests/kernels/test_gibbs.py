"""The Gibbs kernels against closed-form conditional distributions."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import sparse

from cuvee.arrays import allocate_aligned, as_codes, as_floats, as_longs, pad_columns
from cuvee.data.sparse import Sparse
from cuvee.kernels import gibbs
from cuvee.kernels.normal_equations import BATCH

PADDED_DIM = 16
OVER_RELAXED_DRAW = 1.6, 0.8


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_indptr(*counts):
    return as_longs(np.cumsum([0, *counts]))


def draw_observations(rng, rows):
    return as_floats(np.column_stack([rng.normal(size=rows), rng.uniform(0.5, 2, rows)]))


def draw_vectors(
    indptr, partner_rows, observations, table, vectors, means, precision, active_dim, step_parameters, seed=0
):
    second_moments, score_variances = np.ones(PADDED_DIM, np.float32), np.zeros(len(vectors), np.float32)
    scratch = allocate_aligned(BATCH + PADDED_DIM + 4, PADDED_DIM)
    gibbs.draw_vectors(
        indptr,
        partner_rows,
        observations,
        table,
        vectors,
        means,
        precision,
        second_moments,
        active_dim,
        seed,
        step_parameters,
        score_variances,
        scratch,
        (0, 0),
    )


def build_regression(rng, active_dim, rows, partner_count=1):
    table = allocate_aligned(30, PADDED_DIM)
    precision = np.eye(PADDED_DIM)
    root = rng.normal(size=(2 * active_dim, active_dim))
    table[:, :active_dim] = rng.normal(size=(30, active_dim))
    precision[:active_dim, :active_dim] = root.T @ root / active_dim
    codes = tuple(as_codes(rng.integers(30, size=rows)) for _ in range(partner_count))
    design = sum(table[column, :active_dim] for column in codes).astype(float)
    design[:, 0] = 1
    return table, as_floats(precision), codes, design, draw_observations(rng, rows)


@pytest.mark.parametrize(("active_dim", "partner_count"), [(16, 1), (5, 1), (11, 2)])
def test_conditional_mean_is_ridge_regression_and_updates_the_residuals(rng, active_dim, partner_count):
    indptr = build_indptr(1, 0, BATCH, 2 * BATCH + 3)
    table, precision, codes, design, observations = build_regression(rng, active_dim, indptr[-1], partner_count)
    vectors, means = allocate_aligned(4, PADDED_DIM), allocate_aligned(4, PADDED_DIM)
    vectors[:, :active_dim], means[:, :active_dim] = rng.normal(size=(2, 4, active_dim))
    row_entities, before = np.arange(4).repeat(np.diff(indptr)), vectors.copy()
    target = observations[:, 0] + (design * vectors[row_entities, :active_dim]).sum(axis=1)

    draw_vectors(indptr, codes, observations, table, vectors, means, precision, active_dim, gibbs.CONDITIONAL_MEAN)
    prior = precision[:active_dim, :active_dim]
    for entity in (0, 2, 3):
        row_mask = row_entities == entity
        weighted = design[row_mask].T * observations[row_mask, 1]
        expected = np.linalg.solve(
            prior + weighted @ design[row_mask], prior @ means[entity, :active_dim] + weighted @ target[row_mask]
        )
        assert_allclose(vectors[entity, :active_dim], expected, atol=1e-3)
    assert not vectors[:, active_dim:].any() and np.array_equal(vectors[1], before[1])
    assert_allclose(observations[:, 0], target - (design * vectors[row_entities, :active_dim]).sum(axis=1), atol=1e-3)


def test_draws_have_the_conditional_covariance(rng):
    active_dim, entity_count = 4, 8000
    table, precision, (codes,), design, observations = build_regression(rng, active_dim, 6)
    vectors, indptr = allocate_aligned(entity_count, PADDED_DIM), build_indptr(*[6] * entity_count)
    repeated = (np.tile(codes, entity_count),), np.tile(observations, (entity_count, 1))
    for seed, step_parameters in zip(
        rng.integers(2**62, size=2).tolist(), (gibbs.INDEPENDENT_DRAW, OVER_RELAXED_DRAW), strict=True
    ):
        draw_vectors(
            indptr, *repeated, table, vectors, np.zeros_like(vectors), precision, active_dim, step_parameters, seed
        )
    weighted = design.T * observations[:, 1]
    posterior = precision[:active_dim, :active_dim] + weighted @ design
    whitened = (
        vectors[:, :active_dim] - np.linalg.solve(posterior, weighted @ observations[:, 0])
    ) @ np.linalg.cholesky(posterior)
    assert_allclose(whitened.mean(axis=0), 0, atol=0.05)
    assert_allclose(np.cov(whitened.T), np.eye(active_dim), atol=0.06)


@pytest.mark.parametrize("noise_scale", [0.0, 1.0])
def test_effects_are_drawn_around_their_shrunk_means(rng, noise_scale):
    counts = rng.integers(1, 5, 4000)
    row_entities, observations = np.arange(len(counts)).repeat(counts), draw_observations(rng, counts.sum())
    effects, sums = as_floats(rng.normal(size=len(counts))), np.ones(len(counts), np.float32)
    target, weight = observations[:, 0] + effects[row_entities], np.bincount(row_entities, observations[:, 1])
    means = np.bincount(row_entities, observations[:, 1] * target) / (weight + 3)

    statistics = gibbs.draw_effects(build_indptr(*counts), observations, effects, sums, 3.0, 5, (1.0, noise_scale))
    assert_allclose(sums, 1 + means, atol=1e-5)
    assert_allclose(statistics, [np.sum(weight / (weight + 3)), means @ means], rtol=1e-4)
    assert_allclose(observations[:, 0], target - effects[row_entities], atol=1e-5)
    assert np.sqrt(np.mean((effects - means) ** 2 * (weight + 3))) == pytest.approx(noise_scale, abs=0.04)


def test_sum_squares_scale_weights_and_gather_words(rng):
    indptr, observations, out = build_indptr(3, 0, 20), draw_observations(rng, 23), np.ones(3)
    row_entities, before, factors = np.arange(3).repeat([3, 0, 20]), observations.copy(), as_floats([2, 3, 5])
    gibbs.sum_squares(indptr, observations, out)
    assert_allclose(out, np.bincount(row_entities, before[:, 1] * before[:, 0] ** 2), rtol=1e-5)
    gibbs.scale_weights(indptr, observations, factors)
    assert_allclose(observations, before * np.column_stack([np.ones(23), factors[row_entities]]), rtol=1e-6)
    order, gathered = as_codes(rng.permutation(23)), np.empty_like(observations)
    gibbs.gather_words(observations.view(np.int64).ravel(), order, gathered.view(np.int64).ravel())
    assert np.array_equal(gathered, observations[order])


def test_feature_map_draws_follow_the_ridge_posterior(rng):
    features = as_floats(rng.normal(size=(40, 5)) * (rng.random((40, 5)) < 0.6))
    targets, groups = as_floats(rng.normal(size=(40, gibbs.BLOCK_DIM))), as_codes([0, 0, 1, 1, 1])
    shrinkage, norms = as_floats([[2] * gibbs.BLOCK_DIM, [30] * gibbs.BLOCK_DIM]), np.square(features).sum(axis=0)
    residuals = pad_columns(targets)
    matrix = allocate_aligned(5, gibbs.BLOCK_DIM)
    statistics = allocate_aligned(2, 2, gibbs.BLOCK_DIM)
    layout, draws = (*Sparse.from_scipy(sparse.csr_array(features.T)).arrays, norms, groups), []
    for seed in rng.integers(2**62, size=2000).tolist():
        gibbs.draw_feature_map(
            *layout,
            shrinkage,
            residuals,
            matrix,
            seed,
            OVER_RELAXED_DRAW,
            statistics,
            np.empty_like(matrix),
            allocate_aligned(gibbs.BLOCK_DIM),
        )
        draws.append(matrix.copy())
    covariance = np.linalg.inv(features.T @ features + np.diag(shrinkage[groups, 0]))
    assert_allclose(np.mean(draws, axis=0), covariance @ features.T @ targets, atol=0.03)
    assert_allclose(np.var(draws, axis=0).mean(axis=1), np.diag(covariance), rtol=0.05)
    assert_allclose(residuals, targets - features @ matrix, atol=1e-3)
    assert_allclose(statistics[0, :, 0] / 2000, np.bincount(groups, norms / (norms + shrinkage[groups, 0])), rtol=1e-3)


def test_effect_lookup_is_restricted_to_the_entity():
    out, table = np.zeros(6, np.float32), (build_indptr(2, 0, 1), as_longs([3, 8, 9]), as_floats([1, 2, 4]))
    gibbs.find_effects(*table, as_codes([0, 0, 0, 1, 2, 2]), as_longs([8, 5, 9, 9, 9, 10]), out)
    assert_allclose(out, [2, np.nan, np.nan, np.nan, 4, np.nan])
