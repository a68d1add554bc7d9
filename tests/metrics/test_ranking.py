"""Metrics of ranked lists, against hand-computed values and scikit-learn."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score, roc_auc_score

from cuvee.arrays import as_codes
from cuvee.metrics.ranking import (
    compute_auc_by_user,
    compute_catalog_metrics,
    compute_graded_ndcg,
    compute_ranking_metrics,
)


def test_two_relevant_items_at_ranks_one_and_four():
    hits, relevant_counts = np.array([[True, False, False, True, False]]), np.array([2])
    assert compute_ranking_metrics(hits, relevant_counts, 2)["precision"] == 0.5
    metrics = {name: values[0] for name, values in compute_ranking_metrics(hits, relevant_counts, 5).items()}
    assert metrics == pytest.approx({"precision": 0.4, "recall": 1, "ndcg": 0.8772, "map": 0.75}, abs=5e-5)


def test_a_short_list_is_scored_at_the_full_cutoff():
    metrics = compute_ranking_metrics(np.array([[True]]), np.array([2]), 4)
    assert (metrics["precision"], metrics["ndcg"]) == (0.25, pytest.approx(1 / (1 + 1 / np.log2(3))))


def test_catalog_metrics_ignore_padding():
    metrics = compute_catalog_metrics(as_codes([[1, 2], [1, 0]]), np.array([0, 7, 1, 3, 0]), 7)
    assert metrics == pytest.approx({"coverage": 2 / 4, "novelty": (0 + 2 + 0) / 3})


def test_auc_agrees_with_scikit_learn_and_is_a_half_for_a_constant():
    random = np.random.default_rng(0)
    users, scores, is_relevant = random.integers(5, size=300), random.integers(6, size=300), random.random(300) < 0.3
    expected = [roc_auc_score(is_relevant[users == user], scores[users == user]) for user in range(5)]
    assert compute_auc_by_user(users, scores, is_relevant) == pytest.approx(expected)
    assert compute_auc_by_user(users, 0 * scores, is_relevant) == pytest.approx([0.5] * 5)


def test_graded_ndcg_agrees_with_scikit_learn_on_ties():
    relevance, scores = np.random.default_rng(0).integers(4, size=(2, 6, 12)).astype(float)
    expected = [ndcg_score([gains], [values], k=5) for gains, values in zip(relevance, scores, strict=True)]
    lists = as_codes(np.arange(6).repeat(12))
    assert compute_graded_ndcg(lists, scores.ravel(), relevance.ravel(), 5) == pytest.approx(expected)
