"""The SGD solver on planted data."""

from dataclasses import replace
from functools import cache

import numpy as np
import pytest
from scipy.sparse import csr_array

from cuvee.data.dataset import ITEM, UNKNOWN, USER, Dataset, Features, Mode, Queries, QueryFeatures
from cuvee.data.sparse import Sparse
from cuvee.errors import SettingError
from cuvee.predictors.factorization.factors import Structure
from cuvee.predictors.factorization.sgd import SGD, objective
from cuvee.utils import parallel

USER_COUNT, ITEM_COUNT, ROW_COUNT, NOISE = 300, 200, 20_000, 0.3
ALL_PAIRS = ((0, 1), (0, 2), (1, 2))


def build_features(matrix, groups=None):
    groups = np.zeros(matrix.shape[1], np.int32) if groups is None else np.array(groups, np.int32)
    return Features(
        matrix=Sparse.from_scipy(csr_array(matrix)), groups=groups, names=tuple(map(str, np.unique(groups)))
    )


@cache
def generate_data():
    """Return rows, their true scores, and the expected scores without item IDs. Only 4 of 12 features matter."""
    rng, modes, vectors = np.random.default_rng(0), [], []
    for name, size in (("user", USER_COUNT), ("item", ITEM_COUNT)):
        feature_values = rng.normal(size=(size, 12))
        modes.append(Mode(name=name, size=size, features=build_features(feature_values, [0] * 4 + [1] * 8)))
        vectors.append(0.62 * feature_values[:, :4] + rng.normal(0, 0.33, (size, 4)))
    codes = tuple(rng.integers(1, size, ROW_COUNT, dtype=np.int32) for size in (USER_COUNT, ITEM_COUNT))
    truth = (vectors[0][codes[0]] * vectors[1][codes[1]]).sum(axis=1)
    feature_scores = (vectors[0][codes[0]] * 0.62 * feature_values[codes[1], :4]).sum(axis=1)
    target = (truth + rng.normal(0, NOISE, ROW_COUNT)).astype(np.float32)
    return Dataset(modes=tuple(modes), codes=codes, target=target), truth, feature_scores


def replace_modes(data, **changes):
    return replace(data, modes=tuple(replace(mode, **changes) for mode in data.modes))


def generate_id_data():
    return replace_modes(generate_data()[0], features=None)


def fit(data, rows=slice(2000, None), rank=8, **settings):
    return SGD(**settings).solve(data.take(rows), Structure(rank=rank), seed=0)


def predict(factors, queries=None):
    queries = generate_data()[0].queries.take(slice(2000)) if queries is None else queries
    return factors.estimate(queries).values["factorization"]


def compute_rmse(estimates, truth=None):
    return np.sqrt(np.mean((estimates - (generate_data()[1][:2000] if truth is None else truth)) ** 2))


@pytest.mark.parametrize("loss", ["squared", "absolute", "huber"])
def test_regression_recovers_the_planted_matrix(loss):
    assert compute_rmse(predict(fit(generate_id_data(), loss=loss))) < NOISE


@pytest.mark.parametrize("loss", ["absolute", "huber"])
def test_robust_losses_ignore_outliers(loss):
    data = replace(
        generate_id_data(),
        target=np.where(np.arange(ROW_COUNT) % 100, generate_id_data().target, 1000).astype(np.float32),
    )
    assert compute_rmse(predict(fit(data, loss=loss))) < NOISE


def test_ids_with_features_beat_either_alone_on_sparse_rows():
    data, rows = generate_data()[0], slice(2000, 7000)
    ablation_errors = [
        compute_rmse(predict(fit(ablation, rows)))
        for ablation in (generate_id_data(), replace_modes(data, has_ids=False))
    ]
    assert compute_rmse(predict(fit(data, rows))) < 0.8 * min(ablation_errors)


@pytest.mark.parametrize("loss", [None, "hinge", "squared", "ranking"])
def test_clicks_get_calibrated_probabilities(loss):
    data, truth, _ = generate_data()
    probabilities = 1 / (1 + np.exp(1 - 2 * truth))
    clicks = (np.random.default_rng(1).random(ROW_COUNT) < probabilities).astype(np.float32)
    estimates = predict(fit(replace(data, target=clicks, feedback="clicks"), loss=loss))
    assert estimates.min() > 0 and estimates.max() < 1
    assert compute_rmse(estimates, probabilities[:2000]) < 0.55 * probabilities.std()
    assert estimates.mean() == pytest.approx(probabilities[:2000].mean(), abs=0.04)


def test_ranking_orders_within_users_whatever_their_levels():
    data, truth = generate_id_data(), generate_data()[1]
    levels = np.random.default_rng(1).integers(0, 5, USER_COUNT)
    graded = replace(data, target=(np.rint(data.target) + levels[data.codes[USER]]).astype(np.float32))
    estimates, users = predict(fit(graded, loss="ranking")), data.codes[USER][:2000]
    first, second = np.nonzero((users[:, None] == users) & (truth[:2000, None] > truth[:2000]))
    assert np.mean(estimates[first] > estimates[second]) > 0.85


def test_results_are_the_same_at_any_thread_count():
    results = []
    for count in (1, 3):
        with parallel.limit_threads(count):
            results.append([predict(fit(generate_data()[0], epochs=3, loss=loss)) for loss in ("squared", "ranking")])
    np.testing.assert_array_equal(*results)


@pytest.mark.parametrize(("scale", "shift"), [(1e-20, 0), (1e25, 0), (10, 1e6)])
def test_the_targets_scale_does_not_matter(scale, shift):
    data = replace(generate_id_data(), target=(generate_id_data().target * scale + shift).astype(np.float32))
    assert compute_rmse((predict(fit(data)).astype(float) - shift) / scale) < NOISE


def test_the_features_scale_does_not_matter():
    data = generate_data()[0]
    users = data.modes[USER]
    scaled_users = replace(
        users, features=replace(users.features, matrix=Sparse.from_scipy(users.features.matrix.scipy * 1e6))
    )
    scaled = replace(data, modes=(scaled_users, data.modes[ITEM]))
    assert compute_rmse(predict(fit(scaled, epochs=5)), predict(fit(data, epochs=5))) < 0.01


@pytest.mark.parametrize("epochs", [None, 30])
def test_divergence_is_recovered_from(epochs):
    factors = fit(generate_data()[0], step=1000.0, epochs=epochs)
    assert factors.state.step_scale < 1000
    assert compute_rmse(predict(factors)) < NOISE


def test_rows_count_by_their_weight():
    is_corrupted = np.arange(ROW_COUNT) % 3 == 0
    data = replace(
        generate_id_data(), target=np.where(is_corrupted, -generate_id_data().target, generate_id_data().target)
    )
    assert compute_rmse(predict(fit(data))) > 0.5
    assert compute_rmse(predict(fit(replace(data, weight=np.where(is_corrupted, 0, 1e6).astype(np.float32))))) < NOISE


def test_l1_zeroes_useless_features_and_keeps_the_useful():
    data = replace_modes(generate_data()[0], has_ids=False)
    matrix = fit(data, l1=16.0).embeddings[ITEM].feature_map.matrix
    assert np.mean(matrix[4:] == 0) > 0.9
    assert np.all(np.linalg.norm(matrix[:4], axis=1) > 0.2)


def test_entities_without_rows_are_predicted_from_features():
    data, truth, feature_scores = generate_data()
    cold = data.codes[ITEM] > 180
    factors, queries = fit(data, ~cold), data.queries.take(cold)
    assert compute_rmse(predict(factors, queries), truth[cold]) < 1.1 * compute_rmse(feature_scores[cold], truth[cold])
    unknown = Queries(codes=(queries.codes[USER], np.full_like(queries.codes[ITEM], UNKNOWN)))
    assert predict(factors, unknown).std() < 0.2
    with_query_features = replace(
        unknown, query_features={ITEM: QueryFeatures(data.modes[ITEM].features, queries.codes[ITEM])}
    )
    np.testing.assert_allclose(predict(factors, with_query_features), predict(factors, queries), atol=1e-4)


@pytest.mark.parametrize("with_features", [False, True])
def test_new_users_are_folded_in_or_refitted(with_features):
    data, truth = generate_data()[0] if with_features else generate_id_data(), generate_data()[1]
    new, is_test = data.codes[USER] > 250, np.arange(ROW_COUNT) < 4000
    factors, queries = fit(data, ~new), data.queries.take(new & is_test)
    before = predict(factors, queries)
    for updated in (
        factors.fold_in_users(data.take(new & ~is_test)),
        factors.refit(data.take(~(new & is_test)), seed=1),
    ):
        assert compute_rmse(predict(updated, queries), truth[new & is_test]) < NOISE
    np.testing.assert_array_equal(predict(factors, queries), before)


def test_refit_accepts_new_codes():
    data = generate_id_data()
    old = data.take(data.codes[ITEM] < 150)
    factors = fit(replace(old, modes=(data.modes[USER], Mode(name="item", size=150))))
    assert compute_rmse(predict(factors.refit(data.take(slice(2000, None)), seed=0))) < NOISE


def test_tucker_recovers_a_three_way_interaction_that_pairs_cannot():
    rng, sizes = np.random.default_rng(0), (60, 50, 12)
    vectors = [rng.normal(size=(size, 2)) for size in sizes]
    codes = tuple(rng.integers(size, size=ROW_COUNT, dtype=np.int32) for size in sizes)
    # Without means, no part of the product is pairwise.
    rows = [(matrix - matrix.mean(axis=0))[column] for matrix, column in zip(vectors, codes, strict=True)]
    truth = np.einsum("ijk,ri,rj,rk->r", rng.normal(size=(2, 2, 2)), *rows)
    truth /= truth.std()
    modes = tuple(Mode(name=str(mode), size=size) for mode, size in enumerate(sizes))
    data = Dataset(modes=modes, codes=codes, target=(truth + rng.normal(0, NOISE, ROW_COUNT)).astype(np.float32))
    train, queries = data.take(slice(2000, None)), data.queries.take(slice(2000))
    pairwise, tucker = (
        SGD().solve(train, structure, 0) for structure in (Structure(pairs=ALL_PAIRS), Structure(tucker=True))
    )
    assert compute_rmse(predict(pairwise, queries), truth[:2000]) > 0.9 * truth[:2000].std()
    for fitted in (tucker, tucker.refit(train, seed=1), tucker.fold_in_users(train)):
        assert compute_rmse(predict(fitted, queries), truth[:2000]) < 0.2
    item_scores = tucker.score_items(queries)
    np.testing.assert_allclose(
        item_scores[np.arange(2000), queries.codes[ITEM]], tucker.compute_scores(queries), atol=1e-4
    )


@pytest.mark.parametrize("rows", [1, 2, 30])
@pytest.mark.parametrize("loss", ["squared", "ranking"])
def test_a_few_rows_of_one_value_give_that_value(rows, loss):
    data = replace(generate_data()[0], target=np.full(ROW_COUNT, 3, np.float32))
    np.testing.assert_allclose(predict(fit(data, slice(rows), rank=None, loss=loss)), 3, atol=0.2)


@pytest.mark.parametrize("settings", [{"loss": "cubic"}, {"epochs": 0}, {"step": 0}, {"l1": -1}, {"loss": "hinge"}])
def test_invalid_settings_are_rejected(settings):
    with pytest.raises(SettingError, match="must be"):
        fit(generate_id_data(), **settings)


def test_updating_in_place_gives_the_same_result_as_copying(monkeypatch):
    expected = predict(fit(generate_id_data(), epochs=3))
    monkeypatch.setattr(objective, "_MIN_COPIES_FOR_SHARING", 0)
    monkeypatch.setattr(objective, "_ROWS_PER_COPY", ROW_COUNT)
    np.testing.assert_allclose(predict(fit(generate_id_data(), epochs=3)), expected, atol=1e-5)
