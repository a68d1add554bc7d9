"""Profiles, trends, repeats and the sequence factorization's gradients, against hand-worked cases and NumPy twins."""

import numpy as np
import pytest
from event_datasets import build_events, estimate_all_pairs

import cuvee
from cuvee.arrays import allocate_aligned, as_codes, as_floats, as_longs, pad_columns
from cuvee.kernels.sequence_factorization import compute_softmax_gradients, encode_histories
from cuvee.predictors.sequences import Profile, Sequences


def test_a_basket_shares_the_weights_of_its_lags():
    data = build_events([1, 1, 1, 1, 2], [1, 2, 3, 4, 1], time=[1, 2, 2, 3, 2])
    profiles = Sequences.from_dataset(data).build_profiles((Profile(decay=0.5),), as_codes([1, 0]))
    np.testing.assert_allclose(profiles.scipy.toarray(), [[0, 0.125, 0.375, 0.375, 1], [0] * 5])


def test_trends_equal_decayed_counts_as_of_each_users_last_event():
    random = np.random.default_rng(0)
    users, items = random.integers(1, 200, 1024), random.integers(1, 9, 1024)
    fitted = cuvee.Trending().fit(build_events(users, items, time=np.arange(1024)), 0)

    def compute_trend(last_event):
        decays = 0.5 ** ((last_event - np.arange(last_event + 1)) / 1024 / 0.04)
        return np.log(0.5 + np.bincount(items[: last_event + 1], decays, 9))

    np.testing.assert_allclose(estimate_all_pairs(fitted, "trending, slow")[1], compute_trend(1023), atol=1e-4)
    as_of_last = estimate_all_pairs(fitted, "trending, slow", is_next_event=True)
    for user in users[:20]:
        np.testing.assert_allclose(as_of_last[user], compute_trend(np.flatnonzero(users == user)[-1]), atol=1e-4)


def test_repeat_statistics_of_a_hand_worked_history():
    # User 1 has the baskets {1, 1, 2}, {1} and {3}.
    data = build_events([1, 1, 1, 1, 1, 2], [1, 1, 2, 1, 3, 4], time=[1, 1, 1, 2, 3, 2])
    fitted = cuvee.Repeats().fit(data, 0)
    expected = {
        "repeat count": np.log1p([0, 2, 1, 1, 0]),
        "repeat recency": [0, 1 / 2, 1 / 3, 1, 0],
        "repeat count, last baskets": np.sqrt([0, 0.6 + 0.36, 0.36, 1, 0]),
    }
    for name, values in expected.items():
        assert estimate_all_pairs(fitted, name)[1] == pytest.approx(values, abs=1e-6), name


def test_popularity_counts_users_and_not_events():
    fitted = cuvee.Popularity().fit(build_events([1, 1, 1, 2, 3], [1, 1, 1, 2, 2]), 0)
    assert estimate_all_pairs(fitted)[1] == pytest.approx(np.log1p([0, 1, 2]))


def test_history_encoding_and_softmax_gradients_equal_numpy():
    random = np.random.default_rng(0)
    vectors = pad_columns(random.standard_normal((12, 8)) / 8**0.5)
    items, lag_weights = as_codes(random.integers(12, size=10)), as_floats([1, 0.5, 0.25])
    queries, factors = allocate_aligned(2, 8), np.empty(2, np.float32)
    encode_histories(as_longs([0, 6]), as_longs([6, 8]), items, lag_weights, vectors, 2.0, queries, factors)
    sums = np.array([lag_weights @ vectors[items[[5, 4, 3]]], lag_weights[:2] @ vectors[items[[7, 6]]]])
    np.testing.assert_allclose(queries, 2 * sums / np.linalg.norm(sums, axis=1, keepdims=True), atol=1e-4)

    targets, negatives = as_codes([1, 2]), as_codes([3, 4, 5, 6])
    logits, target_gradients = queries @ vectors[negatives].T, np.empty(2, np.float32)
    odds = np.exp(np.column_stack([np.einsum("ij,ij->i", queries, vectors[targets]), logits]))
    expected = odds / odds.sum(axis=1, keepdims=True) - np.eye(5)[0]
    compute_softmax_gradients(queries, targets, negatives, vectors, logits, target_gradients)
    np.testing.assert_allclose(np.column_stack([target_gradients, logits]), expected, atol=0.01)
