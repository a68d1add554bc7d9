"""The boosted tree learner against exhaustive search, a NumPy evaluator and planted functions."""

from dataclasses import replace

import numpy as np
import pytest

from cuvee.errors import ModelFileError, SettingError
from cuvee.trees.binning import bin_features, compute_thresholds
from cuvee.trees.boosting import Examples, GradientBoosting
from cuvee.trees.objectives import LambdaRankLoss, LogisticLoss, SoftmaxLoss, SquaredLoss
from cuvee.utils.parallel import limit_threads


def generate_rows(row_count, seed=0, column_count=4):
    features = np.random.default_rng(seed).normal(size=(row_count, column_count)).astype(np.float32)
    return features, np.float32(2) * (features[:, 0] > 0) * np.sign(features[:, 1]) + features[:, 2]


@pytest.fixture(scope="module")
def ensemble():
    features, targets = generate_rows(2000)
    return GradientBoosting(max_trees=60).fit(Examples(features, SquaredLoss(targets)))


@pytest.mark.parametrize("seed", range(3))
def test_first_split_matches_exhaustive_search(seed):
    rng = np.random.default_rng(seed)
    features = rng.integers(0, 12, (203, 3)).astype(np.float32)
    targets, weights = rng.normal(size=203).astype(np.float32), rng.uniform(0.5, 2, 203).astype(np.float32)
    candidates = [
        np.where(mask, *(np.average(targets[side], weights=weights[side]) for side in (mask, ~mask)))
        for mask in (features[:, column] > value for column in range(3) for value in range(11))
    ]
    expected = min(candidates, key=lambda scores: weights @ (scores - targets) ** 2)
    settings = GradientBoosting(max_trees=1, max_leaves=2, learning_rate=1, min_leaf_rows=1, regularization=0)
    fitted = settings.fit(Examples(features, SquaredLoss(targets, weights)))
    np.testing.assert_allclose(fitted.predict(features), expected, atol=1e-5)


@pytest.mark.parametrize("row_count", [0, 1, 257, 17_000])
def test_prediction_matches_numpy_evaluation(ensemble, row_count):
    features, _ = generate_rows(row_count, seed=1)
    expected = np.full(row_count, ensemble.base_score)
    for tree, start in enumerate(ensemble.indptr[:-1]):
        leaves = np.zeros(row_count, int)
        for split in range(start, ensemble.indptr[tree + 1]):
            is_right = features[:, ensemble.split_columns[split]] > ensemble.thresholds[split]
            leaves[is_right & (leaves == ensemble.split_leaves[split])] = split - start + 1
        expected += ensemble.leaf_values[start + tree + leaves]
    np.testing.assert_allclose(ensemble.predict(features), expected, atol=1e-4)


def test_planted_interaction_is_recovered(ensemble):
    features, targets = generate_rows(1000, seed=1)
    assert np.mean((ensemble.predict(features) - targets) ** 2) < 0.03 * targets.var()
    assert ensemble.column_gains[3] < 0.01 * ensemble.column_gains[:3].min()


def test_result_does_not_depend_on_thread_count():
    features, targets = generate_rows(30_000, column_count=100)
    settings = GradientBoosting(max_trees=2, row_fraction=0.8, column_fraction=0.5, max_tree_columns=90)
    predictions = []
    for thread_count in (1, 3):
        with limit_threads(thread_count):
            predictions.append(settings.fit(Examples(features, SquaredLoss(targets))).predict(features))
    np.testing.assert_array_equal(*predictions)


def test_early_stopping_keeps_no_tree_if_initial_scores_are_exact():
    (features, targets), (validation_features, validation_targets) = generate_rows(500), generate_rows(500, seed=1)
    noisy_targets = targets + np.random.default_rng(2).normal(size=500).astype(np.float32)
    fitted = GradientBoosting().fit(
        Examples(features, SquaredLoss(noisy_targets), targets),
        Examples(validation_features, SquaredLoss(validation_targets), validation_targets),
    )
    fitted.check()
    assert fitted.tree_count == 0
    assert not fitted.predict(features).any()


def test_logistic_scores_are_log_odds_and_nan_is_a_value():
    features = np.repeat([np.nan, -5, np.inf], 100).astype(np.float32)[:, None]
    targets = (np.tile(np.arange(100), 3) < np.repeat([80, 10, 50], 100)).astype(np.float32)
    fitted = GradientBoosting(max_trees=40, learning_rate=0.5).fit(Examples(features, LogisticLoss(targets)))
    np.testing.assert_allclose(fitted.predict(features[::100]), np.log([4, 1 / 9, 1]), atol=1e-3)


def test_bins_are_quantiles():
    features, _ = generate_rows(25_600)
    thresholds = compute_thresholds(features, np.random.default_rng(0))
    bins = bin_features(features, thresholds)
    np.testing.assert_array_equal(bins[:, 1], np.searchsorted(thresholds[1], features[:, 1]))
    np.testing.assert_allclose(np.bincount(bins[:, 1]), 100, atol=2)


@pytest.mark.parametrize("loss_type", [SoftmaxLoss, LambdaRankLoss])
def test_listwise_objectives_rank_the_best_row_first(loss_type):
    def create_examples(seed):
        features, utilities = generate_rows(3000, seed)
        groups = utilities.reshape(-1, 10)
        gains = (groups == groups.max(axis=1, keepdims=True)).ravel().astype(np.float32)
        return Examples(features, loss_type(gains, np.arange(0, 3001, 10)))

    test = create_examples(2)
    fitted = GradientBoosting(max_trees=60, max_leaves=8).fit(create_examples(0), create_examples(1))
    top_rows = fitted.predict(test.features).reshape(-1, 10).argmax(axis=1) + np.arange(0, 3000, 10)
    assert test.objective.targets[top_rows].mean() > 0.75


def test_softmax_derivatives_match_finite_differences():
    loss = SoftmaxLoss(np.float32([1, 0, 2, 0, 0, 0, 1]), np.array([0, 3, 3, 5, 7]))
    scores = np.random.default_rng(0).normal(size=7).astype(np.float32)
    upper, lower = (
        4 * np.array([loss.compute_loss(scores + sign * step) for step in np.eye(7, dtype=np.float32) / 20])
        for sign in (1, -1)
    )
    gradients, hessians = loss.compute_derivatives(scores)
    np.testing.assert_allclose(gradients, (upper - lower) * 10, atol=1e-3)
    np.testing.assert_allclose(hessians, (upper + lower - 8 * loss.compute_loss(scores)) * 400, atol=2e-3)


def test_lambdarank_matches_hand_computed_pair():
    loss = LambdaRankLoss(np.float32([1, 0]), np.array([0, 2]))
    swap_change = 1 - 1 / np.log2(3)
    gradients, hessians = loss.compute_derivatives(np.zeros(2, np.float32))
    np.testing.assert_allclose(gradients, [-swap_change / 2, swap_change / 2], rtol=1e-6)
    np.testing.assert_allclose(hessians, swap_change / 4, rtol=1e-6)
    assert loss.compute_loss(np.zeros(2, np.float32)) == pytest.approx(swap_change)
    assert loss.compute_loss(np.float32([1, 0])) == 0


@pytest.mark.parametrize("name", ["indptr", "split_leaves", "thresholds", "leaf_values"])
def test_check_rejects_truncated_arrays(ensemble, name):
    with pytest.raises(ModelFileError, match="TreeEnsemble"):
        replace(ensemble, **{name: getattr(ensemble, name)[:-1]}).check()


def test_mismatched_shapes_are_rejected(ensemble):
    features, targets = generate_rows(10)
    with pytest.raises(ModelFileError, match="the trees' columns"):
        ensemble.predict(features[:, :2])
    with pytest.raises(SettingError, match=r"shape \(9, 4\), got \(10, 4\)"):
        GradientBoosting().fit(Examples(features, SquaredLoss(targets[:9])))
    with pytest.raises(SettingError, match="indptr must be"):
        SoftmaxLoss(targets, np.array([0, 11]))
