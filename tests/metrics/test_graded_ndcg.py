"""NDCG with graded relevance."""

import numpy as np
import pytest
from sklearn.metrics import ndcg_score

from cuvee.metrics.ranking import compute_graded_ndcg


def test_ndcg_matches_scikit_learn_with_ties():
    scores, grades = np.random.default_rng(0).integers(4, size=(2, 6, 9)).astype(float)
    actual = compute_graded_ndcg(np.arange(6).repeat(9), scores.ravel(), grades.ravel(), 4)
    assert actual.mean() == pytest.approx(ndcg_score(grades, scores, k=4))
