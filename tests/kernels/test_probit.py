"""The ordered-probit kernel against the truncated normal distribution of SciPy."""

import numpy as np
import pytest
from numpy.testing import assert_allclose
from scipy import stats

from cuvee.arrays import as_codes, as_floats, as_longs
from cuvee.kernels.probit import draw_latent


@pytest.fixture
def rng():
    return np.random.default_rng(0)


def build_indptr(*counts):
    return as_longs(np.cumsum([0, *counts]))


THRESHOLDS = as_floats([[-np.inf, -0.8, 0.1, 1.2, np.inf]])


def run_draw_latent(classes, scores, weights, noise_scale, row_weights=()):
    observations, latent = as_floats(np.column_stack([-scores, weights])), np.zeros(len(classes), np.float32)
    derivatives = np.zeros((1, 5, 2))
    draw_latent(
        build_indptr(len(classes)),
        as_codes(classes),
        as_floats(row_weights),
        THRESHOLDS,
        observations,
        latent,
        3,
        noise_scale,
        derivatives,
    )
    assert_allclose(latent - observations[:, 0], scores, atol=1e-4)
    return latent, derivatives[0, 1:-1]


def test_latent_variables_follow_the_truncated_normal(rng):
    classes, scores, weights = rng.integers(4, size=5000), rng.normal(size=5000), rng.uniform(0.5, 2, 5000)

    def compute_bounds(thresholds):
        return [(thresholds[classes + side] - scores) * np.sqrt(weights) for side in (0, 1)]

    def compute_log_likelihood(thresholds):
        low, high = compute_bounds(thresholds)
        return np.log(stats.norm.cdf(high) - stats.norm.cdf(low)).sum()

    low, high = compute_bounds(THRESHOLDS[0])
    low_cdf, mass = stats.norm.cdf(low), stats.norm.cdf(high) - stats.norm.cdf(low)
    means, derivatives = run_draw_latent(classes, scores, weights, 0.0)
    assert_allclose(means, scores + (stats.norm.pdf(low) - stats.norm.pdf(high)) / mass / np.sqrt(weights), atol=1e-3)
    drawn = (run_draw_latent(classes, scores, weights, 1.0)[0] - scores) * np.sqrt(weights)
    assert stats.kstest((stats.norm.cdf(drawn) - low_cdf) / mass, "uniform").pvalue > 0.01
    above, center, below = np.array(
        [[compute_log_likelihood(THRESHOLDS[0] + h * e) for e in np.eye(5)[1:-1]] for h in (1e-3, 0, -1e-3)]
    )
    assert_allclose(
        derivatives, np.column_stack([(above - below) / 2e-3, (2 * center - above - below) / 1e-6]), rtol=0.01
    )
    same_means, tripled = run_draw_latent(classes, scores, 3 * weights, 0.0, row_weights=np.full(5000, 3))
    assert np.allclose(same_means, means, atol=1e-4) and np.allclose(tripled, 3 * derivatives, rtol=1e-3)


@pytest.mark.parametrize("noise_scale", [0.0, 1.0])
def test_latent_variables_are_finite_far_from_their_thresholds(noise_scale):
    latent, derivatives = run_draw_latent(
        np.tile(np.arange(4), 2), np.repeat([-60.0, 60.0], 4), np.full(8, 9), noise_scale
    )
    assert np.isfinite(latent).all() and np.isfinite(derivatives).all()
