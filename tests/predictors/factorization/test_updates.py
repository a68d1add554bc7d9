"""Warm starts, fold-in and difficult targets, for every solver."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.sparse import csr_array

import cuvee
from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import ITEM, USER, Dataset, Features, Mode
from cuvee.data.sparse import Sparse
from cuvee.predictors.factorization.warm_start import compute_rotation, compute_sketches, estimate_changed_fractions

USER_COUNT, ITEM_COUNT, TRAIN_COUNT, TEST_COUNT = 150, 100, 5000, 5000
GIBBS = cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=24))
SGD = cuvee.Factorization(rank=8, solver="sgd")
CASES = {
    "gibbs": (GIBBS, "ratings"),
    "ordinal": (cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=24, ordinal=True)), "ratings"),
    "gibbs clicks": (GIBBS, "clicks"),
    "crossed": (cuvee.Crossed(factorization=GIBBS), "ratings"),
    "sgd": (SGD, "ratings"),
    "sgd clicks": (SGD, "clicks"),
    "sgd ranking": (cuvee.Factorization(rank=8, solver=cuvee.SGD(loss="ranking")), "ratings"),
    "als": (cuvee.Factorization(rank=6, solver=cuvee.ALS(confidence=1, penalty=4, feature_penalty=1)), "implicit"),
}


@cache
def generate_scores():
    """Return distinct pairs in random order, with scores of rank 2 and unit variance as their target."""
    rng = np.random.default_rng(0)
    pairs = rng.permutation(USER_COUNT * ITEM_COUNT)[: TRAIN_COUNT + TEST_COUNT]
    users, items = (as_codes(codes + 1) for codes in np.divmod(pairs, ITEM_COUNT))
    scores = np.vecdot(rng.normal(size=(USER_COUNT + 1, 2))[users], rng.normal(size=(ITEM_COUNT + 1, 2))[items])
    modes = Mode(name="user", size=USER_COUNT + 1), Mode(name="item", size=ITEM_COUNT + 1)
    return Dataset(modes=modes, codes=(users, items), target=as_floats(scores / scores.std()))


@cache
def generate_rows(feedback):
    """Return training rows and test rows. Implicit events are the clicks, and their test rows include the others."""
    data = generate_scores()
    noisy = data.target + np.random.default_rng(1).normal(0, 0.7, len(data))
    target = np.clip(np.round(3 + noisy), 1, 5) if feedback == "ratings" else noisy > 0
    data = replace(data, target=as_floats(target), feedback=feedback)
    train, test = data.take(slice(TRAIN_COUNT)), data.take(slice(TRAIN_COUNT, None))
    return (train.take(train.target > 0) if feedback == "implicit" else train), test


def predict(fitted, rows):
    return fitted.estimate(rows.queries).get_main()[1].astype(float)


def compute_error(fitted, rows):
    """Return the log loss for clicks, and otherwise the RMSE."""
    estimates = predict(fitted, rows)
    if rows.feedback == "clicks":
        return -np.mean(np.log(np.where(rows.target > 0, estimates, 1 - estimates).clip(1e-7)))
    return np.sqrt(np.mean((estimates - rows.target) ** 2))


def compute_median_cosine(first, second, mode):
    return np.median(np.vecdot(first.get_unit_vectors(mode), second.get_unit_vectors(mode)))


@pytest.mark.parametrize("name", CASES)
def test_many_small_updates_match_a_refit_and_keep_the_basis(name):
    predictor, feedback = CASES[name]
    train, test = generate_rows(feedback)
    initial = fitted = predictor.fit(train.take(slice(-150)), 0)
    for update in range(1, 31):
        fitted = fitted.refit(train.take(slice(len(train) - 150 + 5 * update)), update)
        if update == 7:
            assert compute_median_cosine(initial, fitted, ITEM) > 0.95
            assert compute_median_cosine(initial, fitted, USER) > 0.9
    fitted.check()
    assert fitted.get_vectors(ITEM)[0].shape == initial.get_vectors(ITEM)[0].shape
    refit_error = np.mean([compute_error(predictor.fit(train, seed), test) for seed in range(3)])
    assert compute_error(fitted, test) < 1.01 * refit_error


@pytest.mark.parametrize("name", ["gibbs", "ordinal", "gibbs clicks", "sgd", "als"])
def test_update_learns_new_users_as_well_as_a_refit(name):
    predictor, feedback = CASES[name]
    train, test = generate_rows(feedback)
    old_rows = train.take(train.codes[USER] <= 140)
    old_rows = replace(old_rows, modes=(Mode(name="user", size=141), train.modes[ITEM]))
    test = test.take(test.codes[USER] > 140)
    updated = predictor.fit(old_rows, 0).refit(train, 1)
    assert compute_error(updated, test) < 1.06 * compute_error(predictor.fit(train, 0), test)


@pytest.mark.parametrize("name", ["gibbs", "sgd"])
def test_update_follows_replaced_ratings(name):
    train, _ = generate_rows("ratings")
    is_replaced = train.codes[USER] == 1
    reversed_rows = replace(train, target=np.where(is_replaced, 6 - train.target, train.target))
    fitted = CASES[name][0].fit(train, 0)
    before, after = (predict(model, train.take(is_replaced)) for model in (fitted, fitted.refit(reversed_rows, 1)))
    assert np.corrcoef(before, after)[0, 1] < -0.7


@pytest.mark.parametrize("name", ["gibbs", "ordinal", "sgd", "als"])
def test_update_accepts_a_first_feature_table_times_and_a_new_level(name):
    predictor, feedback = CASES[name]
    train, test = generate_rows(feedback)
    matrix = Sparse.from_scipy(csr_array(np.random.default_rng(2).normal(size=(ITEM_COUNT + 1, 3))))
    features = Features(matrix=matrix, groups=as_codes([0, 1, 1]), names=("a", "b"))
    extended = replace(train, modes=(train.modes[USER], replace(train.modes[ITEM], features=features)))
    extended = replace(extended, time=np.zeros(len(train)), target=train.target.copy())
    extended.target[0] += 0.5 if feedback == "ratings" else 0
    fitted = predictor.fit(train, 0)
    updated = fitted.refit(extended, 1)
    updated.check()
    assert compute_error(updated, test) < 1.05 * compute_error(fitted, test)


@pytest.mark.parametrize("name", CASES)
def test_fold_in_of_a_user_does_not_depend_on_other_users(name):
    predictor, feedback = CASES[name]
    train, test = generate_rows(feedback)
    fitted, queries = predictor.fit(train, 0), test.take(test.codes[USER] == 5)
    weight = as_floats(np.where(train.codes[USER] == 5, 1, 300))
    history = replace(train, weight=weight, global_mean_weight=1.0)
    alone = replace(history.take(train.codes[USER] == 5), global_mean_weight=1.0)
    expected = predict(fitted.fold_in_users(alone), queries)
    together = fitted.fold_in_users(history)
    assert predict(together, queries) == pytest.approx(expected, abs=1e-4)
    assert np.abs(predict(together, test)).max() < 20
    assert np.corrcoef(expected, predict(fitted, queries))[0, 1] > 0.8


@pytest.mark.parametrize("name", ["gibbs", "als"])
def test_fold_in_after_an_update_reproduces_the_trained_users(name):
    predictor, feedback = CASES[name]
    train, test = generate_rows(feedback)
    updated = predictor.fit(train.take(slice(-100)), 0).refit(train, 1)
    difference = predict(updated.fold_in_users(train), test) - predict(updated, test)
    assert difference.std() < (0.002 if name == "als" else 0.12)


def test_each_als_update_reduces_the_objective():
    train, _ = generate_rows("implicit")
    is_positive = train.pairs.scipy.toarray()[1:, 1:]
    solver = cuvee.ALS(confidence=20, penalty=0.5, iterations=1)
    fitted, objectives = cuvee.Factorization(rank=16, solver=solver).fit(train, 0), []
    for seed in range(6):
        users, items = (fitted.get_vectors(mode)[0][1:].astype(float) for mode in (USER, ITEM))
        errors = (1 + 20 * is_positive) * (is_positive - users @ items.T) ** 2
        objectives.append(errors.sum() + 0.5 * (np.square(users).sum() + np.square(items).sum()))
        fitted = fitted.refit(train, seed)
    assert np.all(np.diff(objectives) < 0)


@pytest.mark.parametrize("predictor", [GIBBS, SGD], ids=["gibbs", "sgd"])
@pytest.mark.parametrize("kind", ["separable", "log-normal"])
def test_difficult_targets_beat_the_mean_before_and_after_updates(predictor, kind):
    data = generate_scores()
    item_effects = np.random.default_rng(3).normal(size=ITEM_COUNT + 1)[data.codes[ITEM]]
    if kind == "separable":
        data = replace(data, target=as_floats(item_effects > 0), feedback="clicks")
    else:
        data = replace(data, target=as_floats(np.exp(1.5 * item_effects + 0.3 * data.target)))
    test = data.take(slice(TRAIN_COUNT, None))
    max_error = 0.05 if kind == "separable" else 0.5 * test.target.std()
    fitted = predictor.fit(data.take(slice(TRAIN_COUNT - 100)), 0)
    assert compute_error(fitted, test) < max_error
    for update in range(1, 11):
        fitted = fitted.refit(data.take(slice(TRAIN_COUNT - 100 + 10 * update)), update)
    assert compute_error(fitted, test) < max_error


def test_changed_fractions_estimate_the_rows_that_differ():
    data = generate_scores()
    old_rows, new_rows = data.take(slice(0, 9500)), data.take(slice(500, None))
    fractions = estimate_changed_fractions(compute_sketches(old_rows), compute_sketches(new_rows), new_rows)
    assert np.mean(fractions[USER][1:]) == pytest.approx(1000 / 9500, rel=0.15)
    shuffled = old_rows.take(np.random.default_rng(0).permutation(len(old_rows)))
    fractions = estimate_changed_fractions(compute_sketches(old_rows), compute_sketches(shuffled), shuffled)
    assert not fractions[ITEM][1:].any()


def test_rotation_is_recovered_and_leaves_the_padding():
    rng = np.random.default_rng(0)
    vectors, expected = np.zeros((50, 8), np.float32), np.eye(8, dtype=np.float32)
    vectors[:, :5], expected[:5, :5] = rng.normal(size=(50, 5)), np.linalg.qr(rng.normal(size=(5, 5)))[0]
    assert compute_rotation(vectors, vectors[:40] @ expected, 5) == pytest.approx(expected, abs=1e-5)
