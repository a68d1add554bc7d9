"""The behavior of every rating predictor, and hand-worked cases of the neighbor and session predictors."""

from dataclasses import replace

import numpy as np
import pytest
from conftest import compute_rmse, create_dataset
from numpy.testing import assert_allclose

import cuvee
from cuvee import storage
from cuvee.arrays import as_codes, as_floats
from cuvee.data.dataset import ITEM, UNKNOWN, USER, Queries
from cuvee.predictors.baseline import Biases
from cuvee.predictors.knn import predictor as knn
from cuvee.protocols import estimate_all

PREDICTORS = {
    "baseline": cuvee.Baseline(),
    "sittings": cuvee.Sittings(),
    "item neighbours": cuvee.Neighbours("item"),
    "user neighbours": cuvee.Neighbours("user"),
    "neighbours": cuvee.Neighbours(),
    "gibbs": cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=24)),
    "ordinal gibbs": cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=24, ordinal=True)),
    "gaussian process": cuvee.GaussianProcess(),
    "crossed": cuvee.Crossed(factorization=cuvee.Factorization(rank=15, solver=cuvee.Gibbs(sweeps=24))),
}
EMPTY_CODE = 7
"""The code of a user and of an item that have no rows."""


@pytest.fixture(scope="module")
def split(model):
    data = model.data
    is_removed = (data.codes[USER] == EMPTY_CODE) | (data.codes[ITEM] == EMPTY_CODE)
    is_test = np.random.default_rng(0).random(len(data)) < 0.15
    return data.take(~is_removed & ~is_test), data.take(~is_removed & is_test)


@pytest.fixture(scope="module", params=PREDICTORS)
def fitted(request, split):
    return PREDICTORS[request.param].fit(split[0], 0)


def compute_columns(fitted, queries):
    """Return the estimates followed by the signals. `estimate_all` rejects any that is not finite."""
    estimates = estimate_all([fitted], queries)
    return np.hstack([estimates.values, estimates.signals]).T


def test_predictor_beats_the_global_mean(fitted, split):
    train, test = split
    assert compute_rmse(compute_columns(fitted, test.queries)[0], test.target) < 0.9 * compute_rmse(
        train.target.mean(), test.target
    )


@pytest.mark.parametrize("time", [None, np.nan, 0.0, 4e9])
def test_entities_without_rows_get_estimates_within_the_rating_scale(fitted, split, time):
    users, items = (as_codes(grid.ravel()) for grid in np.meshgrid([UNKNOWN, EMPTY_CODE], [UNKNOWN, EMPTY_CODE]))
    queries = Queries(codes=(users, items), time=None if time is None else np.full(4, time))
    for estimates in fitted.estimate(queries).values.values():
        assert abs(estimates[0] - split[0].target.mean()) < 0.4
        assert np.all((estimates >= 1) & (estimates <= 5))
    assert np.isfinite(compute_columns(fitted, queries)).all()


def test_estimate_does_not_depend_on_its_batch(fitted, split):
    queries = split[1].queries
    expected, order = compute_columns(fitted, queries), np.random.default_rng(0).permutation(len(queries))
    for rows in (order, order[:1], order[:9].repeat(2), order[:0]):
        assert_allclose(compute_columns(fitted, queries.take(rows)), expected[:, rows], atol=1e-5)


def test_absent_times_equal_nan_times(fitted, split):
    queries = split[1].queries
    nan_times = replace(queries, time=np.full(len(queries), np.nan))
    assert_allclose(compute_columns(fitted, replace(queries, time=None)), compute_columns(fitted, nan_times), atol=1e-5)


def test_saved_predictor_gives_the_same_estimates(fitted, split, tmp_path):
    storage.save(fitted, tmp_path / "fitted")
    assert np.array_equal(
        compute_columns(storage.load(tmp_path / "fitted"), split[1].queries), compute_columns(fitted, split[1].queries)
    )


def test_fold_in_is_nearly_as_accurate_as_training(fitted, split):
    train, test = split
    before = compute_columns(fitted, test.queries)
    folded = compute_columns(fitted.fold_in_users(train), test.queries)
    assert folded.shape == before.shape and compute_rmse(folded[0], before[0]) < 0.2
    assert compute_rmse(folded[0], test.target) < compute_rmse(before[0], test.target) + 0.015
    assert np.array_equal(compute_columns(fitted, test.queries), before)


@pytest.mark.parametrize("rows", [0, 1])
def test_fold_in_accepts_a_history_of_at_most_one_row(fitted, split, rows):
    train, test = split
    folded = fitted.fold_in_users(replace(train.take(slice(rows)), time=None))
    assert compute_rmse(compute_columns(folded, test.queries)[0], test.target) < test.target.std()


@pytest.mark.parametrize("name", ["gibbs", "ordinal gibbs"])
def test_warm_start_is_nearly_as_accurate_as_a_full_fit(split, name):
    train, test = split
    settings = replace(PREDICTORS[name], solver=replace(PREDICTORS[name].solver, sweeps=48))
    earlier = settings.fit(train.take(train.codes[USER] % 5 > 0), 0)
    stale, refitted, full = (
        compute_rmse(compute_columns(predictor, test.queries)[0], test.target)
        for predictor in (earlier, earlier.refit(train, 1), settings.fit(train, 0))
    )
    assert refitted < min(stale, full + 0.015)


def test_baseline_recovers_planted_biases():
    random = np.random.default_rng(0)
    user_biases, item_biases = random.normal(size=(2, 101))
    users, items = (grid.ravel() for grid in np.mgrid[1:101, 1:101])
    data = create_dataset(users, items, target=3 + user_biases[users] + item_biases[items])
    assert compute_rmse(Biases.fit(data).predict(data.queries), data.target) < 0.1


# Every row and column adds up to zero, so the baseline is 0 and these ratings are their own residuals.
# The query is user 1 and item 1, which has no rating.
RATINGS = np.array([[np.nan, 2, 1, -3], [2, 1, 1, -4], [1, 2, -1, -2], [-3, -5, -1, 9]])


@pytest.fixture
def worked_case(monkeypatch):
    monkeypatch.setattr(knn, "_PRIOR_WEIGHT", 1e-9)
    users, items = np.nonzero(~np.isnan(RATINGS))
    data = create_dataset(users + 1, items + 1, target=RATINGS[users, items])
    return cuvee.Neighbours(shrinkage=3.0).fit(data, 0), Queries(codes=(as_codes([1]), as_codes([1])))


def test_neighbor_estimates_match_a_hand_worked_case(worked_case):
    fitted, query = worked_case
    # Item 1 is (2, 1, −3) where item 2 is (1, 2, −5) and item 3 is (1, −1, −1); item 4 correlates negatively with it.
    # User 1 is (2, 1, −3) where user 2 is (1, 1, −4) and user 3 is (2, −1, −2).
    # Three shared ratings halve a similarity.
    items = np.array([19 / np.sqrt(14 * 30), 4 / np.sqrt(14 * 3)]) / 2
    users = np.array([15 / np.sqrt(14 * 18), 9 / np.sqrt(14 * 9)]) / 2
    expected = {
        "nearest item": 2 + 2 / 3,
        "nearest user": 2 + 2 / 3,
        "item neighbours": np.average([2, 1], weights=items**2),
        "user neighbours": np.average([2, 1], weights=users**2),
        "item slope one": np.average([2 + 2 / 3, 1 + 1 / 3], weights=items**2),
        "user slope one": np.average([2 + 2 / 3, 1 + 1 / 3], weights=users**2),
        "interior": np.average([[2 + 2 - 1, 2 + 1 - 1], [1 + 2 - 2, 1 + 1 + 1]], weights=np.outer(users, items)),
    }
    estimates = fitted.estimate(query)
    assert {name: estimates.values[name][0] for name in expected} == pytest.approx(expected, abs=2e-3)
    assert estimates.signals["nearest item similarity"][0] == pytest.approx(items[0], abs=5e-4)
    assert estimates.signals["nearest user similarity"][0] == pytest.approx(users[0], abs=5e-4)


def test_contributions_sum_to_the_item_neighbor_estimate(worked_case):
    fitted, query = worked_case
    items, added = fitted.find_contributing_items(query, 3)
    assert items.tolist() == [[2, 3, UNKNOWN]]
    assert added.sum() == pytest.approx(fitted.estimate(query).values["item neighbours"][0], abs=1e-4)


def test_duplicate_ratings_are_averaged():
    users, items = np.tile(np.nonzero(~np.isnan(RATINGS)), 2)
    target, query = RATINGS[users, items], Queries(codes=(as_codes([1]), as_codes([1])))
    identical, perturbed = (
        cuvee.Neighbours().fit(create_dataset(users + 1, items + 1, target=target + offset * np.repeat([1, -1], 15)), 0)
        for offset in (0, 1)
    )
    assert_allclose(
        *(predictor.modes[0].residuals.matrix.values * predictor.scale for predictor in (identical, perturbed)),
        atol=5e-3,
    )
    assert perturbed.estimate(query).values["item neighbours"][0] > 0


def test_session_bias_affects_only_nearby_times():
    data = create_dataset(
        [1] * 8, range(1, 9), target=[5] * 4 + [1] * 4, time=np.array([0, 5, 9, 20, 1e6, 1e6, 1e6, 1e6])
    )
    queries = Queries(codes=(as_codes([1, 1, 1]), as_codes([0, 0, 0])), time=np.array([10, 5e5, 1e6]))
    high, neutral, low = cuvee.Sittings().fit(data, 0).estimate(queries).values["same minute"]
    assert high > 4 and neutral == pytest.approx(3, abs=0.01) and low < 2


def test_conflicting_rows_are_averaged_by_weight():
    users, items = np.tile(np.mgrid[1:21, 1:21].reshape(2, -1), 2)
    data = create_dataset(users, items, target=np.repeat([1, 5], 400), weight=as_floats(np.repeat([9, 1], 400)))
    for name in ("baseline", "sittings", "neighbours", "gibbs", "ordinal gibbs"):
        estimate = compute_columns(PREDICTORS[name].fit(data, 0), data.queries)[0].mean()
        assert estimate == pytest.approx(1.4, abs=0.3), name


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"along": "items"}, "along must be one of"),
        ({"count": 2.5}, "count must be an integer"),
        ({"count": 50, "kept": 49}, "kept must be an integer from 50"),
        ({"shrinkage": -1}, "shrinkage must be a number at least 0"),
    ],
)
def test_invalid_neighbor_settings_are_rejected(settings, message):
    with pytest.raises(cuvee.SettingError, match=message):
        cuvee.Neighbours(**settings)


def test_click_baseline_adds_log_odds():
    users, items = np.indices((20, 20)).reshape(2, -1) + 1
    data = create_dataset(users, items, target=(users > 10) & (items > 10), feedback="clicks")
    values = cuvee.Baseline().fit(data, 0).estimate(data.queries).values
    odds = {name: rates / (1 - rates) for name, rates in values.items()}
    assert Biases.fit(data).predict(data.queries).min() < 0 < values["baseline"].min()
    assert_allclose(odds["baseline"], odds["user mean"] * odds["item mean"] * 3, rtol=1e-3)


@pytest.mark.parametrize("target", [0, 1])
def test_click_baseline_of_a_constant_target_is_a_probability(target):
    data = create_dataset([1, 2], [1, 2], target=[target, target], feedback="clicks")
    probabilities = cuvee.Baseline().fit(data, 0).estimate(data.queries).values["baseline"]
    assert ((probabilities > 0) & (probabilities < 1)).all() and np.allclose(probabilities, target, atol=1e-4)
