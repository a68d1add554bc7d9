"""Combiners on problems with planted regions."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import compute_rmse

import cuvee
from cuvee import storage
from cuvee.arrays import as_codes, as_floats
from cuvee.blending.combiners import list_combiner_names, resolve_combiner
from cuvee.blending.combiners.stacking import WeightedSum
from cuvee.blending.least_squares import BlendProblem, apply_weights

NAMES = [name for name in list_combiner_names() if name != "global"]
VARIANTS = {
    "1/MSE": cuvee.ErrorWeights(rule="inverse"),
    "no cross terms": cuvee.ErrorWeights(cross_terms=False),
    "error alone": cuvee.ErrorWeights(stacked=False),
    "spectrum by 1/MSE": cuvee.Spectrum(rule="inverse"),
    "votes": cuvee.PairClassifier(by="votes", members=3),
    "decision tree": cuvee.PairClassifier(classifier="tree"),
    "pruned": cuvee.RandomTrees(prune=True),
    "best trees": cuvee.RandomTrees(keep=0.2),
    "1/D": cuvee.RandomClusters(interpolation="inverse"),
    "best clusterings": cuvee.RandomClusters(keep=0.2),
}


def generate_problem(seed, is_in_region=lambda signals: signals[:, 0] > 0, row_count=6000):
    """Return a problem whose first estimate is the more accurate within the region, and the second elsewhere."""
    random = np.random.default_rng(seed)
    signals, truth = as_floats(random.normal(size=(row_count, 3))), random.normal(size=row_count)
    noise_scales = np.where(is_in_region(signals)[:, None], [0.1, 0.9], [0.9, 0.1])
    return BlendProblem(
        names=("first", "second"),
        values=as_floats(
            np.column_stack([truth[:, None] + noise_scales * random.normal(size=(row_count, 2)), np.ones(row_count)])
        ),
        signals=signals,
        target=as_floats(truth + 0.2 * random.normal(size=row_count)),
        importance=np.ones(row_count, np.float32),
        groups=as_codes(range(row_count)),
        levels=as_floats(np.linspace(-4, 4, 21)),
        prior_weights=np.array([1.0, 0, 0]),
    )


def generate_uninformative_problem(seed):
    return replace(generate_problem(seed), signals=generate_problem(seed + 1000).signals)


def compute_weights(fitted, problem):
    return fitted.weights(problem.values, problem.signals)


def compute_error(fitted, problem):
    return compute_rmse(apply_weights(compute_weights(fitted, problem), problem.values), problem.target)


def test_global_is_least_squares():
    problem = generate_problem(0)
    best = np.linalg.lstsq(problem.values, problem.target)[0]
    assert compute_weights(resolve_combiner("global").fit(problem, 0), problem)[0] == pytest.approx(best, abs=0.01)


def test_an_unknown_name_raises_with_the_valid_names():
    assert {"auto", "boosted", "clusters", "error", "network", "spectrum", "svm", "trees", "weighted"} <= set(NAMES)
    with pytest.raises(cuvee.SettingError, match=r"trees.*'forest'"):
        resolve_combiner("forest")


@pytest.mark.parametrize("name", [*NAMES, *VARIANTS])
def test_each_combiner_beats_global_on_planted_regions_and_can_be_saved(name, tmp_path):
    combiner, train, test = resolve_combiner(VARIANTS.get(name, name)), generate_problem(0), generate_problem(1)
    fitted = combiner.fit(train, 0)
    assert compute_error(fitted, test) < 0.97 * compute_error(cuvee.Global().fit(train, 0), test)
    storage.save((combiner, fitted), tmp_path / "fitted")
    assert np.array_equal(compute_weights(storage.load(tmp_path / "fitted")[1], test), compute_weights(fitted, test))
    single_row = compute_weights(fitted, test.take(slice(5, 6)))
    assert np.allclose(single_row, compute_weights(fitted, test)[5:6], atol=1e-4)


def test_cross_terms_find_regions_that_no_single_signal_shows():
    train, test = (generate_problem(seed, lambda signals: signals[:, 0] * signals[:, 1] > 0) for seed in (0, 1))
    crossed, plain = (compute_error(cuvee.ErrorWeights(cross_terms=on).fit(train, 0), test) for on in (True, False))
    assert crossed < 0.8 * plain


@pytest.mark.parametrize("cls", [cuvee.RandomTrees, cuvee.RandomClusters])
def test_an_ensemble_drops_its_poor_members(cls):
    train, test = generate_problem(0), generate_problem(1)
    assert compute_error(cls(keep=0.2).fit(train, 0), test) < compute_error(cls(keep=1.0).fit(train, 0), test)


def test_pruning_prunes_noise_and_spares_regions():
    def count_leaves(problem, prune):
        forest = cuvee.RandomTrees(prune=prune, damping=10.0).fit(problem, 0)
        return np.mean([len(np.unique(tree.leaves, axis=0)) for tree in forest.trees])

    assert count_leaves(generate_uninformative_problem(0), True) < 0.8 * count_leaves(
        generate_uninformative_problem(0), False
    )
    assert count_leaves(generate_uninformative_problem(0), True) < count_leaves(generate_problem(0), True)


def test_folds_keep_a_group_together():
    problem = replace(generate_problem(0), groups=as_codes(np.arange(6000) // 10))
    folds = problem.assign_folds(3, 0).reshape(-1, 10)
    assert not np.ptp(folds, axis=1).any() and np.bincount(folds[:, 0]).tolist() == [200] * 3


def test_a_nested_sum_with_merged_members_equals_the_sum_of_its_members():
    problem = generate_problem(0, row_count=1000)
    combiners = cuvee.NeuralNetwork(steps=20), cuvee.BoostedTrees(trees=4), cuvee.Global()
    members = [combiner.fit(generate_problem(seed, row_count=1000), seed) for seed in (1, 2) for combiner in combiners]
    inner = WeightedSum(members=tuple(members[:3]), factors=(0.2, -0.4, 0.6))
    total = WeightedSum(members=(inner, *members[3:]), factors=(0.5, 0.7, 0.1, 0.3))
    inputs = problem.values, problem.signals
    expected = np.tensordot([0.1, -0.2, 0.3, 0.7, 0.1, 0.3], [member.weights(*inputs) for member in members], 1)
    np.testing.assert_allclose(total.weights(*inputs), expected, atol=1e-5)
    np.testing.assert_allclose(total.compute_scores(*inputs), apply_weights(expected, problem.values), atol=1e-4)
