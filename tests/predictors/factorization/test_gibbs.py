"""The Gibbs sampler recovers planted parameters."""

import numpy as np
import pytest
from conftest import compute_rmse, create_dataset
from scipy import sparse

import cuvee
from cuvee.arrays import as_codes
from cuvee.data.dataset import ITEM, USER, Features, Queries
from cuvee.data.sparse import Sparse
from cuvee.predictors.factorization.gibbs.sample_averaging import LowRankAverage

USER_COUNT, ITEM_COUNT, ROW_COUNT, DAY = 200, 100, 12_000, 86_400


class PlantedModel:
    """A score of rank 3 and about unit variance for each user-item pair."""

    def __init__(self):
        self.rng = np.random.default_rng(0)
        self.user_vectors = self.rng.normal(size=(USER_COUNT + 1, 3))
        self.item_vectors = self.rng.normal(size=(ITEM_COUNT + 1, 3))
        pairs = self.rng.permutation(USER_COUNT * ITEM_COUNT)
        self.users, self.items = pairs[:ROW_COUNT] // ITEM_COUNT + 1, pairs[:ROW_COUNT] % ITEM_COUNT + 1
        self.test_pairs = pairs[ROW_COUNT:] // ITEM_COUNT + 1, pairs[ROW_COUNT:] % ITEM_COUNT + 1
        self.scores, self.noise = self.compute_scores(self.users, self.items), self.rng.normal(size=ROW_COUNT)

    def compute_scores(self, users, items):
        return (self.user_vectors[users] * self.item_vectors[items]).sum(axis=1) / np.sqrt(3)

    def build_data(self, target, **columns):
        return create_dataset(self.users, self.items, target=target, **columns)


@pytest.fixture
def planted():
    return PlantedModel()


def fit(data, pairs=None, **gibbs):
    return cuvee.Factorization(rank=15, pairs=pairs, solver=cuvee.Gibbs(sweeps=50, **gibbs)).fit(data, 0)


def estimate(fitted, *codes, time=None):
    return next(iter(fitted.estimate(Queries(codes=tuple(map(as_codes, codes)), time=time)).values.values()))


def test_planted_scores_are_recovered(planted):
    fitted = fit(planted.build_data(planted.scores + 0.3 * planted.noise))
    assert compute_rmse(estimate(fitted, *planted.test_pairs), planted.compute_scores(*planted.test_pairs)) < 0.16


def test_feature_map_predicts_items_without_rows(planted):
    feature_values = np.column_stack([planted.item_vectors, planted.rng.normal(size=(ITEM_COUNT + 1, 3))])
    matrix = Sparse.from_scipy(sparse.csr_array(feature_values))
    features = Features(matrix=matrix, groups=as_codes([0, 0, 0, 1, 1, 1]), names=("informative", "noise"))
    data = planted.build_data(planted.scores + 0.3 * planted.noise, features={ITEM: features})
    fitted, cold = fit(data.take(planted.items > 20)), planted.items <= 20
    assert compute_rmse(estimate(fitted, planted.users[cold], planted.items[cold]), planted.scores[cold]) < 0.25
    norms = np.linalg.norm(fitted.embeddings[ITEM].feature_map.matrix, axis=1)
    assert norms[3:].max() < 0.15 * norms[:3].min()


def test_daily_user_effects_are_recovered(planted):
    day_effects, days = 0.7 * planted.rng.normal(size=(USER_COUNT + 1, 4)), planted.rng.integers(4, size=ROW_COUNT)
    time = DAY * (days + planted.rng.random(ROW_COUNT))
    fitted = fit(planted.build_data(planted.scores + day_effects[planted.users, days] + 0.3 * planted.noise, time=time))
    users, items = planted.test_pairs
    assert (
        compute_rmse(
            estimate(fitted, users, items, time=np.full(len(users), 2.5 * DAY)),
            planted.compute_scores(users, items) + day_effects[users, 2],
        )
        < 0.25
    )


def test_noise_level_of_each_user_is_recovered(planted):
    levels = np.where(np.arange(USER_COUNT + 1) % 2, 0.3, 0.9)
    fitted = fit(planted.build_data(planted.scores + levels[planted.users] * planted.noise))
    estimated = np.sqrt(fitted.embeddings[USER].signals["noise"])
    assert np.median(estimated[2::2]) / np.median(estimated[1::2]) == pytest.approx(3, rel=0.2)


def test_posterior_variance_decreases_with_the_row_count(planted):
    data = planted.build_data(planted.scores + 0.3 * planted.noise)
    variances = (
        fit(data.take((planted.users > 20) | (planted.items <= 5))).embeddings[USER].signals["posterior_variance"]
    )
    assert variances[0] > np.median(variances[1:21]) > 3 * np.median(variances[21:])


def test_uneven_thresholds_are_recovered(planted):
    thresholds = np.array([-1.5, -1.2, 0.3, 1.8])
    data = planted.build_data(1 + np.searchsorted(thresholds, planted.scores + 0.6 * planted.noise))
    ordinal, linear = fit(data, ordinal=True), fit(data)
    gaps = np.diff(ordinal.state.likelihood.thresholds)
    assert gaps / gaps.sum() == pytest.approx(np.diff(thresholds) / np.ptp(thresholds), abs=0.03)
    truth = 1 + np.searchsorted(
        thresholds, planted.compute_scores(*planted.test_pairs) + 0.6 * planted.noise[: len(planted.test_pairs[0])]
    )
    assert compute_rmse(estimate(ordinal, *planted.test_pairs), truth) < compute_rmse(
        estimate(linear, *planted.test_pairs), truth
    )


def test_a_context_reorders_the_items_only_if_paired_with_them(planted):
    contexts, interactions = planted.rng.integers(1, 3, ROW_COUNT), planted.rng.normal(size=ITEM_COUNT + 1)
    target = planted.scores + interactions[planted.items] * (contexts - 1.5) + 0.3 * planted.noise
    data, items = create_dataset(planted.users, planted.items, contexts, target=target), np.arange(1, ITEM_COUNT + 1)

    def compute_context_effect(fitted):
        first, second = (
            fitted.compute_scores(Queries(codes=tuple(as_codes([items * 0 + 1, items, items * 0 + c])))) for c in (1, 2)
        )
        return second - first

    assert np.corrcoef(compute_context_effect(fit(data)), interactions[1:])[0, 1] > 0.97
    assert np.ptp(compute_context_effect(fit(data, pairs=[("user", "item"), ("user", "context")]))) < 1e-4


def test_the_average_of_rotated_samples_keeps_their_products(planted):
    vectors = np.vstack([planted.user_vectors, planted.item_vectors])
    average = LowRankAverage((np.ones(USER_COUNT + 1, int), np.ones(ITEM_COUNT + 1, int)), rank=4)
    for _ in range(9):
        average.add((vectors @ np.linalg.qr(planted.rng.normal(size=(3, 3)))[0]).astype(np.float32))
    result = average.compute_mean()
    assert result.shape[1] == 4 and np.allclose(result @ result.T, vectors @ vectors.T, atol=1e-3)


def test_crossed_model_recovers_pair_effects_of_full_rank():
    rng = np.random.default_rng(0)
    users, items = np.divmod(rng.choice(60 * 60, 2000, replace=False), 60)
    pair_effects = rng.normal(size=2000)
    rows = {"user": users.repeat(3), "item": items.repeat(3), "location": np.tile(["a", "b", "c"], 2000)}
    train, test = cuvee.split(rows | {"rating": pair_effects.repeat(3) + rng.normal(0, 0.3, 6000)})
    plain = cuvee.Factorization(rank=3, solver=cuvee.Gibbs(sweeps=40, history=False))
    errors = [
        cuvee.fit(train, context=["location"], predictors=[predictor]).evaluate(test)["rmse"][0]
        for predictor in (cuvee.Crossed(factorization=plain), plain)
    ]
    assert errors[0] < 0.5 and errors[1] > 0.7  # The noise is 0.3, and 1.04 without the pair bias.
