"""Pointwise metrics and their confidence intervals."""

import numpy as np
import pytest
from scipy import stats
from sklearn import metrics as reference

from cuvee.errors import DataError
from cuvee.metrics import pointwise
from cuvee.metrics.significance import compute_paired_difference


@pytest.mark.parametrize("weight", [None, np.arange(1, 501)], ids=["unweighted", "weighted"])
def test_metrics_agree_with_scikit_learn(weight):
    random = np.random.default_rng(0)
    probability = random.integers(1, 10, 500) / 10  # with many ties
    target = random.random(500) < probability
    for compute, compute_reference in {
        pointwise.compute_rmse: reference.root_mean_squared_error,
        pointwise.compute_mae: reference.mean_absolute_error,
        pointwise.compute_log_loss: reference.log_loss,
        pointwise.compute_auc: reference.roc_auc_score,
    }.items():
        assert compute(target, probability, weight) == pytest.approx(
            compute_reference(target, probability, sample_weight=weight)
        )


def test_degenerate_inputs_have_defined_results():
    assert np.isnan(pointwise.compute_auc([1, 1], [0.2, 0.3]))
    assert pointwise.compute_log_loss([1], [0]) == pytest.approx(16.118, abs=1e-3)
    assert pointwise.compute_mae(np.uint8([3]), np.uint8([1])) == 2
    assert compute_paired_difference([1, 2], [1, 2], [1, 2], ["a", "b"]) == (0, 0, 0)
    assert compute_paired_difference([1, 2], [1, 2], [2, 3], ["a", "a"]) == (-1, -np.inf, np.inf)


@pytest.mark.parametrize(
    ("target", "prediction"), [([], []), ([1, 0], [1]), ([1], [[1]]), ([1], [np.nan]), ([2], [0.5])]
)
def test_invalid_arrays_raise(target, prediction):
    with pytest.raises(DataError, match="must"):
        pointwise.compute_log_loss(target, prediction)


def test_calibration_by_hand():
    table = pointwise.compute_calibration([1, 0, 1, 0], [0.9, 0.1, 0.7, 0.3], bin_count=2)
    assert np.allclose(table, [[2, 2], [0.2, 0.8], [0, 1]])
    assert np.allclose(pointwise.compute_calibration([1, 0, 0, 0], [0.5] * 4), [[4], [0.5], [0.25]])


def test_with_a_row_for_each_user_the_interval_is_the_paired_t_tests():
    first, second = np.random.default_rng(1).uniform(0.1, 0.9, (2, 12))
    result = compute_paired_difference(np.ones(12), first, second, np.arange(12), "log_loss")
    assert result[1:] == pytest.approx(stats.ttest_rel(-np.log(first), -np.log(second)).confidence_interval())


def test_the_interval_covers_the_truth_when_errors_cluster_by_user():
    random, users = np.random.default_rng(2), np.repeat(np.arange(100), 20)
    truth, covered = np.sqrt(1.25) - np.sqrt(1.49), []
    for _ in range(400):
        first, second = random.normal(size=2000) + [[0.5], [0.7]] * random.normal(size=(2, 100))[:, users]
        result = compute_paired_difference(np.zeros(2000), first, second, users)
        covered.append(result.difference_lower < truth < result.difference_upper)
    assert 0.91 < np.mean(covered) < 0.98
