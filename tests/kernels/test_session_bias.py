"""The session-bias kernel against a NumPy implementation."""

import numpy as np
import pytest
from numpy.testing import assert_allclose

from cuvee.arrays import LANES, allocate_aligned, as_codes, as_floats, as_longs
from cuvee.kernels.session_bias import WINDOW_RADIUS, sum_nearby_ratings


@pytest.fixture
def random():
    return np.random.default_rng(0)


def test_sums_of_nearby_ratings_match_numpy(random):
    indptr, values = as_longs([0, 0, 3, 53]), as_floats(random.normal(size=(53, 3)))
    times = np.concatenate([np.sort(random.uniform(0, 100, count)) for count in (3, 50)])
    users, query_times = as_codes([0, 1, 1, 2, 2, 2, 2]), np.array([5, -9, 50, 50, 200, times[9], np.nan])
    decay_rates, sums, distances = (
        as_floats(random.random(LANES)),
        allocate_aligned(7, 3, LANES),
        np.full((2, 7), np.inf, np.float32),
    )
    sum_nearby_ratings(indptr, times, values, users, query_times, decay_rates, sums, distances)
    for query, (user, query_time) in enumerate(zip(users, query_times, strict=True)):
        user_rows = np.arange(indptr[user], indptr[user + 1])
        before, after = user_rows[times[user_rows] < query_time], user_rows[times[user_rows] >= query_time]
        window = np.concatenate([before[-WINDOW_RADIUS:], after[:WINDOW_RADIUS]])
        weights = (1 + np.abs(times[window] - query_time)[:, None] * decay_rates) ** -2
        assert_allclose(sums[query], values[window].T @ weights, atol=1e-5)
        expected_distances = [np.abs(times[rows] - query_time).min(initial=np.inf) for rows in (before, after)]
        assert_allclose(distances[:, query], expected_distances, rtol=1e-6)
